"""The server's heavy work: from shares to the masks that are still in the sum.

It needs no state of the server, so groups of clients can be done anywhere.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tff_secagg.crypto import shamir
from tff_secagg.protocols.pairwise import common
from tff_secagg.protocols.round import Round
from tff_secagg.protocols.wire import ProtocolError, client_name


class Owner(NamedTuple):
    """A client, and enough shares of one of its two secrets."""

    position: int
    points: Sequence[int]
    shares: bytes
    expected: bytes  # Its commitment if it uploaded, and its public mask key if not.
    peers: Mapping[int, bytes]  # If it did not: the mask keys of neighbours that did.
    digest: bytes  # Of the broadcast that those neighbours received.


def seeds(round: Round, owners: Iterable[Owner]) -> Iterator[tuple[bool, bytes]]:
    """Yield the seeds that cancel the masks, as ``Vector.masked`` takes them."""
    for owner, points, joined, expected, peers, digest in owners:
        shares = np.frombuffer(joined, "<u4").reshape(len(points), -1)
        secret = shamir.interpolate(points, shares, common.PRIME).tobytes()
        if not peers:
            if common.commitment(round, secret, owner) != expected:
                raise _wrong_shares(owner)
            yield False, common.self_seed(round, secret, owner)
            continue
        key = common.mask_key(round, secret, owner)
        if key.public != expected:
            raise _wrong_shares(owner)
        for peer, public in peers.items():
            agreed = key.agree(public)
            yield owner < peer, common.pair_seed(round, agreed, digest, owner, peer)


def packed_masks(round: Round, owners: Iterable[Owner]) -> bytes | ProtocolError:
    """Return the packed vector that cancels these clients' masks.

    An error is returned and not raised, since Dask would log a raised one.
    """
    try:
        masks = round.layout.zeros().masked(seeds(round, owners))
    except ProtocolError as error:
        return error
    return b"".join(part.data for part in masks.pack())


def _wrong_shares(owner: int) -> ProtocolError:
    problem = "the shares do not rebuild its secret, so no total was given"
    return ProtocolError(f"{client_name(owner)} or a neighbour", common.UNMASK, problem)
