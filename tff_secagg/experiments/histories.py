"""Reads stored runs as tables, without TensorFlow."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from tff_secagg.errors import InputError
from tff_secagg.experiments.store.journal import JOURNAL, read_journal
from tff_secagg.experiments.store.secret import located
from tff_secagg.experiments.store.sweeps import is_sweep, read_sweep
from tff_secagg.experiments.store.tables import (
    METRICS,
    clients_table,
    columns_of,
    read_metrics,
)

Folder: TypeAlias = str | os.PathLike[str]


def load_history(
    run: Folder | Iterable[Folder], *, by_client: bool = False, secret: bool = False
) -> pd.DataFrame:
    """Return the history of a run folder, finished or not: one row for each round.

    Args:
        run: The folder, or its ``metrics.csv``, which a spreadsheet may have saved
            again. Given a list of those, the table has a column ``run`` too. Given a
            sweep's folder, it is `sweep`'s table, with unfinished runs too.
        by_client: Return a row for each client in each round that it was drawn for,
            with its id as ``client``, its ``outcome`` and whether it was an
            ``attacker``. The outcome is "counted", a reason from `Report.absent`, or
            "drawn" if the round aggregated nothing. Secret cohorts have no rows.
            A private run keeps this in its ``secret/``, and its ε does not cover it.
        secret: Add the columns that a private run keeps in its ``secret/``, which its ε
            does not cover either: times and, under sampling, sizes and bytes.

    Returns:
        A table with the column ``round`` and one for each metric.

    Raises:
        InputError: If there is no such table, or a metric in it is not a number.

    Example:
        >>> import pathlib
        >>> import tff_secagg as sa
        >>> _ = pathlib.Path("metrics.csv").write_text("round,test_loss\\n1,0.5")
        >>> sa.load_history(".").to_dict("records")
        [{'round': 1, 'test_loss': 0.5}]
    """
    if not isinstance(run, str | os.PathLike):
        folders = list(run) if isinstance(run, Iterable) else []
        if not folders or not all(isinstance(f, str | os.PathLike) for f in folders):
            raise InputError(f"run must be a folder or a list of folders, not {run!r}.")
        tables = [
            load_history(folder, by_client=by_client, secret=secret)
            for folder in folders
        ]
        return stacked([{"run": label} for label in labels_of(folders)], tables)
    path = Path(run).expanduser()
    if is_sweep(path):
        begun = [one for one in read_sweep(path) if (one.path / METRICS).is_file()]
        tables = [
            load_history(one.path, by_client=by_client, secret=secret) for one in begun
        ]
        return stacked([one.columns for one in begun], tables)
    if path.is_dir():
        path /= METRICS
    if not path.is_file():
        raise InputError(f"{run} is not a run folder: there is no {METRICS} in it.")
    journal = located(path.parent, JOURNAL)
    if by_client:
        if not journal.is_file():
            raise InputError(f"{run} did not record its clients: it has no {JOURNAL}.")
        return clients_table(read_journal(journal))
    history = read_metrics(path)
    if not secret or journal == path.with_name(JOURNAL):
        return history
    rows = [record.metrics for record in read_journal(journal)]
    whole = pd.DataFrame(rows, columns=columns_of(rows))
    hidden = [name for name in whole if name not in history]
    history = history.merge(whole[["round", *hidden]], on="round", how="left")
    others = [name for name in history if name not in whole]
    return history[[*whole, *others]]


def labels_of(folders: Sequence[Folder]) -> list[str]:
    """Return the folders' names, or their paths if two have the same name."""
    names = [Path(folder).resolve().name for folder in folders]
    if len(set(names)) == len(names):
        return names
    return [os.fspath(folder) for folder in folders]


def stacked(
    labels: Sequence[Mapping[str, object]], tables: Sequence[pd.DataFrame]
) -> pd.DataFrame:
    """Join tables, each after its labels. One named like a metric gets ``_setting``."""
    metrics = {column for table in tables for column in table}

    def column_for(name: str) -> str:
        while name in metrics:
            name += "_setting"
        return name

    rows = [
        {column_for(name): value for name, value in own.items()}
        for own, table in zip(labels, tables, strict=True)
        for _ in range(len(table))
    ]
    if not rows:
        return pd.DataFrame(columns=["round"])
    filled = pd.concat([table for table in tables if len(table)], ignore_index=True)
    return pd.concat([pd.DataFrame(rows), filled], axis="columns")
