"""Examples from a table: which rows and columns are used, and what is said of it."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tff_secagg.data.checks import Array, LeftOutWarning, counted, name_key, some
from tff_secagg.data.examples import Examples
from tff_secagg.data.labels import MISSING, client_names, encode_labels
from tff_secagg.data.preprocessing import Preprocessing
from tff_secagg.data.tables.columns import Columns, Kind, is_identifier
from tff_secagg.data.tables.table import Table
from tff_secagg.errors import InputError

_LABELS = ("label", "labels", "target", "class")
_CLIENTS = ("client", "clientid")
_TOTALS = ("total", "totals", "grandtotal", "sum")
_REASONS = {Kind.FREE_TEXT: "identifiers or free text", Kind.NOTHING: "empty"}


def table_examples(
    table: Table,
    *,
    label: str | None,
    client: str | None,
    ignore: Sequence[str],
    keep: Sequence[str] | bool,
    categorical: Sequence[str],
    decimal: str | None,
    task: str | None,
) -> Examples:
    """Give each column its role, and encode the features."""
    label, client = label_column(table, label), client_column(table, client)
    ignored = {table.find(name, "`ignore=`") for name in ignore}
    if isinstance(keep, bool):
        kept = set(table.columns if keep else ())
    else:
        kept = {table.find(name, "`keep=`") for name in keep}
    categories = {table.find(name, "`categorical=`") for name in categorical}
    table, left_out = _labelled_rows(table, label)

    reader = Columns(table)
    kinds = {
        name: Kind.CATEGORIES if name in categories else reader.kind(name)
        for name in table.columns
        if name not in (label, client) and name not in ignored
    }
    numeric = [name for name, kind in kinds.items() if kind is Kind.NUMBERS]
    if task == "regression":
        numeric.append(label)
    numbers = reader.numbers(numeric, decimal)
    _refuse_totals(table, label, numbers)
    raw: dict[str, Array] = {}
    for name, kind in kinds.items():
        if name not in kept and kind in _REASONS:
            left_out.append(f"column {name!r} ({_REASONS[kind]})")
        elif name not in numbers:
            raw[name] = reader.categories(name)
        elif name not in kept and is_identifier(name, numbers[name]):
            left_out.append(f"column {name!r} (identifiers)")
        else:
            raw[name] = numbers[name]
    if not raw:
        message = f"{table.source} has no column of features. {table.listing()}"
        if left_out:
            message += f" Left out: {some(left_out)}; see `keep=`."
        raise InputError(message)

    classes: tuple[str, ...] = ()
    if task == "regression":
        y = numbers[label].astype(np.float32)
    else:
        place = functools.partial(table.place, label)
        y, classes = encode_labels(table.cells(label), place, task)
    clients = None
    if client is not None:
        place = functools.partial(table.place, client)
        clients = client_names(table.cells(client), place)
    fitted = Preprocessing._fit(raw, classes)
    examples = Examples(
        fitted._encode(raw),
        y,
        classes,
        clients,
        fitted.features,
        task=task or "classification",
    )
    notes = [
        f"Read {counted(len(examples), 'row')} of {table.source}",
        *table.notes,
        *_describe_columns(raw),
        *_describe_labels(table, label, examples),
    ]
    if clients is not None:
        notes.append(f"Clients: {len(set(clients)):,} in {client!r}")
    if ignored:
        notes.append(f"Ignored: {some(map(repr, sorted(ignored)))}")
    if left_out:
        notes.append(f"Left out: {'; '.join(left_out)}")
        warnings.warn(f"{table.source}: {notes[-1]}.", LeftOutWarning, stacklevel=3)
    return examples._with(fitted, "\n  ".join(notes))


def text_columns(
    label: str | None, client: str | None, categorical: Sequence[str]
) -> list[str]:
    """Return the names of the columns whose text `table_examples` will ask for."""
    return [*filter(None, (label, client)), *_LABELS, *_CLIENTS, *categorical]


def label_column(table: Table, given: str | None) -> str:
    """Return the column that is named as the label, or is called like one."""
    label = _role(table, given, _LABELS, "`label=`")
    if label is None:
        raise InputError(
            f"{table.source}: name the label column with `label=`. {table.listing()}"
        )
    return label


def client_column(table: Table, given: str | None) -> str | None:
    """Return the column that names each row's client, or None if there is none."""
    return _role(table, given, _CLIENTS, "`client=`")


def _role(
    table: Table, given: str | None, usual: Sequence[str], argument: str
) -> str | None:
    if given is None or given == "":
        return table.find_usual(usual, argument)
    return table.find(given, argument)


def _labelled_rows(table: Table, label: str) -> tuple[Table, list[str]]:
    """Return the rows that have a label, and a note on the others if there are any."""
    cells = table.cells(label).tolist()
    if MISSING.isdisjoint(map(str.strip, set(cells))):
        return table, []
    labelled = np.array([cell.strip() not in MISSING for cell in cells])
    if not labelled.any():
        raise InputError(f"{table.source}: the label {label!r} is missing in all rows.")
    rows = table.rows[~labelled]
    note = f"{counted(len(rows), 'row')} without a label (row {some(rows, 6)})"
    return table.take(np.flatnonzero(labelled)), [note]


def _refuse_totals(table: Table, label: str, numbers: Mapping[str, Array]) -> None:
    """Refuse a spreadsheet's row of totals, which has a label that no other row has."""
    labels = table.cells(label)
    suspects = _rows_that_add_up(numbers.values())
    if name_key(labels[-1]).rstrip(":") in _TOTALS:
        suspects.append(len(labels) - 1)
    for row in suspects:
        if np.count_nonzero(labels == labels[row]) == 1:
            raise InputError(
                f"{table.place(label, row)}: {labels[row].strip()!r} marks a row of "
                "totals, which is not an example. Delete the row."
            )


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


def _describe_columns(raw: Mapping[str, Array]) -> list[str]:
    numbers, categories, gaps = [], [], []
    for name, values in raw.items():
        if values.dtype == object:
            categories.append(f"{name!r} ({len(set(values) - {''}):,})")
            missing = np.count_nonzero(values == "")
        else:
            numbers.append(repr(name))
            missing = np.count_nonzero(np.isnan(values))
        if missing:
            gaps.append(f"{missing:,} in {name!r}")
    lines = {"Numbers": numbers, "Categories": categories, "Gaps, filled": gaps}
    return [f"{title}: {some(items)}" for title, items in lines.items() if items]


def _describe_labels(table: Table, label: str, examples: Examples) -> list[str]:
    y = examples.y
    if examples.task == "regression":
        return [f"Target: {label!r}, from {y.min():g} to {y.max():g}"]
    sizes = np.bincount(y)
    classes = (f"{c!r} ({n:,})" for c, n in zip(examples.classes, sizes, strict=True))
    notes = [f"Classes of {label!r}: {some(classes)}"]
    if len(alone := table.rows[sizes[y] == 1]):
        notes.append(f"Alone in its class: row {some(alone, 6)}")
    return notes
