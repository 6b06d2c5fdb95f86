"""A table's cells by column, before any of them is given a meaning."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tff_secagg.data.checks import Array, name_key, some
from tff_secagg.errors import InputError


class ParsedColumn(NamedTuple):
    """A column that pandas read as numbers, with NaN where a cell is missing.

    ``mark`` is the decimal mark that it assumed, or None if no cell has one.
    """

    values: Array
    mark: str | None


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

    @classmethod
    def of_frame(cls, frame: pd.DataFrame) -> Table:
        """Take a DataFrame's columns. Its index is not one of them."""
        names = column_names("The DataFrame", map(str, frame.columns))
        if frame.empty:
            raise InputError("The DataFrame is empty.")
        series = dict(zip(names, (column for _, column in frame.items()), strict=True))
        parsed = {
            name: ParsedColumn(column.to_numpy(np.float64, na_value=np.nan), None)
            for name, column in series.items()
            if column.dtype.kind in "iuf"
        }

        def read_text(wanted: Sequence[str], rows: int) -> dict[str, Array]:
            return {name: _as_text(series[name].iloc[:rows]) for name in wanted}

        rows = np.arange(len(frame))
        return cls("The DataFrame", list(series), rows, parsed, {}, read_text)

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
