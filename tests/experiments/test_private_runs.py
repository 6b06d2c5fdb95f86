import dataclasses
import itertools
import json
import types

import numpy as np
import pytest
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.experiments.store.folder import RunFolder
from tff_secagg.experiments.store.shelf import Shelf

F, DELTA = np.float32, 1e-5
MEAN = sa.private_mean(1.0, 5, clip=1.0)


class Recorded:
    """Twelve clients, who note when their data is read."""

    client_ids = range(12)

    def __init__(self):
        self.cohorts = [[]]

    def create_tf_dataset_for_client(self, client):
        self.cohorts[-1].append(client)
        return 0.5

    def end_round(self, state):
        self.cohorts.append([])
        return {}


@pytest.fixture(scope="module")
def process():
    return MEAN.create(F)


def run(process, rounds=3, clients=(0.5,) * 5, **options):
    return sa.run_experiment(process, clients, rounds, progress=False, **options)


def dying_at(evaluation, evaluate=lambda state: {}):
    count = itertools.count(1)

    def die(state):
        evaluate(state)
        if next(count) == evaluation:
            raise KeyboardInterrupt
        return {}

    return die


@pytest.mark.filterwarnings("error::tff_secagg.LeakWarning")
def test_epsilon_comes_from_the_process(process):
    assert list(run(process).history.epsilon) == [
        MEAN.epsilon(n, DELTA) for n in (1, 2, 3)
    ]
    with pytest.raises(sa.InputError, match=r"multiplier=5.*adds.*multiplier=1"):
        run(process, privacy=sa.private_mean(5.0, 5, clip=1.0))
    with pytest.raises(sa.InputError, match="adds none"):
        run(sa.fixed_point_sum(1.0).create(F), privacy=MEAN)


def test_calls_from_python_add_up_and_what_is_outside_is_named_once(process):
    exact = tff.federated_computation(
        lambda ages: tff.federated_secure_sum(ages, 99),
        tff.FederatedType({"age": np.int32}, tff.CLIENTS),
    )

    def step(state, values):
        exact([{"age": 1}] * 3)
        return process.next(process.next(state, values).state, values)

    mixed = types.SimpleNamespace(initialize=process.initialize, next=step)
    with pytest.raises(sa.LeakError, match="age: int32"):
        run(mixed)
    result = run(mixed, allow_uncovered=True)
    assert result.covered_epsilon == pytest.approx(MEAN.epsilon(6, DELTA))
    (release,) = result.privacy.uncovered
    assert "age: int32" in release


def test_rounds_that_servers_could_finish_are_charged():
    mean = sa.distributed_private_mean(1.0, 5, clip=1.0)
    with sa.simulate(sa.Additive(3), dropout=sa.Dropout(servers=[2], phase="release")):
        result = run(mean.create(F), 10)
    assert result.history.aborted.all()
    assert result.epsilon == mean.epsilon(10, DELTA)


def test_a_kill_never_takes_a_run_past_its_budget(process, tmp_path, capsys):
    budget = MEAN.epsilon(4, DELTA)
    options = {"out": tmp_path, "resume": True, "max_epsilon": budget}
    with pytest.raises(KeyboardInterrupt):
        run(process, 4, evaluate=dying_at(2), **options)
    for _ in range(2):
        result = run(process, 4, checkpoint_every=9, **options)
        assert (len(result.history), result.epsilon) == (3, budget)
        assert "Stopped after 3 of 4 rounds" in capsys.readouterr().err


def test_poisson_cohorts_are_amplified_and_no_seed_repeats_them(process, tmp_path):
    first, second = Recorded(), Recorded()
    for clients in first, second:
        options = {"sampling_rate": 0.25, "evaluate": clients.end_round}
        result = run(process, 12, clients, **options)
    assert result.epsilon == MEAN.epsilon(12, DELTA, sampling_rate=0.25)
    assert list(map(sorted, first.cohorts)) != list(map(sorted, second.cohorts))
    assert 35 < sum(map(len, first.cohorts + second.cohorts)) < 115
    run(process, 1, sampling_rate=1e-9, out=tmp_path)
    nobody = sa.load_history(tmp_path, secret=True)
    assert (nobody.contributors[0], nobody.aborted[0]) == (0, 0)
    with sa.simulate(), pytest.raises(sa.InputError, match="min_clients=0"):
        run(process, sampling_rate=0.5)


