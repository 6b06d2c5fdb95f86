"""Reads a table's columns as numbers or as categories."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tff_secagg.data.checks import Array
from tff_secagg.data.labels import category_name, warn_of_near_twins
from tff_secagg.data.tables import numbers
from tff_secagg.data.tables.decimal_mark import find_decimal_mark
from tff_secagg.data.tables.table import ParsedColumn, Table
from tff_secagg.errors import InputError

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Columns:
    """Reads the columns of one table."""

    def __init__(self, table: Table) -> None:
        # A copy, since the columns that are parsed here are added to it.
        self.table = dataclasses.replace(table, parsed=dict(table.parsed))
        self._not_simple: set[str] = set()

    def numbers(self, names: Sequence[str], decimal: str | None) -> dict[str, Array]:
        """Return these columns as float64, with NaN for what is missing."""
        if decimal not in (None, ".", ","):
            raise InputError(f"The decimal mark must be '.' or ',', not {decimal!r}.")
        mark = decimal or self.decimal_mark(names)
        self.table.load_text(name for name in names if not self._is_parsed(name, mark))
        return {name: self._numbers(name, mark) for name in names}

    def decimal_mark(self, names: Sequence[str]) -> str:
        """Return the one decimal mark of these columns, or refuse if it is in doubt."""
        for name in names:
            self.parsed(name)
        return find_decimal_mark(self.table, names)

    def units(self, name: str) -> dict[str, int]:
        """Return the first row of each unit in a column. "" stands for none."""
        if parsed := self.parsed(name):
            rows = np.flatnonzero(np.abs(parsed.values) > 0)  # 0 is 0 in any unit.
            if not len(rows):
                return {}
            return {"": int(rows[0])}
        units: dict[str, int] = {}
        for row, cell in pd.Series(self.table.cells(name)).drop_duplicates().items():
            number, unit = numbers.without_unit(cell.strip())
            if number.strip("0.,") and numbers.is_number(number):
                units.setdefault(unit, row)
        return units

    def parsed(self, name: str) -> ParsedColumn | None:
        """Return a column if all its numbers are simple enough for pandas."""
        table = self.table
        table.check_whole(name)
        if name not in table.parsed and name not in self._not_simple:
            if parsed := numbers.parse_simple_numbers(table.cells(name)):
                table.parsed[name] = parsed.without(table.gap_numbers)
            else:
                self._not_simple.add(name)
        return table.parsed.get(name)

    def _is_parsed(self, name: str, mark: str) -> bool:
        parsed = self.parsed(name)
        return parsed is not None and parsed.mark in (None, mark)

    def _numbers(self, name: str, mark: str) -> Array:
        if self._is_parsed(name, mark):
            values = self.table.parsed[name].values
        else:
            values = numbers.parse_numbers(self.table.cells(name), mark)
            values[np.isin(values, self.table.gap_numbers)] = np.nan
        unusable = np.abs(values) > _FLOAT32_MAX
        if unusable.any():
            row = int(unusable.argmax())
            raise InputError(
                f"{self.table.place(name, row)}: "
                f"{self.table.cells(name)[row].strip()[:40]!r} is not a finite number "
                f"(the decimal mark is {mark!r}). Correct it, name a word for gaps "
                "with `missing=`, or name the column in `categorical=` or `ignore=`."
            )
        return values


def categories(name: str, tables: Sequence[Table]) -> Array:
    """Return the tidied text of a column of these tables, with "" for gaps."""
    codes, distinct = pd.factorize(np.concatenate([one.cells(name) for one in tables]))
    names = [category_name(cell) for cell in distinct]
    last_rows = np.zeros(len(names), np.intp)
    np.maximum.at(last_rows, codes, np.arange(len(codes)))
    place = functools.partial(_place, tables, name)
    warn_of_near_twins(names, last_rows.tolist(), place)
    return np.asarray(np.array(names, object)[codes])


def _place(tables: Sequence[Table], name: str, row: int) -> str:
    for table in tables:
        if row < len(table.rows):
            break
        row -= len(table.rows)
    return table.place(name, row)


def refuse_mixed_units(name: str, readers: Sequence[Columns]) -> None:
    """Refuse dollars beside euros, and 8.9% beside 8.9, which may or may not be one."""
    first: dict[str, tuple[Table, int]] = {}
    for reader in readers:
        for unit, row in reader.units(name).items():
            first.setdefault(unit, (reader.table, row))
    if "%" not in first:
        first.pop("", None)
    if len(first) > 1:
        one, other = (
            f"{table.place(name, row)}: {table.cells(name)[row].strip()!r}"
            for table, row in list(first.values())[:2]
        )
        raise InputError(
            f"{other} is not in the unit of {one}. Write both in one, or name the "
            "column in `categorical=` or `ignore=`."
        )
