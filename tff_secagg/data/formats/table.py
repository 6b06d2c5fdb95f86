"""Examples from tables: which rows and columns are used."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from tff_secagg.data.checks import (
    MAX_VALUES,
    Array,
    LeftOutWarning,
    counted,
    name_key,
    some,
)
from tff_secagg.data.examples import Examples
from tff_secagg.data.formats.table_summary import describe
from tff_secagg.data.labels import (
    MISSING,
    encode_labels,
    refuse_measurements,
    refuse_words_beside_numbers,
)
from tff_secagg.data.preprocessing import Preprocessing
from tff_secagg.data.reading import Reading
from tff_secagg.data.sources import Parts
from tff_secagg.data.tables import odd_rows
from tff_secagg.data.tables.columns import Columns, categories, refuse_mixed_units
from tff_secagg.data.tables.kinds import Kind, is_identifier, kind_of
from tff_secagg.data.tables.numbers import is_number
from tff_secagg.data.tables.opening import open_table
from tff_secagg.data.tables.stack import CLIENTS, LABELS, Stack
from tff_secagg.errors import InputError


def open_stack(parts: Parts, reading: Reading) -> Stack:
    """Read each part by its own layout."""
    roles = [name for name in (reading.label, reading.client) if name]
    as_text = [*roles, *LABELS, *CLIENTS, *reading.categorical]
    tables, cells = [], 0
    for part in parts.parts:
        table = open_table(part.name, part.content, reading, as_text)
        tables.append(table)
        if (cells := cells + len(table.rows) * len(table.columns)) > MAX_VALUES:
            raise InputError(f"{parts.name} is over the limit of {MAX_VALUES:,} cells.")
    return Stack.of(parts.name, tables, parts.sites, reading)


def table_examples(stack: Stack, reading: Reading) -> Examples:
    """Judge each column by the rows of all sites, and encode the features."""
    unused = unused_columns(stack, reading)
    stack, left_out = _labelled_rows(stack)
    features = [name for name in stack.columns if name not in unused]
    if not reading.earlier_rules:
        odd_rows.refuse_second_headers(stack, set(features))

    readers = [Columns(table) for table in stack.tables]
    categorical = {stack.find(name, "`categorical=`") for name in reading.categorical}
    kinds = {
        name: Kind.CATEGORIES if name in categorical else kind_of(name, readers)
        for name in features
    }
    numeric = [name for name, kind in kinds.items() if kind is Kind.NUMBERS]
    if reading.task == "regression":
        numeric.append(stack.label)
    numbers = _numbers(readers, numeric, reading.decimal)
    odd_rows.refuse_totals(stack, numbers)
    raw, unfit = _features(stack, kinds, numbers, reading)
    left_out += unfit
    if not raw:
        listing = stack.tables[0].listing()
        message = f"{stack.source} has no column of features. {listing}"
        if left_out:
            message += f" Left out: {some(left_out)}; see `keep=`."
        raise InputError(message)

    classes: tuple[str, ...] = ()
    if reading.task == "regression":
        y = np.concatenate([own[stack.label] for own in numbers]).astype(np.float32)
    else:
        y, classes = _classes(stack, reading.label_task)
    fitted = Preprocessing._fit(raw, classes)
    examples = Examples(
        fitted._encode(raw),
        y,
        classes,
        stack.clients(),
        fitted.features,
        task=reading.task or "classification",
    )
    notes = describe(stack, raw, examples)
    if ignored := unused - {stack.label, stack.client}:
        notes.append(f"Ignored: {some(map(repr, sorted(ignored)))}")
    if left_out:
        notes.append(f"Left out: {'; '.join(left_out)}")
        warnings.warn(f"{stack.source}: {notes[-1]}.", LeftOutWarning, stacklevel=5)
    return examples._with(fitted, "\n  ".join(notes))


def unused_columns(stack: Stack, reading: Reading) -> set[str]:
    """Return the columns that are no features, whatever they hold."""
    unused = {stack.label, *(stack.find(name, "`ignore=`") for name in reading.ignore)}
    if stack.client is not None:
        unused.add(stack.client)
    if stack.sites is not None:  # The sites are the clients.
        unused.update(name for name in stack.columns if name_key(name) in CLIENTS)
    return unused


def has_label(stack: Stack) -> Array:
    """Return which rows have a label."""
    cells = stack.cells(stack.label).tolist()
    if MISSING.isdisjoint(map(str.strip, set(cells))):
        return np.ones(len(cells), bool)
    return np.array([cell.strip() not in MISSING for cell in cells])


def _labelled_rows(stack: Stack) -> tuple[Stack, list[str]]:
    """Return the rows that have a label, and a note on the others if there are any."""
    labelled = has_label(stack)
    if labelled.all():
        return stack, []
    for table, own in zip(stack.tables, stack.by_table(labelled), strict=True):
        if not own.any():
            raise InputError(
                f"{table.source}: the label {stack.label!r} is missing in all rows."
            )
    rows = np.flatnonzero(~labelled)
    numbers = some(stack.row_numbers(rows), 6)
    note = f"{counted(len(rows), 'row')} without a label (row {numbers})"
    return stack.take(labelled), [note]


def _numbers(
    readers: Sequence[Columns], names: Sequence[str], decimal: str | None
) -> list[dict[str, Array]]:
    """Return those of the columns that each table has, read with its own mark."""
    numbers = []
    for reader in readers:
        own = set(reader.table.columns)
        numbers.append(reader.numbers([n for n in names if n in own], decimal))
    for name in names:
        holders = zip(readers, numbers, strict=True)
        refuse_mixed_units(name, [reader for reader, own in holders if name in own])
    return numbers


def _features(
    stack: Stack,
    kinds: Mapping[str, Kind],
    numbers: Sequence[Mapping[str, Array]],
    reading: Reading,
) -> tuple[dict[str, Array], list[str]]:
    """Return the columns that become features, and a note on each of the others."""
    if isinstance(reading.keep, bool):
        kept = set(kinds if reading.keep else ())
    else:
        kept = {stack.find(name, "`keep=`") for name in reading.keep}
    raw, left_out = {}, []
    for name, kind in kinds.items():
        values = [own[name] for own in numbers if name in own]
        reason = None
        if kind not in (Kind.NUMBERS, Kind.CATEGORIES):
            reason = kind.value
        elif values and is_identifier(name, values, reading.earlier_rules):
            reason = "identifiers"
        if reason and name not in kept:
            left_out.append(f"column {name!r} ({reason})")
            continue
        stack.require_everywhere(name)
        if len(values) > 1:
            raw[name] = np.concatenate(values)
        elif values:
            raw[name] = values[0]  # Not copied, since a lone table may be large.
        else:
            raw[name] = categories(name, stack.tables)
    return raw, left_out


def _classes(stack: Stack, task: str | None) -> tuple[Array, tuple[str, ...]]:
    place = functools.partial(stack.place, stack.label)
    if task is None and stack.sites is not None:
        own_labels = [set(table.cells(stack.label)) for table in stack.tables]
        sources = [table.source for table in stack.tables]
        refuse_words_beside_numbers(dict(zip(sources, own_labels, strict=True)))
    y, classes = encode_labels(stack.cells(stack.label), place, task)
    if task is None and all(map(is_number, classes)):  # Such as "$80".
        refuse_measurements(classes, len(y), place)
    return y, classes
