"""Chooses the panels of a figure from the columns that its runs have."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tff_secagg.errors import InputError
from tff_secagg.experiments.studies import scores
from tff_secagg.experiments.studies.curves import ACCUMULATED, Groups

THRESHOLDS = {"clipping_norm": "clipping norm", "zeroing_norm": "zeroing norm"}
AXIS_NAMES = {"round": "Round", "epsilon": "ε", "test_accuracy": "Held-out accuracy"}

# Each title, and the columns under it with their labels.
_USUAL_PANELS = {
    "Thresholds": THRESHOLDS,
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
_FIRST_METRICS = "accuracy", "balanced_accuracy", "auc", "loss"
_MOST_METRICS = 6
_MOST_NAMES_IN_ERROR = 40


class Panel(NamedTuple):
    """A title, the columns to draw with their labels, and what to compare them with."""

    title: str
    columns: dict[str, str]
    baselines: Sequence[scores.Baseline] = ()


def columns_with_data(groups: Groups) -> list[str]:
    """Return the columns in which some run has a number."""
    names = (
        name
        for histories in groups.values()
        for history in histories
        for name in history.select_dtypes(["number", "bool"]).dropna(axis=1, how="all")
    )
    return [name for name in dict.fromkeys(names) if isinstance(name, str)]


def usual_panels(filled: list[str]) -> list[Panel]:
    """Return a panel for each metric, and for thresholds, counts, bytes and ε."""
    main = [name for name in filled if not scores.is_detail(name)]
    measured = [match[1] for name in main if (match := _MEASURED.fullmatch(name))]
    panels = [
        _metric_panel(metric, filled)
        for metric in dict.fromkeys([*_FIRST_METRICS, *measured])
        if metric in measured or metric in filled
    ]
    if not panels:  # This process names its metrics in its own way.
        panels = [Panel(name, {name: name}) for name in main if name not in _NO_METRICS]
    del panels[_MOST_METRICS:]
    for title, columns in _USUAL_PANELS.items():
        if shown := _among(columns, filled):
            panels.append(Panel(title, shown))
    return panels


def asked_panels(y: str | Sequence[str], filled: list[str]) -> list[Panel]:
    """Return a panel for each of these columns."""
    names = list(y) if isinstance(y, list | tuple) else [y]
    if not filled:
        return []
    if unknown := [name for name in names if name not in filled]:
        known = str(sorted(filled, key=scores.is_detail)[:_MOST_NAMES_IN_ERROR])
        if len(filled) > _MOST_NAMES_IN_ERROR:
            known += f" and {len(filled) - _MOST_NAMES_IN_ERROR:,} more"
        raise InputError(f"No run has numbers in {unknown[0]!r}, only in {known}.")
    return [
        Panel(AXIS_NAMES.get(name, name), {name: name})
        for name in dict.fromkeys(map(str, names))
    ]


def title_of(metric: str) -> str:
    """Return what a metric is called above a panel."""
    if metric in ("auc", "mae", "rmse"):
        return metric.upper()
    return metric.replace("_", " ").capitalize()


def _metric_panel(metric: str, filled: list[str]) -> Panel:
    columns = {
        f"test_{metric}": "held out",
        f"train_{metric}": "training",
        metric: metric,
    }
    baselines = [one for one in scores.baselines_of(metric) if one.column in filled]
    return Panel(title_of(metric), _among(columns, filled), baselines)


def _among(columns: dict[str, str], filled: list[str]) -> dict[str, str]:
    return {name: label for name, label in columns.items() if name in filled}
