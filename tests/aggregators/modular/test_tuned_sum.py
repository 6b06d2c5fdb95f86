"""`robust_mean(wire_bits=...)`."""

import functools
from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.aggregators.modular.ring import Ring

F = np.float32
SIZE = 5000


def rms(array):
    return np.sqrt(np.mean(np.square(array, dtype=np.float64)))


def step_in(state):
    return state["inner"]["inner"]["value_sum"]["step"]


def updates(rng, clients=8, size=SIZE):
    return (rng.normal(size=size) + rng.normal(size=(clients, size))).astype(F) / 200


@pytest.fixture(scope="module")
def unclipped(driver):
    @functools.cache
    def build(bits):
        mean = sa.robust_mean(zero=None, clip=None, wire_bits=bits)
        return driver(mean, np.zeros(SIZE, F))

    return lambda bits: build(bits).reset()


@pytest.mark.parametrize("bits", [0.1, 1, 7.5, 8, 20])
def test_an_upload_takes_the_bits_asked_for(driver, rng, bits):
    example = [np.zeros((990, 100), F), np.zeros(1000, F)]
    run = driver(sa.robust_mean(wire_bits=bits), example)
    run([example] * 3)
    traffic = run.run.rounds[-1].traffic
    assert traffic.expansion == pytest.approx(bits / 32, rel=0.02)
    assert 8 * traffic.uploaded[0] / 100_000 == pytest.approx(bits, rel=0.02)


@pytest.mark.parametrize(("bits", "most"), [(1, 4.3), (8, 0.12), (16, 0.003)])
def test_it_is_unbiased_and_knows_its_error(unclipped, rng, bits, most):
    values, weights, run = updates(rng), rng.integers(1, 100, 8), unclipped(bits)
    truth = np.average(values, 0, weights)
    errors = []
    for number in range(45):
        result, measured = run(values, weights)
        if number >= 5:
            assert not measured["withheld"]
            errors.append(result - truth)
            assert rms(errors[-1]) == pytest.approx(measured["expected_error"], rel=0.2)
    assert rms(errors) < most * rms(truth)
    assert rms(np.mean(errors, 0)) == pytest.approx(rms(errors) / 40**0.5, rel=0.1)


def spikes(rng, count):
    values = np.zeros((8, SIZE), F)
    values[:, rng.choice(SIZE, count, replace=False)] = 0.1
    return values


@pytest.mark.parametrize("bits", [1, 8, 16])
@pytest.mark.parametrize("kind", ["dense", "one spike", "two spikes"])
def test_it_never_gives_garbage_and_recovers(unclipped, rng, bits, kind):
    values = updates(rng) if kind == "dense" else spikes(rng, 1 + ("two" in kind))
    run, wrapped = unclipped(bits), 0
    for factor in 1e3, 1e6, 1e3, 1e-7, 3e-7, 1e2:
        truth = values.mean(0) * factor
        for number in range(4):
            result, measured = run(values * F(factor))
            wrapped += measured["wrapped"]
            if measured["withheld"]:
                assert number < 3 and not result.any()
            else:
                assert not measured["wrapped"]
                assert rms(result - truth) < 2 * measured["expected_error"]
                assert measured["expected_error"] < 10 * rms(truth)
    assert wrapped >= 2


def test_a_single_element_that_wraps_is_noticed(unclipped, rng):
    """What the rotation gathers into one element looks harmless once wrapped."""
    run, values = unclipped(8), updates(rng)
    for _ in range(4):
        run(values)
    seed, step = tf.nest.flatten(run.state)
    rotation = Ring.for_all(SIZE, 8).rotation
    assert rotation.length - SIZE < 20
    peak = tf.one_hot(77, rotation.length) * 256
    (aligned,) = rotation.back(peak, step, seed, tff.TensorType(F, [SIZE]))
    values[0] += aligned.numpy()
    result, measured = run(values)
    assert measured["wrapped"] == 1 and not result.any()


def test_huge_values_that_cancel_in_part_are_not_taken_for_zero(unclipped, rng):
    values = updates(rng, 1)[0] * np.array([[1e30], [-3e30], [0]], F)
    result, measured = unclipped(8)(values)
    assert measured["wrapped"] == 1 and not result.any()


def test_rounds_of_zeros_keep_the_step(unclipped, rng):
    run, values = unclipped(8), updates(rng)
    for _ in range(3):
        run(values)
    for _ in range(3):
        result, measured = run(0 * values)
        assert not (result.any() or measured["withheld"] or measured["expected_error"])
    assert not run(values)[1]["withheld"]


@pytest.mark.parametrize(
    "protocol", [sa.Additive(), sa.Pairwise(dropout=0.5)], ids=repr
)
def test_dropouts_zeroing_clipping_and_mixed_dtypes(driver, rng, protocol):
    def value():
        shapes = {"a": (3, 4), "b": (), "c": (5,)}
        dtypes = np.float64, F, np.float16
        pairs = zip(shapes.items(), dtypes, strict=True)
        return OrderedDict((n, rng.normal(size=s).astype(d)) for (n, s), d in pairs)

    values, weights = [value() for _ in range(7)], rng.integers(1, 50, 7)
    values[2]["a"][0, 0] = np.nan
    settings = {"protocol": protocol, "dropout": sa.Dropout(clients=[1])}
    exact = driver(sa.robust_mean(clip=2.0), values[0], **settings)(values, weights)[0]
    run = driver(sa.robust_mean(clip=2.0, wire_bits=24), values[0], **settings)
    result, measured = run(values, weights)
    assert measured["zeroed_count"] == 1
    for name in exact:
        assert result[name].dtype == exact[name].dtype
        np.testing.assert_allclose(result[name], exact[name], atol=1e-3)


