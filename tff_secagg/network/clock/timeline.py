"""The simulated phases of a round, and their picture."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ACTIVITIES = {"download": "#56b4e9", "work": "#999999", "upload": "#0072b2"}
_SERVERS, _LATE = "#e69f00", "#d55e00"


@dataclasses.dataclass(frozen=True, eq=False)
class Phase:
    """One phase, in seconds from its own start.

    Attributes:
        name: Such as "upload".
        waited: How long the servers waited for clients.
        seconds: Its whole length, with the servers' own messages and work.
        clients: The positions of those that took part.
        ends: For each of them, when its download, its work and its upload ended.
        late: The positions of those that missed the deadline.
    """

    name: str
    waited: float
    seconds: float
    clients: NDArray[np.int32] = dataclasses.field(
        default_factory=lambda: np.zeros(0, np.int32)
    )
    ends: NDArray[np.float32] = dataclasses.field(
        default_factory=lambda: np.zeros((0, 3), np.float32)
    )
    late: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Timeline:
    """The phases of one or more stages, in order."""

    phases: tuple[Phase, ...]

    def by_phase(self) -> dict[str, float]:
        """Return the seconds of each phase, added up over the stages."""
        totals: dict[str, float] = {}
        for phase in self.phases:
            totals[phase.name] = totals.get(phase.name, 0.0) + phase.seconds
        return totals

    def plot(self) -> Figure:
        """Draw a row for each client, and one for the servers."""
        from matplotlib.collections import PolyCollection
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D
        from matplotlib.patches import Patch
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(9, 4.5), layout="constrained")
        top, axes = figure.subplots(2, sharex=True, height_ratios=[1, 12])
        total, start = sum(phase.seconds for phase in self.phases), 0.0
        for phase in self.phases:
            edges = start + np.pad(phase.ends.astype(np.float64), ((0, 0), (1, 0)))
            rows = phase.clients[:, None] + np.array([-0.4, -0.4, 0.4, 0.4])
            for at, colour in enumerate(_ACTIVITIES.values()):
                bars = np.stack([edges[:, [at, at + 1, at + 1, at]], rows], axis=-1)
                axes.add_collection(PolyCollection(list(bars), fc=colour, lw=0))
            due, end = start + phase.waited, start + phase.seconds
            if phase.late:
                marks = [due] * len(phase.late), phase.late
                axes.plot(*marks, "x", color=_LATE, clip_on=False, zorder=3)
            top.axvspan(due, end, color=_SERVERS, lw=0)
            for part in top, axes:
                part.axvline(end, color="black", lw=0.5)
            if phase.seconds > 0.008 * len(phase.name) * total:  # The name has room.
                top.text((start + end) / 2, 1.15, phase.name, ha="center", size=9)
            start = end
        last = max((int(p.clients.max(initial=0)) for p in self.phases), default=0)
        axes.set(xlim=(0, total or 1), ylim=(last + 0.6, -0.6))
        axes.set(xlabel="simulated seconds", ylabel="client")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        top.set_ylim(0, 1)
        top.set_yticks([0.5], ["servers"])
        colours = {**_ACTIVITIES, "servers' messages and work": _SERVERS}
        keys = [Patch(color=colour, label=name) for name, colour in colours.items()]
        late = Line2D([], [], color=_LATE, marker="x", ls="", label="late")
        figure.legend(
            handles=[*keys, late], loc="outside lower center", ncols=5, frameon=False
        )
        return figure
