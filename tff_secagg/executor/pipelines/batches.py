"""A client's dataset in the form that the training loop reads without tf.data.

`of_arrays` and `of_dataset` give that form, `SlicedBatches`, or raise `NeedsTfData`.
Either kind of value can still become an ordinary dataset, since only the step that
takes it knows whether its loop can read slices.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tff_secagg.executor import datasets
from tff_secagg.executor.pipelines.maps import MapChain, NeedsTfData
from tff_secagg.executor.pipelines.parsing import pipeline_of
from tff_secagg.executor.pipelines.pipeline import Indices
from tff_secagg.executor.tensors import Array, Value, as_tensor
from tff_secagg.plan.nodes import SequenceSpec


class SlicedBatches(NamedTuple):
    """The k-th batch has the rows ``rows[bounds[k, 0] : bounds[k, 1]]``, mapped.

    Attributes:
        whole: The tensors that have those rows. Without maps, they are in the order of
            the components that the loop takes.
        constants: The maps' further arguments.
        shuffles: Whether a second pass over the dataset might have another order.
    """

    bounds: Indices
    rows: Indices
    whole: Sequence[Value]
    as_dataset: Callable[[], tf.Tensor]
    maps: MapChain | None = None
    constants: Sequence[Value] = ()
    shuffles: bool = False

    def parts(self) -> list[Value]:
        """Return the tensors that the loop is given."""
        return [self.bounds, self.rows, *self.whole, *self.constants]


class Unsliced(NamedTuple):
    """An ordinary dataset, in the place of `SlicedBatches`, and the reason."""

    dataset: tf.Tensor
    reason: str

    def as_dataset(self) -> tf.Tensor:
        return self.dataset


def dataset_of_arrays(
    elements: Sequence[Sequence[Array]], spec: SequenceSpec
) -> tf.Tensor:
    """Return an ordinary dataset of elements, each the leaves of its TFF type."""
    tensors = [list(map(as_tensor, leaves, spec.leaves)) for leaves in elements]
    return datasets.from_elements(tensors, spec)


def of_arrays(batches: Sequence[Sequence[Array]], spec: SequenceSpec) -> SlicedBatches:
    """Join a list of batches, each of which is the leaves of its TFF type."""
    shapes = [[leaf.shape for leaf in batch] for batch in batches]
    if not shapes or not shapes[0]:
        raise NeedsTfData("it is an empty list")
    if any(() in own or len({shape[0] for shape in own}) > 1 for own in shapes):
        raise NeedsTfData("the tensors of an element do not have the same rows")
    if len({tuple(shape[1:] for shape in own) for own in shapes}) > 1:
        raise NeedsTfData("the shape of a row differs between batches")
    ends = np.cumsum([0, *(own[0][0] for own in shapes)])
    bounds = np.column_stack([ends[:-1], ends[1:]])
    leaves = list(map(np.concatenate, zip(*batches, strict=True)))

    def as_dataset() -> tf.Tensor:
        cut = [[leaf[a:b] for leaf in leaves] for a, b in bounds.tolist()]
        return dataset_of_arrays(cut, spec)

    whole = [leaves[at] for at in spec.known_order]
    return SlicedBatches(bounds, np.arange(ends[-1]), whole, as_dataset)


def of_dataset(
    dataset: tf.data.Dataset,
    order: tuple[int, ...],
    as_dataset: Callable[[], tf.Tensor],
) -> SlicedBatches:
    """Take a dataset apart. The loop's k-th component is the dataset's ``order[k]``."""
    pipeline = pipeline_of(dataset)
    if not pipeline.is_batched:
        raise NeedsTfData("it has no batch step")
    elements = pipeline.first(math.inf, 0)
    assert elements.bounds is not None
    whole, chain, constants = pipeline.whole, None, list[Value]()
    if pipeline.maps:
        codes = tuple((one.map.code, one.by_row) for one in pipeline.maps)
        chain = MapChain(codes, len(whole), order)
        constants = [value for one in pipeline.maps for value in one.map.constants]
    else:
        whole = [whole[at] for at in order]
    return SlicedBatches(
        elements.bounds,
        elements.rows,
        whole,
        as_dataset,
        chain,
        constants,
        pipeline.shuffles,
    )
