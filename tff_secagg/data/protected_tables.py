"""Loads tables for a private run, by the rule that `protected.py` explains.

Two things are normally found from a whole file: its decimal mark and its encoding.
Where one protected row could change either of them, and so change how the other rows
are read, the file is refused until the user names it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from tff_secagg.data import row_draws
from tff_secagg.data.checks import Array
from tff_secagg.data.examples import Examples
from tff_secagg.data.formats.table import (
    has_label,
    open_stack,
    table_examples,
    unused_columns,
)
from tff_secagg.data.labels import (
    MISSING,
    category_name,
    class_positions,
    refuse_near_classes,
)
from tff_secagg.data.protected_rows import (
    NO_PUBLIC_ROWS,
    Declaration,
    Draw,
    ProtectedData,
)
from tff_secagg.data.reading import Reading
from tff_secagg.data.sources import Parts
from tff_secagg.data.tables.columns import Columns, refuse_mixed_units
from tff_secagg.data.tables.layout import usual_mark
from tff_secagg.data.tables.numbers import parse_numbers
from tff_secagg.data.tables.stack import Stack
from tff_secagg.data.tables.table import Table
from tff_secagg.errors import InputError


def load_protected_tables(
    parts: Parts, public_parts: Parts | None, declaration: Declaration, reading: Reading
) -> ProtectedData:
    """Load one table, or one for each site."""
    if public_parts is None and declaration.share is None:
        raise InputError(NO_PUBLIC_ROWS)
    stack = open_stack(parts, reading)
    if reading.encoding is None:
        for table in stack.tables:
            _refuse_mixed_encodings(table)
    unused = unused_columns(stack, reading)
    features = [name for name in stack.columns if name not in unused]
    clients, client_ids = stack.clients(), None
    if clients is not None:
        client_ids = list(dict.fromkeys(clients))

    if public_parts is None:
        keys = functools.partial(_keys, stack, set(features))
        draw = declaration.draw(keys, clients, client_ids)
        public_stack = _public_share(stack, draw.is_public)
        stack = stack.take(~draw.is_public)
    else:
        draw = Draw(np.zeros(len(stack), bool), client_ids, whole_clients=False)
        public_stack = _open_public(public_parts, stack, reading)
    for name in features:
        if not public_stack.has(name):
            raise InputError(
                f"{public_stack.source} has no column {name!r} in its public rows, so "
                "nothing public says how to read it. Add it there, or leave it out "
                "with `ignore=`."
            )
    public = _public_examples(public_stack, unused - {stack.label}, reading)
    preprocessing = public.preprocessing
    if draw.whole_clients or reading.earlier_rules:
        public = dataclasses.replace(public, clients=None)
    # The usual summary has row numbers, which would count the protected rows between.
    public._with(preprocessing, "; ".join(parts.notes))

    x, y, usable = _encode(stack, public_stack, public, reading)
    if clients is not None:
        clients = clients[~draw.is_public]
    return ProtectedData.of(
        x,
        y,
        clients,
        public,
        usable,
        has_label(stack),
        draw.client_ids,
        draw.whole_clients,
    )


def _public_share(stack: Stack, is_public: Array) -> Stack:
    rows = is_public & has_label(stack)
    if not rows.any():
        raise InputError("No public row has a label. Declare more rows public.")
    tables = []
    for table in stack.tables:
        if table.separator is not None:
            # What was parsed of a file's whole columns must not decide how its public
            # rows are read. A DataFrame's numbers were never text.
            table.load_text(table.parsed)
            table = dataclasses.replace(table, parsed={})
        tables.append(table)
    return dataclasses.replace(stack, tables=tables).take(rows)


def _open_public(parts: Parts, protected: Stack, reading: Reading) -> Stack:
    """Open the public data, which need not name its clients."""
    stack = open_stack(parts, dataclasses.replace(reading, client=None))
    client = protected.client or stack.client
    if client is None or stack.sites is not None or not stack.has(client):
        return stack
    client = stack.find(client, "`client=`")
    if not MISSING.isdisjoint(map(str.strip, stack.cells(client))):
        return dataclasses.replace(stack, client=None)
    return dataclasses.replace(stack, client=client)


def _public_examples(stack: Stack, unused: set[str], reading: Reading) -> Examples:
    """Read the public rows as `load` would. They may lack the unused columns."""
    ignore = [name for name in unused if stack.has(name)]
    return table_examples(stack, dataclasses.replace(reading, ignore=ignore))


def _encode(
    stack: Stack, public_stack: Stack, public: Examples, reading: Reading
) -> tuple[Array, Array, Array]:
    """Return the protected rows' features and labels, and which labels are usable."""
    preprocessing = public.preprocessing
    assert preprocessing is not None
    preprocessing._check_size(len(stack))
    label, numeric = public_stack.label, list(preprocessing._numeric)
    if not public.classes:
        numeric.append(label)
    tables = [_spelt_as(table, stack.label, label, numeric) for table in stack.tables]
    readers = [Columns(table) for table in (*public_stack.tables, *tables)]
    for name in numeric:
        refuse_mixed_units(name, readers)
    marks = [reading.decimal] * len(tables)
    if reading.decimal is None:
        marks = list(_decimal_marks(tables, public_stack, numeric))
    marked = list(zip(tables, marks, strict=True))
    raws = (preprocessing._read(table, mark) for table, mark in marked)
    x = np.concatenate([preprocessing._encode(raw) for raw in raws])
    if not public.classes:
        targets = [Columns(table).numbers([label], mark) for table, mark in marked]
        y = np.concatenate([found[label] for found in targets])
        return x, y, ~np.isnan(y)
    labels = stack.cells(stack.label)
    y = class_positions(labels, public.classes)
    if reading.label_task is None:
        place = functools.partial(stack.place, stack.label)
        refuse_near_classes(labels, y < 0, public.classes, place)
    return x, y, y >= 0