def test_a_lone_clients_norm_is_withheld_too(driver, rng):
    run = driver(sa.robust_mean(wire_bits=8), np.zeros(SIZE, F), min_clients=3)
    run(updates(rng))
    step = step_in(run.state)
    result, measured = run(updates(rng, 3), [5, 0, 0])
    assert measured["withheld"] == 1
    assert not (result.any() or measured["expected_error"] or measured["wrapped"])
    assert step_in(run.state) == step


@pytest.mark.slow
def test_a_cohort_too_large_is_refused_and_the_advice_works(driver, rng):
    values = list(updates(rng, 1500, 2000))
    with pytest.raises(
        sa.InputError, match=r"wire_bits=8 is too few.*expected_clients"
    ):
        driver(sa.robust_mean(wire_bits=8), values[0])(values)
    mean = sa.robust_mean(wire_bits=8, expected_clients=1500, weighted=False)
    run = driver(mean, values[0])
    result = [run(values)[0] for _ in range(2)][-1]
    assert rms(result - np.mean(values, 0)) < rms(np.mean(values, 0))


@pytest.mark.parametrize(
    "protocol", [sa.Threshold(), sa.Verified(), sa.Plaintext(verify=True)], ids=repr
)
@pytest.mark.parametrize(
    "mean",
    [sa.robust_mean(wire_bits=8), sa.private_mean(1, 50, wire_bits=8)],
    ids=["robust", "private"],
)
def test_protocols_that_cannot_keep_their_promise_refuse(driver, protocol, mean):
    with pytest.raises(sa.InputError, match="wire_bits"):
        driver(mean, np.zeros(50, F), protocol=protocol)([np.zeros(50, F)] * 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sa.robust_mean(wire_bits=0), "wire_bits"),
        (lambda: sa.robust_mean(wire_bits=33), "wire_bits"),
        (lambda: sa.robust_mean(wire_bits=True), "wire_bits"),
        (lambda: sa.robust_mean(wire_bits=10.5), "whole number"),
        (lambda: sa.robust_mean(wire_bits=8, bits=8), "leave bits out"),
        (lambda: sa.robust_mean(wire_bits=8, bound=1), "leave bound out"),
        (lambda: sa.robust_mean(expected_clients=8), "give both"),
        (lambda: sa.private_mean(1, 50, wire_bits=8, bits=8), "leave bits out"),
        (lambda: sa.distributed_private_mean(1, 50, wire_bits=8, bits=8), "leave bits"),
        (lambda: sa.robust_mean(wire_bits=8).create([F, np.int32], F), "only floats"),
        (lambda: sa.robust_mean(wire_bits=8).create((F, [None]), F), "every shape"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(sa.InputError, match=message):
        make()


@pytest.mark.parametrize(
    "mean",
    [
        sa.robust_mean(clip=1.0, weighted=False, wire_bits=16),
        sa.private_mean(0, 4, clip=1.0, wire_bits=16),
        sa.distributed_private_mean(0, 4, clip=1.0),
    ],
    ids=["robust", "central", "distributed"],
)
@pytest.mark.parametrize(
    ("attack", "expected"), [({"scale": -5}, -0.25), ({"within_bound": True}, 0.625)]
)
def test_an_attacker_skips_the_clipping(driver, mean, attack, expected):
    direction = np.full(100, 0.1, F)
    run = driver(mean, direction, attack=sa.Attack(clients=[0], **attack))
    result = run([0.5 * direction] * 4)[0]
    assert result @ direction == pytest.approx(expected, abs=0.01)


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, rng):
    process = sa.robust_mean(wire_bits=4, weighted=False).create((F, [SIZE]))
    run = functools.partial(
        sa.run_experiment, process, list(updates(rng)), progress=False
    )
    unbroken = run(4, cohort_size=5)
    run(2, cohort_size=5, out=tmp_path)
    resumed = run(4, cohort_size=5, out=tmp_path, resume=True)
    assert step_in(resumed.state) == step_in(unbroken.state)


def test_equal_clients_round_independently(unclipped, rng):
    run, values = unclipped(8), [updates(rng)[0]] * 64
    result, measured = [run(values) for _ in range(4)][-1]
    assert rms(result - values[0]) == pytest.approx(measured["expected_error"], rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mean",
    [
        sa.robust_mean(clip=1.0, weighted=False, wire_bits=16),
        sa.private_mean(1e-4, 8, clip=1.0, wire_bits=16),
        sa.distributed_private_mean(1e-4, 8, clip=1.0),
    ],
    ids=["robust", "central", "distributed"],
)
def test_it_runs_on_tffs_own_runtime(stock_tff, rng, mean):
    values, process = updates(rng), mean.create((F, [SIZE]))
    with stock_tff():
        output = process.next(process.initialize(), list(values))
    assert rms(output.result - values.mean(0)) < 0.02 * rms(values.mean(0))
