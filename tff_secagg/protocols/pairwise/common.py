"""What Pairwise's client and server both know: phases, sizes and derivations.

A client has two secrets. One yields its mask key, which agrees a mask with each
neighbour; the other yields its self mask. Each is nine random field elements, so it
can be Shamir-shared as it is.
"""

from __future__ import annotations

import struct

from tff_secagg.crypto import keys
from tff_secagg.protocols.round import Round
from tff_secagg.protocols.wire import client_name

ADVERTISE, SHARE, DELIVER, UNMASK = "advertise", "share", "deliver", "unmask"

PRIME = 2**31 - 1
SECRET_ELEMENTS = 9
SECRET_BYTES = 4 * SECRET_ELEMENTS
SEALED_BYTES = 2 * SECRET_BYTES + keys.ENCRYPTION_OVERHEAD
COMMITMENT_BYTES = keys.KEY_BYTES

POSITION = struct.Struct("<I")
PUBLIC_KEYS = struct.Struct("<32s32s")  # for encrypting shares, and for masks
ROSTER_ENTRY = struct.Struct("<I32s32s")  # a position and its public keys


def mask_key(round: Round, secret: bytes, client: int) -> keys.KeyPair:
    return keys.KeyPair(round.derive(secret, "mask key", client_name(client)))


def pair_seed(
    round: Round, agreed: bytes, digest: bytes, one: int, other: int
) -> bytes:
    """Return the seed of a mask that the lower client adds and the higher subtracts.

    The masks of two clients with different digests of the broadcast do not cancel.
    """
    names = map(client_name, sorted((one, other)))
    return round.derive(agreed + digest, "pair mask", *names)


def self_seed(round: Round, secret: bytes, client: int) -> bytes:
    return round.derive(secret, "self mask", client_name(client))


def commitment(round: Round, secret: bytes, client: int) -> bytes:
    """Return a hash by which the server checks a rebuilt self-mask secret."""
    return round.derive(secret, "commitment", client_name(client))
