"""Sorts runs into labelled groups, and finds a group's mean curve and its band."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tff_secagg.errors import InputError
from tff_secagg.experiments.histories import labels_of, load_history

if TYPE_CHECKING:
    from tff_secagg.experiments.result import ExperimentResult

    Run: TypeAlias = str | os.PathLike[str] | pd.DataFrame | ExperimentResult
    Runs: TypeAlias = Run | Iterable[Run] | Mapping[str, Run | Iterable[Run]]

Groups: TypeAlias = dict[str, list[pd.DataFrame]]
Floats: TypeAlias = NDArray[np.float64]

# What a round costs. Along the x axis these are added up, under these names.
ACCUMULATED = {
    "simulated_seconds": "Simulated seconds",
    "time_seconds": "Seconds of wall time",
    "upload_bytes": "Bytes uploaded per client",
    "download_bytes": "Bytes downloaded per client",
    "total_bytes": "Bytes sent by all parties",
}


class Curve(NamedTuple):
    """The mean of some runs, and the lowest and highest of them."""

    x: Floats
    mean: Floats
    low: Floats
    high: Floats


def groups_of(runs: Runs) -> Groups:
    """Return the histories under each label. A sweep has a group for each setting."""
    alone = False
    if isinstance(runs, Mapping):
        named = {str(label): _listed(group) for label, group in runs.items()}
    else:
        listed = _listed(runs)
        alone = len(listed) == 1
        named = dict(zip(_labels(listed), ([run] for run in listed), strict=True))
    groups: Groups = {}
    for label, group in named.items():
        for run in group:
            for setting, history in _split(_table(run)):
                if not setting:
                    whole = label
                elif alone:
                    whole = setting
                else:
                    whole = f"{label}, {setting}"
                groups.setdefault(whole, []).append(history)
    return groups


def curve_of(histories: list[pd.DataFrame], x: str, y: str) -> Curve | None:
    """Return the curve over the span that all runs cover, or None if none has ``y``.

    Each run counts with its latest value at that point, never with a later one.
    """
    runs = [_points(history, x, y) for history in histories if y in history]
    if not (runs := [(xs, ys) for xs, ys in runs if len(xs)]):
        return None
    grid = np.unique(np.concatenate([xs for xs, _ in runs]))
    first, last = max(xs[0] for xs, _ in runs), min(xs[-1] for xs, _ in runs)
    grid = grid[(first <= grid) & (grid <= max(first, last))]
    values = np.array([ys[np.searchsorted(xs, grid, "right") - 1] for xs, ys in runs])
    return Curve(grid, values.mean(0), values.min(0), values.max(0))


def _points(history: pd.DataFrame, x: str, y: str) -> tuple[Floats, Floats]:
    if history.empty:
        return np.empty(0), np.empty(0)
    if x not in history:
        raise InputError(f"A run has no column {x}, only {list(history)}.")
    history = history.sort_values("round")
    xs, ys = (_numbers(history, name) for name in (x, y))
    if x in ACCUMULATED:
        if list(history["round"]) != list(range(1, len(history) + 1)):
            raise InputError(f"Adding up {x} needs every round from the first.")
        xs = np.cumsum(xs)
    known = np.isfinite(xs) & ~np.isnan(ys)
    if (np.diff(xs[known]) < 0).any():
        raise InputError(f"x must never fall from round to round, as {x} does.")
    return xs[known], ys[known]


def _numbers(history: pd.DataFrame, name: str) -> Floats:
    try:
        numbers: Floats = history[name].to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError):
        raise InputError(f"The column {name} does not hold numbers.") from None
    return numbers


def _listed(runs: Run | Iterable[Run]) -> list[Run]:
    if isinstance(runs, str | pd.DataFrame) or not isinstance(runs, Iterable):
        return [runs]
    return list(runs)


def _labels(runs: list[Run]) -> list[str]:
    folders = [run for run in runs if isinstance(run, str | os.PathLike)]
    if len(folders) == len(runs):
        return labels_of(folders)
    return [f"run {number}" for number in range(1, len(runs) + 1)]


def _table(run: Run) -> pd.DataFrame:
    if isinstance(run, str | os.PathLike):
        return load_history(run)
    history = run if isinstance(run, pd.DataFrame) else getattr(run, "history", None)
    if not isinstance(history, pd.DataFrame) or "round" not in history:
        raise InputError(
            "A run must be a folder, what run_experiment returned, or a DataFrame with "
            f"a column called round, not this {type(run).__name__}."
        )
    return history


def _split(table: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Return each run in a table, with the settings that tell its group from others."""
    before = list(table.columns[: list(table.columns).index("round")])
    if not table["round"].duplicated().any():
        if "seed" in before:  # It is one run of a sweep.
            table = table.drop(columns=before)
        return [("", table)]
    if table.duplicated([*before, "round"]).any():
        raise InputError(
            "This table holds several runs, so the columns that tell them apart, such "
            "as seed, must come before round."
        )
    varying = [c for c in before if c != "seed" and table[c].nunique(dropna=False) > 1]
    runs = []
    for _, run in table.groupby(before, sort=False, dropna=False, observed=True):
        setting = ", ".join(_shown(name, run[name].iloc[0]) for name in varying)
        runs.append((setting, run.drop(columns=before)))
    return runs


def _shown(name: str, label: object) -> str:
    if isinstance(label, str) and label != "None":  # Such a label speaks for itself.
        return label
    return f"{name}={label}"
