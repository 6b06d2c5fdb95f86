"""Tells numbers from categories, dates and free text, once for all sites."""

from __future__ import annotations

import collections
import enum
import itertools
import re
import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from tff_secagg.data.checks import Array
from tff_secagg.data.labels import MISSING
from tff_secagg.data.tables import numbers
from tff_secagg.data.tables.columns import Columns
from tff_secagg.errors import InputError

MAX_CATEGORIES = 200
_FEW = 5
_DATE_SAMPLE = 50
# Such as "id", "patient_id", "PassengerId", and pandas' name for a saved index.
_IDENTIFIER = re.compile(r"(?i:(.*[ _.-])?id|index|unnamed: 0(\.\d+)?)|.*[a-z]I[dD]")
_DATE_SHAPE = re.compile(r"\d+\D+\d+\D+\d|\d:\d\d|[^\W\d]{3}\W+\d|\d{4}[-/]\d\d$")


class Kind(enum.Enum):
    """What a column holds, in the words of the summary."""

    NUMBERS = "numbers"
    CATEGORIES = "categories"
    DATES = "dates or times"
    FREE_TEXT = "identifiers or free text"
    NOTHING = "empty"


def kind_of(name: str, readers: Sequence[Columns]) -> Kind:
    """Judge a column by the cells of all the tables that have it."""
    readers = [reader for reader in readers if name in reader.table.columns]
    simple = [reader.parsed(name) for reader in readers]
    if all(simple):
        if all(np.isnan(column.values).all() for column in filter(None, simple)):
            return Kind.NOTHING
        return Kind.NUMBERS
    counts = [_filled_cells(reader, name) for reader in readers]
    if len(readers) > 1:
        _refuse_text_beside_numbers(name, readers, counts)
    total = collections.Counter[str]()
    for own in counts:
        total.update(own)
    rows = sum(len(reader.table.rows) for reader in readers)
    return _judge(total, rows, readers[0].table.earlier_rules)


def _filled_cells(reader: Columns, name: str) -> dict[str, int]:
    """Count how often each value comes."""
    if name not in reader.table.text and (parsed := reader.parsed(name)):
        counts = pd.Series(parsed.values).value_counts().items()
        return {repr(number).removesuffix(".0"): count for number, count in counts}
    cells = collections.Counter(map(str.strip, reader.table.cells(name).tolist()))
    return {cell: count for cell, count in cells.items() if cell not in MISSING}


def _judge(filled: Mapping[str, int], rows: int, earlier_rules: bool = False) -> Kind:
    """A few words among numbers are typos, not categories."""
    if not filled:
        return Kind.NOTHING
    is_number = numbers.is_plain_number if earlier_rules else numbers.is_number
    words = {cell: count for cell, count in filled.items() if not is_number(cell)}
    if all(word.casefold() in numbers.TRUTH_VALUES for word in words):
        return Kind.NUMBERS
    cells, word_cells = sum(filled.values()), sum(words.values())
    few_words = len(words) <= _FEW or 10 * word_cells <= cells
    if few_words and 2 * word_cells <= cells:
        return Kind.NUMBERS
    # A gap counts as a row, so that it cannot turn categories into free text. But notes
    # in a column that is mostly gaps are free text too.
    most = cells / 2 if earlier_rules else min(rows / 2, cells * 3 / 4)
    if len(filled) <= min(max(most, _FEW), MAX_CATEGORIES):
        return Kind.CATEGORIES
    if _are_dates(words):
        return Kind.DATES
    return Kind.FREE_TEXT


def _are_dates(words: Collection[str]) -> bool:
    sample = [word[:60] for word in itertools.islice(words, _DATE_SAMPLE)]
    shaped = list(filter(_DATE_SHAPE.search, sample))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The order of day and month does not matter.
        dates = pd.to_datetime(shaped, errors="coerce", format="mixed", utc=True)
    return bool(2 * dates.notna().sum() > len(sample))


def _refuse_text_beside_numbers(
    name: str, readers: Sequence[Columns], counts: Sequence[Mapping[str, int]]
) -> None:
    """Sites that code a column differently would get features that no other has."""
    numeric, textual = None, None
    for reader, filled in zip(readers, counts, strict=True):
        if filled and all(map(numbers.is_number, filled)):
            numeric = numeric or reader.table
        elif textual is None:
            kind = _judge(filled, len(reader.table.rows))
            if kind not in (Kind.NUMBERS, Kind.NOTHING):
                textual = reader.table
    if numeric is None or textual is None:
        return
    for row, cell in enumerate(map(str.strip, textual.cells(name))):
        if cell not in MISSING and not numbers.is_number(cell):
            raise InputError(
                f"{textual.place(name, row)}: {cell[:40]!r} is text, where "
                f"{numeric.source} has only numbers. Code the column alike at all "
                "sites, name a word for gaps with `missing=`, or name the column in "
                "`categorical=` or `ignore=`."
            )


def is_identifier(name: str, sites: Sequence[Array], earlier_rules: bool) -> bool:
    """Return whether a column is named like an id, and numbers each site's rows."""
    if not _IDENTIFIER.fullmatch(name):
        return False
    if not earlier_rules:
        sites = [values[~np.isnan(values)] for values in sites]
    if max(map(len, sites)) < 2 or any((values % 1 != 0).any() for values in sites):
        return False
    # A saved index may repeat, where tables were concatenated.
    if name.startswith("Unnamed"):
        return True
    return all(len(np.unique(values)) == len(values) for values in sites)
