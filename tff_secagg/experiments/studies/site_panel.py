"""Draws each site's last score beside its baselines, in one wide panel."""

from __future__ import annotations

import functools
import textwrap
from collections import Counter

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from tff_secagg.experiments.studies import scores, style
from tff_secagg.experiments.studies.baselines import marks_of
from tff_secagg.experiments.studies.curves import Curve, Groups, last_values, spread_of
from tff_secagg.experiments.studies.panels import title_of

_SCORES = "accuracy", "mae"  # The first that some site has is drawn.
_LONGEST_NAME = 32  # Of one that stands upright.
_MOST_LINES = 6  # Of one that lies across.
_INCHES_FOR_A_SITE = 0.125
_INCHES_FOR_A_CHARACTER = 0.075
_INCHES_FOR_A_LINE = 0.14
_MARGIN_INCHES = 0.8
_PLOT_INCHES = 3.1


class SitePanel:
    """The scores by site that some runs have.

    Attributes:
        sites: Their names, in the order of the columns. There may be none.
    """

    def __init__(self, filled: list[str]) -> None:
        by_score = {name: scores.sites_of(f"test_{name}", filled) for name in _SCORES}
        self._score = next((name for name in _SCORES if by_score[name]), _SCORES[0])
        self.sites = by_score[self._score]
        self._names = [style.visible(site).replace("\n", r"\n") for site in self.sites]
        self._baselines = [
            baseline
            for baseline in scores.baselines_of(self._score)
            if scores.sites_of(baseline.column, filled)
        ]

    def least_width(self) -> float:
        """Return the inches that the names need if they stand upright."""
        return _MARGIN_INCHES + _INCHES_FOR_A_SITE * len(self.sites)

    def height(self, width: float) -> float:
        """Return the inches that the panel takes in a figure of this width."""
        if across := self._names_across(width):
            lines = max(name.count("\n") for name in across)
            return _PLOT_INCHES + _INCHES_FOR_A_LINE * lines
        longest = max(map(len, _upright_names(self._names)))
        return _PLOT_INCHES + _INCHES_FOR_A_CHARACTER * longest

    def _names_across(self, width: float) -> list[str] | None:
        """Return the names wrapped to lie side by side, or None if they cannot."""
        room = int(self._inches_for_each(width) / _INCHES_FOR_A_CHARACTER) - 1
        wrapped = [
            textwrap.wrap(name, max(room, 1), break_long_words=False)
            for name in self._names
        ]
        too_wide = any(len(line) > room for lines in wrapped for line in lines)
        if too_wide or max(map(len, wrapped)) > min(_MOST_LINES, room // 3 + 1):
            return None
        return ["\n".join(lines) for lines in wrapped]

    def _inches_for_each(self, width: float) -> float:
        return (width - _MARGIN_INCHES) / len(self.sites)

    def draw(self, axes: Axes, groups: Groups, width: float) -> None:
        """Draw the panel in a figure of this width."""
        points = 72 * self._inches_for_each(width)  # The room for one site's marks.
        size = float(np.clip(0.7 * points / len(groups), 3, 7))
        colours = style.colours(len(groups))
        dodges = style.dodges(len(groups), 3 * size / points)
        key = {"federated": Line2D([], [], marker="o", ls="", color=style.GREY)}
        for baseline in self._baselines:
            summarise = functools.partial(self._by_site, column=baseline.column)
            for curve, group in marks_of(groups, summarise):
                colour, dodge = style.GREY, 0.0
                if group is not None:
                    colour, dodge = colours[group], dodges[group]
                marks = _marks(baseline.marker, colour, size)
                marks.set_data(curve.x + dodge, curve.mean)
                axes.add_line(marks)
            key[baseline.label] = _marks(baseline.marker, style.GREY, 5)
        for group, histories in enumerate(groups.values()):
            if own := self._by_site(histories, f"test_{self._score}"):
                xs, colour = own.x + dodges[group], colours[group]
                axes.vlines(xs, own.low, own.high, color=colour, linewidth=1, alpha=0.6)
                axes.plot(xs, own.mean, "o", color=colour, markersize=size, mew=0)
        self._label(axes, key, width)

    def _by_site(self, histories: list[pd.DataFrame], column: str) -> Curve | None:
        columns = [f"{column}@{site}" for site in self.sites]
        places = np.arange(len(columns), dtype=np.float64)
        return spread_of(places, last_values(histories, columns))

    def _label(self, axes: Axes, key: dict[str, Line2D], width: float) -> None:
        count = len(self.sites)
        axes.set_title(f"{title_of(self._score)} by site, last round", loc="left")
        axes.set_xlim(-0.5, count - 0.5)
        across = self._names_across(width)
        names = across or _upright_names(self._names)
        axes.set_xticks(range(count), names, parse_math=False)
        axes.tick_params("x", labelsize="small", length=0)
        if not across:
            axes.tick_params("x", labelrotation=90)
        if count > 50:
            axes.tick_params("x", labelsize="x-small")
        style.tidy(axes)
        axes.grid(False, axis="x")
        for site in range(1, count, 2):  # Stripes keep each site's marks together.
            axes.axvspan(site - 0.5, site + 0.5, color="0.95", linewidth=0, zorder=0)
        if self._baselines:
            axes.legend(
                list(key.values()),
                list(key),
                loc="lower right",
                bbox_to_anchor=(1, 1),
                ncols=len(key) if width > 8 else 2,
                fontsize="small",
                frameon=False,
                borderaxespad=0,
                columnspacing=1,
                handletextpad=0.2,
            )


def _marks(marker: str, colour: str, size: float) -> Line2D:
    """Return hollow marks, large enough to show around a score that equals them."""
    size *= 2.6 if marker == "_" else 1.5
    return Line2D([], [], marker=marker, ls="", color=colour, ms=size, mfc="none")


def _upright_names(names: list[str]) -> list[str]:
    """Shorten long names, and number those that then read alike."""
    labels = [_shortened(name) for name in names]
    uses = Counter(label.strip() for label in labels)
    return [
        label if uses[label.strip()] == 1 else f"{label} ({number})"
        for number, label in enumerate(labels, 1)
    ]


def _shortened(name: str) -> str:
    """Keep both ends, since names such as paths often differ only at one of them."""
    if len(name) <= _LONGEST_NAME:
        return name
    half = _LONGEST_NAME // 2
    return f"{name[: half - 1]}…{name[-half:]}"
