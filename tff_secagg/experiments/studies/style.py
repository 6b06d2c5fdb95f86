"""What all panels share: colours, line styles, keys, and text that stays text."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

GREY = "0.3"
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_WIDEST_DODGE = 0.7  # Of the distance between two categories.


def colours(count: int) -> list[str]:
    """Return a colour for each group."""
    if count <= len(mpl.rcParams["axes.prop_cycle"]):
        return [f"C{index}" for index in range(count)]
    spread = mpl.colormaps["turbo"].resampled(count)
    return [mpl.colors.to_hex(spread(index)) for index in range(count)]


def dodges(count: int, step: float) -> list[float]:
    """Return how far to move each group's marks, so that they stand side by side."""
    step = min(step, _WIDEST_DODGE / count)
    return [step * (index - (count - 1) / 2) for index in range(count)]


def visible(text: str) -> str:
    """Spell out control characters, which no font has and SVG does not allow."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def write(legend: Legend, labels: Iterable[str]) -> None:
    """Given to Matplotlib as labels, "$x$" would be a formula and "_x" left out."""
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=visible(label), parse_math=False)


def add_key(axes: Axes, handles: Mapping[str, Line2D]) -> None:
    """Add a small legend inside a panel."""
    blanks = ["-"] * len(handles)
    legend = axes.legend(handles.values(), blanks, fontsize="small", frameon=False)
    write(legend, handles)


def add_key_above(axes: Axes, handles: Mapping[str, Line2D]) -> None:
    """Add a legend in two rows under the title. Inside, a level line would cross it."""
    legend = axes.legend(
        handles.values(),
        ["-"] * len(handles),
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=math.ceil(len(handles) / 2),
        fontsize=7.5,
        frameon=False,
        borderaxespad=0,
        labelspacing=0.2,
        columnspacing=0.9,
        handlelength=2.6,
        handletextpad=0.4,
    )
    write(legend, handles)
    axes.set_title(axes.get_title(), pad=28, parse_math=False)


def tidy(axes: Axes) -> None:
    """Give a panel an open frame and a faint grid."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
