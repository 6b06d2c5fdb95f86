"""Opens a file, a DataFrame or a pair of features and labels as a `Table`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from tff_secagg.data.labels import one_label_each
from tff_secagg.data.reading import Reading
from tff_secagg.data.tables import binary, files
from tff_secagg.data.tables.file_formats import Format, format_of
from tff_secagg.data.tables.table import Table
from tff_secagg.errors import InputError


def open_table(
    source: str, content: object, reading: Reading, as_text: Collection[str] = ()
) -> Table:
    """Read a file, a DataFrame, or a pair whose x is one.

    Naming in ``as_text`` the columns whose text will be needed saves a second pass over
    a file. Options that do not apply to the format are passed over, since they may be
    meant for another site.
    """
    if isinstance(content, Path):
        table = _open_file(content, reading, as_text)
    elif isinstance(content, tuple):
        table = _open_pair(source, content[0], content[1])
    else:
        table = _open_frame(source, content, reading)
    table = dataclasses.replace(table, earlier_rules=reading.earlier_rules)
    return table.with_gaps(reading.missing)


def _open_file(path: Path, reading: Reading, as_text: Collection[str]) -> Table:
    found = format_of(path, reading.earlier_rules)
    if found is Format.TEXT:
        return files.read_file(path, reading, as_text)
    if found is Format.WORKBOOK:
        sheet, lines = binary.read_sheet(path)
        commas = dataclasses.replace(reading, separator=",")
        return files.read_lines(str(path), lines, commas, as_text, sheet=sheet)
    if found is Format.PARQUET:
        return _open_frame(str(path), binary.read_parquet(path), reading)
    return _open_frame(str(path), binary.read_stata(path), reading)


def _open_frame(source: str, frame: pd.DataFrame, reading: Reading) -> Table:
    width = len(frame.columns)
    if reading.header is False and list(frame.columns) == list(range(width)):
        # pandas counts nameless columns from 0, and `header=False` from 1.
        frame = frame.set_axis(range(1, width + 1), axis="columns")
    return Table.of_frame(source, frame)


def _open_pair(source: str, x: pd.DataFrame, y: object) -> Table:
    """Join the labels to the features by position, as scikit-learn does."""
    if isinstance(y, pd.DataFrame):
        y = y.squeeze("columns")
    if isinstance(y, pd.DataFrame) and not set(x).isdisjoint(y):
        raise InputError(
            f"{source}: x and y have columns in common. If they are two sites, give "
            "them in a list."
        )
    if isinstance(y, pd.Series):
        labels = y
        _refuse_another_order(source, x.index, y.index)
    else:
        labels = pd.Series(one_label_each(source, np.asarray(y, _dtype_for(y))))
    if len(labels) != len(x):
        raise InputError(f"{source}: x has {len(x):,} rows, but y {len(labels):,}.")
    name = labels.name if isinstance(labels.name, str) else "label"
    if name in x.columns:
        raise InputError(f"{source}: x holds the labels' column {name!r}. Drop it.")
    frame = x.reset_index(drop=True)
    frame.insert(len(frame.columns), name, labels.reset_index(drop=True))
    table = Table.of_frame(source, frame)
    return dataclasses.replace(table, label=table.columns[-1])


def _dtype_for(labels: object) -> type | None:
    """Keep a flat list's items as they are, where NumPy would make all of one type."""
    if isinstance(labels, list) and not any(map(pd.api.types.is_list_like, labels)):
        return object
    return None


def _refuse_another_order(source: str, of_x: pd.Index, of_y: pd.Index) -> None:
    if not of_x.equals(of_y) and len(of_x) == len(of_y) and of_x.isin(of_y).all():
        raise InputError(
            f"{source}: x and y have the same index in another order. Give "
            "`y.loc[x.index]` to match them by it, or `y.to_numpy()` by position."
        )
