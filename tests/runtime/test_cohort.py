"""`run.cohort(ids)` in a loop of the user's own."""

import numpy as np
import pytest
import tensorflow_federated as tff

import tff_secagg as sa


@tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
def total(counts):
    return tff.federated_secure_sum(counts, 99)


COHORTS = [[0, 1, 2, 3], [3, 4, 5, 6], [5, 3, 0, 1], [6, 5, 4, 2]]


def named(run, field):
    return [[r.ids[at] for at in getattr(r, field)] for r in run.rounds]


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"network": sa.Network(compute=[1, 1, 1, 9, 1, 1, 1], deadline=5)}, "late"),
        ({"attack": sa.Attack(clients=[3], scale=0)}, "attackers"),
    ],
    ids=["network", "attack"],
)
def test_conditions_follow_a_client_from_place_to_place(settings, field):
    with sa.simulate(**settings) as run:
        for ids in COHORTS:
            with run.cohort(np.array(ids)):
                assert total(ids) == sum(ids) - 3 * (3 in ids)
    assert named(run, field) == [[3], [3], [3], []]


def test_dropout_rates_follow_ids_and_the_draws_move_on():
    rates = {"a": 1.0, "b": 0.0, "c": 0.0, "d": 0.0}
    with sa.simulate(dropout=sa.Dropout(rates)) as run:
        for turn in range(20):
            with run.cohort(np.roll(list(rates), turn)):
                total([1] * 4)
    assert set(map(tuple, named(run, "absent"))) == {("a",), ()}


def test_with_a_population_it_is_as_in_run_experiment():
    population = list(range(12))
    network = sa.Network.preset("phones", deadline=5.5, latency=[0.1] * 12)
    settings = {"network": network, "attack": sa.Attack(fraction=0.25, scale=0)}
    settings |= {"min_clients": 1, "dropout": sa.Dropout(0.2)}

    class Summing:
        def initialize(self):
            return 0

        def next(self, state, values):
            return total(values), {}

    with sa.simulate(**settings) as theirs:
        sa.run_experiment(Summing(), population, 5, cohort_size=7, progress=False)
    with sa.simulate(**settings) as ours:
        for report in theirs.rounds:
            with ours.cohort(report.ids, population=population):
                total(list(report.ids))
    for field in "late", "attackers", "contributors":
        assert named(ours, field) == named(theirs, field) != [[]] * 5


def test_without_a_population_each_id_attacks_by_chance_and_always():
    with sa.simulate(attack=sa.Attack(fraction=0.3, scale=0)) as run:
        for ids in range(400), range(399, 199, -1):
            with run.cohort([f"user {n}" for n in ids]):
                total([1] * len(ids))
    everyone, some = map(set, named(run, "attackers"))
    assert 90 < len(everyone) < 150
    assert some == {name for name in everyone if int(name[5:]) >= 200}


def test_names_end_with_the_block_and_reach_an_aborted_report():
    with sa.simulate() as run:
        with run.cohort(["x", "y"]), pytest.raises(sa.RoundAborted) as aborted:
            total([1, 2])
        total([1, 2, 3])
    assert aborted.value.report.ids == ("x", "y")
    assert list(run.rounds[-1].ids) == [0, 1, 2]


def test_slips_that_would_go_unnoticed_are_refused():
    process = sa.secure_mean(weighted=False).create(np.float32)
    with sa.simulate(attack=sa.Attack(clients=[1])) as run, run.cohort(["0", "1", "2"]):
        with pytest.raises(sa.InputError, match="of another type"):
            total([1, 2, 3])
        with pytest.raises(sa.InputError, match="outside cohort"):
            sa.run_experiment(process, [1.0] * 3, 1)


def test_a_secret_cohort_stays_out_of_the_reports():
    process = sa.private_mean(1.0, 5, clip=1.0).create(np.float32)
    with sa.simulate(min_clients=0) as run:
        sa.run_experiment(process, [0.5] * 50, 1, sampling_rate=0.5, progress=False)
    assert run.rounds[-1].contributors and not run.rounds[-1].ids


@pytest.mark.parametrize(
    ("ids", "population", "message"),
    [
        ([1, 2], None, "names 2 clients, but this call has 3"),
        ([1, 2, 1], None, "client 1 twice"),
        ("abc", None, "must be a list"),
        ({1, 2, 3}, None, "must be a list"),
        ([1.5, 2, 3], None, "whole number or text"),
        ([1, 2, "x"], range(5), "'x' is not in the population"),
    ],
    ids=["size", "twice", "text", "set", "float", "stranger"],
)
def test_bad_ids_are_named(ids, population, message):
    with (
        sa.simulate() as run,
        pytest.raises(sa.InputError, match=message),
        run.cohort(ids, population=population),
    ):
        total([1, 2, 3])
