"""A dataset that notes its steps, and builds them in tf.data only if it must.

Building a tutorial's pipeline takes several times as long as training on it, mostly to
trace its map function again. A `DeferredDataset` goes through the user's preprocessing
in the place of a real one. The usual steps extend its `Pipeline`, and a map that has
been traced before is looked up. Any other use builds the real dataset first, so the
user's code runs once for each client and sees what it always would.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

import cachetools
import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.dataset_ops import DatasetV2 as Dataset
from tensorflow.python.data.util import nest, structure

from tff_secagg.executor import building, datasets
from tff_secagg.executor.pipelines.maps import NeedsTfData, map_of
from tff_secagg.executor.pipelines.parsing import pipeline_of
from tff_secagg.executor.pipelines.pipeline import Pipeline
from tff_secagg.executor.pipelines.purity import trace_key

_LARGEST_COUNT = 1 << 30  # TensorFlow takes any count up to this.


class _Trace(NamedTuple):
    function: tf.types.experimental.ConcreteFunction
    element_spec: object


_traces = cachetools.LRUCache[Hashable, _Trace](64)


def deferred(dataset: object) -> object:
    """Return a stand-in for a dataset, or anything else as it is."""
    if isinstance(dataset, Dataset) and tf.executing_eagerly():
        try:
            pipeline = pipeline_of(dataset)
        except NeedsTfData:
            return dataset
        return DeferredDataset(pipeline, dataset.element_spec, lambda: dataset)
    return dataset


def deferred_slices(arrays: object) -> DeferredDataset | None:
    """Stand in for ``from_tensor_slices``, given arrays of numbers of equal length."""
    whole = nest.flatten(arrays)
    for array in whole:
        if type(array) is not np.ndarray or array.dtype.kind not in "biuf":
            return None
        if not array.ndim or not array.dtype.isnative or len(array) != len(whole[0]):
            return None
    if not whole or not tf.executing_eagerly():
        return None
    specs = [tf.TensorSpec(array.shape[1:], array.dtype) for array in whole]
    return DeferredDataset(
        Pipeline.of_rows(whole),
        nest.pack_sequence_as(arrays, specs),
        lambda: Dataset.from_tensor_slices(arrays),
    )


def _is_count(value: object, least: int = -1) -> bool:
    return type(value) is int and least <= value <= _LARGEST_COUNT


def _is_parallelism(value: object) -> bool:
    return value is None or (_is_count(value) and value != 0)


class DeferredDataset(Dataset):  # type: ignore[misc]
    """Each step leaves unusual arguments, and so all errors, to the real dataset."""

    def __init__(
        self, pipeline: Pipeline, spec: object, build: Callable[[], Dataset]
    ) -> None:
        self._pipeline, self._spec = pipeline, spec
        self._build = build
        self._built: Dataset | None = None

    @property
    def _real(self) -> Dataset:
        with building.alone(), tf.init_scope():
            if self._built is None:
                self._built = self._build()
        return self._built

    def __getattr__(self, name: str) -> object:
        # These are what the constructor of a dataset sets.
        if name in ("_variant_tensor_attr", "_graph_attr", "_options_attr"):
            return getattr(self._real, name)
        raise AttributeError(name)

    def _inputs(self) -> list[Dataset]:
        return [self._real]

    @property
    def element_spec(self) -> object:
        return self._spec

    def _then(
        self,
        is_usual: bool,
        follow: Callable[[Pipeline], Pipeline],
        build: Callable[[], Dataset],
        spec: object = None,
    ) -> Dataset:
        """Return the dataset after one more step, deferred if that can be."""
        if is_usual:
            own_spec = self._spec if spec is None else spec
            with contextlib.suppress(NeedsTfData):
                return DeferredDataset(follow(self._pipeline), own_spec, build)
        return build()

    def prefetch(self, buffer_size: int, name: str | None = None) -> Dataset:
        return self._then(
            _is_count(buffer_size) and not name,
            lambda pipeline: pipeline,
            lambda: Dataset.prefetch(self, buffer_size, name),
        )

    def repeat(self, count: int | None = None, name: str | None = None) -> Dataset:
        times = -1 if count is None else count
        return self._then(
            _is_count(times) and not name,
            lambda pipeline: pipeline.repeat(times),
            lambda: Dataset.repeat(self, count, name),
        )

    def take(self, count: int, name: str | None = None) -> Dataset:
        return self._then(
            _is_count(count) and not name,
            lambda pipeline: pipeline.take(count),
            lambda: Dataset.take(self, count, name),
        )

    def cache(self, filename: str = "", name: str | None = None) -> Dataset:
        return self._then(
            isinstance(filename, str) and not filename and not name,
            Pipeline.cache,
            lambda: Dataset.cache(self, filename, name),
        )

    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        *others: object,
        **options: object,
    ) -> Dataset:
        if others or options or type(drop_remainder) is not bool:
            return Dataset.batch(self, batch_size, drop_remainder, *others, **options)
        if not _is_count(batch_size, 1):
            return Dataset.batch(self, batch_size, drop_remainder)
        rows = batch_size if drop_remainder else None
        return self._then(
            True,
            lambda pipeline: pipeline.batch(batch_size, drop_remainder),
            lambda: Dataset.batch(self, batch_size, drop_remainder),
            nest.map_structure(lambda spec: spec._batch(rows), self._spec),
        )

    def shuffle(
        self,
        buffer_size: int,
        seed: int | None = None,
        reshuffle_each_iteration: bool = True,
        name: str | None = None,
    ) -> Dataset:
        reshuffles = reshuffle_each_iteration
        is_usual = _is_count(buffer_size, 1) and type(reshuffles) is bool and not name
        if not is_usual or not (seed is None or type(seed) is int):
            return Dataset.shuffle(self, buffer_size, seed, reshuffles, name)
        # Under a global seed this draws a number, so it must happen now, and only once.
        first, second = (own or 0 for own in tf.compat.v1.random.get_seed(seed))
        return self._then(
            True,
            lambda pipeline: pipeline.shuffle(buffer_size, (first, second), reshuffles),
            lambda: self._with_op(
                tf.raw_ops.ShuffleDatasetV3,
                self._spec,
                buffer_size=buffer_size,
                seed=first,
                seed2=second,
                seed_generator=tf.raw_ops.DummySeedGenerator(),
                reshuffle_each_iteration=reshuffles,
            ),
        )

    @building.alone()
    def map(
        self,
        map_func: Callable[..., object],
        num_parallel_calls: int | None = None,
        *others: object,
        **options: object,
    ) -> Dataset:
        known = trace_key(map_func)
        if (
            others
            or options
            or known is None
            or not _is_parallelism(num_parallel_calls)
        ):
            return Dataset.map(self, map_func, num_parallel_calls, *others, **options)
        key = known, datasets.structure_key(self._spec)
        if key not in _traces:
            mapped = Dataset.map(self, map_func, num_parallel_calls)
            function = mapped._map_func.function
            with contextlib.suppress(NeedsTfData):
                map_of(function)  # A random op would have other seeds in each trace.
                # Tracing may change what it reads, or compute a tensor eagerly.
                if trace_key(map_func) == known and not function.captured_inputs:
                    _traces[key] = _Trace(function, mapped.element_spec)
            return mapped
        function, spec = _traces[key]
        return self._then(
            True,
            lambda pipeline: pipeline.map(map_of(function)),
            lambda: self._with_op(
                tf.raw_ops.MapDataset,
                spec,
                f=function,
                other_arguments=function.captured_inputs,
                preserve_cardinality=True,
            ),
            spec,
        )

    def _with_op(
        self, op: Callable[..., tf.Tensor], spec: object, **arguments: object
    ) -> Dataset:
        """Build a step from what it was settled with, which may have changed since."""
        variant = op(
            input_dataset=self._variant_tensor,
            output_types=structure.get_flat_tensor_types(spec),
            output_shapes=structure.get_flat_tensor_shapes(spec),
            **arguments,
        )
        return tf.data.experimental.from_variant(variant, spec)
