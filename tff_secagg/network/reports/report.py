"""What happened in one round."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from tff_secagg.crypto.arrays import Array
from tff_secagg.errors import InputError
from tff_secagg.network.clock.timeline import Timeline
from tff_secagg.network.reports.traffic import Traffic
from tff_secagg.network.reports.transcript import Transcript
from tff_secagg.protocols import Protocol, ProtocolError
from tff_secagg.support.checks import store
from tff_secagg.support.text_tables import html_table, text_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Absence = Literal["dropped", "late", "rejected", "lost", "aborted"]

# Reports of a long run share one int object for each position, to save memory.
_shared_position = functools.cache(int)


def _union(groups: Iterable[Iterable[int]]) -> tuple[int, ...]:
    return tuple(sorted({client for group in groups for client in group}))


def _listed(clients: Sequence[int], ids: Sequence[Hashable]) -> str:
    """Show some clients by their ids, or else by their positions."""
    where, named = "at ", list[Hashable](clients[:5])
    if ids and ids != range(len(ids)):
        where, named = "", [ids[position] for position in clients[:5]]
    shown = ", ".join(map(str, named))
    if len(clients) > 5:
        shown += ", ..."
    return f"{len(clients):,} ({where}{shown})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Who counted in a round, what was sent and seen, and how long it took.

    ``secure_sum`` returns one, and ``simulate`` puts one for each call in
    ``run.rounds``. It prints as a table, in Jupyter too.

    Attributes:
        contributors: The positions of the clients in the sum.
        traffic: The bytes that each party sent and received.
        transcript: Every message that arrived, or None unless it was asked for.
        timings: Seconds for each step. Work done in parallel is added up.
        protocol: The protocol that ran.
        plain_aggregations: What ``simulate`` aggregated in the clear.
        refused: A ``ProtocolError`` for each message that a party refused.
        total: The sum, from ``secure_sum`` only.
        rejected: The positions of the clients whose upload a protocol that verifies
            turned away, as out of bounds, forged or malformed.
        attackers: The positions of the clients that cheated in their upload.
        late: The positions of the clients that missed a ``Network``'s deadline. One
            that did so after its upload is still a contributor.
        absent: By position, why each other client is not in the sum: "dropped", "late",
            "rejected", "lost" if a message that it needed was lost or refused, or
            "aborted" if the round ended before the uploads.
        timeline: The simulated phases, or None without a ``Network``.
        paths: How ``simulate`` ran the clients, and why any missed a fast path. Each
            sentence has the number of clients, in the stage where it held for most.
        ids: The id of the client at each position, from ``run.cohort`` or
            ``run_experiment``. Without those it is the position. It is empty for
            ``secure_sum``, and where ε rests on a secret cohort.

    Example:
        >>> import tff_secagg as sa
        >>> vectors = [[1, 2], [3, 4], [5, 6]]
        >>> report = sa.secure_sum(vectors, max_input=6)
        >>> report.contributors, report.protocol
        ((0, 1, 2), Additive(servers=2))
    """

    contributors: tuple[int, ...]
    traffic: Traffic
    transcript: Transcript | None
    timings: Mapping[str, float]
    protocol: Protocol
    plain_aggregations: tuple[str, ...] = ()
    refused: tuple[ProtocolError, ...] = ()
    total: Array | None = None
    rejected: tuple[int, ...] = ()
    attackers: tuple[int, ...] = ()
    late: tuple[int, ...] = ()
    absent: Mapping[int, Absence] = dataclasses.field(default_factory=dict)
    timeline: Timeline | None = None
    paths: Mapping[str, int] = dataclasses.field(default_factory=dict)
    ids: Sequence[Hashable] = ()

    def __post_init__(self) -> None:
        store(self, contributors=tuple(map(_shared_position, self.contributors)))

    @property
    def simulated_by_phase(self) -> dict[str, float]:
        """The simulated seconds of each phase. It is empty without a ``Network``."""
        if self.timeline is None:
            return {}
        return self.timeline.by_phase()

    @property
    def simulated_seconds(self) -> float | None:
        """How long the round took on the ``Network``, or None without one."""
        if self.timeline is None:
            return None
        return sum(self.simulated_by_phase.values(), 0.0)

    def plot_timeline(self) -> Figure:
        """Draw when each client downloaded, worked and uploaded, and who was late.

        Returns:
            A matplotlib figure.

        Raises:
            InputError: The round had no ``Network``.

        Example:
            >>> import tff_secagg as sa
            >>> from tff_secagg.network import Network
            >>> network = Network(uplink=100, compute=[1, 2, 3])
            >>> report = sa.secure_sum([[1], [2], [3]], max_input=3, network=network)
            >>> figure = report.plot_timeline()
        """
        if self.timeline is None:
            raise InputError("This round has no timeline. Run it with a network.")
        return self.timeline.plot()

    @classmethod
    def _combine(cls, reports: Sequence[Report]) -> Report:
        """Join the stages of one call. The contributors are the last stage's."""
        steps = {step: None for report in reports for step in report.timings}
        transcripts = [r.transcript for r in reports if r.transcript is not None]
        timelines = [r.timeline for r in reports if r.timeline is not None]
        phases = tuple(phase for timeline in timelines for phase in timeline.phases)
        return dataclasses.replace(
            reports[-1],
            traffic=Traffic._combine([report.traffic for report in reports]),
            transcript=Transcript._combine(transcripts) if transcripts else None,
            timings={s: sum(r.timings.get(s, 0.0) for r in reports) for s in steps},
            plain_aggregations=tuple(n for r in reports for n in r.plain_aggregations),
            refused=tuple(error for report in reports for error in report.refused),
            rejected=_union(report.rejected for report in reports),
            attackers=_union(report.attackers for report in reports),
            late=_union(report.late for report in reports),
            absent=dict(sorted(item for r in reports for item in r.absent.items())),
            timeline=Timeline(phases) if timelines else None,
            paths=dict(sorted(item for r in reports for item in r.paths.items())),
        )

    def _table(self) -> tuple[Sequence[str], list[tuple[str, str]]]:
        traffic = self.traffic
        groups = {
            "attackers": self.attackers,
            "rejected": self.rejected,
            "late": self.late,
        }
        rows = [
            (
                "contributors",
                f"{len(self.contributors):,} of {len(traffic.uploaded):,}",
            ),
            *(
                (name, _listed(group, self.ids))
                for name, group in groups.items()
                if group
            ),
            ("largest upload", f"{max(traffic.uploaded, default=0):,} bytes"),
            ("largest download", f"{max(traffic.downloaded, default=0):,} bytes"),
            ("all traffic", f"{traffic.total:,} bytes"),
            *((f"{step} time", f"{s:.3f} s") for step, s in self.timings.items()),
            *(("plain aggregation", name) for name in self.plain_aggregations),
        ]
        if self.timeline:
            times = {"time": self.simulated_seconds, **self.simulated_by_phase}
            rows += [(f"simulated {name}", f"{s:,.3f} s") for name, s in times.items()]
        if self.total is not None:
            shown = np.array2string(self.total, threshold=8, edgeitems=2)
            rows.insert(0, ("total", " ".join(shown.split())))
        if self.refused:
            rows.append(("refusals", f"{len(self.refused)}, first {self.refused[0]}"))
        return ("protocol", repr(self.protocol)), rows

    def __repr__(self) -> str:
        return text_table(*self._table())

    def _repr_html_(self) -> str:
        return html_table(*self._table())
