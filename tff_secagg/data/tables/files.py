"""Reads a CSV or TSV file into a `Table`, with ``pandas.read_csv``.

pandas is not left to infer the columns' types, since it would read the label "007" as
7 and "-0" as 0. A column whose first rows hold only simple numbers is read as floats,
and every other column as text. Either way a cell comes to mean the same, so this
choice decides only how fast a file loads.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tff_secagg.data.checks import Array, name_key, some
from tff_secagg.data.labels import MISSING
from tff_secagg.data.reading import Reading
from tff_secagg.data.tables import layout
from tff_secagg.data.tables.rows import SEPARATORS, FileRows, Rectangle, Row
from tff_secagg.data.tables.table import ParsedColumn, Table
from tff_secagg.data.text_files import read_text
from tff_secagg.errors import InputError

_SAMPLE_ROWS = 20
_SIMPLE_NUMBER = {
    mark: re.compile(rf"[+-]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][+-]?\d+)? *", re.ASCII)
    for mark in ".,"
}
_PANDAS = tuple(int(part) for part in pd.__version__.split(".")[:2])


def read_file(path: Path, reading: Reading, as_text: Collection[str] = ()) -> Table:
    """Read a file of text. The columns in ``as_text`` are not read as floats."""
    text, encoding = read_text(path, reading.encoding)
    if reading.code_page and not reading.encoding and encoding == "cp1252":
        text, encoding = read_text(path, reading.code_page)
    lines = text.split("\n")
    del text  # Each copy of a large file is dropped as soon as the next one is made.
    return read_lines(str(path), lines, reading, as_text, encoding=encoding)


def read_lines(
    source: str,
    lines: list[str],
    reading: Reading,
    as_text: Collection[str],
    *,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """Read the lines of a file in an encoding, or of a sheet. This empties the list."""
    separator = reading.separator
    if separator is None:
        separator = layout.find_separator(lines)
    elif not isinstance(separator, str) or len(separator) != 1 or separator in '"\r\n':
        raise InputError(f"separator must be one character, not {separator!r}.")
    is_aligned = separator == " " and reading.separator is None
    if is_aligned:
        lines[:] = map(str.rstrip, lines)
    rows = FileRows.of_lines(source, lines, separator)
    head = layout.find_head(rows, reading.header)
    notes = _describe(rows, head, encoding, sheet)
    first = head.data[0].number
    rectangle = rows.rectangle(head.header, first, reading.keeps_empty_rows)
    lines.clear()
    del rows
    if is_aligned and rectangle.cut_short:
        raise InputError(
            f"{source}, row {min(rectangle.cut_short.values())}: a cell is absent, and "
            "spaces do not show which. Write NA for a gap."
        )

    names = head.header.cells
    reader = _Reader(rectangle, {name: at for at, name in enumerate(names) if name})
    sample = head.data[:_SAMPLE_ROWS]
    mark, numeric = _numeric_columns(names, sample, separator)
    text_keys = {name_key(str(name)) for name in as_text}
    numeric = [name for name in numeric if name_key(name) not in text_keys]
    gaps_seen = any(not MISSING.isdisjoint(row.cells) for row in sample)
    parsed, cells = reader.read_all(numeric, mark, gaps_seen)
    return Table(
        source,
        list(reader.positions),
        rectangle.numbers,
        parsed,
        cells,
        reader.read_text,
        separator,
        encoding,
        rectangle.cut_short,
        notes,
        empty_last_columns=max(min(len(row.cells) for row in sample) - len(names), 0),
    )


def _describe(
    rows: FileRows, head: layout.Head, encoding: str | None, sheet: str | None
) -> list[str]:
    header = "no header"
    if head.header.number:
        header = f"header in row {head.header.number}"
    between = {**SEPARATORS, " ": "spaces"}.get(rows.separator, repr(rows.separator))
    notes = [f"Layout: {header}, {between} between cells, {encoding} text"]
    if sheet is not None:
        notes = [f"Layout: {header} of {sheet}"]
    if head.titles:
        notes.append(f"Titles, skipped: row {some(row.number for row in head.titles)}")
    if not head.header.cells[0]:
        notes.append("Skipped: the first column, which has no name")
    if rows.multiline:
        notes.append(f"Quoted cells of several lines: row {some(rows.multiline)}")
    return notes


def _numeric_columns(
    names: Sequence[str], sample: Sequence[Row], separator: str
) -> tuple[str, list[str]]:
    """Return the decimal mark with which the most columns are numbers, and those."""
    numeric: dict[str, list[str]] = {".": [], ",": []}
    for position, name in enumerate(names):
        cells = {row.cells[position] for row in sample if position < len(row.cells)}
        cells -= MISSING
        for mark, pattern in _SIMPLE_NUMBER.items():
            if name and all(map(pattern.fullmatch, cells)):
                numeric[mark].append(name)
    usual = layout.usual_mark(separator)
    best = max(numeric, key=lambda mark: (len(numeric[mark]), mark == usual))
    return best, numeric[best]


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Reads the columns of a rectangle, which ``positions`` finds by name."""

    rectangle: Rectangle
    positions: dict[str, int]

    def read_all(
        self, numeric: Sequence[str], mark: str, gaps_seen: bool
    ) -> tuple[dict[str, ParsedColumn], dict[str, Array]]:
        """Read these columns as numbers where that works, and the others as text."""
        columns = self._read_floats(numeric, mark, gaps_seen)
        assumed = None
        if mark.encode() in self.rectangle.content:
            assumed = mark
        parsed = {}
        for name in [name for name in numeric if columns[name].dtype != object]:
            values = columns.pop(name)
            if not np.isinf(values).any():  # pandas reads the word "inf" as a number.
                parsed[name] = ParsedColumn(values, assumed)
        return parsed, columns

    def read_text(self, names: Sequence[str], rows: int) -> dict[str, Array]:
        """Read the first rows of these columns as text."""
        return self._read(dict.fromkeys(names, object), rows=rows)

    def _read_floats(
        self, numeric: Sequence[str], mark: str, gaps_seen: bool
    ) -> dict[str, Array]:
        """Read as the first rows suggest, and again if a later cell does not fit."""
        as_text = dict.fromkeys(self.positions, object)
        types = as_text | dict.fromkeys(numeric, float)
        if not gaps_seen:  # Not looking for gaps saves a quarter of pandas' time.
            with contextlib.suppress(ValueError):
                return self._read(types, mark, gaps=False)
        with contextlib.suppress(ValueError):
            return self._read(types, mark)
        # Some cell is no simple number. pandas does not say in which column, but that
        # shows in the types that it infers.
        inferred = self._read(dict.fromkeys(numeric), mark)
        numeric = [name for name in numeric if inferred[name].dtype.kind in "if"]
        return self._read(as_text | dict.fromkeys(numeric, float), mark)

    def _read(
        self,
        types: Mapping[str, type | None],
        mark: str = ".",
        *,
        rows: int | None = None,
        gaps: bool = True,
    ) -> dict[str, Array]:
        """Read the named columns with these types. pandas infers those of None."""
        by_position = {self.positions[name]: kind for name, kind in types.items()}
        with_gaps = [
            at for at, kind in by_position.items() if gaps and kind is not object
        ]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            frame = pd.read_csv(
                io.BytesIO(self.rectangle.content),
                sep=self.rectangle.separator,
                header=None,
                skipinitialspace=True,
                skip_blank_lines=False,
                usecols=list(by_position),
                nrows=rows,
                dtype={at: kind for at, kind in by_position.items() if kind},
                decimal=mark,
                keep_default_na=False,
                na_filter=bool(with_gaps),
                na_values=dict.fromkeys(with_gaps, MISSING),
                **self._exact_floats,
            )
        columns = {position: column.to_numpy() for position, column in frame.items()}
        return {name: columns[self.positions[name]] for name in types}

    @functools.cached_property
    def _exact_floats(self) -> dict[str, str]:
        """The options with which pandas rounds every number as Python's float does.

        Before 3.1, its quick parser does that only for up to 15 digits and no exponent.
        """
        if _PANDAS >= (3, 1):
            return {}
        digits_as_zeros = bytes.maketrans(b"123456789E", b"000000000e")
        marks = b".,".replace(self.rectangle.separator.encode(), b"")
        shapes = self.rectangle.content.translate(digits_as_zeros, marks)
        if b"0" * 16 in shapes or b"0e" in shapes:
            return {"float_precision": "round_trip"}
        return {}
