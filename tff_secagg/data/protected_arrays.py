"""Loads arrays for a private run, by the rule that `protected.py` explains."""

from __future__ import annotations

import contextlib
import dataclasses

import numpy as np

from tff_secagg.data import row_draws
from tff_secagg.data.checks import Array
from tff_secagg.data.examples import Examples
from tff_secagg.data.formats import leaf
from tff_secagg.data.formats.arrays import DIVIDED
from tff_secagg.data.labels import (
    class_positions,
    client_names,
    encode_labels,
    mixes_words_and_numbers,
)
from tff_secagg.data.loaders import read_parts, refuse_idle_options
from tff_secagg.data.protected_rows import (
    NO_PUBLIC_ROWS,
    Declaration,
    Draw,
    ProtectedData,
)
from tff_secagg.data.reading import Reading
from tff_secagg.data.sources import Parts
from tff_secagg.errors import InputError


def load_protected_arrays(
    parts: Parts, public_parts: Parts | None, declaration: Declaration, reading: Reading
) -> ProtectedData:
    """Load NPZ, IDX or LEAF data, or arrays in memory."""
    if public_parts is None or not public_parts.paths:
        refuse_idle_options(parts, reading)
    whole = read_parts(parts, reading)
    if parts.sites is not None and mixes_words_and_numbers(whole.classes):
        # One protected word would decide whether its site's "01" is the class "1".
        raise InputError(
            f"The labels of {parts.name} mix words and numbers. In a private run, give "
            "sites' arrays only one of the two."
        )
    is_test = np.zeros(len(whole), bool)
    if whole.held_out is not None:
        is_test = whole.held_out.astype(bool)
    rows = np.flatnonzero(~is_test)
    clients, client_ids = None, None
    if whole.clients is not None:
        clients = client_names(whole.clients[rows], lambda row: f"Row {rows[row]}")
        client_ids = list(dict.fromkeys([*clients, *_listed_clients(parts, reading)]))

    draw = Draw(np.zeros(len(rows), bool), client_ids, whole_clients=False)
    if public_parts is not None:
        source = _read_public(public_parts, reading)
        public_rows = np.arange(len(source))
    elif declaration.share is not None:  # The test part then goes unused.
        draw = declaration.draw(
            lambda: row_draws.keys_of(whole.x[rows]), clients, client_ids
        )
        source, public_rows = whole, rows[draw.is_public]
    elif is_test.any():
        source, public_rows = whole, np.flatnonzero(is_test)
    else:
        raise InputError(NO_PUBLIC_ROWS)
    with_clients = not (draw.whole_clients or reading.earlier_rules)
    public = _public_part(source, public_rows, with_clients)
    notes = [DIVIDED] if DIVIDED in source.summary else []
    public._with(None, "; ".join([*notes, *parts.notes]))
    _check_shapes(parts, whole, public)

    rows = rows[~draw.is_public]
    if clients is not None:
        clients = clients[~draw.is_public]
    y = _labels(whole)[rows]
    usable = labelled = np.ones(len(rows), bool)
    if public.classes:
        y = class_positions(y.ravel(), public.classes).reshape(y.shape)
        usable = y.reshape(len(rows), -1).min(axis=1) >= 0
    return ProtectedData.of(
        whole.x[rows],
        y,
        clients,
        public,
        usable,
        labelled,
        draw.client_ids,
        draw.whole_clients,
    )


def _listed_clients(parts: Parts, reading: Reading) -> list[str]:
    """A client without examples must look like any other."""
    if parts.sites is not None:
        return list(parts.sites)
    if parts.paths:
        return leaf.training_users(parts.paths[0], reading.encoding)
    return []


def _read_public(parts: Parts, reading: Reading) -> Examples:
    """Read the public data, which need not name its clients."""
    if reading.client:
        with contextlib.suppress(InputError):
            return read_parts(parts, reading)
        ignore = [*reading.ignore, reading.client]
        reading = dataclasses.replace(reading, client=None, ignore=ignore)
    return read_parts(parts, reading)


def _labels(examples: Examples) -> Array:
    """Return each row's class by name, or its target."""
    if examples.classes:
        # NumPy turns all truth values into numbers if one label is a number.
        as_numbers = {"False": "0", "True": "1"}
        names = [as_numbers.get(name, name) for name in examples.classes]
        return np.asarray(np.array(names, object)[examples.y])
    return examples.y


def _public_part(examples: Examples, rows: Array, with_clients: bool) -> Examples:
    if not len(rows):
        raise InputError("The public clients have no examples. Declare more public.")
    y, classes = examples.y[rows], examples.classes
    if y.ndim > 1:  # Ids stay as they are, up to the largest public one.
        classes = classes[: int(y.max()) + 1]
    elif classes:
        y, classes = encode_labels(
            _labels(examples)[rows], lambda row: f"Public row {row}", "classification"
        )
    clients = None
    # The rows of a test part may have no client.
    names = examples.clients
    if with_clients and names is not None and "" not in names[rows].tolist():
        clients = client_names(names[rows], lambda row: f"Public row {row}")
    x, columns = examples.x[rows], examples.columns
    return Examples(x, y, classes, clients, columns, task=examples.task)


def _check_shapes(parts: Parts, whole: Examples, public: Examples) -> None:
    for what, own, other in (
        ("examples", whole.x.shape[1:], public.x.shape[1:]),
        ("labels", whole.y.shape[1:], public.y.shape[1:]),
    ):
        if own != other:
            raise InputError(
                f"The public {what} have the shape {other}, but those of {parts.name} "
                f"have {own}."
            )
    if public.y.ndim > 1 and public.y.max() < 2:
        # Without some protected row, these labels might have been read as one-hot.
        raise InputError(
            "The public labels are all 0 or 1, so they do not show that the labels are "
            "sequences. Declare more rows public."
        )
