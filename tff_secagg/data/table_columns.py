"""Tells a table's numbers from its categories and its free text, and reads them."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import re
from collections.abc import Sequence

import numpy as np

from tff_secagg.data import table_numbers
from tff_secagg.data.checks import Array
from tff_secagg.data.labels import MISSING, category_name, warn_of_case
from tff_secagg.data.table import PlainNumbers, Table
from tff_secagg.errors import InputError

MAX_CATEGORIES = 200
_FEW = 5
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_IDENTIFIER = re.compile(r"(?i:(.*[ _.-])?id|index|unnamed: 0(\.\d+)?)|.*[a-z]I[dD]")
_UNIT_SIGNS = "$€£¥% \xa0"


class Kind(enum.Enum):
    """What a column holds."""

    NUMBERS = enum.auto()
    CATEGORIES = enum.auto()
    FREE_TEXT = enum.auto()
    NOTHING = enum.auto()


class Columns:
    """Reads the columns of one table."""

    def __init__(self, table: Table) -> None:
        self._plain = dict(table.plain)
        self._table = dataclasses.replace(table, plain=self._plain)

    def kind(self, name: str) -> Kind:
        """Judge a column. A few words among numbers are typos, not categories."""
        if plain := self._plain_numbers(name):
            return Kind.NOTHING if np.isnan(plain.values).all() else Kind.NUMBERS
        counts = collections.Counter(map(str.strip, self._table.cells(name)))
        filled = {cell: count for cell, count in counts.items() if cell not in MISSING}
        words = {
            cell: count
            for cell, count in filled.items()
            if not table_numbers.is_number(cell.strip(_UNIT_SIGNS))
        }
        cells, wordy = sum(filled.values()), sum(words.values())
        if not filled:
            return Kind.NOTHING
        if all(word.casefold() in table_numbers.TRUTH_VALUES for word in words):
            return Kind.NUMBERS
        if 2 * wordy <= cells and (len(words) <= _FEW or 10 * wordy <= cells):
            return Kind.NUMBERS
        if len(filled) > min(max(cells / 2, _FEW), MAX_CATEGORIES):
            return Kind.FREE_TEXT
        return Kind.CATEGORIES

    def numbers(self, names: Sequence[str], decimal: str | None) -> dict[str, Array]:
        """Return these columns as float64, with NaN for what is missing."""
        if decimal not in (None, ".", ","):
            raise InputError(f"The decimal mark must be '.' or ',', not {decimal!r}.")
        mark = decimal or self.decimal_mark(names)
        return {name: self._numbers(name, mark) for name in names}

    def decimal_mark(self, names: Sequence[str]) -> str:
        """Return the one decimal mark of these columns, or refuse if it is in doubt."""
        for name in names:
            self._plain_numbers(name)
        return table_numbers.find_decimal_mark(self._table, names)

    def categories(self, name: str) -> Array:
        """Return a column's tidied text, with "" for what is missing."""
        cells = self._table.cells(name)
        rows = {cell: row for row, cell in enumerate(cells)}
        names = {cell: category_name(cell) for cell in rows}
        place = functools.partial(self._table.place, name)
        warn_of_case(list(names.values()), list(rows.values()), place)
        return np.array([names[cell] for cell in cells], object)

    def _plain_numbers(self, name: str) -> PlainNumbers | None:
        self._table.check_whole(name)
        if name not in self._plain:
            text = str(self._table.columns[name])
            if parsed := table_numbers.parse_plain_numbers(text):
                self._plain[name] = parsed
        return self._plain.get(name)

    def _numbers(self, name: str, mark: str) -> Array:
        plain = self._plain_numbers(name)
        if plain and plain.mark in (None, mark):
            values = plain.values
        else:
            values = table_numbers.parse_numbers(self._table.cells(name), mark)
        for row in np.flatnonzero(np.abs(values) > _FLOAT32_MAX).tolist():
            raise InputError(
                f"{self._table.place(name, row)}: "
                f"{self._table.cells(name)[row].strip()[:40]!r} is not a finite number "
                f"(the decimal mark is {mark!r}). Correct it, or name the column in "
                "`categorical=` or `ignore=`."
            )
        return values


def is_identifier(name: str, values: Array) -> bool:
    """Return whether a column is named like an id, and numbers the rows."""
    if not _IDENTIFIER.fullmatch(name) or len(values) < 2 or (values % 1 != 0).any():
        return False
    # The row numbers of tables that were joined start again.
    return name.startswith("Unnamed") or len(np.unique(values)) == len(values)
