"""Takes a ``tf.data.Dataset`` apart into a `Pipeline`.

Each of tf.data's steps is a private class that keeps its arguments. Types are compared
exactly, since a subclass may yield other elements.
"""

from __future__ import annotations

import re

import tensorflow as tf
from tensorflow.python.data.ops import (
    batch_op,
    cache_op,
    concatenate_op,
    dataset_ops,
    from_tensor_slices_op,
    map_op,
    prefetch_op,
    repeat_op,
    shard_op,
    shuffle_op,
    skip_op,
    take_op,
    zip_op,
)

from tff_secagg.executor.pipelines.maps import NeedsTfData, map_of
from tff_secagg.executor.pipelines.pipeline import Pipeline


def pipeline_of(dataset: tf.data.Dataset) -> Pipeline:
    """Return what a dataset yields, or raise `NeedsTfData`."""
    if isinstance(known := vars(dataset).get("_pipeline"), Pipeline):
        return known  # A `DeferredDataset` has it already.
    kind = type(dataset)
    if kind is from_tensor_slices_op._TensorSliceDataset:
        return _rows_of(dataset._tensors)
    if kind is zip_op._ZipDataset:
        return _zipped(dataset._inputs())
    if kind is concatenate_op._ConcatenateDataset:
        first, second = map(pipeline_of, dataset._inputs())
        return first.concatenate(second)
    return _last_step(dataset)


def _last_step(dataset: tf.data.Dataset) -> Pipeline:
    def before() -> Pipeline:
        return pipeline_of(dataset._input_dataset)

    match type(dataset):
        case prefetch_op._PrefetchDataset | dataset_ops._OptionsDataset:
            return before()
        case batch_op._BatchDataset | batch_op._ParallelBatchDataset:
            drop_remainder = bool(dataset._drop_remainder)
            return before().batch(int(dataset._batch_size), drop_remainder)
        case repeat_op._RepeatDataset:
            return before().repeat(int(dataset._count))
        case shuffle_op._ShuffleDataset:
            seeds = int(dataset._seed), int(dataset._seed2)
            # TensorFlow reads None as the default.
            reshuffles = dataset._reshuffle_each_iteration is not False
            return before().shuffle(int(dataset._buffer_size), seeds, reshuffles)
        case take_op._TakeDataset:
            return before().take(int(dataset._count))
        case skip_op._SkipDataset:
            return before().skip(int(dataset._count))
        case shard_op._ShardDataset:
            return before().shard(int(dataset._num_shards), int(dataset._index))
        case cache_op.CacheDataset if not dataset._filename.numpy():
            return before().cache()
        case map_op._MapDataset | map_op._ParallelMapDataset:
            return before().map(map_of(dataset._map_func.function))
    name = re.sub("^_|Dataset(V\\d)?$", "", type(dataset).__name__)
    raise NeedsTfData(f"it has a step of the kind {name}")


def _rows_of(whole: list[tf.Tensor]) -> Pipeline:
    if any(tensor.dtype in (tf.variant, tf.resource) for tensor in whole):
        raise NeedsTfData("its rows are not plain tensors")
    return Pipeline.of_rows(whole)


def _zipped(sources: list[tf.data.Dataset]) -> Pipeline:
    if any(type(s) is not from_tensor_slices_op._TensorSliceDataset for s in sources):
        raise NeedsTfData("it zips more than from_tensor_slices")
    whole = [tensor for source in sources for tensor in source._tensors]
    return _rows_of(whole).take(min(map(len, whole)))