@pytest.fixture(scope="module")
def correlated():
    mean = sa.correlated_private_mean(
        1.0, 4, clip=1.0, min_separation=3, max_participations=3
    )
    return mean, mean.create(F)


def test_separation_holds_across_aborts_and_a_kill(correlated, tmp_path):
    mean, process = correlated
    clients, options = Recorded(), {"cohort_size": 4, "out": tmp_path, "resume": True}
    with sa.simulate(dropout=sa.Dropout(0.3, seed=2)):
        with pytest.raises(KeyboardInterrupt):
            run(process, 9, clients, evaluate=dying_at(5, clients.end_round), **options)
        del clients.cohorts[4]
        result = run(process, 9, clients, evaluate=clients.end_round, **options)
    aborted = list(result.history.aborted)
    assert any(aborted) and not aborted[4]
    steps = [
        c for c, skipped in zip(clients.cohorts, aborted, strict=False) if not skipped
    ]
    for client in clients.client_ids:
        joined = [step for step, cohort in enumerate(steps) if client in cohort]
        assert 1 <= len(joined) <= 3 and (np.diff(joined) >= 3).all()
    assert result.epsilon > mean.epsilon(len(steps), DELTA) * 1.02
    assert {path.parent.parent.name for path in tmp_path.rglob("*.npz")} == {"secret"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cohort_size": 5, "rounds": 6}, "2 rounds apart"),
        ({"cohort_size": 4, "rounds": 10}, "4 times"),
        ({"sampling_rate": 0.1}, "lie apart"),
        ({"clients": lambda number: [0.5] * 4}, "function of the round"),
    ],
)
def test_cohorts_that_break_the_separation_are_refused(correlated, options, message):
    with pytest.raises(sa.InputError, match=message):
        run(correlated[1], **{"clients": Recorded(), **options})


@dataclasses.dataclass
class Boastful(tff.aggregators.UnweightedAggregationFactory):
    """Someone's own aggregator, with a share of the noise that it claims."""

    share: float

    def create(self, value_type):
        return sa.private_mean(self.share, 200, clip=1.0).create(value_type)

    def epsilon(self, rounds, delta):
        return MEAN.epsilon(rounds, delta)


def test_an_estimate_exposes_a_quarter_of_the_noise():
    honest, boastful = (
        sa.estimate_epsilon(Boastful(share), delta=DELTA, dimension=4000)
        for share in (1, 0.25)
    )
    claimed = Boastful(1).epsilon(1, DELTA)
    assert 0.55 * claimed < honest < 1.5 * claimed
    assert boastful > 4 * claimed
    with pytest.raises(sa.InputError, match="unweighted"):
        sa.estimate_epsilon(sa.robust_mean(), delta=DELTA)


def test_a_minimum_met_only_by_zeroed_clients_is_warned_of_once():
    process = sa.robust_mean(weighted=False).create(F)
    with sa.simulate(min_clients=5), pytest.warns(sa.LeakWarning) as caught:
        run(process, 2, [np.nan] * 3 + [0.5] * 2)
    (warning,) = (one for one in caught if one.category is sa.LeakWarning)
    assert "only 2 clients" in str(warning.message)


