"""Examples from arrays, wherever they were stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_secagg.data.checks import Array
from tff_secagg.data.examples import MAX_CLASSES, Examples
from tff_secagg.data.labels import client_names, encode_labels, one_label_each
from tff_secagg.errors import InputError

DIVIDED = "unsigned bytes were taken for pixels and divided by 255"


class Arrays(NamedTuple):
    """Features and labels as they were stored.

    Attributes:
        source: What messages call them.
        xs: The features to train on and, if there is a test part, to test on.
        ys: The labels of each of those. Empty if they were not asked for.
        clients: The client of each row to train on.
        are_ids: Whether the labels are ids, which must not be numbered anew.
    """

    source: str
    xs: Sequence[Array]
    ys: Sequence[Array]
    clients: Array | None = None
    are_ids: bool = False

    def place(self, row: int) -> str:
        """Say where a row is."""
        trained = len(self.xs[0])
        if row < trained:
            return f"{self.source}, row {row} (counting from 0)"
        return f"{self.source}, test row {row - trained} (counting from 0)"


def array_features(arrays: Arrays) -> Array:
    """Return the features of all rows as float32, those to test on last."""
    for x in arrays.xs:
        if not x.ndim or not x.size:
            raise InputError(f"{arrays.source}: features of shape {x.shape} are empty.")
        if x.shape[1:] != arrays.xs[0].shape[1:]:
            raise InputError(
                f"{arrays.source}: training examples have the shape "
                f"{arrays.xs[0].shape[1:]}, but test examples {x.shape[1:]}."
            )
    x = np.concatenate([_as_features(arrays.source, x) for x in arrays.xs])
    finite = np.isfinite(x).reshape(len(x), -1)
    if not finite.all():
        row, column = divmod(int(finite.argmin()), finite.shape[1])
        raise InputError(f"{arrays.place(row)}, column {column}: not a finite float32.")
    return x


def array_examples(arrays: Arrays, task: str | None) -> Examples:
    """Join the features and labels to train on and, if given, those to test on."""
    source, clients = arrays.source, arrays.clients
    for x, y in zip(arrays.xs, arrays.ys, strict=True):
        if not x.ndim or not y.ndim or len(x) != len(y) or not x.size:
            raise InputError(
                f"{source}: features of shape {x.shape} and labels of shape {y.shape} "
                "do not give one row for each example."
            )
    x, trained = array_features(arrays), len(arrays.xs[0])
    y, classes = _labels(arrays, task)
    if clients is not None:
        if clients.shape not in ((trained,), (trained, 1)):
            raise InputError(
                f"{source}: clients of shape {clients.shape} for {trained} examples."
            )
        names = client_names(clients.ravel(), arrays.place)
        clients = np.concatenate([names, np.full(len(x) - trained, "")])
    held_out = None
    if len(arrays.xs) > 1:
        held_out = np.arange(len(x)) >= trained
    examples = Examples(
        x, y, classes, clients, None, held_out, task or "classification"
    )
    is_divided = any(features.dtype == np.uint8 for features in arrays.xs)
    return examples._with(None, describe(examples, source, is_divided))


def describe(examples: Examples, source: str, is_divided: bool) -> str:
    """Say what was read."""
    shape, clients = examples.x.shape[1:], examples.clients
    parts = [f"Read {len(examples):,} examples of shape {shape} from {source}"]
    if is_divided:
        parts.append(DIVIDED)
    if examples.y.ndim > 1:
        parts.append(f"labels for each of {examples.y.shape[1]:,} steps")
    if examples.classes:
        parts.append(f"{len(examples.classes):,} classes")
    if clients is not None:
        parts.append(f"{len(set(clients) - {''}):,} clients")
    if examples.held_out is not None:
        parts.append(f"{np.count_nonzero(examples.held_out):,} of them to test on")
    return "; ".join(parts)


def _labels(arrays: Arrays, task: str | None) -> tuple[Array, tuple[str, ...]]:
    """Return y, and the classes unless y says what they are."""
    if task == "regression":
        y = np.concatenate([_as_targets(arrays.source, y) for y in arrays.ys])
        if not np.isfinite(y).all():
            bad = int(np.isfinite(y).argmin())
            raise InputError(
                f"{arrays.place(bad)}: the target is not a finite float32."
            )
        return y, ()
    if arrays.are_ids or any(map(_are_sequences, arrays.ys)):
        return _ids(arrays), ()
    labels = np.concatenate([one_label_each(arrays.source, y) for y in arrays.ys])
    return encode_labels(labels, arrays.place, task)


def _are_sequences(y: Array) -> bool:
    """Zeros and ones alone are not: they are one-hot, or several labels for a row."""
    is_shaped = y.ndim == 2 and y.shape[1] > 1
    return is_shaped and y.dtype.kind in "iu" and bool(y.max() > 1)


def _ids(arrays: Arrays) -> Array:
    first, last = arrays.ys[0], arrays.ys[-1]
    y = None
    if first.shape[1:] == last.shape[1:]:
        y = np.concatenate(arrays.ys)
    if y is None or y.dtype.kind not in "iu":
        raise InputError(
            f"{arrays.source}: the labels to train on are {first.dtype} of shape "
            f"{first.shape}, but those to test on {last.dtype} of shape {last.shape}."
        )
    unusable = np.argwhere((y < 0) | (y >= MAX_CLASSES))
    if len(unusable):
        raise InputError(
            f"{arrays.place(unusable[0][0])}: the label {y[tuple(unusable[0])]} is no "
            f"id from 0 to {MAX_CLASSES - 1:,}."
        )
    return y.astype(np.int32)


def _as_targets(source: str, y: Array) -> Array:
    if y.size != len(y) or y.dtype.kind not in "biuf":
        raise InputError(
            f"{source}: regression needs one number for each example, not {y.dtype} "
            f"of shape {y.shape}."
        )
    with np.errstate(over="ignore"):
        return y.ravel().astype(np.float32)


def _as_features(source: str, x: Array) -> Array:
    if x.dtype.kind not in "biuf":
        raise InputError(f"{source}: the features are {x.dtype}, not real numbers.")
    with np.errstate(over="ignore"):
        features = x.astype(np.float32, copy=False)
    if x.dtype == np.uint8:
        features /= 255
    if features.ndim == 1:
        return features[:, None]
    return features
