import math
from collections import OrderedDict

import attrs
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa

pytestmark = pytest.mark.slow

F = np.float32
BFLOAT16 = tf.bfloat16.as_numpy_dtype
PLAIN = {"zero": None, "clip": None}


def rows(*values):
    return np.array(values, F).reshape(len(values), -1)


def length(vector):
    return np.linalg.norm(np.asarray(vector, np.float64))


def test_signature_has_flat_measurements_and_no_leak(shared_mean):
    process = shared_mean(1).process
    result = process.next.type_signature.result
    assert process.is_weighted
    assert str(result.result) == "float32[1]@SERVER"
    assert str(result.measurements.member) == (
        "<zeroing_norm=float32,zeroed_count=int32,clipping_norm=float32,"
        "clipped_count=int32,client_count=int32,capped_weight_count=int32,"
        "invalid_weight_count=int32,small_weight_count=int32,total_weight=float64,"
        "withheld=int32>"
    )
    assert not sa.audit(process.next).leaks


@pytest.mark.parametrize("weight", [1, 1000, 2**20])
def test_first_round_is_right_at_any_weight(shared_mean, weight):
    mean, measured = shared_mean(1)(rows(0.5, 0.5, 0.5), [weight] * 3)
    assert mean == 0.5
    assert (measured["zeroing_norm"], measured["clipping_norm"]) == (21, 1)
    assert measured["total_weight"] == 3 * weight


@pytest.mark.parametrize(
    ("lightest", "heaviest", "max_weight", "error"),
    [
        (1, 1, 2**20, 1e-6),
        (1, 1.5, 2**20, 1e-6),
        (1, 2**20, 2**20, 1e-6),
        (0.01, 0.0101, 2**20, 1e-4),
        (1, 1.5, 1e12, 1e-6),
        (1, 1e12, 1e12, 1e-6),
    ],
)
def test_stated_accuracy(shared_mean, rng, lightest, heaviest, max_weight, error):
    run = shared_mean(200, zero=None, clip=0.7, max_weight=max_weight)
    for clients in (1, 7):
        values = rng.normal(0, 0.05, (clients, 200)).astype(F)
        weights = (lightest * (heaviest / lightest) ** rng.random(clients)).astype(F)
        factors = np.minimum(1, 0.7 / np.linalg.norm(values.astype(float), axis=1))
        expected = np.average(values * factors[:, None], 0, weights.astype(float))
        mean, measured = run(values, weights)
        assert np.abs(mean - expected).max() < error * 0.7
        assert measured["small_weight_count"] == 0


def test_fractional_weights(shared_mean):
    mean, measured = shared_mean(1)(rows(0.1, 0.2, 0.9), [0.2, 0.3, 0.5])
    assert mean == pytest.approx(0.53, abs=2e-6)
    assert measured["total_weight"] == pytest.approx(1, abs=1e-6)


def test_small_weights_are_counted(shared_mean):
    _, measured = shared_mean(1)(rows(1, 1, 1, 1), [1, 0.009, 1e-12, 0])
    assert measured["small_weight_count"] == 2


def test_weights_that_few_bits_cannot_carry_are_counted(shared_mean):
    _, measured = shared_mean(1, bits=16, max_weight=2**20)(rows(1, 1), [1, 2**20])
    assert measured["small_weight_count"] == 1


def test_weight_is_capped_in_numerator_and_denominator(shared_mean):
    mean, measured = shared_mean(1, max_weight=3, **PLAIN)(rows(1, 5), [1, 1000])
    assert (mean, measured["total_weight"]) == (4, 4)
    assert measured["capped_weight_count"] == 1


@pytest.mark.parametrize("bad", [-0.5, -np.inf, np.inf, np.nan])
def test_unusable_weight_leaves_the_client_out(shared_mean, bad):
    mean, measured = shared_mean(1)(rows(0.25, 0.75), [bad, 1])
    assert mean == 0.75
    assert (measured["invalid_weight_count"], measured["client_count"]) == (1, 1)


@pytest.mark.parametrize("settings", [{}, {"zero": None, "clip": 1}, PLAIN])
@pytest.mark.parametrize("bad", [[np.nan, 0], [1e9, np.nan], [np.inf, 1], [0, -np.inf]])
def test_non_finite_update_is_zeroed_and_counted(shared_mean, settings, bad):
    mean, measured = shared_mean(2, **settings)(rows([0.5, 0.5], bad, [0.5, 0.5]))
    assert mean.tolist() == [0.5, 0.5]
    assert (measured["zeroed_count"], measured["clipped_count"]) == (1, 0)


def test_nan_without_weight_is_ignored(shared_mean):
    mean, measured = shared_mean(1)(rows(0.5, np.nan), [1, 0])
    assert (mean, measured["zeroed_count"]) == (0.5, 0)


def test_non_finite_updates_do_not_move_the_thresholds(shared_mean):
    run = shared_mean(1)
    run(rows(np.nan, np.inf))
    _, measured = run(rows(0))
    assert (measured["zeroing_norm"], measured["clipping_norm"]) == (21, 1)


