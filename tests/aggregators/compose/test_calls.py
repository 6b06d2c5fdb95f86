import copy
import dataclasses

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tensorflow_privacy as tfp

import tff_secagg as sa
from tff_secagg.aggregators.compose.calls import comparable


@pytest.mark.parametrize(
    "call",
    [
        "robust_mean()",
        "robust_mean(zero=None, clip=Quantile(0.5, rate=1.0), bits=16)",
        "fixed_point_sum({'a': 1, 'b': [2, Quantile(0.9)]}, lower=0)",
        "mean_factory(weight_sum=fixed_point_sum(100), weighted=False)",
        "zeroing_factory(9, clipping_factory(2.0, fixed_point_sum()), order=2)",
        "clip_and_zero_factory(inner=private_mean(1.0, 100))",
        "distributed_private_mean(1.0, 20, min_clients=15, clip=1.0)",
        "secure_metrics({'loss': 4})",
        "private_metrics(5.0, {'loss': 200})",
        "no_metrics()",
    ],
)
def test_repr_is_the_call(call):
    made = eval(call, {name: getattr(sa, name) for name in dir(sa) if name in call})
    assert repr(made) == repr(copy.deepcopy(made)) == call


def test_equal_calls_have_equal_reprs():
    first = sa.fixed_point_sum(bits=np.int64(8), bound={"b": 1, "a": tf.constant(2)})
    second = sa.fixed_point_sum({"a": 2, "b": 1}, bits=8, rounding="nearest")
    assert repr(first) == repr(second) == "fixed_point_sum({'a': 2, 'b': 1}, bits=8)"


def test_other_objects_show_no_address():
    @dataclasses.dataclass
    class Own(sa.BoundedFactory):
        levels: int
        unbiased: bool = True

        def next(self, state, value, bound):
            raise NotImplementedError

    stock = sa.clip_and_zero_factory(
        1, tff.aggregators.MeanFactory(), zeroing_norm=lambda norm: norm
    )
    assert repr(stock) == (
        "clip_and_zero_factory(1, MeanFactory(...), zeroing_norm=<lambda>)"
    )
    assert repr(sa.clipping_factory(1, Own(4))) == "clipping_factory(1, Own(4))"
    query = sa.private_query(tfp.GaussianSumQuery(1.0, 2.0), bound=1)
    assert repr(query) == "private_query(GaussianSumQuery(...), bound=1)"


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("f(1.0, 1.5, x=-20.0)", "f(1, 1.5, x=-20)"),
        ("f(1e+16, 1e-05, 1.05)", "f(10000000000000000, 1e-05, 1.05)"),
        ("f2({'1.0': 2.0}, inf)", "f2({'1.0': 2}, inf)"),
    ],
)
def test_whole_floats_compare_as_integers(description, expected):
    assert comparable(description) == expected
