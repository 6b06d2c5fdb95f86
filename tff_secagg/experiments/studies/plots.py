"""Draws runs side by side."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from tff_secagg.errors import InputError
from tff_secagg.experiments.studies.curves import (
    ACCUMULATED,
    Groups,
    curve_of,
    groups_of,
)

if TYPE_CHECKING:
    from tff_secagg.experiments.studies.curves import Runs

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
# Each panel's title, and the columns that it shows, with their labels.
_Panels: TypeAlias = dict[str, dict[str, str]]

_USUAL_PANELS: _Panels = {
    "Thresholds": {"clipping_norm": "clipping norm", "zeroing_norm": "zeroing norm"},
    "Clients clipped and zeroed": {
        "clipped_count": "clipped",
        "zeroed_count": "zeroed",
    },
    "Clients turned away": {"rejected": "rejected", "late": "late"},
    "Bytes per client": {"upload_bytes": "upload", "download_bytes": "download"},
    "Privacy spent": {"epsilon": "ε", "covered_epsilon": "noised part alone"},
}
_NO_METRICS = {"round", "aborted", "contributors", "attackers", *ACCUMULATED}.union(
    *_USUAL_PANELS.values()
)
# Counts of examples and the entries of vectors are drawn only on request.
_MEASURED = re.compile(r"(?:test|train)_(?!num_)([^/]+)")
_MOST_METRICS = 6
_AXIS_NAMES = {"round": "Round", "epsilon": "ε", "test_accuracy": "Held-out accuracy"}
_STYLES = ("-", "--", ":")


def plot_runs(
    runs: Runs,
    *,
    x: str = "round",
    y: str | Sequence[str] | None = None,
    axes: Axes | None = None,
) -> Figure:
    """Draw runs, or the mean of each group of runs with a band from lowest to highest.

    A group's curve spans what all its runs cover. At each point a run counts with its
    latest value, since their times and bytes differ.

    Args:
        runs: One run, several, or a mapping from labels to a run or a list of runs. A
            run is a folder, a history DataFrame or what ``run_experiment`` returned. A
            sweep's table or folder gives a group for each setting.
        x: A column that never falls, such as ``round`` or ``epsilon``, or one that is
            added up over the rounds: ``simulated_seconds``, ``time_seconds``,
            ``upload_bytes``, ``download_bytes`` or ``total_bytes``.
        y: The columns to draw, in a panel each. By default: the model's metrics,
            thresholds, counts of clients, bytes and ε, where some run has them.
        axes: Draw a single ``y`` here, in a figure of your own.

    Returns:
        The Matplotlib figure.

    Raises:
        InputError: If a run cannot be read, a column is missing or unfit, or no run has
            finished a round.

    Example:
        >>> import pandas as pd
        >>> import tff_secagg as sa
        >>> first = pd.DataFrame({"round": [1, 2], "test_accuracy": [0.5, 0.75]})
        >>> second = pd.DataFrame({"round": [1, 2], "test_accuracy": [0.5, 0.25]})
        >>> figure = sa.plot_runs({"two seeds": [first, second]}, y="test_accuracy")
        >>> figure.axes[0].lines[0].get_ydata()
        array([0.5, 0.5])
    """
    if axes is not None and not (isinstance(axes, Axes) and isinstance(y, str)):
        raise InputError("axes must be Matplotlib's, and goes with one column as y.")
    if not isinstance(x, str):
        raise InputError(f"x must be the name of a column, not {x!r}.")
    groups = groups_of(runs)
    filled = _columns_with_data(groups)
    panels = _usual_panels(filled) if y is None else _asked_panels(y, filled)
    if not panels:
        raise InputError("There is nothing to plot: no run has finished a round.")
    colours = _colours(len(groups))
    handles = [Line2D([], [], color=colour, linewidth=3) for colour in colours]
    if axes is not None:
        _draw_panel(axes, x, *panels.popitem(), groups, named=False)
        blanks = ["-"] * len(groups)
        _write(axes.legend(handles, blanks, fontsize="small", frameon=False), groups)
        assert axes.figure is not None
        return axes.figure.figure  # That of a subfigure is the whole figure.
    width = min(len(panels), 3)
    if len(panels) == 4:
        width = 2
    height = math.ceil(len(panels) / width)
    inches = max(4.2 * width, 6)
    # Matplotlib makes room for a legend, but does not choose its number of columns.
    # About twelve characters fit in an inch, and a handle takes the room of eight.
    across = max(int(12 * inches / (max(map(len, groups)) + 8)), 1)
    panel_inches = 3.1 if width > 1 else 3.6
    size = inches, panel_inches * height + 0.25 * math.ceil(len(groups) / across)
    figure = _NotebookFigure(size, layout="constrained")
    for position, (title, columns) in enumerate(panels.items(), 1):
        panel = figure.add_subplot(height, width, position)
        _draw_panel(panel, x, title, columns, groups, named=y is None)
    legend = figure.legend(
        handles,
        ["-"] * len(groups),
        loc="outside upper center",
        ncols=min(len(groups), across),
        frameon=False,
    )
    _write(legend, groups)
    return figure


class _NotebookFigure(Figure):
    """Shows itself in Jupyter although pyplot, with its global state, is not used."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def _columns_with_data(groups: Groups) -> list[str]:
    names = (
        name
        for histories in groups.values()
        for history in histories
        for name in history.select_dtypes(["number", "bool"]).dropna(axis=1, how="all")
    )
    return [name for name in dict.fromkeys(names) if isinstance(name, str)]


