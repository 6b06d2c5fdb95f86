"""The last step of the protocols with several servers: handing over a partial sum."""

from __future__ import annotations

from tff_secagg.protocols import wire
from tff_secagg.protocols.binding import MIXED, BoundServer
from tff_secagg.protocols.costs import PhaseCost
from tff_secagg.protocols.layout import Vector
from tff_secagg.protocols.round import Round
from tff_secagg.protocols.wire import HEADER, Message

RELEASE = "release"


def release_step(holders: int, packed: int, clients: int) -> PhaseCost:
    """Predict the requests to so many share holders, and their sums in reply."""
    request, reply = HEADER.size + wire.subset_size(clients), HEADER.size + packed
    return PhaseCost(RELEASE, between_servers=(holders * request, holders * reply))


class ShareHolder(BoundServer):
    """A server that releases its sum once, over exactly the clients that it holds."""

    def receive(self, message: Message) -> list[Message]:
        round = self.round
        if (message.sender, message.phase) != (round.protocol.coordinator, RELEASE):
            raise ValueError("no such message is expected")
        if set(wire.unpack_subset(message.body, round.clients)) != self.contributors:
            raise ValueError("it asks for a sum over another set of clients")
        if len(self.contributors) < round.min_clients:
            raise ValueError("it asks for a sum over fewer than min_clients")
        if len(self.digests) > 1:
            raise ValueError(MIXED)
        return [self.message(message.sender, RELEASE, self.sum)]


class Leader(BoundServer):
    """The holder of an additive share that asks for the others, and adds them."""

    def __init__(self, round: Round, name: str) -> None:
        super().__init__(round, name)
        self._released: list[Vector] = []

    def begin(self, phase: str) -> list[Message]:
        self.round.require_clients(len(self.contributors))
        self.require_one_broadcast()
        clients = wire.pack_subset(self.contributors, self.round.clients)
        return [self.message(h, RELEASE, clients) for h in self.round.servers[1:]]

    def receive(self, message: Message) -> list[Message]:
        if message.sender not in self.round.servers[1:]:
            raise ValueError("only a helper may release a sum")
        self._released.append(self.round.layout.unpack(message.body))
        return []

    def total(self) -> Vector:
        self.round.require_servers(1 + len(self._released), RELEASE)
        return sum(self._released, self.sum)