def _spelt_as(table: Table, own_label: str, label: str, names: Sequence[str]) -> Table:
    """Give a table's label and these columns the names that the public rows have."""
    table = table.renamed({own_label: label})
    return table.renamed({table.find(name, "its own name"): name for name in names})


def _keys(stack: Stack, features: Collection[str]) -> row_draws.Keys:
    """Return a key for each row that is the same however its file was saved."""
    canonical = functools.cache(_canonical)
    for table in stack.tables:
        names = sorted(name for name in table.columns if name in features)
        if not names:
            raise InputError(f"{table.source} has no column of features.")
        table.load_text(names)
        for cells in zip(*(map(canonical, table.cells(n)) for n in names), strict=True):
            # Without a header, one row's last cell can add an empty column to all.
            pairs = zip(names, cells, strict=True)
            yield "\0".join(f"{name}={cell}" for name, cell in pairs if cell).encode()


def _canonical(cell: str) -> str:
    name = category_name(cell)
    try:
        return repr(float(name.replace(",", ".")))
    except ValueError:
        return name


def _decimal_marks(
    tables: Sequence[Table], public: Stack, names: Sequence[str]
) -> Iterator[str]:
    """Yield each table's mark, which its public rows or its separator must bear out."""
    by_source, by_separator = {}, {}
    for table in public.tables:
        mark = Columns(table).decimal_mark(names)
        by_source[table.source, table.separator] = mark
        by_separator[table.separator] = mark
    for table in tables:
        expected = by_separator.get(table.separator, usual_mark(table.separator))
        expected = by_source.get((table.source, table.separator), expected)
        yield _decimal_mark(table, names, expected)


def _decimal_mark(table: Table, names: Sequence[str], expected: str) -> str:
    """Return the protected rows' mark, unless some of them decide how others read."""
    found = Columns(table).decimal_mark(names)
    if found == expected:
        return found
    if table.separator is None:  # No mark changes a DataFrame's own numbers.
        names = [name for name in names if name not in table.parsed]
    table.load_text(names)
    for column in names:
        cells = table.cells(column)
        one, other = (parse_numbers(cells, m) for m in (found, expected))
        differs: Array = np.isfinite(one) & np.isfinite(other) & (one != other)
        if differs.any():
            row = int(differs.argmax())
            raise InputError(
                f"{table.place(column, row)}: {cells[row].strip()!r} could have a "
                "decimal mark or a thousands separator, and the public rows do not "
                'say which. Give `decimal="."` or `decimal=","`.'
            )
    return found


def _refuse_mixed_encodings(table: Table) -> None:
    """One row that is not UTF-8 must not change how all the others are read."""
    if table.encoding is None or table.encoding.startswith("utf"):
        return
    if table.encoding != "cp1252":  # Any other encoding was guessed from all the rows.
        raise InputError(
            f"{table.source} is in neither UTF-8 nor Windows-1252. Save the file in "
            "one encoding, or name it with `encoding=`."
        )
    # The columns of numbers are all ASCII.
    for text in itertools.chain(table.columns, *table.text.values()):
        if not text.isascii() and _is_misread_utf_8(text):
            raise InputError(
                f"{table.source}: some text, read as {text.strip()[:40]!r}, is UTF-8, "
                "and the rest is not. Save the file in one encoding, or name it with "
                "`encoding=`."
            )


def _is_misread_utf_8(cell: str) -> bool:
    try:
        cell.encode("cp1252").decode()
    except UnicodeError:
        return False
    return True
