import math

import numpy as np
import pytest
import tensorflow_federated as tff

import tff_secagg as sa

F = np.float32


class Recorder(sa.BoundedFactory):
    """Sums, measures this round's bound, and keeps the total of all bounds."""

    def initialize(self, value_type):
        return tff.federated_value(np.float64(0), tff.SERVER)

    def next(self, state, value, bound):
        total = sa.fixed_point_sum(100).create(value.type_signature.member)
        add = tff.tensorflow.computation(lambda a, b: a + b)
        return tff.templates.MeasuredProcessOutput(
            tff.federated_map(add, (state, bound)),
            total.next(total.initialize(), value).result,
            bound,
        )


def test_a_users_factory_learns_each_rounds_clipping_norm(driver):
    factory = sa.clipping_factory(sa.Quantile(0.5, initial=2, rate=1), Recorder())
    run = driver(factory, F(0), strict=True)
    norms = [2, 2 * math.exp(0.5)]
    for norm in norms:
        total, measured = run([50, 50, np.nan])
        assert measured["inner"] == measured["clipping_norm"] == pytest.approx(norm)
        assert total == pytest.approx(2 * norm, rel=1e-6)
    assert run.state["inner"] == pytest.approx(sum(norms))


def test_in_a_weighted_mean_the_bound_covers_the_weights(driver):
    factory = sa.zeroing_factory(2, sa.mean_factory(Recorder(), max_weight=4))
    mean, measured = driver(factory, F(0))([2, -0.5, 3], [9, 1, 1])
    assert mean == 1.5
    assert 8 < measured["inner"] < 8.00001


@pytest.mark.parametrize(
    "factory",
    [
        Recorder(),
        sa.clipping_factory(None, Recorder()),
        sa.clipping_factory(1, tff.aggregators.concat_factory(Recorder())),
    ],
)
def test_without_a_bound_it_is_refused(factory):
    with pytest.raises(sa.InputError, match="Recorder needs a bound"):
        factory.create(F)


@pytest.mark.parametrize(
    ("factory", "state"),
    [
        (
            sa.robust_mean(weighted=False),
            "<norm=float32,inner=<norm=float32,inner=<value_sum=<>>>>",
        ),
        (
            sa.fixed_point_sum(sa.Quantile(0.9)),
            "<norm=<>,inner=<float32>>",
        ),
        (sa.private_mean(1, 100), "<norm=float32,inner=<>>"),
        (
            sa.distributed_private_mean(1, 20, clip=1),
            "<norm=<>,inner=<seed=int64[2],signal=float64>>",
        ),
    ],
    ids=repr,
)
def test_states_keep_the_structure_that_checkpoints_hold(factory, state):
    assert str(factory.create(F).state_type.member) == state
