"""The private means over a modular sum."""

import functools

import dp_accounting
import numpy as np
import pytest
import tensorflow as tf

import tff_secagg as sa
from tff_secagg.aggregators.modular.ring import candidates
from tff_secagg.aggregators.privacy.noisy_ring import rounded_within
from tff_secagg.aggregators.privacy.scales import Scales

pytestmark = pytest.mark.slow

F = np.float32
each_mean = pytest.mark.parametrize(
    "mean", [sa.private_mean, sa.distributed_private_mean]
)


def on_sphere(rng, clients, size):
    normal = rng.normal(size=(clients, size))
    return (normal / np.linalg.norm(normal, axis=1, keepdims=True)).astype(F)


@pytest.mark.parametrize("scale", [0.1, 30.0, 2.0**28])
def test_integers_never_pass_the_sensitivity(rng, scale):
    ring = candidates(20_000, 1)[8]
    scales, sent = Scales(ring, 1.0, 10, None), ring.rotation.sent
    longest, sensitivity = scales.longest(scale), scales.sensitivity(scale)
    rounded = tf.function(rounded_within)
    limits = tf.constant(longest, tf.float64), tf.constant(sensitivity, tf.float64)
    shapes = [rng.normal(size=sent), np.ones(sent), np.eye(1, sent)[0]]
    for shape in shapes:
        for stretch in (1, 1.001, 1e3) * 5:
            vector = shape / np.linalg.norm(shape) * longest * stretch
            integers = rounded(tf.constant(vector, F), *limits).numpy()
            assert sum(int(one) ** 2 for one in integers) <= sensitivity**2
            assert np.linalg.norm(integers) >= 0.9 * longest - 1
    assert not rounded(tf.zeros(sent), *limits).numpy().any()
    assert not rounded(tf.fill([sent], np.nan), *limits).numpy().any()


@each_mean
@pytest.mark.parametrize("bits", [1, 16])
def test_the_noise_is_what_epsilon_counts_on(driver, rng, mean, bits):
    factory, values = (
        mean(1.5, 10, clip=2.0, wire_bits=bits),
        on_sphere(rng, 10, 50_000),
    )
    run = driver(factory, values[0])
    for _ in range(3):
        result, measured = run(values)
        error = np.std(result - values.mean(0))
        assert error == pytest.approx(measured["expected_error"], rel=0.06)
        assert 1 <= measured["noise_stddev"] / (1.5 * 2 / 10) < 1.1
    found = sa.audit(run.process.next)
    assert not (found.uncovered or found.leaks)
    assert found.epsilon(5, 1e-5) == mean(1.5, 10, clip=2.0).epsilon(5, 1e-5)


@each_mean
def test_the_empirical_epsilon_agrees(mean):
    factory = mean(1.0, 200, clip=1.0, wire_bits=2)
    found = sa.estimate_epsilon(factory, delta=1e-5, repeats=2)
    assert 0.6 < found / factory.epsilon(1, 1e-5) < 1.25


@each_mean
def test_the_tuning_sees_only_noised_numbers(driver, mean):
    """If the exact sum set the next scale, equal rounds would give equal ones."""
    zeros = np.zeros(500, F)
    run = driver(mean(3.0, 4, clip=1.0, wire_bits=16), zeros)
    signals = set()
    for _ in range(40):
        run.reset()([zeros] * 4)
        signals.add(float(run.state["inner"]["signal"]))
    assert len(signals) > 4


def test_sampling_still_amplifies(rng):
    def epsilon(**compression):
        mean = sa.private_mean(1.0, 10, clip=1.0, **compression)
        process, clients = mean.create((F, [50])), list(on_sphere(rng, 100, 50))
        return sa.run_experiment(
            process, clients, 2, sampling_rate=0.1, progress=False
        ).epsilon

    assert epsilon(wire_bits=8) == epsilon() < 3


@each_mean
def test_a_sum_that_wraps_gives_no_update_and_the_next_fits(driver, rng, mean):
    values = on_sphere(rng, 300, 250)
    run = driver(mean(0.05, 300, clip=1.0, wire_bits=10), values[0])
    for _ in range(3):
        assert not run(values / 1000)[1]["wrapped"]
    same = [values[0]] * 300
    result, measured = run(same)
    assert measured["wrapped"] == 1 and not result.any()
    result, measured = [run(same) for _ in range(2)][-1]
    assert not measured["wrapped"] and result @ values[0] == pytest.approx(1, abs=0.1)


def test_the_default_ring_holds_any_jump(driver, rng):
    (value,) = on_sphere(rng, 1, 3000)
    run = driver(sa.distributed_private_mean(0.1, 10, clip=1.0), value)
    for _ in range(4):
        run([0 * value] * 10)
    assert run([value] * 20)[0] @ value == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(("clients", "bits"), [(100, 10), (1000, 12)])
def test_the_grid_of_kairouz_et_al(driver, rng, clients, bits):
    multiplier = sa.noise_for_epsilon(3, 1, 1e-5, distributed=True)
    mean = sa.distributed_private_mean(multiplier, clients, clip=1.0, bits=bits)
    run, values = driver(mean, np.zeros(250, F)), on_sphere(rng, clients, 250)
    rounds = [run(values) for _ in range(8)][4:]
    rounds = [(result, m) for result, m in rounds if not m["wrapped"]]
    analytic = dp_accounting.get_sigma_gaussian(3, 1e-5) / clients
    expected = np.mean([m["expected_error"] ** 2 for _, m in rounds])
    assert expected < 1.3 * analytic**2
    errors = [result - values.mean(0) for result, _ in rounds]
    assert np.mean(np.square(errors)) == pytest.approx(expected, rel=0.25)


def test_too_few_bits_are_refused_and_the_advice_works():
    mean = functools.partial(sa.distributed_private_mean, 1.0, 99)
    with pytest.raises(sa.InputError, match=r"bits=8 is too few.*Use bits=14"):
        mean(bits=8).create((F, [10**6]))
    mean(bits=14).create((F, [10**6]))
