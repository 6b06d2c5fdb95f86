"""A reduction over slices of tensors sees the batches that tf.data would give."""

from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow.python.eager import context

import tff_secagg as sa
from tff_secagg.executor.batches import SlicedBatches

pytestmark = pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning")
BATCH = OrderedDict(
    y=tff.TensorType(np.str_, [None]), x=tff.TensorType(np.int32, [None, None])
)
DATA = tff.SequenceType(BATCH)


@tff.tensorflow.computation(DATA)
def spelled(data):
    def step(text, batch):
        numbers = tf.strings.reduce_join(tf.as_string(batch["x"]), separator=",")
        return text + tf.strings.reduce_join(batch["y"]) + numbers + ";"

    return data.reduce("", step)


@tff.tensorflow.computation(DATA)
def spelled_but_the_first(data):
    return spelled(data.skip(1))


def at_each(computation):
    return tff.federated_computation(
        lambda data: tff.federated_map(computation, data),
        tff.FederatedType(DATA, tff.CLIENTS),
    )


each_spelled = at_each(spelled)


def spelled_by_numpy(batches):
    return b"".join(
        b"".join(batch["y"]) + ",".join(map(str, batch["x"].ravel())).encode() + b";"
        for batch in batches
    )


def batched(rows, width, size, drop):
    x = np.arange(rows * width, dtype=np.int32).reshape(rows, width)
    y = tf.constant([f"é{n}" for n in range(rows)], tf.string)
    return tf.data.Dataset.from_tensor_slices({"x": x, "y": y}).batch(size, drop)


DATASETS = st.recursive(
    st.builds(
        batched,
        st.integers(0, 7),
        st.sampled_from([2, 2, 2, 0]),
        st.sampled_from([1, 2, 3, 9, 999]),
        st.booleans(),
    ),
    lambda inner: st.one_of(
        st.builds(lambda a, b: a.concatenate(b), inner, inner),
        st.builds(lambda data, times: data.repeat(times), inner, st.integers(0, 2)),
        st.builds(lambda data: data.prefetch(1), inner),
        st.builds(lambda data: data.take(2), inner),
    ),
    max_leaves=3,
)


@given(DATASETS)
@settings(max_examples=150, derandomize=True, deadline=None)
def test_any_dataset_and_the_list_of_its_batches_give_tf_datas_answer(data):
    batches = list(data.as_numpy_iterator())
    with sa.simulate(strict=False):
        assert each_spelled([data, batches]) == [spelled_by_numpy(batches)] * 2


@pytest.fixture
def packed(monkeypatch):
    """Counts the datasets that a graph got as slices."""
    seen, pack = [], SlicedBatches.packed
    monkeypatch.setattr(SlicedBatches, "packed", lambda s: seen.append(s) or pack(s))
    return seen


def test_new_sizes_take_the_fast_path_and_compile_nothing(packed):
    with sa.simulate(strict=False):
        each_spelled([batched(5, 2, 2, False)])
        functions = set(context.context().list_function_names())
        each_spelled([batched(rows, 3, rows // 2, False).repeat(2) for rows in (8, 21)])
    assert len(packed) == 3
    assert set(context.context().list_function_names()) <= functions


def test_the_reference_path_and_other_dataset_ops_get_a_real_dataset(packed):
    data = batched(5, 2, 2, False)
    batches = list(data.as_numpy_iterator())
    with sa.simulate(strict=False):
        assert at_each(spelled_but_the_first)([data]) == [spelled_by_numpy(batches[1:])]
    with sa.simulate(optimize=False, strict=False):
        assert each_spelled([data]) == [spelled_by_numpy(batches)]
    assert packed == []


def test_one_of_two_datasets_may_be_slices():
    both = tff.federated_computation(
        lambda a, b: (tff.federated_map(spelled, a), tff.federated_map(spelled, b)),
        *[tff.FederatedType(DATA, tff.CLIENTS)] * 2,
    )
    sliced, other = batched(5, 2, 2, False), batched(4, 1, 3, False).skip(1)
    with sa.simulate(strict=False):
        assert both([sliced], [other]) == tuple(
            [spelled_by_numpy(data.as_numpy_iterator())] for data in (sliced, other)
        )