@pytest.mark.parametrize("listed", [None, sa.private_mean(2.0, 5, clip=1.0)])
def test_a_first_version_run_resumes_whatever_it_listed(process, tmp_path, listed):
    run(process, 2, out=tmp_path)
    folder = RunFolder(tmp_path)
    settings, saved = folder.manifest().settings, folder.latest_checkpoint()
    if listed is None:  # Such a run kept no count, and had no column.
        for row in saved.history:
            del row["epsilon"]
    folder.clear()
    folder.begin(settings, {}, saved, private=False)
    folder.save_checkpoint(saved.arrays, Shelf())
    del settings["run/independent_streams"]
    figure = {"delta": DELTA, "epsilon_of_a_round": "2.16572"}
    settings["run/privacy"] = listed and figure
    manifest = {"version": 1, "settings": settings, "notes": {}}
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    if listed is not None:
        (tmp_path / "privacy.json").write_text('{"version": 1, "released_rounds": 2}')
    result = run(process, 3, out=tmp_path, resume=True, privacy=listed)
    assert len(result.history) == 3
    assert result.epsilon == (listed and MEAN.epsilon(3, DELTA))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_clients": 3, "dropout": sa.Dropout(0.95)}, "too small"),
        ({"protocol": sa.Pairwise(threshold=90)}, "too small"),
        ({"protocol": sa.Pairwise(), "dropout": sa.Dropout(0.1)}, "Pairwise aborts"),
        ({"dropout": sa.Dropout(clients=[0])}, "place in the cohort"),
        ({"min_clients": 1, "network": sa.Network(deadline=1)}, "too small"),
    ],
)
def test_sampling_is_refused_where_a_size_would_show(process, settings, message):
    simulation = sa.simulate(**{"min_clients": 0, **settings})
    with simulation, pytest.raises(sa.InputError, match=message):
        run(process, 1, [0.5] * 200, sampling_rate=0.5)


def test_rare_small_cohorts_are_paid_for_from_delta(process):
    with sa.simulate(sa.Pairwise(), min_clients=1):
        spent = run(process, 1, [0.5] * 33, sampling_rate=0.5).epsilon
    left = DELTA - 0.5**33 * (1 + np.exp(spent))
    assert spent > MEAN.epsilon(1, DELTA, sampling_rate=0.5)
    assert spent == pytest.approx(MEAN.epsilon(1, left, sampling_rate=0.5), rel=1e-7)


def test_noise_found_late_is_not_amplified_if_small_cohorts_are_skipped(process):
    hidden = types.SimpleNamespace(
        initialize=process.initialize, next=lambda *given: process.next(*given)
    )
    with sa.simulate(min_clients=1):
        result = run(hidden, 1, [0.5] * 5, sampling_rate=0.95)
    assert result.epsilon == MEAN.epsilon(1, DELTA)


def test_an_abort_after_a_finished_call_refunds_nothing(process):
    def step(state, values):
        process.next(state, values)
        sa.secure_sum([[1]], max_input=1)

    result = run(types.SimpleNamespace(initialize=process.initialize, next=step), 2)
    assert result.history.aborted.all()
    assert result.epsilon == MEAN.epsilon(2, DELTA)


@pytest.mark.parametrize("noisy_round", [0, 1])
def test_a_round_without_noise_in_a_private_run_is_refused(process, noisy_round):
    exact = tff.federated_computation(
        lambda ages: tff.federated_secure_sum(ages, 99),
        tff.FederatedType(np.int32, tff.CLIENTS),
    )

    def step(number, values):
        if number == noisy_round:
            process.next(process.initialize(), values)
        else:
            exact([1] * 3)
        return number + 1, {}

    with pytest.raises(sa.LeakError, match="no noise covers"):
        run(types.SimpleNamespace(initialize=lambda: 0, next=step), 2)


def test_an_earlier_run_with_uncovered_releases_resumes_with_no_finite_epsilon(
    process, tmp_path
):
    exact = tff.federated_computation(
        lambda ages: tff.federated_secure_sum(ages, 99),
        tff.FederatedType(np.int32, tff.CLIENTS),
    )
    run(process, 2, out=tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(manifest | {"version": 3}))
    for rounds in 3, 4:
        result = run(
            process,
            rounds,
            out=tmp_path,
            resume=True,
            evaluate=lambda _: exact([1] * 3),
        )
        assert result.epsilon == np.inf
        assert result.covered_epsilon == MEAN.epsilon(rounds, DELTA)
