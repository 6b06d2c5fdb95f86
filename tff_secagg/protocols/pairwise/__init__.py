"""One server and pairwise masks (Bonawitz et al. 2017; Bell et al. 2020).

Each pair of neighbouring clients agrees on a secret mask, which one adds to its input
and the other subtracts. The server sees only masked inputs, and the masks cancel in
their sum.

A client that drops out leaves its neighbours' masks uncancelled. So every client first
Shamir-shares its *mask key* among its neighbours, from whom the server can rebuild it.
But the server could then unmask a client that was merely slow. So every client also
adds a *self mask*, and shares that secret too. For each client the neighbours reveal
one of the two secrets, never both: the mask key if it dropped out, and the self mask's
if it uploaded.

`client` and `server` hold the phases, `graph` sizes the neighbourhoods, and `unmasking`
removes the masks that are left.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from tff_secagg.errors import InputError
from tff_secagg.protocols import wire
from tff_secagg.protocols.base import Protocol
from tff_secagg.protocols.costs import Cost, PhaseCost, Work
from tff_secagg.protocols.pairwise import common
from tff_secagg.protocols.pairwise.client import PairwiseClient
from tff_secagg.protocols.pairwise.graph import Neighbourhood, part_of, size_graph
from tff_secagg.protocols.pairwise.server import PairwiseServer
from tff_secagg.protocols.parties import Client, Server
from tff_secagg.protocols.round import Round
from tff_secagg.protocols.segment import Segment
from tff_secagg.support import limits
from tff_secagg.support.checks import flag, fraction, store, whole_number


@dataclasses.dataclass(frozen=True, repr=False)
class Pairwise(Protocol):
    """Mask inputs in pairs of clients, so that a single server learns only the sum.

    The graph of pairs is sized for each cohort from ``corrupt`` and ``dropout``.
    Giving ``neighbours`` or ``threshold`` replaces that sizing, and its promises.

    Args:
        corrupt: The fraction of clients that may side with the server.
        dropout: The fraction of clients that may vanish. See ``Dropout.tolerance``.
        neighbours: The peers of each client: an even number, or all other clients.
            Without ``threshold``, a majority of them unmasks.
        threshold: The shares that rebuild a client's secret, at least 2. Without
            ``neighbours``, the graph is complete.
        lying_server: Size the graph so that lies about who dropped cannot win both
            secrets of one client.

    Raises:
        InputError: An argument is out of range, or no graph can satisfy them all.

    Example:
        >>> import tff_secagg as sa
        >>> vectors = [[1, 2], [3, 4], [5, 6]]
        >>> protocol = sa.Pairwise(corrupt=0.1, dropout=0.2)
        >>> sa.secure_sum(vectors, max_input=6, protocol=protocol).total
        array([ 9, 12])
    """

    corrupt: float = 0.05
    dropout: float = 0.1
    _: dataclasses.KW_ONLY
    neighbours: int | None = None
    threshold: int | None = None
    lying_server: bool = False

    setup_phases = (common.ADVERTISE, common.SHARE, common.DELIVER)
    closing_phases = (common.UNMASK,)
    _binds_broadcast = True

    def __post_init__(self) -> None:
        corrupt = fraction("corrupt", self.corrupt)
        dropout = fraction("dropout", self.dropout)
        lying = flag("lying_server", self.lying_server)
        store(self, corrupt=corrupt, dropout=dropout, lying_server=lying)
        rule, lost = "corrupt + dropout", corrupt + dropout
        if lying:
            rule, lost = "corrupt + 2·dropout", corrupt + 2 * dropout
        if lost >= 1:
            raise InputError(
                f"Pairwise needs {rule} below 1, but corrupt={corrupt} and "
                f"dropout={dropout}."
            )
        most = None
        if self.neighbours is not None:
            neighbours = whole_number("neighbours", self.neighbours, 1)
            store(self, neighbours=neighbours)
            most = neighbours + 1
        if self.threshold is not None:
            store(self, threshold=whole_number("threshold", self.threshold, 2, most))
        if self.lying_server and (self.neighbours or self.threshold):
            raise InputError(
                "lying_server works by sizing neighbours and threshold, so give "
                "either it or them."
            )

    def neighbourhood(self, clients: int) -> Neighbourhood:
        """Size the graph for a cohort.

        Args:
            clients: The size of the cohort, at most 10,000,000.

        Returns:
            The ``neighbours`` of each client and the ``threshold``.

        Raises:
            InputError: The settings do not suit a cohort of this size.
        """
        clients = whole_number("clients", clients, 0, limits.CLIENTS)
        if self.neighbours is None and self.threshold is None:
            return size_graph(clients, self.corrupt, self.dropout, self.lying_server)
        neighbours = max(min(self.neighbours or clients, clients - 1), 0)
        if neighbours % 2 and neighbours < clients - 1:
            raise InputError(
                f"neighbours must be even, half on each side of a ring, or reach all "
                f"the other {clients - 1} clients; it is {neighbours}."
            )
        threshold = self.threshold or (neighbours + 1) // 2 + 1
        if threshold > neighbours + 1:
            raise InputError(
                f"threshold is {threshold}, but there are only {clients} clients."
            )
        return Neighbourhood(neighbours, threshold)

    def client(self, round: Round, name: str) -> Client:
        return PairwiseClient(round, name, self.neighbourhood(len(round.clients)))

    def server(self, round: Round, name: str) -> Server:
        return PairwiseServer(round, name, self.neighbourhood(len(round.clients)))

    def sum_may_be_known(self, round: Round, contributors: int, replies: int) -> bool:
        # A self mask comes off only with `threshold` shares. Each reply to the unmask
        # request holds at most one of them, and so does each corrupt client.
        clients = len(round.clients)
        shares = replies + math.floor(part_of(self.corrupt, clients))
        return replies > 0 and shares >= self.neighbourhood(clients).threshold

    def cost(self, packed: int, clients: int) -> Cost:
        sizes = self.neighbourhood(clients)
        peers, header = sizes.neighbours, wire.HEADER.size
        sealed = header + peers * common.SEALED_BYTES
        unmask = header + (peers + sizes.own_share) * common.SECRET_BYTES
        roster = header + (peers + 1) * common.ROSTER_ENTRY.size
        return Cost.of(
            PhaseCost(common.ADVERTISE, header, header + common.PUBLIC_KEYS.size),
            PhaseCost(common.SHARE, roster, common.COMMITMENT_BYTES + sealed),
            PhaseCost(common.DELIVER, wire.subset_size(peers) + sealed),
            PhaseCost(wire.UPLOAD, upload=header + packed),
            PhaseCost(common.UNMASK, header, unmask),
            neighbours=peers,
            threshold=sizes.threshold,
        )

    def work(
        self, phase: str, segments: Sequence[Segment], clients: int, uploads: int
    ) -> tuple[Work, Work]:
        peers = self.neighbourhood(clients).neighbours
        packed = self._packed_bytes(segments, clients)
        # The expected number of pairs of which only one uploaded. Each leaves a mask.
        broken = peers * (clients - uploads) * uploads // max(clients - 1, 1)
        return {
            common.ADVERTISE: (Work(agreements=2), Work(agreements=2 * clients)),
            common.SHARE: (Work(agreements=2 * peers), Work()),
            wire.UPLOAD: (Work((peers + 1) * packed), Work(uploads * packed)),
            common.UNMASK: (Work(), Work((uploads + broken) * packed, broken)),
        }.get(phase, (Work(), Work()))

    def __repr__(self) -> str:
        if self.neighbours or self.threshold:
            return f"Pairwise(neighbours={self.neighbours}, threshold={self.threshold})"
        lying = ", lying_server=True" if self.lying_server else ""
        return f"Pairwise(corrupt={self.corrupt:g}, dropout={self.dropout:g}{lying})"
