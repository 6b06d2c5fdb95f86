"""What lies along a panel's x axis: a column of the history, or a swept setting."""

from __future__ import annotations

import math
import numbers
import textwrap
import typing

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from tff_secagg.experiments.studies import style
from tff_secagg.experiments.studies.curves import (
    ACCUMULATED,
    SETTING_SUFFIX,
    Curve,
    Floats,
    Groups,
    curve_of,
    last_values,
    spread_of,
)
from tff_secagg.experiments.studies.panels import AXIS_NAMES
from tff_secagg.experiments.studies.scores import Baseline

_LOGARITHMIC_RATIO = 30  # Of a setting's highest value to its lowest above 0.
_CLOSEST_TICKS = 1 / 12  # Of the axis. Values that are closer get ordinary ticks.
_CHARACTERS_ACROSS = 42  # What fits under a panel.
_BAND_ALPHA = 0.18
_BASELINE_BAND_ALPHA = 0.07


class XAxis(typing.Protocol):
    """Finds and draws the curves of a panel."""

    def curve(self, histories: list[pd.DataFrame], column: str) -> Curve | None:
        """Return a group's curve, or None if no run has this column."""

    def baseline(self, histories: list[pd.DataFrame], column: str) -> Curve | None:
        """Return a group's baseline, or None if no run has this column."""

    def draw(self, axes: Axes, curve: Curve, group: int, line: str) -> None:
        """Draw the curve of the group with this number, in this line style."""

    def handle(self, line: str) -> Line2D:
        """Return what stands for this line style in a key."""

    def draw_baseline(
        self, axes: Axes, curve: Curve, colour: str, baseline: Baseline
    ) -> None:
        """Draw a baseline."""

    def label(self, axes: Axes) -> None:
        """Set the axis's name, scale and ticks."""


class HistoryAxis:
    """A column that grows over the rounds. A baseline is a level line."""

    def __init__(self, name: str, groups: Groups) -> None:
        self._name = name
        self._colours = style.colours(len(groups))
        self._sizes = [len(histories) for histories in groups.values()]

    def curve(self, histories: list[pd.DataFrame], column: str) -> Curve | None:
        return curve_of(histories, self._name, column)

    def baseline(self, histories: list[pd.DataFrame], column: str) -> Curve | None:
        return spread_of(np.zeros(1), last_values(histories, [column]))

    def draw(self, axes: Axes, curve: Curve, group: int, line: str) -> None:
        colour = self._colours[group]
        marker = "o" if len(curve.x) == 1 else None
        axes.plot(
            curve.x, curve.mean, line, color=colour, marker=marker, alpha=_alpha(line)
        )
        if self._sizes[group] > 1:
            band = curve.x, curve.low, curve.high
            axes.fill_between(*band, color=colour, alpha=_BAND_ALPHA, linewidth=0)

    def handle(self, line: str) -> Line2D:
        return Line2D([], [], ls=line, color=style.GREY)

    def draw_baseline(
        self, axes: Axes, curve: Curve, colour: str, baseline: Baseline
    ) -> None:
        _, (mean,), (low,), (high,) = curve
        axes.axhline(mean, color=colour, dashes=baseline.dashes, linewidth=1)
        if low < high:
            axes.axhspan(low, high, color=colour, alpha=_BASELINE_BAND_ALPHA, lw=0)
        # Matplotlib leaves a level line that is barely in view on the panel's edge.
        axes.autoscale(axis="y")

    def label(self, axes: Axes) -> None:
        name = (AXIS_NAMES | ACCUMULATED).get(self._name, self._name)
        axes.set_xlabel(style.visible(name), parse_math=False)
        if self._name == "round":
            axes.xaxis.set_major_locator(_whole_ticks())
        elif self._name.endswith("_bytes"):
            axes.xaxis.set_major_formatter(EngFormatter("B"))
            axes.xaxis.set_major_locator(MaxNLocator(4))


