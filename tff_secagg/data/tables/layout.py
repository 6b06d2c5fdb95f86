"""Finds a table's separator and header from the shape of its first rows.

Exported files often have a title above the header, and some have no header at all. The
header is taken to be the first row that is as full as the rows further down. If that
row looks like data, the file is refused, since a guess would lose an example or misname
every column.
"""

from __future__ import annotations

import csv
import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tff_secagg.data.labels import MISSING
from tff_secagg.data.tables.numbers import is_plain_number
from tff_secagg.data.tables.rows import SEPARATORS, FileRows, Row
from tff_secagg.data.tables.table import column_names
from tff_secagg.errors import InputError
from tff_secagg.support.checks import whole_number

TOP_ROWS = 200


class Head(NamedTuple):
    """The top of a file.

    Attributes:
        titles: The rows above the header.
        header: The columns' names. Its number is 0 if the file has no header.
        data: The first rows of data, at least one.
    """

    titles: list[Row]
    header: Row
    data: list[Row]


def find_separator(lines: Sequence[str]) -> str:
    """Return the separator that gives the longest run of rows of one width.

    Spaces stand inside cells too, so they count only if nothing else divides two rows.
    """
    top = list(itertools.islice(filter(str.strip, lines), TOP_ROWS))

    def longest_run(separator: str) -> int:
        texts = (line.strip(" ") for line in top)
        rows = csv.reader(texts, delimiter=separator, skipinitialspace=True)
        try:
            runs = itertools.groupby(map(len, rows))
            return max((len(list(run)) for width, run in runs if width > 1), default=0)
        except csv.Error:  # With a wrong separator, a whole line is one huge cell.
            return 0

    separator = max(SEPARATORS, key=longest_run)
    if longest_run(separator) < 2 <= longest_run(" ") and " " in top[0].strip():
        return " "
    if not any(separator in line for line in top):
        return ","  # One column.
    return separator


def usual_mark(separator: str | None) -> str:
    """Return the decimal mark that goes with a separator."""
    return "," if separator == ";" else "."


def find_head(rows: FileRows, header: int | None) -> Head:
    """Divide the first rows into titles, the header and data."""
    filled = rows.cut(range(1, len(rows.texts) + 1))
    top = list(itertools.islice(filled, TOP_ROWS))
    if not top:
        raise InputError(f"{rows.source} is empty.")
    if header is False:
        return _head_without_header(top)
    if header is None:
        position = _find_header(rows.source, top)
    else:
        numbers = [row.number for row in top]
        if (header := whole_number("header", header, 1)) not in numbers:
            raise InputError(
                f"header must be one of the first {TOP_ROWS} rows of {rows.source} "
                f"that are not empty, not {header}."
            )
        position = numbers.index(header)
    number, cells = top[position]
    names = column_names(f"{rows.source}, row {number}", cells[: _extent(cells)])
    data = top[position + 1 :] or list(itertools.islice(filled, 1))
    if not data:
        raise InputError(f"{rows.source} has a header but no rows of data.")
    if _have_row_names(rows, names, data):
        names = ["", *names]
    return Head(top[:position], Row(number, names), data)


def _have_row_names(rows: FileRows, names: Sequence[str], data: Sequence[Row]) -> bool:
    """R writes each row's name first, and no cell for those in the header."""
    extents = [_extent(row.cells) for row in data]
    if max(extents) != len(names) + 1 or extents.count(len(names) + 1) < 2:
        return False
    firsts = [row.cells[0].strip() for row in data]
    if len(set(firsts)) < len(data) or any(len(r.cells) <= len(names) for r in data):
        return False
    # A decimal comma without quotes gives a row one cell too many as well.
    are_quoted = all(rows.texts[row.number - 1].startswith('"') for row in data)
    return are_quoted or _count_up(firsts) or not any(map(is_plain_number, firsts))


def _head_without_header(top: list[Row]) -> Head:
    # Rows with empty cells are data, so here only a lone cell is a title.
    wide = (position for position, row in enumerate(top) if len(row.cells) > 1)
    first = next(wide, 0)
    width = max(_extent(row.cells) for row in top)
    names = [str(position + 1) for position in range(width)]
    return Head(top[:first], Row(0, names), top[first:])


def _extent(cells: Sequence[str]) -> int:
    """Count the cells up to the last one that holds something."""
    return max(position for position, cell in enumerate(cells, 1) if cell.strip())


def _find_header(source: str, top: Sequence[Row]) -> int:
    """Return the position of the header: the first full row, unless that is data."""
    first = _first_full_row(top)
    if _is_dated_title(top[first], top[first + 1 :]):
        return first + 1
    if not _looks_like_data(top[first], top[first + 1 :]):
        return first
    if first > 0:
        # A header that lacks a name is less full than its rows, so it stands above.
        fullest = max(range(first), key=lambda position: top[position].filled)
        is_wide = top[fullest].filled > max(top[first].filled / 2, 1)
        if is_wide and not _looks_like_data(top[fullest], top[first:]):
            return fullest
    number = top[first].number
    raise InputError(
        f"{source} seems to have no header: row {number} looks like the data below "
        "it. Give `header=False`, which calls the columns 1, 2 and so on, or "
        f"`header={number}` if that row does name them."
    )


def _first_full_row(top: Sequence[Row]) -> int:
    """Return the position of the first row as full as the usual one further down."""
    counts = [filled for row in top if (filled := row.filled) > 1] or [1]
    usual = statistics.median_low(counts[len(counts) // 2 :])
    return next(position for position, row in enumerate(top) if row.filled >= usual)


def _is_dated_title(row: Row, below: Sequence[Row]) -> bool:
    """Above a table of two columns, a title such as "Survey, 2024" is a full row."""
    if len(below) < 2 or below[0].filled < row.filled:
        return False
    header, data = below[0].cells, below[1].cells
    return (
        [is_plain_number(cell) for cell in row.cells] == [False, True]
        and all(cell.strip() not in MISSING for cell in header[1:])
        and not any(map(is_plain_number, header))
        and any(map(is_plain_number, data))
    )


def _looks_like_data(row: Row, below: Sequence[Row]) -> bool:
    """A row is data if it holds numbers, or mostly words that recur in their column."""
    numbers, words, recurring = [], 0, 0
    for position, cell in enumerate(map(str.strip, row.cells)):
        if is_plain_number(cell):
            numbers.append(cell)
        elif cell not in MISSING:
            column = _filled_cells(below, position)
            if 2 * sum(map(is_plain_number, column)) > len(column):
                return False  # A word above numbers is a name.
            words += 1
            if cell in column:
                recurring += 1
    if not numbers:
        return 2 * recurring > words
    # Numbers name columns if they count up, as years and pixels do.
    next_numbers = []
    if below:
        next_numbers = list(filter(is_plain_number, below[0].cells))
    are_names = _count_up(numbers) and not _count_up(next_numbers)
    return not (are_names and words and not recurring)


def _filled_cells(rows: Sequence[Row], position: int) -> list[str]:
    cells = [row.cells[position].strip() for row in rows if position < len(row.cells)]
    return [cell for cell in cells if cell not in MISSING]


def _count_up(cells: Sequence[str]) -> bool:
    if len(cells) < 2 or not all(c.strip().isdecimal() and len(c) < 19 for c in cells):
        return False
    return all(int(b) == int(a) + 1 for a, b in itertools.pairwise(cells))
