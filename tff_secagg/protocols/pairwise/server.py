"""The Pairwise server: relays keys and shares, then removes the masks that remain."""

from __future__ import annotations

import functools
from collections import Counter

import numpy as np

from tff_secagg.crypto import keys
from tff_secagg.crypto.prg import new_seed
from tff_secagg.errors import RoundAborted
from tff_secagg.protocols import wire
from tff_secagg.protocols.binding import BoundServer
from tff_secagg.protocols.layout import Vector
from tff_secagg.protocols.pairwise import common, unmasking
from tff_secagg.protocols.pairwise.common import (
    ADVERTISE,
    COMMITMENT_BYTES,
    DELIVER,
    SEALED_BYTES,
    SECRET_BYTES,
    SHARE,
    UNMASK,
)
from tff_secagg.protocols.pairwise.graph import ClientRing, Neighbourhood
from tff_secagg.protocols.parties import Server, in_groups
from tff_secagg.protocols.round import Round
from tff_secagg.protocols.wire import UPLOAD, Message, ProtocolError, client_name

_MOST_TASKS = 16  # For unmasking. Each task sends a whole vector back.


class PairwiseServer(BoundServer):
    """Opens each phase with a request to every client that is still there."""

    def __init__(self, round: Round, name: str, sizes: Neighbourhood) -> None:
        super().__init__(round, name)
        self._sizes = sizes
        self._graph = ClientRing(round.clients, sizes.neighbours)
        self._probe = keys.KeyPair(new_seed())  # Agreeing with it tests a public key.
        self._phase: str | None = None
        self._asked: set[str] = set()
        self._public_keys: dict[int, tuple[bytes, bytes]] = {}
        self._keys_in_use: set[bytes] = set()
        self._rosters: dict[int, list[int]] = {}  # A share's point is its place here.
        self._commitments: dict[int, bytes] = {}  # Of all who shared their secrets.
        self._sealed: dict[int, dict[int, memoryview]] = {}  # By recipient, sender.
        self._revealed: dict[int, dict[int, memoryview]] = {}  # By owner, holder.

    def fork(self) -> Server:
        return BoundServer(self.round, self.name)  # Uploads need no set-up state.

    def begin(self, phase: str) -> list[Message]:
        bodies = {
            ADVERTISE: self._invitations,
            SHARE: self._neighbours_keys,
            DELIVER: self._deliveries,
            UNMASK: self._unmask_requests,
        }[phase]()
        messages = [self.message(client_name(c), phase, *b) for c, b in bodies.items()]
        self._phase, self._asked = phase, {message.recipient for message in messages}
        return messages

    def receive(self, message: Message) -> list[Message]:
        asked = message.phase == self._phase and message.sender in self._asked
        if not asked or message.phase == DELIVER:
            raise ValueError("nobody asked for it")
        take = {
            ADVERTISE: self._take_keys,
            SHARE: self._take_sealed_shares,
            UNMASK: self._take_revealed_shares,
        }[message.phase]
        take(wire.address(message.sender), message.body)
        return []

    def _invitations(self) -> dict[int, list[bytes]]:
        return {client: [] for client in self.round.clients}

    def _take_keys(self, client: int, body: memoryview) -> None:
        """Refuse a bad key, which would make all its owner's neighbours stop."""
        wire.expect_size(body, common.PUBLIC_KEYS.size)
        first, second = common.PUBLIC_KEYS.unpack(body)
        if first == second or self._keys_in_use & {first, second}:
            raise ValueError("it repeats a public key")
        try:
            self._probe.agree(first)
            self._probe.agree(second)
        except ValueError:
            raise ValueError("it has a low-order key") from None
        self._keys_in_use |= {first, second}
        self._public_keys[client] = first, second

    def _neighbours_keys(self) -> dict[int, list[bytes]]:
        self._require_enough(len(self._public_keys), ADVERTISE)
        entries = {
            client: common.ROSTER_ENTRY.pack(client, *pair)
            for client, pair in self._public_keys.items()
        }
        for client in entries:
            around = self._graph.around(client)
            self._rosters[client] = [peer for peer in around if peer in entries]
        return {c: [entries[p] for p in roster] for c, roster in self._rosters.items()}

    def _others(self, client: int) -> list[int]:
        return [peer for peer in self._rosters[client] if peer != client]

    def _take_sealed_shares(self, client: int, body: memoryview) -> None:
        peers = self._others(client)
        wire.expect_size(body, COMMITMENT_BYTES + len(peers) * SEALED_BYTES)
        self._commitments[client] = bytes(body[:COMMITMENT_BYTES])
        for index, peer in enumerate(peers):
            start = COMMITMENT_BYTES + index * SEALED_BYTES
            sealed = body[start : start + SEALED_BYTES]
            self._sealed.setdefault(peer, {})[client] = sealed

    def _deliveries(self) -> dict[int, list[bytes]]:
        self._require_enough(len(self._commitments), SHARE)
        sealed, self._sealed = self._sealed, {}
        bodies = {}
        for client in self._commitments:
            inbox = sealed.get(client, {})
            senders = wire.pack_subset(inbox, self._others(client))
            bodies[client] = [senders, b"".join(inbox[p] for p in sorted(inbox))]
        return bodies

    def _held_by(self, client: int) -> list[int]:
        """Return the clients of whose secrets this one holds shares."""
        peers = self._rosters[client]
        if not self._sizes.own_share:
            peers = self._others(client)
        return [peer for peer in peers if peer in self._commitments]

    def _unmask_requests(self) -> dict[int, list[bytes]]:
        alive = self.contributors
        self._require_enough(len(alive), UPLOAD)
        self.require_one_broadcast()
        if not self._graph.connects(alive):
            raise RoundAborted(
                f"The {len(alive)} clients that finished the upload phase are no "
                "longer connected, so unmasking would reveal the sum of each piece. "
                "Give Pairwise more neighbours."
            )
        holders = Counter(owner for client in alive for owner in self._held_by(client))
        for owner in sorted(alive | holders.keys()):
            self._require_shares(owner, holders[owner], UPLOAD)
        return {
            client: [
                common.POSITION.pack(peer)
                for peer in self._held_by(client)
                if peer not in alive
            ]
            for client in sorted(alive)
        }

    def _take_revealed_shares(self, client: int, body: memoryview) -> None:
        owners = self._held_by(client)
        wire.expect_size(body, len(owners) * SECRET_BYTES)
        if np.frombuffer(body, "<u4").max(initial=0) >= common.PRIME:
            raise ValueError("it has a share outside the field")
        for index, owner in enumerate(owners):
            share = body[index * SECRET_BYTES : (index + 1) * SECRET_BYTES]
            self._revealed.setdefault(owner, {})[client] = share

    def total(self) -> Vector:
        if self._spread is None:
            return self.sum.masked(unmasking.seeds(self.round, self._owners()))
        task = functools.partial(unmasking.packed_masks, self.round)
        total = self.sum
        for answer in self._spread(task, in_groups(self._owners(), _MOST_TASKS)):
            if isinstance(answer, ProtocolError):
                raise answer
            total += self.round.layout.unpack(memoryview(answer))
        return total

    def _owners(self) -> list[unmasking.Owner]:
        """Return the clients whose masks are still in the sum."""
        owners = []
        for owner, commitment in self._commitments.items():
            if owner in self.contributors:
                owners.append(self._owner(owner, commitment, {}))
            elif peers := self.contributors.intersection(self._rosters[owner]):
                public = {peer: self._mask_key(peer) for peer in peers}
                owners.append(self._owner(owner, self._mask_key(owner), public))
        return owners

    def _mask_key(self, client: int) -> bytes:
        _, public = self._public_keys[client]
        return public

    def _owner(
        self, owner: int, expected: bytes, peers: dict[int, bytes]
    ) -> unmasking.Owner:
        revealed, roster = self._revealed.get(owner, {}), self._rosters[owner]
        self._require_shares(owner, len(revealed), UNMASK)
        points = [place + 1 for place, peer in enumerate(roster) if peer in revealed]
        del points[self._sizes.threshold :]
        shares = b"".join(revealed[roster[point - 1]] for point in points)
        return unmasking.Owner(
            owner, points, shares, expected, peers, min(self.digests)
        )

    def _require_enough(self, alive: int, phase: str) -> None:
        self.round.require_clients(alive, phase)
        invited, sizes = len(self.round.clients), self._sizes
        needed = sizes.threshold
        if sizes.max_dropouts is not None:
            needed = max(needed, invited - sizes.max_dropouts)
        if alive < needed:
            raise RoundAborted(
                f"Only {alive} of {invited} clients finished the {phase} phase, and "
                f"{self.round.protocol!r} needs {needed}. Size "
                "Pairwise for more dropouts, or lower the dropout rate."
            )

    def _require_shares(self, owner: int, count: int, phase: str) -> None:
        if count < self._sizes.threshold:
            raise RoundAborted(
                f"Only {count} of the {self._sizes.neighbours + self._sizes.own_share} "
                f"clients that hold shares for client {owner} finished the {phase} "
                f"phase, and the threshold is {self._sizes.threshold}. "
                "Size Pairwise for more dropouts, or lower the dropout rate."
            )
