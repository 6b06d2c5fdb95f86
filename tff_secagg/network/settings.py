"""The arguments that ``simulate`` and ``secure_sum`` share."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence, Sized

from tff_secagg.errors import InputError
from tff_secagg.network.channel import Hook
from tff_secagg.network.clock.links import Network, check_network
from tff_secagg.network.dropout import Dropout
from tff_secagg.protocols import Protocol
from tff_secagg.support import limits
from tff_secagg.support.checks import store, whole_number


@dataclasses.dataclass(frozen=True)
class RoundSettings:
    """How a round runs, checked. ``secure_sum`` describes each. It can be pickled."""

    protocol: Protocol
    min_clients: int
    dropout: Dropout | None = None
    hooks: Sequence[Hook] = ()
    transcript: bool = False
    network: Network | None = None

    def __post_init__(self) -> None:
        protocol, dropout, hooks = self.protocol, self.dropout, self.hooks
        if not isinstance(protocol, Protocol):
            raise InputError(
                f"protocol must be an object such as Additive(), not {protocol!r}."
            )
        servers = whole_number("protocol.servers", protocol.servers, 1, limits.SERVERS)
        whole_number("protocol.servers_needed", protocol.servers_needed, 1, servers)
        store(self, min_clients=whole_number("min_clients", self.min_clients, 0))
        if not isinstance(dropout, Dropout | None):
            raise InputError(
                "dropout must be a Dropout, such as Dropout(0.1, seed=0), not "
                f"{dropout!r}."
            )
        check_network(self.network)
        if not isinstance(hooks, Sequence) or not all(map(callable, hooks)):
            raise InputError("hooks must be a list of functions (message, forward).")


def count_clients(clients: Sized) -> int:
    """Return the size of a cohort, or raise InputError if it passes the limit."""
    try:
        count = len(clients)
    except OverflowError:
        count = limits.CLIENTS + 1
    if count > limits.CLIENTS:
        raise InputError(f"A round takes at most {limits.CLIENTS:,} clients.")
    return count
