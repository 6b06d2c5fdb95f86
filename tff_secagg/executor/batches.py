"""A client's dataset as whole tensors and the rows at which its batches start and end.

Setting up tf.data's iterator, and batching row by row, can cost a small client as much
as its training. A loop that slices tensors needs neither.

So a client's data that is only rows cut into batches is held as `SlicedBatches`, which
the loops of `tuned/loops.py` read directly. `of_arrays` and `of_dataset` recognise such
data, and return None for any other, which then stays an ordinary dataset.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.data.ops import (
    batch_op,
    concatenate_op,
    from_tensor_slices_op,
    prefetch_op,
    repeat_op,
)

from tff_secagg.executor import datasets
from tff_secagg.executor.tensors import Array, as_tensor
from tff_secagg.plan.nodes import SequenceSpec, TensorSpec

_BOUNDS = TensorSpec(np.dtype(np.int64), (None, 2))
_MOST_BATCHES = 1 << 20  # Limits the table of bounds that a `repeat` can make.


@dataclass(frozen=True)
class SlicedBatches:
    """The k-th batch is rows ``bounds[k, 0]`` up to ``bounds[k, 1]`` of each leaf.

    Attributes:
        leaves: In the order of the elements' TFF type.
    """

    spec: SequenceSpec
    leaves: Sequence[tf.Tensor]
    bounds: NDArray[np.int64]

    def packed(self) -> tf.Tensor:
        """Return one variant with the bounds and then the dataset's components."""
        components = [self.leaves[at] for at in self.spec.known_order]
        bounds = as_tensor(self.bounds, _BOUNDS)
        return tf.raw_ops.OptionalFromValue(components=[bounds, *components])

    def as_dataset(self) -> tf.Tensor:
        rows = [[leaf[a:b] for leaf in self.leaves] for a, b in self.bounds.tolist()]
        return datasets.from_elements(rows, self.spec)


def of_arrays(
    rows: Sequence[Sequence[Array]], spec: SequenceSpec
) -> SlicedBatches | None:
    """Join a list of batches, unless they differ in more than their number of rows."""
    shapes = [[leaf.shape for leaf in row] for row in rows]
    if not shapes or not shapes[0] or any(() in row for row in shapes):
        return None  # No batch, no leaf, or a scalar, which has no rows.
    if any(len({shape[0] for shape in row}) > 1 for row in shapes):
        return None  # The leaves of one batch differ in their number of rows.
    if len({tuple(shape[1:] for shape in row) for row in shapes}) > 1:
        return None  # The shape of a row differs between batches.
    sizes = np.array([row[0][0] for row in shapes], np.int64)
    ends = sizes.cumsum()
    columns = map(np.concatenate, zip(*rows, strict=True))
    leaves = list(map(as_tensor, columns, spec.leaves))
    return SlicedBatches(spec, leaves, np.stack([ends - sizes, ends], 1))


def of_dataset(
    dataset: tf.data.Dataset, order: Sequence[int], spec: SequenceSpec
) -> SlicedBatches | None:
    """Take a dataset apart, if it only batches, repeats and joins slices of tensors.

    Its k-th component is the leaf ``order[k]``.
    """
    found = _taken_apart(dataset)
    if found is None:
        return None
    components, bounds = found
    return SlicedBatches(spec, [components[at] for at in np.argsort(order)], bounds)


class _Parts(NamedTuple):
    """A dataset's whole tensors, in its own order, and the bounds of its batches."""

    components: Sequence[tf.Tensor]
    bounds: NDArray[np.int64]


def _taken_apart(dataset: tf.data.Dataset) -> _Parts | None:
    # Types are compared exactly, since a subclass may yield other elements.
    kind = type(dataset)
    if kind is batch_op._BatchDataset:
        return _batched(dataset)
    if kind is prefetch_op._PrefetchDataset:
        return _taken_apart(dataset._input_dataset)
    if kind is repeat_op._RepeatDataset:
        return _repeated(_taken_apart(dataset._input_dataset), int(dataset._count))
    if kind is concatenate_op._ConcatenateDataset:
        return _joined(*map(_taken_apart, dataset._inputs()))
    return None


def _batched(dataset: tf.data.Dataset) -> _Parts | None:
    source = dataset._input_dataset
    if type(source) is not from_tensor_slices_op._TensorSliceDataset:
        return None
    rows, size = source._tensors[0].shape[0], int(dataset._batch_size)
    used = rows - rows % size if bool(dataset._drop_remainder) else rows
    size = min(size, rows + 1)  # A huge batch size would overflow below.
    starts = np.arange(0, used, size)
    ends = np.minimum(starts + size, used)
    return _Parts(source._tensors, np.stack([starts, ends], 1))


def _repeated(once: _Parts | None, times: int) -> _Parts | None:
    # A negative count repeats for ever.
    if once is None or not 0 <= times * max(len(once.bounds), 1) <= _MOST_BATCHES:
        return None
    return _Parts(once.components, np.tile(once.bounds, (times, 1)))


def _joined(first: _Parts | None, second: _Parts | None) -> _Parts | None:
    if first is None or second is None:
        return None
    pairs = list(zip(first.components, second.components, strict=True))
    if any(a.shape[1:] != b.shape[1:] for a, b in pairs):
        return None
    rows_before = first.components[0].shape[0]
    bounds = np.concatenate([first.bounds, second.bounds + rows_before])
    return _Parts([tf.concat(pair, 0) for pair in pairs], bounds)
