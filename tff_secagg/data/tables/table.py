"""A table's cells by column, before any of them is given a meaning."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tff_secagg.data.checks import Array, name_key, some
from tff_secagg.data.labels import category_name
from tff_secagg.errors import InputError


class ParsedColumn(NamedTuple):
    """A column that pandas read as numbers, with NaN where a cell is missing.

    ``mark`` is the decimal mark that it assumed, or None if no cell has one.
    """

    values: Array
    mark: str | None

    def without(self, gaps: Sequence[float]) -> ParsedColumn:
        """Take these numbers for gaps."""
        if not gaps:
            return self
        values = np.where(np.isin(self.values, gaps), np.nan, self.values)
        return ParsedColumn(values, self.mark)


@dataclasses.dataclass(frozen=True)
class Table:
    """Named columns of equal length.

    A column's text takes ten times the memory of its numbers and is seldom needed, so
    for the ``parsed`` columns it is read only when `cells` asks for it.

    Attributes:
        source: What messages call the table.
        columns: The names, in order.
        rows: The number that messages give each row.
        parsed: The columns that are known as numbers.
        text: The columns that are known as text, in arrays of ``str`` objects.
        read_text: Returns the text of the named columns, in at most so many rows.
        separator: What stood between a file's cells.
        encoding: The name of a file's encoding.
        cut_short: For each column that some row does not reach, the first such row.
        notes: What a user is told about how the file was laid out.
        label: The column of labels, if they were given apart from the features.
        empty_last_columns: How many empty cells end the rows of a file without a
            header. They are columns only if another site fills them.
        gap_numbers: Numbers that stand for gaps, such as -999.
        earlier_rules: As for `Reading`.
    """

    source: str
    columns: Sequence[str]
    rows: Array
    parsed: dict[str, ParsedColumn]
    text: dict[str, Array]
    read_text: Callable[[Sequence[str], int], dict[str, Array]]
    separator: str | None = None
    encoding: str | None = None
    cut_short: Mapping[str, int] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()
    label: str | None = None
    empty_last_columns: int = 0
    gap_numbers: Sequence[float] = ()
    earlier_rules: bool = False

    @classmethod
    def of_frame(cls, source: str, frame: pd.DataFrame) -> Table:
        """Take a DataFrame's columns. Its index is not one of them."""
        names = column_names(source, map(str, frame.columns))
        if frame.empty:
            raise InputError(f"{source} is empty.")
        series = dict(zip(names, (column for _, column in frame.items()), strict=True))
        parsed = {
            name: ParsedColumn(column.to_numpy(np.float64, na_value=np.nan), None)
            for name, column in series.items()
            if column.dtype.kind in "iuf"
        }

        def read_text(wanted: Sequence[str], rows: int) -> dict[str, Array]:
            return {name: _as_text(series[name].iloc[:rows]) for name in wanted}

        rows = np.arange(len(frame))
        return cls(source, list(series), rows, parsed, {}, read_text)

    def check_whole(self, name: str) -> None:
        """Refuse to use a column that some row does not reach."""
        if name in self.cut_short:
            raise InputError(
                f"{self.source}, row {self.cut_short[name]}: the row ends before the "
                f"column {name!r}. Complete it, or delete it if it is a note."
            )

    def cells(self, name: str) -> Array:
        """Return a column as text."""
        self.check_whole(name)
        self.load_text([name])
        return self.text[name]

    def load_text(self, names: Iterable[str]) -> None:
        """Read these columns' text in one pass over the file, not in one for each."""
        if unread := [name for name in names if name not in self.text]:
            self.text.update(self.read_text(unread, len(self.rows)))

    def place(self, name: str, row: int) -> str:
        """Say where a cell is."""
        return f"{self.source}, row {self.rows[row]}, column {name!r}"

    def take(self, positions: Array) -> Table:
        """Keep the rows at these positions, of which there is at least one."""

        def read_text(names: Sequence[str], rows: int) -> dict[str, Array]:
            wanted = positions[:rows]
            found = self.read_text(names, int(wanted.max()) + 1)
            return {name: cells[wanted] for name, cells in found.items()}

        return dataclasses.replace(
            self,
            rows=self.rows[positions],
            parsed={
                name: ParsedColumn(values[positions], mark)
                for name, (values, mark) in self.parsed.items()
            },
            text={name: cells[positions] for name, cells in self.text.items()},
            read_text=read_text,
        )

    def with_gaps(self, words: Sequence[str]) -> Table:
        """Empty the cells that hold one of these words or numbers."""
        if not words:
            return self
        keys = {category_name(word).casefold() for word in words}
        gap_numbers = []
        for word in words:
            with contextlib.suppress(ValueError):
                gap_numbers.append(float(word))

        def emptied(columns: Mapping[str, Array]) -> dict[str, Array]:
            return {name: _emptied(cells, keys) for name, cells in columns.items()}

        return dataclasses.replace(
            self,
            parsed={
                name: one.without(gap_numbers) for name, one in self.parsed.items()
            },
            text=emptied(self.text),
            read_text=lambda names, rows: emptied(self.read_text(names, rows)),
            gap_numbers=gap_numbers,
        )

    def with_empty(self, names: Sequence[str]) -> Table:
        """Add columns that hold only gaps."""

        def read_text(wanted: Sequence[str], rows: int) -> dict[str, Array]:
            found = {name: np.full(rows, "", object) for name in names}
            if stored := [name for name in wanted if name not in names]:
                found |= self.read_text(stored, rows)
            return found

        columns = [*self.columns, *names]
        return dataclasses.replace(self, columns=columns, read_text=read_text)

    def renamed(self, names: Mapping[str, str]) -> Table:
        """Give some columns other names."""
        new = {name: names.get(name, name) for name in self.columns}
        columns = column_names(self.source, new.values())
        old = {value: name for name, value in new.items()}

        def read_text(wanted: Sequence[str], rows: int) -> dict[str, Array]:
            found = self.read_text([old[name] for name in wanted], rows)
            return {new[name]: cells for name, cells in found.items()}

        return dataclasses.replace(
            self,
            columns=columns,
            parsed={new[name]: column for name, column in self.parsed.items()},
            text={new[name]: cells for name, cells in self.text.items()},
            read_text=read_text,
            cut_short={new[n]: row for n, row in self.cut_short.items() if n in new},
        )

    def find(self, given: object, argument: str) -> str:
        """Return the column that a user's argument names."""
        if (name := str(given)) in self.columns:
            return name
        if found := self.find_usual([name_key(name)], argument):
            return found
        raise InputError(f"{self.source} has no column {name!r}. {self.listing()}")

    def find_usual(self, keys: Sequence[str], argument: str) -> str | None:
        """Return the column whose `name_key` is one of these, if any."""
        found = [name for name in self.columns if name_key(name) in keys]
        if len(found) > 1:
            raise InputError(
                f"{self.source}: columns {found[0]!r} and {found[1]!r} could both be "
                f"meant. Give one, spelt exactly, with {argument}."
            )
        return next(iter(found), None)

    def listing(self) -> str:
        """Name the columns, for a message."""
        listed = f"The columns are {some(map(repr, self.columns), 20)}."
        if self.separator is None:
            return listed
        return f"{listed} If those are not the names, set `header=` or `separator=`."


def _emptied(cells: Array, keys: Collection[str]) -> Array:
    codes, distinct = pd.factorize(cells)
    is_gap = np.array([category_name(cell).casefold() in keys for cell in distinct])
    return np.where(is_gap[codes], "", cells)


def _as_text(column: pd.Series) -> Array:
    """Spell a DataFrame's column as a file would have it."""
    if column.dtype.kind == "f":
        numbers = column.to_numpy(np.float64, na_value=np.nan).tolist()
        cells = [repr(number).removesuffix(".0") for number in numbers]
    else:
        filled = column.astype(object).where(column.notna(), "")
        # pandas compares strings only up to a NUL.
        cells = [str(cell).replace("\0", " ") for cell in filled.tolist()]
    return np.array(cells, object)


def column_names(place: str, cells: Iterable[str]) -> list[str]:
    """Tidy a header's cells, and refuse a name that comes twice."""
    names = [re.sub(r"\s+", " ", cell).strip() for cell in cells]
    first: dict[str, int] = {}
    for position, name in enumerate(names):
        if name and first.setdefault(name, position) != position:
            raise InputError(
                f"{place}: columns {first[name] + 1} and {position + 1} are both "
                f"called {name!r}. The header must name each column once."
            )
    return names