class SettingAxis:
    """A swept setting, against which each run counts with its last value.

    Finite numbers lie on a scale. If any value is something else, such as text or None,
    all are evenly spaced: the numbers in rising order, and then the others in the
    sweep's order. Lines join only the numbers.
    """

    def __init__(self, name: str, groups: Groups) -> None:
        self._name = name
        self._colours = style.colours(len(groups))
        runs = [history for histories in groups.values() for history in histories]
        values = dict.fromkeys(self._value_of(run) for run in runs if len(run))
        self._numbers = sorted(value for value in values if isinstance(value, float))
        self._texts = [value for value in values if isinstance(value, str)]
        self._values: list[float | str] = [*self._numbers, *self._texts]
        self._places: Floats = np.array(self._numbers)
        self._dodges = [0.0] * len(groups)
        if self._texts:
            self._places = np.arange(len(values), dtype=np.float64)
            self._dodges = style.dodges(len(groups), 0.08)

    def _value_of(self, history: pd.DataFrame) -> float | str:
        value = history[self._name].iloc[0]
        if pd.isna(value):  # pandas reads a saved table's "None" so.
            return "None"
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if is_number and math.isfinite(value):
            return float(value)
        return str(value)

    def curve(self, histories: list[pd.DataFrame], column: str) -> Curve | None:
        histories = [history for history in histories if len(history)]
        # A row for each run, with its last value in the column for its setting.
        table = np.full((len(histories), len(self._values)), np.nan)
        for row, history in zip(table, histories, strict=True):
            place = self._values.index(self._value_of(history))
            row[place] = last_values([history], [column]).item()
        return spread_of(self._places, table)

    def baseline(self, histories: list[pd.DataFrame], column: str) -> Curve | None:
        return self.curve(histories, column)

    def draw(self, axes: Axes, curve: Curve, group: int, line: str) -> None:
        colour, alpha = self._colours[group], _alpha(line)
        xs, joined = curve.x + self._dodges[group], self._is_number(curve)
        axes.plot(xs[joined], curve.mean[joined], line, color=colour, alpha=alpha)
        face = colour if line == "-" else "white"
        axes.plot(xs, curve.mean, "o", color=colour, mfc=face, ms=4.5, alpha=alpha)
        axes.vlines(xs, curve.low, curve.high, color=colour, alpha=alpha, linewidth=1)

    def handle(self, line: str) -> Line2D:
        face = style.GREY if line == "-" else "white"
        return Line2D([], [], ls=line, color=style.GREY, marker="o", mfc=face, ms=4.5)

    def draw_baseline(
        self, axes: Axes, curve: Curve, colour: str, baseline: Baseline
    ) -> None:
        xs, mean, low, high = curve
        if self._texts or len(xs) == 1:  # A level stretch across each value's place.
            half = 0.5
            if not self._texts and xs[0]:  # Such a scale may be logarithmic.
                half = abs(xs[0]) / 20
            xs = np.column_stack([xs - half, xs + half, np.full_like(xs, np.nan)])
            xs, mean, low, high = xs.ravel(), *np.repeat([mean, low, high], 3, axis=1)
        axes.plot(xs, mean, color=colour, dashes=baseline.dashes, linewidth=1)
        axes.fill_between(xs, low, high, color=colour, alpha=_BASELINE_BAND_ALPHA, lw=0)

    def _is_number(self, curve: Curve) -> NDArray[np.bool_]:
        return np.isin(curve.x, self._places[: len(self._numbers)])

    def label(self, axes: Axes) -> None:
        name = self._name.removesuffix(SETTING_SUFFIX)
        axes.set_xlabel(style.visible(AXIS_NAMES.get(name, name)), parse_math=False)
        labels = [f"{number:.7g}" for number in self._numbers]
        if self._texts:
            axes.set_xlim(-0.5, len(self._values) - 0.5)
            _name_ticks(axes, self._places, labels + self._texts)
            return
        self._choose_scale(axes)
        scaled = axes.xaxis.get_transform().transform(self._places)
        if (np.diff(scaled) >= _CLOSEST_TICKS * np.ptp(scaled)).all():
            _name_ticks(axes, self._places, labels)
        elif axes.get_xscale() == "linear" and not (self._places % 1).any():
            axes.xaxis.set_major_locator(_whole_ticks())

    def _choose_scale(self, axes: Axes) -> None:
        positive = [number for number in self._numbers if number > 0]
        if not positive or self._numbers[0] < 0:
            return
        if positive[-1] < _LOGARITHMIC_RATIO * positive[0]:
            return
        if self._numbers[0] > 0:
            axes.set_xscale("log")
        else:  # Linear from 0 to the next value, and logarithmic from there.
            axes.set_xscale("symlog", linthresh=positive[0], linscale=0.7)
        axes.autoscale(axis="x")


def _name_ticks(axes: Axes, places: Floats, names: list[str]) -> None:
    """Put a tick at each place, with its name slanted if the names would touch."""
    names = [textwrap.fill(style.visible(name), 24, max_lines=3) for name in names]
    widest = max(len(line) for name in names for line in name.split("\n"))
    axes.set_xticks(places, names, parse_math=False)
    axes.set_xticks([], minor=True)
    if len(names) * (widest + 1) > _CHARACTERS_ACROSS:
        for label in axes.get_xticklabels():
            label.set(rotation=40, ha="right", rotation_mode="anchor", size="small")


def _whole_ticks() -> MaxNLocator:
    return MaxNLocator("auto", integer=True, min_n_ticks=1)


def _alpha(line: str) -> float:
    """A panel's first column is drawn solid, and the others fainter."""
    return 1 if line == "-" else 0.6
