"""Tells a table's numbers from its categories and its free text, and reads them."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tff_secagg.data.checks import Array
from tff_secagg.data.labels import MISSING, category_name, warn_of_case
from tff_secagg.data.tables import numbers
from tff_secagg.data.tables.decimal_mark import find_decimal_mark
from tff_secagg.data.tables.table import ParsedColumn, Table
from tff_secagg.errors import InputError

MAX_CATEGORIES = 200
_FEW = 5
_FLOAT32_MAX = float(np.finfo(np.float32).max)
# Such as "id", "patient_id", "PassengerId", and pandas' name for a saved index.
_IDENTIFIER = re.compile(r"(?i:(.*[ _.-])?id|index|unnamed: 0(\.\d+)?)|.*[a-z]I[dD]")
# "$5" counts as a number, so that it is refused by its cell and makes no category.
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
        # A copy, since the columns that are parsed here are added to it.
        self._table = dataclasses.replace(table, parsed=dict(table.parsed))
        self._not_simple: set[str] = set()

    def kind(self, name: str) -> Kind:
        """Judge a column. A few words among numbers are typos, not categories."""
        if parsed := self._parsed(name):
            if np.isnan(parsed.values).all():
                return Kind.NOTHING
            return Kind.NUMBERS
        counts = collections.Counter(map(str.strip, self._table.cells(name).tolist()))
        filled = {cell: count for cell, count in counts.items() if cell not in MISSING}
        if not filled:
            return Kind.NOTHING
        words = {
            cell: count
            for cell, count in filled.items()
            if not numbers.is_number(cell.strip(_UNIT_SIGNS))
        }
        if all(word.casefold() in numbers.TRUTH_VALUES for word in words):
            return Kind.NUMBERS
        cells, word_cells = sum(filled.values()), sum(words.values())
        few_words = len(words) <= _FEW or 10 * word_cells <= cells
        if few_words and 2 * word_cells <= cells:
            return Kind.NUMBERS
        if len(filled) > min(max(cells / 2, _FEW), MAX_CATEGORIES):
            return Kind.FREE_TEXT
        return Kind.CATEGORIES

    def numbers(self, names: Sequence[str], decimal: str | None) -> dict[str, Array]:
        """Return these columns as float64, with NaN for what is missing."""
        if decimal not in (None, ".", ","):
            raise InputError(f"The decimal mark must be '.' or ',', not {decimal!r}.")
        mark = decimal or self.decimal_mark(names)
        self._table.load_text(name for name in names if not self._is_parsed(name, mark))
        return {name: self._numbers(name, mark) for name in names}

    def decimal_mark(self, names: Sequence[str]) -> str:
        """Return the one decimal mark of these columns, or refuse if it is in doubt."""
        for name in names:
            self._parsed(name)
        return find_decimal_mark(self._table, names)

    def categories(self, name: str) -> Array:
        """Return a column's tidied text, with "" for what is missing."""
        codes, distinct = pd.factorize(self._table.cells(name))
        names = [category_name(cell) for cell in distinct]
        last_rows = np.zeros(len(names), np.intp)
        np.maximum.at(last_rows, codes, np.arange(len(codes)))
        place = functools.partial(self._table.place, name)
        warn_of_case(names, last_rows.tolist(), place)
        return np.asarray(np.array(names, object)[codes])

    def _parsed(self, name: str) -> ParsedColumn | None:
        """Return a column if all its numbers are simple enough for pandas."""
        table = self._table
        table.check_whole(name)
        if name not in table.parsed and name not in self._not_simple:
            if parsed := numbers.parse_simple_numbers(table.cells(name)):
                table.parsed[name] = parsed
            else:
                self._not_simple.add(name)
        return table.parsed.get(name)

    def _is_parsed(self, name: str, mark: str) -> bool:
        parsed = self._parsed(name)
        return parsed is not None and parsed.mark in (None, mark)

    def _numbers(self, name: str, mark: str) -> Array:
        if self._is_parsed(name, mark):
            values = self._table.parsed[name].values
        else:
            values = numbers.parse_numbers(self._table.cells(name), mark)
        unusable = np.abs(values) > _FLOAT32_MAX
        if unusable.any():
            row = int(unusable.argmax())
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
    # A saved index may repeat, where tables were concatenated.
    return name.startswith("Unnamed") or len(np.unique(values)) == len(values)
