"""Sorts runs into labelled groups, and finds a group's mean curve and its band."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tff_secagg.errors import InputError
from tff_secagg.experiments.histories import labels_of, load_history
from tff_secagg.experiments.store.sweeps import is_sweep, read_sweep

if TYPE_CHECKING:
    from tff_secagg.experiments.result import ExperimentResult

    Run: TypeAlias = str | os.PathLike[str] | pd.DataFrame | ExperimentResult
    Runs: TypeAlias = Run | Iterable[Run] | Mapping[str, Run | Iterable[Run]]

Groups: TypeAlias = dict[str, list[pd.DataFrame]]
Floats: TypeAlias = NDArray[np.float64]

# A sweep's table adds this to a setting that is named like a column of the history.
SETTING_SUFFIX = "_setting"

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


def groups_of(runs: Runs, x: str) -> tuple[Groups, bool]:
    """Return the histories under each label, and whether ``x`` is a swept setting.

    A sweep has a group for each combination of its settings. If ``x`` is one of them,
    it tells no groups apart, and stays in each history as a column.
    """
    alone = False
    if isinstance(runs, Mapping):
        named = {str(label): _listed(group) for label, group in runs.items()}
    else:
        listed = _listed(runs)
        alone = len(listed) == 1
        named = dict(zip(_labels(listed), ([run] for run in listed), strict=True))
    groups: Groups = {}
    swept, unswept = [], []
    for label, group in named.items():
        for run in group:
            table = _table(run)
            settings = _settings_of(table)
            if along_x := _setting_called(x, settings, table):
                _warn_if_unfinished(run)
                table = table.rename(columns={along_x: x})
                settings[settings.index(along_x)] = x
                swept.append(label)
            elif len(table):
                if settings:  # Here the error can list them.
                    _check_has_column(table, x, settings)
                unswept.append(label)
            for setting, history in _split(table, settings, x if along_x else None):
                if not setting:
                    whole = label
                elif alone:
                    whole = setting
                else:
                    whole = f"{label}, {setting}"
                groups.setdefault(whole, []).append(history)
    if swept and unswept:
        raise InputError(
            f"{x} is a setting of {swept[0]!r}, but not of {unswept[0]!r}. Draw them "
            "in separate figures."
        )
    return groups, bool(swept)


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


def last_values(histories: list[pd.DataFrame], columns: Sequence[str]) -> Floats:
    """Return a row for each run, with the last number in each column, or NaN."""
    table = np.full((len(histories), len(columns)), np.nan)
    for row, history in zip(table, histories, strict=True):
        order = np.argsort(history["round"].to_numpy())
        for index, name in enumerate(columns):
            if name in history:
                numbers = _numbers(history, name)[order]
                if len(known := numbers[~np.isnan(numbers)]):
                    row[index] = known[-1]
    return table


def spread_of(xs: Floats, table: Floats) -> Curve | None:
    """Summarise a row for each run, where any has a number. Return None if none has."""
    known = ~np.isnan(table).all(axis=0)
    if not known.any():
        return None
    table = table[:, known]
    low, high = np.nanmin(table, 0), np.nanmax(table, 0)
    return Curve(xs[known], np.nanmean(table, 0), low, high)


def _points(history: pd.DataFrame, x: str, y: str) -> tuple[Floats, Floats]:
    if history.empty:
        return np.empty(0), np.empty(0)
    _check_has_column(history, x, [])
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


def _settings_of(table: pd.DataFrame) -> list[str]:
    """Return the columns that say which run a row is of, ``seed`` included."""
    before = list(table.columns[: list(table.columns).index("round")])
    if not table["round"].duplicated().any():
        return before if "seed" in before else []  # With a seed, one run of a sweep.
    if table.duplicated([*before, "round"]).any():
        raise InputError(
            "This table holds several runs, so the columns that tell them apart, such "
            "as seed, must come before round."
        )
    return before


def _setting_called(x: str, settings: list[str], table: pd.DataFrame) -> str | None:
    """Return the setting that ``x`` names, with or without a needless suffix."""
    if x in settings:
        return x
    if x not in table and x.removesuffix(SETTING_SUFFIX) in settings:
        return x.removesuffix(SETTING_SUFFIX)
    return None


def _check_has_column(table: pd.DataFrame, x: str, settings: list[str]) -> None:
    if x in table:
        return
    columns = [name for name in table if name not in settings and "@" not in str(name)]
    message = f"A run has no column {x}, only {columns}."
    if settings:
        message += f" Its settings are {settings}."
    raise InputError(message)


def _warn_if_unfinished(run: Run) -> None:
    if not isinstance(run, str | os.PathLike):
        return
    folder = Path(run).expanduser()
    swept = read_sweep(folder) if is_sweep(folder) else []
    if left := sum(not one.is_finished() for one in swept):
        warnings.warn(
            f"{left} of the runs in {run} have not finished. Those that have begun "
            "are drawn with their latest values.",
            RuntimeWarning,
            stacklevel=4,
        )


def _split(
    table: pd.DataFrame, settings: list[str], along_x: str | None
) -> list[tuple[str, pd.DataFrame]]:
    """Return each run in a table, with the settings that tell its group from others."""
    if table.empty or not settings:
        return [("", table)]
    others = [name for name in settings if name != along_x]
    varying = [c for c in others if c != "seed" and table[c].nunique(dropna=False) > 1]
    runs = []
    for _, run in table.groupby(settings, sort=False, dropna=False, observed=True):
        setting = ", ".join(_shown(name, run[name].iloc[0]) for name in varying)
        runs.append((setting, run.drop(columns=others)))
    return runs


def _shown(name: str, label: object) -> str:
    if isinstance(label, str) and label != "None":  # Such a label speaks for itself.
        return label
    return f"{name}={label}"