@pytest.mark.parametrize(("keep", "expected"), [(False, 1), (True, F(0.2))])
def test_zeroed_weight(shared_mean, keep, expected):
    run = shared_mean(1, zero=10, clip=None, keep_zeroed_weight=keep)
    mean, measured = run(rows(1, 1, 100), [1, 1, 8])
    assert (mean, measured["zeroed_count"]) == (expected, 1)


@pytest.mark.parametrize(
    ("values", "weights"), [([1, 2], [0, 0]), ([], []), ([np.nan], [1])]
)
def test_no_weight_gives_zeros(shared_mean, values, weights):
    mean, measured = shared_mean(1)(np.array(values, F)[:, None], weights)
    assert (mean, measured["total_weight"]) == (0, 0)


@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.float16, 1e4), (F, 1e19), (F, 8e37), (np.float64, 1e300)]
)
def test_clipping_does_not_overflow(driver, dtype, scale):
    value = np.array([3 * scale, 4 * scale], dtype)
    mean, measured = driver(sa.robust_mean(zero=None, clip=1), value)([value])
    np.testing.assert_allclose(mean, [0.6, 0.8], atol=1e-6 + np.finfo(dtype).eps)
    assert measured["clipped_count"] == 1


def test_a_norm_beyond_float64_is_zeroed_and_counted(driver):
    values = np.array([[1e308, 1e308], [1.7e308, 1.7e308], [0.5, 0]])
    mean, measured = driver(sa.robust_mean(zero=None, clip=1), values[0])(values)
    assert (mean.tolist(), measured["zeroed_count"]) == ([0.5, 0], 2)


def test_without_thresholds_nothing_is_clipped(shared_mean):
    mean, measured = shared_mean(1, **PLAIN)(rows(1e9, 0))
    assert (mean, measured["upper_clipped_count"]) == (5e8, 0)


def test_float16_is_not_clipped_by_mistake_nor_overflowed_by_weights(driver):
    value = np.array([300, 400], np.float16)
    run = driver(sa.robust_mean(zero=None, clip=1000), value)
    mean, measured = run([value] * 3, [1000] * 3)
    assert (mean.tolist(), mean.dtype) == ([300, 400], np.float16)
    assert measured["clipped_count"] == 0


def test_small_float16_is_clipped(driver):
    value = np.full(10_000, 1e-4, np.float16)
    mean, _ = driver(sa.robust_mean(clip=0.001), value)([value])
    assert 0.00099 < length(mean) <= 0.001


def test_clipped_norm_is_never_over(shared_mean, rng):
    run = shared_mean(200, zero=None, clip=1)
    for _ in range(40):
        mean, _ = run(rng.normal(size=(1, 200)).astype(F))
        assert 1 - 3e-6 < length(mean) <= 1


def test_keeping_the_norm_does_not_cost_a_large_element_its_accuracy(shared_mean):
    # Every small element rounds up, which lengthens the vector a lot.
    small = np.full(10_000, 7000.51 * 2**-20)
    value = np.r_[math.sqrt(1 - small @ small), small].astype(F)
    mean, _ = shared_mean(len(value), zero=None, clip=1)([value])
    assert length(mean) <= 1
    assert np.abs(mean - value).max() < 1e-6


def test_clipping_zeros(shared_mean):
    mean, measured = shared_mean(2)(np.zeros((3, 2), F))
    assert (mean.tolist(), measured["clipped_count"]) == ([0, 0], 0)


@pytest.mark.parametrize("weighted", [True, False])
def test_every_tensor_keeps_its_dtype_and_shape(driver, weighted):
    def value(x, count):
        return {
            "half": np.full((2, 1), x, np.float16),
            "brain": np.full(3, x, BFLOAT16),
            "nested": (F(x), [np.zeros((0, 4), F), np.float64(x)]),
            "count": np.int64(count),
            "bytes": np.array([count % 100], np.uint8),
        }

    big = 2**39 + 12  # Ends in 00.
    run = driver(sa.robust_mean(weighted=weighted), value(0, 0))
    mean, measured = run(
        [value(0.125, big + 1), value(0.25, big + 2), value(0, big + 2)]
    )
    for got, expected in zip(
        tf.nest.flatten(mean), tf.nest.flatten(value(0.125, big + 2)), strict=True
    ):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tolist() == expected.tolist()
    assert (measured["clipped_count"], measured["zeroed_count"]) == (0, 0)


def test_counter_is_weighted_exactly_and_follows_its_client(driver):
    run = driver(sa.robust_mean(clip=1), (F(0), np.int64(0)), np.int32)
    values = [(F(5), 10**12), (F(5), -7), (F(np.nan), 10**9)]
    (weights, counter), _ = run(values, [3, 2**20, 1])
    assert weights == pytest.approx(1)
    assert counter == round((3 * 10**12 - 7 * 2**20) / (3 + 2**20))
    with pytest.raises(sa.InputError, match="max_integer"):
        run([(F(0), 2**50)])


