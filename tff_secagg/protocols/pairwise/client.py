"""A Pairwise client. It checks all that the server tells it before it acts."""

from __future__ import annotations

import bisect

from tff_secagg.crypto import keys, shamir
from tff_secagg.crypto.prg import new_seed
from tff_secagg.crypto.ring import Ring
from tff_secagg.protocols import wire
from tff_secagg.protocols.binding import BoundClient
from tff_secagg.protocols.layout import Vector
from tff_secagg.protocols.pairwise import common
from tff_secagg.protocols.pairwise.common import (
    ADVERTISE,
    DELIVER,
    SEALED_BYTES,
    SECRET_BYTES,
    SHARE,
    UNMASK,
)
from tff_secagg.protocols.pairwise.graph import Neighbourhood
from tff_secagg.protocols.round import Round
from tff_secagg.protocols.wire import UPLOAD, Message, ProtocolError, client_name

_NEXT = {ADVERTISE: SHARE, SHARE: DELIVER, DELIVER: UPLOAD, UNMASK: None}


class PairwiseClient(BoundClient):
    """Takes each step once and in order, and stops for good at a failed check."""

    def __init__(self, round: Round, name: str, sizes: Neighbourhood) -> None:
        super().__init__(round, name)
        self._sizes = sizes
        self._position = wire.address(name)
        self._expected: str | None = ADVERTISE
        self._secrets = Ring(common.PRIME).random(2 * common.SECRET_ELEMENTS)
        self._key_pairs: tuple[keys.KeyPair, ...] = ()  # For shares, and for masks.
        self._roster: list[int] = []  # This client and its neighbours, in order.
        self._cipher_keys: dict[int, bytes] = {}
        self._pair_secrets: dict[int, bytes] = {}
        # For each client, a share of its mask-key secret, then one of its self mask's.
        self._shares: dict[int, bytes] = {}

    def receive(self, message: Message) -> list[Message]:
        phase, server = message.phase, self.round.protocol.coordinator
        if message.sender != server or phase != self._expected or phase == UPLOAD:
            raise ValueError("it is out of order")
        self._expected = None
        step = {
            ADVERTISE: self._advertise,
            SHARE: self._share,
            DELIVER: self._take_shares,
            UNMASK: self._unmask,
        }[phase]
        reply = step(message.body)
        self._expected = _NEXT[phase]
        if reply is None:
            return []
        return [self.message(server, phase, *reply)]

    def _advertise(self, body: memoryview) -> list[bytes] | None:
        wire.expect_size(body, 0)
        secret = self._secrets.tobytes()[:SECRET_BYTES]
        mask_key = common.mask_key(self.round, secret, self._position)
        self._key_pairs = keys.KeyPair(new_seed()), mask_key
        return [pair.public for pair in self._key_pairs]

    def _share(self, body: memoryview) -> list[bytes] | None:
        round, me = self.round, self._position
        roster = self._checked_roster(body)
        self._roster = list(roster)
        self._agree_keys(roster)
        rows = shamir.split(
            self._secrets, len(roster), self._sizes.threshold, common.PRIME
        )
        shares = {peer: row.tobytes() for peer, row in zip(roster, rows, strict=True)}
        self._shares[me] = shares.pop(me)
        sealed = [
            keys.encrypt(
                self._cipher_keys[peer],
                share,
                round.context("shares", self.name, client_name(peer)),
            )
            for peer, share in shares.items()
        ]
        return [common.commitment(round, self._self_secret, me), b"".join(sealed)]

    def _agree_keys(self, roster: dict[int, tuple[bytes, bytes]]) -> None:
        round, me = self.round, self._position
        cipher_key, mask_key = self._key_pairs
        self._key_pairs = ()
        agreed = {}
        for peer, (first, second) in roster.items():
            try:
                if peer != me:
                    agreed[peer] = cipher_key.agree(first), mask_key.agree(second)
            except ValueError:
                raise ValueError(f"client {peer} has a low-order key") from None
        for peer, (for_shares, for_masks) in agreed.items():
            low, high = sorted((me, peer))
            # Includes all four public keys, so that decryption fails if the server
            # showed the two clients different ones.
            secret = b"".join((for_shares, *roster[low], *roster[high]))
            names = client_name(low), client_name(high)
            self._cipher_keys[peer] = round.derive(secret, "shares", *names)
            self._pair_secrets[peer] = for_masks

    def _checked_roster(self, body: memoryview) -> dict[int, tuple[bytes, bytes]]:
        count, extra = divmod(len(body), common.ROSTER_ENTRY.size)
        if extra or count > self._sizes.neighbours + 1:
            raise ValueError("its list of neighbours has the wrong size")
        entries = list(common.ROSTER_ENTRY.iter_unpack(body))
        roster = {peer: (first, second) for peer, first, second in entries}
        if sorted(roster) != [entry[0] for entry in entries]:
            raise ValueError("its neighbours are repeated or out of order")
        invited = self.round.clients
        for peer in roster:
            if invited[bisect.bisect_right(invited, peer) - 1] != peer:
                raise ValueError(f"client {peer} was not invited")
        if roster.get(self._position) != tuple(p.public for p in self._key_pairs):
            raise ValueError("it lacks this client's own keys")
        if len({key for pair in roster.values() for key in pair}) != 2 * count:
            raise ValueError("a public key appears twice")
        self._require_alive(count)
        return roster

    def _take_shares(self, body: memoryview) -> list[bytes] | None:
        others = [peer for peer in self._roster if peer != self._position]
        start = wire.subset_size(len(others))
        senders = wire.unpack_subset(body[:start], others)
        wire.expect_size(body, start + len(senders) * SEALED_BYTES)
        self._require_alive(len(senders) + 1)
        for index, peer in enumerate(senders):
            sealed = bytes(body[start + index * SEALED_BYTES :][:SEALED_BYTES])
            route = self.round.context("shares", client_name(peer), self.name)
            try:
                shares = keys.decrypt(self._cipher_keys[peer], sealed, route)
            except ValueError:
                raise ValueError(f"client {peer}'s share has a bad tag") from None
            self._shares[peer] = shares
        self._pair_secrets = {peer: self._pair_secrets[peer] for peer in senders}
        self._cipher_keys = {}
        return None

    def upload(self, vector: Vector) -> list[Message]:
        if self._expected != UPLOAD:
            raise ProtocolError(
                self.name, UPLOAD, "it has no unused masks to upload with"
            )
        self._expected = UNMASK
        round, me = self.round, self._position
        seeds = [(True, common.self_seed(round, self._self_secret, me))]
        for peer, agreed in self._pair_secrets.items():
            seed = common.pair_seed(round, agreed, self.digest, me, peer)
            seeds.append((me < peer, seed))
        self._pair_secrets = {}
        return [self.message(round.protocol.coordinator, UPLOAD, vector.masked(seeds))]

    def _unmask(self, body: memoryview) -> list[bytes] | None:
        """Reveal a share of one of each neighbour's two secrets, never both."""
        count, extra = divmod(len(body), common.POSITION.size)
        if extra or count > len(self._shares):
            raise ValueError("its list of dropped clients has the wrong size")
        dropped = {peer for (peer,) in common.POSITION.iter_unpack(body)}
        if self._position in dropped:
            raise ValueError("it lists this live client as dropped")
        if len(dropped) != count or not dropped <= self._shares.keys():
            raise ValueError("it lists a client twice, or one that is no neighbour")
        self._require_alive(len(self._shares) - count)
        return [
            shares[:SECRET_BYTES] if peer in dropped else shares[SECRET_BYTES:]
            for peer, shares in sorted(self._shares.items())
            if peer != self._position or self._sizes.own_share
        ]

    @property
    def _self_secret(self) -> bytes:
        return self._secrets.tobytes()[SECRET_BYTES:]

    def _require_alive(self, alive: int) -> None:
        """Refuse to go on with too few live clients, this one included."""
        needed = self._sizes.threshold
        if not self._sizes.own_share:
            needed += 1  # This client is alive, but its share does not count.
        if self._sizes.neighbours >= len(self.round.clients) - 1:
            needed = max(needed, self.round.min_clients)  # It sees the whole cohort.
        if alive < needed:
            raise ValueError(
                f"it leaves {alive} live clients where {needed} are needed"
            )
