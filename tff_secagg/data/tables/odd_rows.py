"""Refuses the rows of a spreadsheet that are no examples: totals and second headers.

Either kind shows by its label, which no ordinary row of any site has.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from tff_secagg.data.checks import Array, name_key
from tff_secagg.data.labels import MISSING
from tff_secagg.data.tables.numbers import is_number
from tff_secagg.data.tables.stack import Stack
from tff_secagg.data.tables.table import Table
from tff_secagg.errors import InputError

_TOTALS = ("total", "totals", "grandtotal", "sum")


def refuse_second_headers(stack: Stack, features: Collection[str]) -> None:
    """Refuse a first row of words that come nowhere below, as in a survey's export."""
    suspects = []
    for table in stack.tables:
        names = [name for name in table.columns if name in features]
        suspects.append([0] if _heads_its_columns(table, stack.label, names) else [])
    if found := next(_with_labels_of_their_own(stack, suspects), None):
        raise InputError(
            f"{found} is in a row that looks like a second header, since none of its "
            "words comes again below. Delete the row, or move it down if it is an "
            "example."
        )


def _heads_its_columns(table: Table, label: str, features: Sequence[str]) -> bool:
    labels = table.cells(label)
    others = set(labels[1:])
    if labels[0] in others or not 0 < 2 * len(others) < len(labels):
        return False
    for name in label, *features:
        if name in table.parsed:
            if not np.isnan(table.parsed[name].values[0]):
                return False
            continue
        first, below = table.cells(name)[0], table.cells(name)[1:]
        if first.strip() not in MISSING and (is_number(first) or first in below):
            return False
    return True


def refuse_totals(stack: Stack, numbers: Sequence[Mapping[str, Array]]) -> None:
    """Refuse a row of totals. ``numbers`` has the numeric columns of each table."""
    suspects = []
    for table, columns in zip(stack.tables, numbers, strict=True):
        labels = table.cells(stack.label)
        rows = _rows_that_add_up(columns.values())
        if name_key(labels[-1]).rstrip(":") in _TOTALS:
            rows.append(len(labels) - 1)
        suspects.append([r for r in rows if np.count_nonzero(labels == labels[r]) == 1])
    if found := next(_with_labels_of_their_own(stack, suspects), None):
        raise InputError(
            f"{found} marks a row of totals, which is not an example. Delete the row."
        )


def _with_labels_of_their_own(
    stack: Stack, suspects: Sequence[list[int]]
) -> Iterator[str]:
    """Yield the label cell of each suspect row whose label only suspects have."""
    if not any(suspects):
        return
    ordinary: set[str] = set()
    for table, rows in zip(stack.tables, suspects, strict=True):
        ordinary.update(np.delete(table.cells(stack.label), rows))
    for table, rows in zip(stack.tables, suspects, strict=True):
        for row in rows:
            if (label := table.cells(stack.label)[row]) not in ordinary:
                yield f"{table.place(stack.label, row)}: {label.strip()!r}"


def _rows_that_add_up(columns: Collection[Array]) -> list[int]:
    """Return the rows most of whose numbers are the sum of the rest of their column."""
    terms = collections.defaultdict(list)  # For a row, how many make each of its sums.
    for values in columns:
        # A total is half the sum of its column, which includes it. It may be rounded.
        half = np.nansum(values) / 2
        rows = np.flatnonzero(np.abs(values - half) < 5e-5 * abs(half))
        if len(rows) and (others := np.count_nonzero(np.nan_to_num(values)) - 1) > 1:
            for row in rows.tolist():
                terms[row].append(others)
    return [
        row
        for row, counts in terms.items()
        if 2 * len(counts) > sum(abs(values[row]) > 0 for values in columns)
        and sum(counts) > 2  # Two numbers add up to a third by chance too often.
    ]
