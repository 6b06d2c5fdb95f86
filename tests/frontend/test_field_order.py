"""Named fields reach their namesakes, whatever holds them and in whatever order."""

import collections
import dataclasses
import itertools
import subprocess
import sys
from collections import OrderedDict

import attrs
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.bridge import field_order

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning"),
]
federated, local = tff.federated_computation, tff.tensorflow.computation
Point = collections.namedtuple("Point", ["y", "x"])
Spot = attrs.make_class("Spot", ["y", "x"])
CONTAINERS = [Point, Spot, OrderedDict]
KEYS = tff.FederatedType(tff.TensorType(np.int32, [1]), tff.CLIENTS)


def field(value, name):
    return value[name] if isinstance(value, dict) else getattr(value, name)


def element(container):
    return tff.to_type(container(y=np.int32, x=np.int32))


def y_minus_x(container):
    return local(
        lambda data: data.reduce(0, lambda _, p: field(p, "y") - field(p, "x")),
        tff.SequenceType(element(container)),
    )


def selecting(maker, reader, select=tff.federated_select):
    pick = local(lambda n, key: maker(y=n + key, x=tf.constant(2)), np.int32, np.int32)

    @federated(KEYS)
    def run(keys):
        nine = tff.federated_value(9, tff.SERVER)
        return tff.federated_map(y_minus_x(reader), select(keys, nine, nine, pick))

    return run


@pytest.mark.parametrize(
    ("maker", "reader"), [*itertools.product(CONTAINERS, repeat=2)]
)
def test_between_any_two_containers(maker, reader):
    make = local(
        lambda n: tf.data.Dataset.from_tensors(maker(y=n, x=tf.constant(2))), np.int32
    )
    same = local(lambda p: maker(y=field(p, "y"), x=field(p, "x")), element(maker))
    step = local(lambda _, p: field(p, "y") - field(p, "x"), np.int32, element(reader))

    @federated(np.int32)
    def run(n):
        data, read = make(n), y_minus_x(reader)
        mapped = tff.sequence_map(same, data)
        return read(data), read(mapped), tff.sequence_reduce(data, 0, step), mapped

    with sa.simulate(strict=False):
        *differences, mapped = run(9)
        assert differences == [7, 7, 7]
        assert [field(p, "y") for p in mapped.as_numpy_iterator()] == [9]
        assert selecting(maker, reader)([[0]]) == [7]
        given = tf.data.Dataset.from_tensors(maker(y=9, x=2))
        assert y_minus_x(reader)(given) == 7


def test_a_serialised_computation_keeps_the_order():
    proto = tff.framework.serialize_computation(selecting(Point, Point))
    with sa.simulate(strict=False):
        assert tff.framework.deserialize_computation(proto)([[0]]) == [7]


def test_an_order_that_was_never_recorded_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(field_order, "record", lambda proto, signature: None)
        selects, reads = selecting(Point, Point), y_minus_x(Point)
    with sa.simulate():
        with pytest.raises(sa.UnsupportedError, match="as it was defined"):
            selects([[0]])
        assert reads([Point(9, 2)]) == 7


def test_the_order_is_recorded_without_importing_tff_secagg():
    script = (
        "import collections, numpy as np, tensorflow_federated as tff\n"
        "rows = tff.SequenceType(collections.OrderedDict(y=np.int32, x=np.int32))\n"
        "same = tff.tensorflow.computation(lambda data: data, rows)\n"
        "proto = tff.framework.serialize_computation(same)\n"
        "print(b'field_order' in proto.SerializeToString())"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"True"


@dataclasses.dataclass
class Visitor:
    visits: int
    age: float


FRAME = pd.DataFrame({"visits": [1, 2], "age": [30.5, 40.5]}, index=[1, 0])
MEMBER = OrderedDict(age=np.float32, visits=np.int32)


@pytest.mark.parametrize(
    "given",
    [
        FRAME,
        FRAME.to_records(index=False),
        [row for _, row in FRAME.astype(object).iterrows()],
        [Visitor(1, 30.5), Visitor(2, 40.5)],
        pd.DataFrame([[30.5, 1], [40.5, 2]]),
    ],
    ids=["frame", "records", "series", "dataclasses", "frame without names"],
)
def test_rows_are_matched_by_name(given):
    expected = [{"age": 30.5, "visits": 1}, {"age": 40.5, "visits": 2}]
    with sa.simulate(strict=False):
        at_clients = federated(lambda x: x, tff.FederatedType(MEMBER, tff.CLIENTS))
        assert at_clients(given) == expected
        as_sequence = federated(lambda x: x, tff.SequenceType(MEMBER))
        assert list(as_sequence(given).as_numpy_iterator()) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (FRAME.rename(columns={"age": "years"}), "needs the fields"),
        (FRAME[["age", "age"]], "two fields called 'age'"),
        ([tff.structure.Struct([("visits", 1), (None, 2)])], "'visits' in the place"),
    ],
)
def test_other_names_are_refused(given, message):
    run = federated(lambda x: x, tff.FederatedType(MEMBER, tff.CLIENTS))
    with sa.simulate(strict=False), pytest.raises(sa.InputError, match=message):
        run(given)


def test_a_dataset_of_dictionaries_in_another_order():
    declared = OrderedDict(x=np.int32, y=Point(np.float32, np.float32))
    same = local(lambda data: data, tff.SequenceType(declared))
    given = tf.data.Dataset.from_tensors({"y": {"x": 1.0, "y": 2.0}, "x": 3})
    with sa.simulate():
        assert list(same(given).as_numpy_iterator()) == [{"x": 3, "y": Point(2, 1)}]
