"""Loads a table for a private run, by the rule that `protected.py` explains.

Two things are normally found from a whole file: its decimal mark and its encoding.
Where one protected row could change either of them, and so change how the other rows
are read, the file is refused until the user names it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tff_secagg.data import row_draws
from tff_secagg.data.checks import Array, name_key
from tff_secagg.data.examples import Examples
from tff_secagg.data.formats.table import (
    client_column,
    label_column,
    table_examples,
    text_columns,
)
from tff_secagg.data.labels import category_name, class_positions, client_names
from tff_secagg.data.protected import (
    NO_PUBLIC_ROWS,
    Declaration,
    ProtectedData,
    Reading,
)
from tff_secagg.data.tables.columns import Columns
from tff_secagg.data.tables.files import open_table
from tff_secagg.data.tables.layout import usual_mark
from tff_secagg.data.tables.numbers import parse_numbers
from tff_secagg.data.tables.table import Table
from tff_secagg.errors import InputError


def load_protected_table(
    path: Path, declaration: Declaration, reading: Reading
) -> ProtectedData:
    """Load a CSV or TSV file."""
    if declaration.file is None and declaration.share is None:
        raise InputError(NO_PUBLIC_ROWS)
    layout = reading.header, reading.separator, reading.encoding
    as_text = text_columns(reading.label, reading.client, reading.categorical)
    table = open_table(path, *layout, as_text)
    if reading.encoding is None:
        _refuse_mixed_encodings(table)
    label = label_column(table, reading.label)
    client = client_column(table, reading.client)
    unused = {table.find(name, "`ignore=`") for name in reading.ignore}
    clients = None
    if client is not None:
        unused.add(client)
        place = functools.partial(table.place, client)
        clients = client_names(table.cells(client), place)
    features = [name for name in table.columns if name not in {label, *unused}]

    if declaration.file is not None:
        public_table = open_table(declaration.file, *layout, as_text)
        for name in features:
            if name_key(name) not in map(name_key, public_table.columns):
                raise InputError(
                    f"{declaration.file} has no column {name!r}, so nothing public "
                    "says how to read it. Add it there, or leave it out with `ignore=`."
                )
    else:
        if clients is None:
            is_public = declaration.public_rows(_keys(table, features))
        else:
            drawn = declaration.public_clients(clients)
            is_public = np.array([name in drawn for name in clients])
        # What was parsed of whole columns must not decide how the public part is read.
        public_table = dataclasses.replace(table, parsed={})
        public_table = public_table.take(np.flatnonzero(is_public))
        table = table.take(np.flatnonzero(~is_public))
        if clients is not None:
            clients = clients[~is_public]
    public = _public_examples(public_table, label, unused, reading)

    preprocessing = public.preprocessing
    assert preprocessing is not None
    numeric = list(preprocessing._numeric)
    if not public.classes:
        numeric.append(label)
    mark = reading.decimal or _decimal_mark(table, public_table, numeric)
    x = preprocessing._apply(table, mark)
    if public.classes:
        y = class_positions(table.cells(label), public.classes)
        usable = y >= 0
    else:
        y = Columns(table).numbers([label], mark)[label]
        usable = ~np.isnan(y)
    return ProtectedData.of(x, y, clients, public, usable)


def _public_examples(
    table: Table, label: str, unused: set[str], reading: Reading
) -> Examples:
    """Read the public rows as `load` would. They may lack the unused columns."""
    examples = table_examples(
        table,
        label=label,
        client=None,
        ignore=[name for name in unused if name in table.columns],
        keep=reading.keep,
        categorical=reading.categorical,
        decimal=reading.decimal,
        task=reading.task,
    )
    # The usual summary has row numbers, which would count the protected rows between.
    return dataclasses.replace(examples, clients=None)._with(examples.preprocessing, "")


def _keys(table: Table, features: Sequence[str]) -> row_draws.Keys:
    """Return a key for each row that is the same however the file was saved."""
    table.load_text(features)
    canonical = functools.cache(_canonical)
    names = sorted(features)
    for cells in zip(*(map(canonical, table.cells(n)) for n in names), strict=True):
        # Without a header, one row's last cell can add an empty column to all others.
        pairs = zip(names, cells, strict=True)
        yield "\0".join(f"{name}={cell}" for name, cell in pairs if cell).encode()


def _canonical(cell: str) -> str:
    name = category_name(cell)
    try:
        return repr(float(name.replace(",", ".")))
    except ValueError:
        return name


def _decimal_mark(table: Table, public: Table, names: Sequence[str]) -> str:
    """Return the protected rows' mark, unless some of them decide how others read."""

    def mark_of(one: Table) -> str:
        columns = [one.find(name, "its own name") for name in names]
        return Columns(one).decimal_mark(columns)

    found = mark_of(table)
    expected = usual_mark(table.separator)
    if table.separator == public.separator:
        expected = mark_of(public)
    if found == expected:
        return found
    columns = [table.find(name, "its own name") for name in names]
    table.load_text(columns)
    for column in columns:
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
    if str(table.encoding).startswith("utf"):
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
