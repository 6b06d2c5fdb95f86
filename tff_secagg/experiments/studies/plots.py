"""Draws runs side by side."""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from tff_secagg.errors import InputError
from tff_secagg.experiments.studies import style
from tff_secagg.experiments.studies.baselines import marks_of
from tff_secagg.experiments.studies.curves import Groups, groups_of
from tff_secagg.experiments.studies.panels import (
    THRESHOLDS,
    Panel,
    asked_panels,
    columns_with_data,
    usual_panels,
)
from tff_secagg.experiments.studies.site_panel import SitePanel
from tff_secagg.experiments.studies.x_axes import HistoryAxis, SettingAxis, XAxis

if TYPE_CHECKING:
    from tff_secagg.experiments.studies.curves import Runs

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
    latest value, since their times and bytes differ. Against a swept setting, a run
    counts with its last value, and bars go from the lowest seed to the highest.

    Args:
        runs: One run, several, or a mapping from labels to a run or a list of runs. A
            run is a folder, a history DataFrame or what ``run_experiment`` returned. A
            sweep's table or folder gives a group for each setting.
        x: A column that never falls, such as ``round`` or ``epsilon``, or one that is
            added up over the rounds: ``simulated_seconds``, ``time_seconds``,
            ``upload_bytes``, ``download_bytes`` or ``total_bytes``. Or a setting of a
            sweep, which gives a line for each combination of the other settings. A name
            that the history has too means the history's column: add ``_setting`` for
            the setting, as in ``epsilon_setting``.
        y: The columns to draw, in a panel each. By default: the model's metrics with
            their baselines, thresholds, counts of clients, bytes, ε and the last score
            by site, where some run has them.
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
    groups, is_setting = groups_of(runs, x)
    filled = columns_with_data(groups)
    x_axis: XAxis
    if is_setting:
        x_axis = SettingAxis(x, groups)
        filled = [name for name in filled if name != x]
    else:
        x_axis = HistoryAxis(x, groups)
    panels = usual_panels(filled) if y is None else asked_panels(y, filled)
    if not panels:
        raise InputError("There is nothing to plot: no run has finished a round.")
    colours = style.colours(len(groups))
    legend = {
        label: Line2D([], [], color=colour, linewidth=3)
        for label, colour in zip(groups, colours, strict=True)
    }
    if axes is not None:
        _draw_panel(axes, x_axis, panels[0], groups, named=False)
        style.add_key(axes, legend)
        assert axes.figure is not None
        return axes.figure.figure  # That of a subfigure is the whole figure.
    # Against a setting, a group has no single score for a site.
    by_site = SitePanel(filled if y is None and not is_setting else [])
    figure, places = _lay_out(panels, by_site, legend)
    for panel, place in zip(panels, places, strict=False):
        _draw_panel(place, x_axis, panel, groups, named=y is None)
    if by_site.sites:
        by_site.draw(places[-1], groups, figure.get_figwidth())
    return figure


def _lay_out(
    panels: list[Panel], by_site: SitePanel, legend: dict[str, Line2D]
) -> tuple[Figure, list[Axes]]:
    """Return a figure with its legend, and axes for each panel and for any sites."""
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    width = max(4.2 * columns, 6, by_site.least_width())
    # Matplotlib makes room for a legend, but does not choose its number of columns.
    # About twelve characters fit in an inch, and a handle takes the room of eight.
    across = max(int(12 * width / (max(map(len, legend)) + 8)), 1)
    height = rows * (3.1 if columns > 1 else 3.6)
    if any(panel.baselines for panel in panels):  # Their keys stand above them.
        height += 0.3 * rows
    height += 0.25 * math.ceil(len(legend) / across)
    if by_site.sites:
        height += by_site.height(width)
    figure = _NotebookFigure((width, height), layout="constrained")
    grid = figure.add_gridspec(rows + bool(by_site.sites), columns)
    places = [figure.add_subplot(grid[position]) for position in range(len(panels))]
    if by_site.sites:
        places.append(figure.add_subplot(grid[-1, :]))
    drawn = figure.legend(
        list(legend.values()),
        ["-"] * len(legend),
        loc="outside upper center",
        ncols=min(len(legend), across),
        frameon=False,
    )
    style.write(drawn, legend)
    return figure, places


class _NotebookFigure(Figure):
    """Shows itself in Jupyter although pyplot, with its global state, is not used."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def _draw_panel(
    axes: Axes, x_axis: XAxis, panel: Panel, groups: Groups, *, named: bool
) -> None:
    """Draw some columns. If ``named``, a key says which line style is which."""
    key = {}
    for line, (column, label) in zip(_STYLES, panel.columns.items(), strict=False):
        for group, histories in enumerate(groups.values()):
            if curve := x_axis.curve(histories, column):
                x_axis.draw(axes, curve, group, line)
        key[label] = x_axis.handle(line)
    colours = style.colours(len(groups))
    for baseline in panel.baselines:
        summarise = functools.partial(x_axis.baseline, column=baseline.column)
        for mark in marks_of(groups, summarise):
            colour = style.GREY if mark.group is None else colours[mark.group]
            x_axis.draw_baseline(axes, mark.curve, colour, baseline)
        key[baseline.label] = Line2D([], [], color=style.GREY, linewidth=1)
        key[baseline.label].set_dashes(baseline.dashes)
    if named:
        axes.set_title(style.visible(panel.title), parse_math=False)
    else:
        axes.set_ylabel(style.visible(panel.title), parse_math=False)
    x_axis.label(axes)
    _scale(axes, next(iter(panel.columns)))
    style.tidy(axes)
    if panel.baselines:
        style.add_key_above(axes, key)
    elif named and list(key) != list(panel.columns):
        style.add_key(axes, key)


def _scale(axes: Axes, y: str) -> None:
    if y in THRESHOLDS:
        axes.set_yscale("log")
    elif y.endswith("_count") or y in ("rejected", "late", "attackers", "contributors"):
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    elif y.endswith("_bytes"):
        axes.yaxis.set_major_formatter(EngFormatter("B"))
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
