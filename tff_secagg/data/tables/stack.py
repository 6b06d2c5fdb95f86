"""The tables of several sites, one below the other. A lone table is a stack of one.

Each table keeps its own layout, decimal mark and row numbers. What they share is the
names of their columns, which are all spelt as the first site that has them spells them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from tff_secagg.data.checks import Array, name_key
from tff_secagg.data.labels import client_names
from tff_secagg.data.reading import Reading
from tff_secagg.data.tables.table import Table
from tff_secagg.errors import InputError

LABELS = ("label", "labels", "target", "class")
CLIENTS = ("client", "clientid")


@dataclasses.dataclass(frozen=True)
class Stack:
    """Tables whose rows are counted through, from the first table to the last.

    Attributes:
        source: What messages call the whole.
        tables: At least one.
        label: The column of labels, which every table has.
        client: The column that names each row's client, if there is one.
        sites: The name of each table's site, or None for a lone table.
    """

    source: str
    tables: Sequence[Table]
    label: str
    client: str | None = None
    sites: Sequence[str] | None = None

    @classmethod
    def of(
        cls,
        source: str,
        tables: Sequence[Table],
        sites: Sequence[str] | None,
        reading: Reading,
    ) -> Stack:
        """Find the label and the client, and match the sites' columns by name."""
        label = _label_column(tables[0], reading.label)
        if sites is None:
            client = _role(tables[0], reading.client, CLIENTS, "`client=`")
            return cls(source, tables, label, client)
        reading.refuse("Each site is one client", "client")
        return cls(source, _matched(tables, label, reading), label, sites=sites)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @functools.cached_property
    def _starts(self) -> Array:
        """The position of each table's first row, and then the number of rows."""
        return np.cumsum([0, *(len(table.rows) for table in self.tables)])

    @functools.cached_property
    def columns(self) -> list[str]:
        """The names that any table has."""
        names = (name for table in self.tables for name in table.columns)
        return list(dict.fromkeys(names))

    def has(self, given: str) -> bool:
        """Tell whether any table has a column of this name."""
        return name_key(given) in map(name_key, self.columns)

    def find(self, given: str, argument: str) -> str:
        """Return the column that a user's argument names."""
        whole = dataclasses.replace(
            self.tables[0], source=self.source, columns=self.columns
        )
        return whole.find(given, argument)

    def require_everywhere(self, name: str) -> None:
        """Refuse to use a column that only some sites have."""
        lacking = [table for table in self.tables if name not in table.columns]
        if not lacking:
            return
        holder = next(table for table in self.tables if name in table.columns)
        if 2 * len(lacking) > len(self.tables):
            problem = f"{holder.source} has a column {name!r} that {lacking[0].source}"
            problem += " lacks"
        else:
            problem = f"{lacking[0].source} has no column {name!r}, as {holder.source}"
            problem += " does"
        raise InputError(
            f"{problem}. Give it to every site under one name, empty if need be, or "
            "leave it out with `ignore=`."
        )

    def cells(self, name: str) -> Array:
        """Return a column as text."""
        return np.concatenate([table.cells(name) for table in self.tables])

    def clients(self) -> Array | None:
        """Return the name of each row's client, if the data names them."""
        if self.sites is not None:
            return np.repeat(np.array(self.sites, object), np.diff(self._starts))
        if self.client is None:
            return None
        place = functools.partial(self.place, self.client)
        return client_names(self.cells(self.client), place)

    def place(self, name: str, row: int) -> str:
        """Say where a cell is, in its own table."""
        at = self._table_of(row)
        return self.tables[at].place(name, row - self._starts[at])

    def row_numbers(self, rows: Array) -> Iterator[str]:
        """Yield the number that each of these rows has in its own table."""
        for row in rows:
            at = self._table_of(row)
            number = str(self.tables[at].rows[row - self._starts[at]])
            if self.sites is None:
                yield number
            else:
                yield f"{number} of {self.sites[at]!r}"

    def by_table(self, values: Array) -> list[Array]:
        """Cut an array with a value for each row into one for each table."""
        return np.split(values, self._starts[1:-1])

    def take(self, wanted: Array) -> Stack:
        """Keep the rows that are marked True. A table left without any goes."""
        masks = self.by_table(wanted)
        kept = [at for at, mask in enumerate(masks) if mask.any()]
        tables = [self.tables[at].take(np.flatnonzero(masks[at])) for at in kept]
        sites = None
        if self.sites is not None:
            sites = [self.sites[at] for at in kept]
        return dataclasses.replace(self, tables=tables, sites=sites)

    def _table_of(self, row: int) -> int:
        return int(np.searchsorted(self._starts, row, "right")) - 1


def _label_column(table: Table, given: str | None) -> str:
    label = table.label or _role(table, given, LABELS, "`label=`")
    if label is None:
        raise InputError(
            f"{table.source}: name the label column with `label=`. {table.listing()}"
        )
    return label


def _role(
    table: Table, given: str | None, usual: Sequence[str], argument: str
) -> str | None:
    if given is None or given == "":
        return table.find_usual(usual, argument)
    return table.find(given, argument)


def _matched(tables: Sequence[Table], label: str, reading: Reading) -> list[Table]:
    """Give the columns that mean the same one spelling."""
    if reading.header is False:
        tables = _of_one_width(tables)
    known: set[str] = set()
    by_key: dict[str, str] = {}
    matched = []
    for table in tables:
        names = {}
        for name in set(table.columns) - known:
            spelling = by_key.get(name_key(name), name)
            if spelling not in table.columns:
                names[name] = spelling
        names[_label_column(table, reading.label)] = label
        table = table.renamed(names)
        for name in table.columns:
            known.add(name)
            by_key.setdefault(name_key(name), name)
        matched.append(table)
    return matched


def _of_one_width(tables: Sequence[Table]) -> list[Table]:
    """Without a header only its position names a column, so one too few shifts all."""
    widest = max(tables, key=lambda table: len(table.columns))
    widened = []
    for table in tables:
        absent = widest.columns[len(table.columns) :]
        if len(absent) > table.empty_last_columns:
            raise InputError(
                f"{table.source} has {len(table.columns)} columns and {widest.source} "
                f"has {len(widest.columns)}. Without a header they cannot be matched."
            )
        widened.append(table.with_empty(absent))
    return widened
