"""Checks the shape of a file's rows, and hands pandas a rectangle.

``pandas.read_csv`` fills a short row with gaps, drops the end of a long one when it
reads only some columns, and lets a stray quotation mark swallow the lines below. It
reports none of this, and it loses count of the rows that it skips. So the rows are
checked here first, which needs no more than the number of cells in each. Only the
few irregular rows are cut into cells.
"""

from __future__ import annotations

import csv
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tff_secagg.data.checks import MAX_VALUES, Array
from tff_secagg.errors import InputError

# In a tie the first wins, since cells often hold commas and seldom tabs.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}


class Row(NamedTuple):
    """A row that is not empty. Rows count from 1, as a spreadsheet shows them."""

    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """How many cells hold something. A column of row numbers needs no name."""
        return 1 + sum(map(bool, map(str.strip, self.cells[1:])))


class Rectangle(NamedTuple):
    """CSV in which every row has as many cells as the header.

    Attributes:
        content: The rows of data, in UTF-8.
        separator: What stands between the cells.
        numbers: The number that each row had in the file.
        cut_short: For each column that some row did not reach, the first such row.
    """

    content: bytes
    separator: str
    numbers: Array
    cut_short: dict[str, int]


@dataclasses.dataclass(frozen=True)
class FileRows:
    """All rows of a file, the empty ones too, not yet cut into cells.

    Attributes:
        source: What messages call the file.
        separator: What stands between the cells.
        texts: Each row: a line, or several if a quoted cell has line breaks.
        widths: How many cells each row has.
        multiline: The numbers of the rows that take several lines.
    """

    source: str
    separator: str
    texts: list[str]
    widths: list[int]
    multiline: list[int]

    @classmethod
    def of_lines(cls, source: str, lines: list[str], separator: str) -> FileRows:
        """Group lines into rows, and refuse a quotation mark that is never closed."""
        if '"' not in "".join(lines):
            widths = [line.count(separator) + 1 for line in lines]
            return cls(source, separator, lines, widths, [])
        rows = cls(source, separator, [], [], [])
        # One empty line is added. Only a quotation mark that is still open takes it in.
        reader = csv.reader([*lines, ""], delimiter=separator, skipinitialspace=True)
        start = 0
        try:
            for cells in reader:
                end = reader.line_num
                if end > start + 1:
                    rows._add_multiline(lines[start:end], len(cells), end <= len(lines))
                elif start < len(lines):
                    rows.texts.append(lines[start])
                    rows.widths.append(len(cells))
                start = end
        except csv.Error:
            raise _overlong_cell(source, len(rows.texts) + 1) from None
        return rows

    def _add_multiline(self, lines: list[str], width: int, is_closed: bool) -> None:
        number = len(self.texts) + 1
        whole = sum(line.count(self.separator) >= max(width - 1, 1) for line in lines)
        problem = f"{self.source}, row {number}: a quotation mark is never closed"
        if whole > 1:
            raise InputError(
                f"{problem} on its line, and would merge {whole} rows. Delete it, or "
                "the cell's line breaks."
            )
        if not is_closed:
            raise InputError(f"{problem}.")
        self.texts.append("\n".join(lines))
        self.widths.append(width)
        self.multiline.append(number)

    def cut(self, numbers: Sequence[int]) -> Iterator[Row]:
        """Cut these rows into cells, and skip the empty ones."""
        texts = (self.texts[number - 1] for number in numbers)
        reader = csv.reader(texts, delimiter=self.separator, skipinitialspace=True)
        try:
            for number, cells in zip(numbers, reader, strict=True):
                if any(map(str.strip, cells)):
                    yield Row(number, cells)
        except csv.Error:
            raise _overlong_cell(self.source, numbers[reader.line_num - 1]) from None

    def rectangle(self, header: Row, first: int, keeps_empty: bool) -> Rectangle:
        """Return the rows of data, which begin at the row numbered ``first``."""
        while keeps_empty and first > 1 and not any(self.cut([first - 1])):
            first -= 1
        names, texts = header.cells, self.texts[first - 1 :]
        # A first column without a name numbers the rows, as pandas and R write it.
        unnamed = [position for position in range(1, len(names)) if not names[position]]
        irregular = np.fromiter(self.widths, np.intp)[first - 1 :] != len(names)
        irregular[self._may_be_empty_or_header(texts, names)] = True
        separator = self.separator
        if unnamed or separator not in SEPARATORS:
            # pandas takes only a separator of one byte, so these files get commas.
            irregular[:], separator = True, ","

        kept, values = ~irregular, int(np.count_nonzero(~irregular)) * len(names)
        cut_short: dict[str, int] = {}
        for row in self.cut((first + np.flatnonzero(irregular)).tolist()):
            self._check_cells(row, header, unnamed)
            if (values := values + len(names)) > MAX_VALUES:
                break
            for name in names[len(row.cells) :]:
                cut_short.setdefault(name, row.number)
            texts[row.number - first] = _quoted(row.cells, len(names), separator)
            kept[row.number - first] = True
        if keeps_empty and kept.any():
            # As in pandas, a blank line is no row. Those at the end displace no other.
            for position in np.flatnonzero(~kept[: np.flatnonzero(kept)[-1]]):
                if texts[position].strip(" "):
                    if (values := values + len(names)) > MAX_VALUES:
                        break
                    texts[position] = _quoted([], len(names), separator)
                    kept[position] = True
        if values > MAX_VALUES:
            raise InputError(
                f"{self.source} is over the limit of {MAX_VALUES:,} cells."
            )
        text = "\n".join(itertools.compress(texts, kept.tolist()))
        # pandas drops a byte-order mark at the start. It must not be a cell's own.
        content = text.encode("utf-8-sig", errors="replace")
        return Rectangle(content, separator, first + np.flatnonzero(kept), cut_short)

    def _may_be_empty_or_header(self, texts: list[str], names: list[str]) -> list[int]:
        """Find the rows that hold nothing, or begin with the first column's name."""
        separator = re.escape(self.separator)
        first_name = next(filter(None, names))
        name = re.escape(first_name).replace('"', '"*')
        start = re.compile(rf'[\s"{separator}]*(?:$|{name}(?:["{separator}]|$))')
        return list(itertools.compress(itertools.count(), map(start.match, texts)))

    def _check_cells(self, row: Row, header: Row, unnamed: list[int]) -> None:
        number, cells = row
        width = len(header.cells)
        for position in (*unnamed, *range(width, len(cells))):
            if position < len(cells) and cells[position].strip():
                raise InputError(
                    f"{self.source}, row {number}, column {position + 1}: a value "
                    "under no header. Name the column, put quotes around cells that "
                    "hold the separator, or set `header=`."
                )
        if header.number and cells[:width] == header.cells:
            raise InputError(
                f"{self.source}, row {number} repeats the header. Delete it."
            )


def _quoted(cells: list[str], width: int, separator: str) -> str:
    """Write a row again with exactly ``width`` cells."""
    cells = cells[:width] + [""] * (width - len(cells))
    if '"' in "".join(cells):
        cells = [cell.replace('"', '""') for cell in cells]
    return '"' + f'"{separator}"'.join(cells) + '"'


def _overlong_cell(source: str, number: int) -> InputError:
    return InputError(
        f"{source}, row {number}: a quotation mark is never closed, or a cell has over "
        f"{csv.field_size_limit():,} characters."
    )
