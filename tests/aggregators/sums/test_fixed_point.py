from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from hypothesis import given, settings
from hypothesis import strategies as st

import tff_secagg as sa
from tff_secagg.aggregators.sums import encoding

F = np.float32


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    bits=st.integers(2, 75),
    ends=st.lists(st.floats(-1e12, 1e12), min_size=2, max_size=2, unique=True),
    rounding=st.sampled_from(encoding.Rounding),
)
def test_codes_stay_in_range_and_within_the_stated_error(bits, ends, rounding):
    lower, upper = sorted(ends)
    values = np.append(np.linspace(lower, upper, 9).clip(lower, upper), 0)
    code = encoding.FloatCode(lower, upper, bits)
    integers = code.encode(tf.constant(values), tf.constant(1, tf.float64), rounding)
    for sent, maximum in zip(integers, encoding.float_maxima(bits), strict=True):
        assert 0 <= np.min(sent) <= np.max(sent) <= maximum < 2**44
    decoded = code.decode(integers, tf.constant(1, tf.int64)).numpy()
    span = max(max(upper, 0) - min(lower, 0), 1e-200)
    step = span / (2**bits - 2) * (2 if bits >= 22 else 1) * (1 + 1e-9)
    allowed = step / 2 if rounding is encoding.Rounding.NEAREST else step
    assert np.abs(decoded - values).max() <= allowed
    assert decoded[-1] == 0
    if rounding is encoding.Rounding.TOWARDS_ZERO:
        assert np.all(np.abs(decoded) <= np.abs(values) * (1 + 1e-15))


def test_the_digits_of_a_wide_code_are_masked_but_not_their_total():
    code = encoding.FloatCode(-1, 1, 75)
    values = tf.fill([1000], tf.constant(0.1, tf.float64))
    high, low = code.encode(
        values, tf.constant(1, tf.float64), encoding.Rounding.NEAREST
    )
    assert np.ptp(high) > 4000
    assert set(code.decode([high, low], tf.constant(1, tf.int64)).numpy()) == {0.1}


def test_agrees_with_tff_and_counts_each_side(driver, rng):
    ours = driver(sa.fixed_point_sum(2, lower=-1), np.zeros(3, F))
    stock = driver(tff.aggregators.SecureSumFactory(2.0, -1.0), np.zeros(3, F))
    for _ in range(5):
        values = rng.normal(size=(12, 3)).astype(F)
        (total, measured), (expected, counted) = ours(values), stock(values)
        np.testing.assert_allclose(total, expected, atol=1e-5)
        assert {name: measured[name[7:]] for name in counted} == counted
    assert not sa.audit(ours.process.next).leaks


@pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning")
def test_adaptive_bound_agrees_with_tff(driver, rng):
    estimate = tff.aggregators.PrivateQuantileEstimationProcess.no_noise(
        50.0, 0.9, 1.0, multiplier=2.0
    )
    ours = driver(sa.fixed_point_sum(sa.Quantile(0.9)), np.zeros(3, F))
    stock = driver(tff.aggregators.SecureSumFactory(estimate), np.zeros(3, F))
    for _ in range(15):
        values = rng.normal(0, 300, (8, 3)).astype(F)
        (total, measured), (expected, counted) = ours(values), stock(values)
        np.testing.assert_allclose(total, expected, atol=0.01)
        for name, value in counted.items():
            assert measured[name[7:]] == pytest.approx(value, rel=1e-5)
    assert measured["upper_threshold"] > 500


def test_bounds_for_each_tensor(driver):
    factory = sa.fixed_point_sum(
        {"count": 10, "pair": (1, sa.Quantile(0.5, initial=2))}, lower=0
    )
    run = driver(factory, OrderedDict(pair=(F(0), F(0)), count=np.int32(0)))
    values = [OrderedDict(pair=(F(3), F(3)), count=n) for n in (4, 11, -1)]
    total, measured = run(values)
    assert total == {"pair": (3, 9), "count": 14}
    assert measured["upper_threshold"] == {"pair": (1, 4), "count": 10}
    assert (measured["upper_clipped_count"], measured["lower_clipped_count"]) == (3, 1)
    assert run(values)[1]["upper_threshold"]["pair"][1] == pytest.approx(4 * np.e**0.5)


def test_a_value_at_the_bound_is_not_counted(driver):
    _, measured = driver(sa.fixed_point_sum(0.1), F(0))([F(0.1), F(-0.1)])
    assert (measured["upper_clipped_count"], measured["lower_clipped_count"]) == (0, 0)


def test_a_zeroed_client_adds_nothing_even_below_the_lower_bound(driver):
    total, measured = driver(sa.fixed_point_sum(8, lower=2), F(0))([4, np.nan])
    assert (total, measured["zeroed_count"], measured["lower_clipped_count"]) == (
        4,
        1,
        0,
    )


def test_stochastic_rounding_is_unbiased_and_independent(driver):
    tf.random.set_seed(0)
    value = np.full(20_000, 0.1, F)
    run = driver(sa.fixed_point_sum(1, bits=2, rounding="stochastic"), value)
    total, _ = run([value] * 10)
    assert total.mean() == pytest.approx(1, abs=0.04)
    assert total.var() == pytest.approx(10 * 0.1 * 0.9, rel=0.08)


def test_integers_beside_floats_are_exact(driver, rng):
    counters = rng.integers(-(2**40), 2**40, (9, 4))
    run = driver(sa.fixed_point_sum(1, bits=4), (F(0), counters[0]))
    (_, total), measured = run([(F(0), counter) for counter in counters])
    assert total.tolist() == counters.sum(0).tolist()
    assert measured["upper_clipped_count"] == 0


def test_huge_uint64_is_clipped_at_the_top(driver):
    total, measured = driver(sa.fixed_point_sum(5), np.uint64(0))([np.uint64(2**63)])
    assert (total, measured["upper_clipped_count"]) == (5, 1)


def test_float_overflow_is_an_error(driver):
    run = driver(sa.fixed_point_sum(6e4), np.float16(0))
    assert run(np.float16([3e4, 3e4]))[0] == 6e4
    with pytest.raises(sa.SecAggError, match="does not fit float16"):
        run(np.float16([6e4, 6e4]))


def test_integer_overflow_is_an_error(driver):
    run = driver(sa.fixed_point_sum(), np.int32(0))
    with pytest.raises(sa.SecAggError, match="does not fit int32"):
        run([2**31 - 1] * 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"bound": 1, "lower": 1},
        {"bound": np.inf},
        {"bound": [1, np.nan]},
        {"bound": [1, -1]},
        {"bound": 1, "lower": [0, np.nan]},
        {"bound": 1, "lower": np.nan},
        {"lower": 0},
        {"max_integer": 0.5},
    ],
)
def test_bad_settings_fail_when_built(settings):
    with pytest.raises(sa.InputError, match=f"^{list(settings)[-1]} |above lower"):
        sa.fixed_point_sum(**settings)


@pytest.mark.parametrize(
    ("settings", "value_type", "message"),
    [
        ({"bound": (0, 1)}, F, "bound must be"),
        ({"bound": (1, 2)}, F, "lower="),
        ({"bound": {"a": 1}}, OrderedDict(a=F, b=F), "structure"),
        ({"bound": sa.Quantile(0.5)}, np.int32, "fixed"),
        ({"bound": 2**62}, np.int64, "within"),
        ({"bits": 8}, F, "needs a range"),
    ],
)
def test_bounds_must_suit_the_type(settings, value_type, message):
    with pytest.raises(sa.InputError, match=message):
        sa.fixed_point_sum(**settings).create(value_type)
