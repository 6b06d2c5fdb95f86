"""Vertical partitions: each owner holds a slice of every example."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tff_secagg.data.checks import Array, aligned_arrays
from tff_secagg.data.examples import Examples
from tff_secagg.errors import InputError
from tff_secagg.support import limits
from tff_secagg.support.checks import whole_number

Owners = int | Sequence[str] | Mapping[str, Sequence[str | int]]


def vertical_split(
    array: Any, owners: Owners, axis: int = -1, *, label: str | None = None
) -> Any:
    """Return a dict from each owner to its slice of every example along ``axis``.

    Args:
        array: An array, or named columns (a DataFrame or a mapping). Data with labels
            gives a pair of the dict and the labels: ``Examples``, a pair ``(x, y)``, or
            names that include ``label``. A stream of any of these, such as ``Batches``,
            gives a stream with one result for each batch.
        owners: Their names, or how many there are: the slices are equal, and the last
            owner also takes the remainder. Or a mapping from each owner to its columns,
            by name or by position.
        axis: The axis to cut, counting the examples' own as 0.
        label: The name of the labels; by default "label", or the one column beside an
            array of features.

    Returns:
        That dict, a pair of it and the labels, or a stream of either.

    Raises:
        InputError: If an owner would get no column, or a column is unknown or given
            out twice.

    Example:
        >>> import numpy as np
        >>> from tff_secagg import data
        >>> slices = data.vertical_split(np.zeros((5, 28, 28)), ["a", "b", "c"])
        >>> [part.shape[-1] for part in slices.values()]
        [9, 9, 10]
    """
    owned = _owned_columns(owners)

    def split(batch: object) -> object:
        features, names, labels = _unpack(batch, label)
        slices = _cut(features, names, owned, axis)
        if labels is None:
            return slices
        if axis % features.ndim == 0:
            raise InputError(f"Axis {axis} runs over the examples, not their features.")
        aligned = aligned_arrays({"features": features, "labels": labels})
        return slices, aligned["labels"]

    if not _is_stream(array):
        return split(array)
    if isinstance(array, Iterator):
        return map(split, array)
    return _Stream(array, split)


class _Stream:
    """Splits each batch as it comes, for as many epochs as the source allows."""

    def __init__(
        self, batches: Collection[object], split: Callable[[object], object]
    ) -> None:
        self._batches = batches
        self._split = split

    def __iter__(self) -> Iterator[object]:
        return map(self._split, self._batches)

    def __len__(self) -> int:
        return len(self._batches)


def _is_stream(source: object) -> bool:
    if isinstance(source, list):  # A list of rows is an array.
        return not source or (
            isinstance(source[0], Mapping | Examples)
            or (isinstance(source[0], tuple) and np.ndim(source[0][0]) > 0)
            or getattr(source[0], "ndim", 0) > 1
        )
    is_batch = isinstance(source, Mapping | tuple | str) or hasattr(source, "__array__")
    return isinstance(source, Iterable) and not is_batch


def _owned_columns(owners: Owners) -> dict[str, Sequence[str | int] | None]:
    """Map each owner to the columns that it asks for, or to None for an equal slice."""
    if isinstance(owners, str):
        owners = [owners]
    if not isinstance(owners, Iterable):
        count = whole_number("owners", owners, 1, limits.OWNERS)
        owners = [f"owner_{index}" for index in range(count)]
    names = list(owners)
    if not names:
        raise InputError("There must be at least one owner.")
    if len(set(names)) < len(names):
        raise InputError(f"An owner is repeated in {names}.")
    if isinstance(owners, Mapping):
        return dict(owners)
    return dict.fromkeys(names)


def _unpack(
    batch: Any, label: str | None
) -> tuple[Array, Sequence[str], ArrayLike | None]:
    """Return the features, their names if they have any, and the labels or None."""
    if isinstance(batch, Examples):
        if batch.preprocessing:
            return batch.x, batch.preprocessing._sources, batch.y
        return batch.x, batch.columns or (), batch.y
    if isinstance(batch, tuple) and len(batch) == 2:
        features, names, _ = _unpack(batch[0], None)
        return features, names, batch[1]
    if not isinstance(batch, Mapping) and not hasattr(batch, "columns"):
        if label is not None:
            raise InputError(f"A bare array has no column {label!r}. Pass (x, y).")
        return np.asarray(batch), (), None
    columns = aligned_arrays(batch)
    if label is None:
        label = _usual_label(columns)
    elif label not in columns:
        raise InputError(f"There is no label {label!r} among {list(columns)}.")
    labels = None
    if label is not None:
        labels = columns.pop(label)
    arrays = list(columns.values())
    if len(arrays) == 1 and arrays[0].ndim > 1:
        return arrays[0], (), labels
    if not arrays or any(array.ndim > 1 for array in arrays):
        raise InputError(
            f"Expected one array of features or several columns, not {list(columns)}. "
            "If one of them holds the labels, name it with `label=`."
        )
    # Objects keep each column's own type, where stacking would make numbers text.
    mixed = any(array.dtype.kind not in "biuf" for array in arrays)
    return np.stack(arrays, 1, dtype=object if mixed else None), list(columns), labels


def _usual_label(columns: Mapping[str, Array]) -> str | None:
    if "label" in columns:
        return "label"
    flat = [name for name, array in columns.items() if array.ndim == 1]
    if len(columns) != 2 or len(flat) == 2:  # In a table, "y" may be a coordinate.
        return None
    if flat:
        return flat[0]
    if "y" in columns:
        return "y"
    return None


def _cut(
    features: Array,
    names: Sequence[str],
    owned: Mapping[str, Sequence[str | int] | None],
    axis: int,
) -> dict[str, Array]:
    if not -features.ndim <= axis < features.ndim:
        raise InputError(f"An array of shape {features.shape} has no axis {axis}.")
    width = features.shape[axis]
    if all(columns is None for columns in owned.values()):
        if len(owned) > width:
            raise InputError(f"{width} columns are too few for {len(owned)} owners.")
        cuts = width // len(owned) * np.arange(1, len(owned))
        return dict(zip(owned, np.split(features, cuts, axis), strict=True))
    positions = {
        owner: _positions(owner, columns, names, width)
        for owner, columns in owned.items()
    }
    uses = collections.Counter(i for taken in positions.values() for i in taken)
    for position, count in uses.items():
        if count > 1:
            column = names[position] if names else position
            raise InputError(f"Column {column!r} is given out {count} times.")
    return {owner: features.take(taken, axis) for owner, taken in positions.items()}


def _positions(
    owner: str, columns: object, names: Sequence[str], width: int
) -> list[int]:
    if isinstance(columns, slice):
        columns = range(width)[columns]
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        columns = [columns]
    positions = []
    for column in columns:
        if column in names:  # A column of categories is several features.
            positions += [i for i, name in enumerate(names) if name == column]
        elif isinstance(column, int | np.integer) and -width <= column < width:
            positions.append(int(column) % width)
        else:
            known = list(names) or f"0 to {width - 1}"
            raise InputError(
                f"{owner!r} asks for column {column!r}, but the features are {known}."
            )
    if not positions:
        raise InputError(f"{owner!r} has no columns.")
    return positions