@pytest.mark.parametrize("weight_type", [[], [F]])
def test_a_mean_of_integers_that_would_be_inexact_is_refused(weight_type):
    factory = sa.robust_mean(weighted=bool(weight_type), max_integer=2**60)
    with pytest.raises(sa.InputError, match="would not be exact"):
        factory.create(np.int64, *weight_type)


def test_containers_and_unknown_shapes():
    @attrs.define
    class Pair:
        b: object
        a: object

    value_type = tff.to_type(
        Pair(tff.TensorType(F, [None]), OrderedDict(z=F, empty=()))
    )
    process = sa.robust_mean(weighted=False).create(value_type)
    value = Pair(np.array([0.5, 0.25], F), OrderedDict(z=0.125, empty=()))
    with sa.simulate(strict=False):
        mean = process.next(process.initialize(), [value] * 3).result
    assert (mean.b.tolist(), mean.a) == ([0.5, 0.25], value.a)


def test_a_large_cohort_does_not_wrap(shared_mean):
    assert shared_mean(1)(np.full((1100, 1), 0.5, F), [2**20] * 1100)[0] == 0.5


def test_dropouts_leave_the_mean_of_the_contributors(driver, rng):
    values, weights = rng.uniform(-0.3, 0.3, (20, 4)).astype(F), np.arange(1, 21)
    run = driver(sa.robust_mean(), values[0], dropout=sa.Dropout(0.4, seed=0))
    mean, measured = run(values, weights)
    stayed = list(run.run.rounds[-1].contributors)
    assert measured["client_count"] == len(stayed) < 20
    expected = np.average(values[stayed], 0, weights[stayed])
    np.testing.assert_allclose(mean, expected, atol=1e-6)


def test_fewer_bits_send_fewer_bytes(shared_mean):
    def uploaded(**settings):
        run = shared_mean(4000, **settings)
        run(np.zeros((4, 4000), F))
        return run.run.rounds[-1].traffic.uploaded[0] * 8 / 4000

    assert 44 <= uploaded() < 46
    assert 18 <= uploaded(bits=16, max_weight=1) < 20


@pytest.mark.parametrize(
    "norm", [1, F(1), np.int64(1), np.array(1.0), tf.constant(1.0)]
)
def test_thresholds_may_be_any_kind_of_number(norm):
    assert sa.robust_mean(zero=norm, clip=norm) == sa.robust_mean(zero=1.0, clip=1.0)


@pytest.mark.parametrize("name", ["zero", "clip", "max_weight", "bound", "bits"])
@pytest.mark.parametrize("bad", [-1, 0, math.nan, -math.inf, "1", True, 10**400])
def test_bad_numbers_fail_when_built(name, bad):
    with pytest.raises(sa.InputError, match=name):
        sa.robust_mean(**{name: bad})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 8.5}, "whole"),
        ({"bits": 76}, "to 75"),
        ({"bits": 16, **PLAIN}, "needs a range"),
        ({"rounding": "up"}, "stochastic"),
        ({"weighted": "no"}, "weighted must be True or False"),
        ({"keep_zeroed_weight": None}, "keep_zeroed_weight must be True or False"),
        ({"clip": sa.Quantile}, "Quantile"),
    ],
)
def test_bad_settings_fail_when_built(settings, message):
    with pytest.raises(sa.InputError, match=message):
        sa.robust_mean(**settings)


@pytest.mark.parametrize(
    ("value_type", "weight_type"),
    [
        (np.str_, F),
        ([F, np.bool_], F),
        (np.complex64, F),
        (tff.SequenceType(F), F),
        (tff.FederatedType(F, tff.CLIENTS), F),
        (
            tff.StructWithPythonType(
                [(F, [None]), [(np.int64, [None])]], tf.RaggedTensor
            ),
            F,
        ),
        (F, tff.TensorType(F, [2])),
    ],
)
def test_bad_types_fail_when_created(value_type, weight_type):
    with pytest.raises(sa.InputError, match="type is"):
        sa.robust_mean().create(value_type, weight_type)


def test_tffs_own_runtime_gives_the_same_numbers(driver, stock_tff, rng):
    values = [(rng.normal(size=5).astype(F), np.int64(n)) for n in range(3)]
    run = driver(sa.robust_mean(), values[0])
    (mean, counter), measured = run(values, [1.0, 2.0, 3.0])
    with stock_tff():
        stock = run.process.next(run.process.initialize(), values, [1.0, 2.0, 3.0])
    assert (mean.tolist(), counter) == (stock.result[0].tolist(), stock.result[1])
    assert (measured, run.state) == (stock.measurements, stock.state)


def test_few_bits_under_the_default_weight_cap_are_refused():
    vector = tff.TensorType(np.float32, [2])
    with pytest.raises(sa.InputError, match="Give max_weight"):
        sa.robust_mean(bits=8).create(vector, np.float32)
    process = sa.robust_mean(bits=8, max_weight=144).create(vector, np.float32)
    with sa.simulate():
        mean = process.next(process.initialize(), [[0.3, 0.4]] * 3, [144] * 3).result
    np.testing.assert_allclose(mean, [0.3, 0.4], atol=0.01)