def _usual_panels(filled: list[str]) -> _Panels:
    measured = [match[1] for name in filled if (match := _MEASURED.fullmatch(name))]
    panels: _Panels = {
        metric.replace("_", " ").capitalize(): {
            f"test_{metric}": "held out",
            f"train_{metric}": "training",
            metric: metric,
        }
        for metric in dict.fromkeys(["accuracy", "loss", *measured])
        if metric in measured or metric in filled
    }
    if not panels:  # This process names its metrics in its own way.
        panels = {name: {name: name} for name in filled if name not in _NO_METRICS}
    panels = dict(list(panels.items())[:_MOST_METRICS]) | _USUAL_PANELS
    return {
        title: shown
        for title, columns in panels.items()
        if (shown := {name: columns[name] for name in columns if name in filled})
    }


def _asked_panels(y: str | Sequence[str], filled: list[str]) -> _Panels:
    names = list(y) if isinstance(y, list | tuple) else [y]
    if not filled:
        return {}
    if unknown := [name for name in names if name not in filled]:
        raise InputError(f"No run has numbers in {unknown[0]!r}, only in {filled}.")
    return {_AXIS_NAMES.get(name, name): {name: name} for name in map(str, names)}


def _colours(count: int) -> list[str]:
    if count <= len(mpl.rcParams["axes.prop_cycle"]):
        return [f"C{index}" for index in range(count)]
    spread = mpl.colormaps["turbo"].resampled(count)
    return [mpl.colors.to_hex(spread(index)) for index in range(count)]


def _write(legend: Legend, labels: Groups | list[str]) -> None:
    """Given to Matplotlib as labels, "$x$" would be a formula and "_x" left out."""
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=_visible(label), parse_math=False)


def _visible(text: str) -> str:
    """Spell out control characters, which no font has and SVG does not allow."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def _draw_panel(
    axes: Axes,
    x: str,
    title: str,
    columns: dict[str, str],
    groups: Groups,
    *,
    named: bool,
) -> None:
    """Draw some columns. If ``named``, a key says which line style is which."""
    for style, column in zip(_STYLES, columns, strict=False):
        for colour, histories in zip(
            _colours(len(groups)), groups.values(), strict=True
        ):
            if curve := curve_of(histories, x, column):
                marker = "o" if len(curve.x) == 1 else None
                alpha = 1 if style == "-" else 0.6
                axes.plot(
                    curve.x, curve.mean, style, color=colour, marker=marker, alpha=alpha
                )
                if len(histories) > 1:
                    band = curve.x, curve.low, curve.high
                    axes.fill_between(*band, color=colour, alpha=0.18, linewidth=0)
    if named:
        axes.set_title(_visible(title), parse_math=False)
    else:
        axes.set_ylabel(_visible(title), parse_math=False)
    axes.set_xlabel(_visible((_AXIS_NAMES | ACCUMULATED).get(x, x)), parse_math=False)
    _scale(axes, x, next(iter(columns)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if named and list(columns) != list(columns.values()):
        keys = [Line2D([], [], ls=s, color="0.3") for s in _STYLES[: len(columns)]]
        legend = axes.legend(keys, ["-"] * len(keys), fontsize="small", frameon=False)
        _write(legend, list(columns.values()))


def _scale(axes: Axes, x: str, y: str) -> None:
    if y in _USUAL_PANELS["Thresholds"]:
        axes.set_yscale("log")
    elif y.endswith("_count") or y in ("rejected", "late", "attackers", "contributors"):
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    elif y.endswith("_bytes"):
        axes.yaxis.set_major_formatter(EngFormatter("B"))
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    if x == "round":
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    elif x.endswith("_bytes"):
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.xaxis.set_major_locator(MaxNLocator(4))
