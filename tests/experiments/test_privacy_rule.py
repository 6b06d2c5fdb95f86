"""What a private run returns, or stores outside secret/, is covered by its ε."""

import json
import math
import shutil
import stat
import types
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.experiments.store.folder import RunFolder

F, DELTA = np.float32, 1e-5
TRAINING, SCORING = sa.private_mean(5.0, 5, clip=1.0), sa.private_mean(1.0, 5, clip=1.0)
CLIENTS = [0.5] * 5
PUBLISHED = {"lock", "metrics.csv", "privacy.json", "run.json", "secret"}


@pytest.fixture(scope="module")
def process():
    return TRAINING.create(F)


@pytest.fixture(scope="module")
def noisy_score():
    scoring = SCORING.create(F)
    return lambda _=None: {"mean": scoring.next(scoring.initialize(), CLIENTS).result}


@pytest.fixture(scope="module")
def exact_score():
    total = tff.federated_computation(
        lambda ages: tff.federated_secure_sum(ages, 99),
        tff.FederatedType(np.int32, tff.CLIENTS),
    )
    return lambda _=None: {"ages": total([1] * 5)}


def run(process, rounds=3, clients=CLIENTS, **options):
    return sa.run_experiment(process, clients, rounds, progress=False, **options)


def in_python(process, also=lambda: None):
    def step(state, values):
        output = process.next(state, values)
        also()
        return output

    return types.SimpleNamespace(initialize=process.initialize, next=step)


def traced(process, body):
    """Return a process whose next is `body(output, values)` of the given one's."""
    step = tff.federated_computation(
        lambda state, values: body(process.next(state, values), values),
        *process.next.type_signature.parameter,
    )
    return types.SimpleNamespace(initialize=process.initialize, next=step)


def count():
    return tff.federated_secure_sum(tff.federated_value(1, tff.CLIENTS), 1)


def with_an_exact_mean(process):
    return traced(
        process, lambda o, values: (o.state, o.result, sa.federated_secure_mean(values))
    )


# No finite ε beside an uncovered release.


def test_a_traced_release_without_noise_is_refused_before_any_round(process, tmp_path):
    with sa.simulate() as simulation, pytest.raises(sa.LeakError, match="no finite ε"):
        run(with_an_exact_mean(process), out=tmp_path / "run", max_epsilon=2)
    assert not simulation.rounds and not (tmp_path / "run").exists()


def test_a_client_s_own_state_is_not_covered_either(process):
    keeping = traced(
        process, lambda o, values: (o.state, o.result, sa.client_state(values))
    )
    with pytest.raises(sa.LeakError, match="client-placed result"):
        run(keeping)


def test_a_python_next_is_stopped_before_its_exact_sum(process, exact_score):
    with sa.simulate() as simulation, pytest.raises(sa.LeakError, match="no finite ε"):
        run(in_python(process, exact_score))
    assert len(simulation.rounds) == 1


def test_opting_in_makes_epsilon_infinite_everywhere(process, exact_score, tmp_path):
    calls = iter([lambda: None, exact_score, lambda: None])
    later = in_python(process, lambda: next(calls)())
    result = run(later, out=tmp_path, allow_uncovered=True)
    covered = [TRAINING.epsilon(n, DELTA) for n in (1, 2, 3)]
    assert (result.epsilon, result.covered_epsilon) == (math.inf, covered[-1])
    for history in result.history, sa.load_history(tmp_path):
        assert list(history.epsilon) == [math.inf] * 3
        assert list(history.covered_epsilon) == covered
    assert "Not covered:" in repr(result)
    stored = json.loads((tmp_path / "privacy.json").read_text())
    assert stored["statement"]["epsilon"] == "inf"
    sa.plot_runs(tmp_path).savefig(tmp_path / "plot.png")

    with pytest.raises(sa.LeakError, match="no finite ε"):
        run(in_python(process), 4, out=tmp_path, resume=True)
    again = run(in_python(process), 4, out=tmp_path, resume=True, allow_uncovered=True)
    assert again.epsilon == math.inf
    with pytest.raises(sa.InputError, match="max_epsilon cannot be kept"):
        run(process, allow_uncovered=True, max_epsilon=2)


def test_exact_scores_need_data_that_is_declared_public(process, exact_score):
    with pytest.raises(sa.LeakError, match="public="):
        run(process, evaluate=exact_score)
    result = run(process, evaluate=exact_score, public="the test clients")
    assert result.epsilon == TRAINING.epsilon(3, DELTA)
    assert result.privacy.public.startswith("the test clients")
    with pytest.raises(sa.LeakError):
        run(in_python(process, exact_score), public="the test clients")


def test_noise_after_reopening_does_not_cover_earlier_sums(
    process, exact_score, noisy_score, tmp_path
):
    def calling(score):
        return types.SimpleNamespace(initialize=int, next=lambda n, _: (n, score()))

    assert run(calling(exact_score), 1, out=tmp_path).epsilon is None
    with pytest.raises(sa.LeakError, match="before the run was opened again"):
        run(calling(noisy_score), 2, out=tmp_path, resume=True)


# Every noised call is charged.


def test_a_private_evaluation_is_charged_and_stays_so(process, noisy_score, tmp_path):
    right = pytest.approx(sa.total_epsilon([TRAINING, SCORING], 3, DELTA))
    result = run(process, evaluate=noisy_score, out=tmp_path)
    assert result.epsilon == result.history.epsilon.iloc[-1] == right
    assert run(process, out=tmp_path, resume=True).epsilon == right


@pytest.mark.parametrize("where", ["nested", "thread", "initialize"])
def test_calls_elsewhere_are_charged(process, noisy_score, where):
    def nested():
        with sa.simulate(sa.Threshold()):
            noisy_score()

    def in_a_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(nested).result()

    if where == "initialize":
        both = in_python(process)
        both.initialize = lambda: (noisy_score(), process.initialize())[1]
    else:
        both = in_python(process, {"nested": nested, "thread": in_a_thread}[where])
    spent = run(both, 1, privacy=TRAINING).epsilon
    assert spent == pytest.approx(sa.total_epsilon([TRAINING, SCORING], 1, DELTA))


def test_a_pool_that_is_older_than_the_run_is_watched(
    process, noisy_score, exact_score
):
    def in_pool(score):
        def work():
            with sa.simulate():
                return score()

        return lambda _=None: pool.submit(work).result()

    right = pytest.approx(sa.total_epsilon([TRAINING, SCORING], 1, DELTA))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run, process, 1).result()
        assert run(process, 1, evaluate=in_pool(noisy_score)).epsilon == right
        with pytest.raises(sa.LeakError):
            run(process, 1, evaluate=in_pool(exact_score))

        exact = sa.secure_mean(weighted=False).create(F)
        assert run(exact, 1, evaluate=in_pool(noisy_score)).epsilon is None
        late = in_python(process)
        late.initialize = lambda: (in_pool(noisy_score)(), process.initialize())[1]
        with pytest.raises(sa.LeakError, match="in another thread"):
            run(late, 1)


def test_no_call_takes_epsilon_past_the_budget(process, noisy_score, capsys):
    result = run(in_python(process, noisy_score), privacy=TRAINING, max_epsilon=2)
    assert (len(result.history), result.epsilon) == (0, TRAINING.epsilon(1, DELTA))
    assert "Stopped after 0 of 3" in capsys.readouterr().err

    result = run(process, evaluate=noisy_score, max_epsilon=5)
    assert list(result.history.test_mean.notna()) == [True, False, False]
    assert result.epsilon <= 5
    assert "Round 2 was not evaluated" in capsys.readouterr().err


def test_a_python_next_gains_nothing_from_sampling(process, tmp_path):
    options = {"sampling_rate": 0.5, "out": tmp_path, "resume": True}
    for _ in range(2):
        result = run(in_python(process), 3, [0.5] * 60, **options)
        assert result.epsilon == TRAINING.epsilon(3, DELTA)
    assert "written in Python" in result.privacy.sampling
    assert result.privacy.public.startswith("whatever next reads")


# Amplification.


def test_no_column_follows_a_secret_cohort_s_size(process, tmp_path):
    def metrics(output, _):
        halves = tff.tensorflow.computation(lambda n: tf.stack([n // 2, n - n // 2]))
        sized = OrderedDict(late=count(), halves=tff.federated_map(halves, count()))
        return output.state, tff.federated_zip(OrderedDict(sized, mean=output.result))

    memory = tff.program.MemoryReleaseManager()
    options = {"sampling_rate": 0.5, "out": tmp_path, "release_managers": [memory]}
    with sa.simulate(min_clients=0, network=sa.Network(uplink=1e3)):
        result = run(traced(process, metrics), 4, [0.5] * 40, **options)
    for columns in result.history, sa.load_history(tmp_path), memory.values()[1]:
        assert list(columns) == ["round", "mean", "aborted", "epsilon"]
    whole = sa.load_history(tmp_path, secret=True)
    assert list(whole["halves/0"] + whole["halves/1"]) == list(whole.contributors)
    assert {"time_seconds", "total_bytes", "simulated_seconds"} < set(whole)


def test_a_state_that_counts_the_cohort_is_refused(process):
    first = tff.federated_computation(
        lambda: (process.initialize(), tff.federated_value(0, tff.SERVER))
    )

    @tff.federated_computation(
        first.type_signature.result, tff.FederatedType(F, tff.CLIENTS)
    )
    def step(state, values):
        output = process.next(state[0], values)
        return (output.state, count()), output.result

    counting = types.SimpleNamespace(initialize=first, next=step)
    with pytest.raises(sa.InputError, match="number of clients in its state"):
        run(counting, sampling_rate=0.5)


@pytest.mark.parametrize("seeded", ["op", "dropout", "attack"])
def test_what_a_client_sends_does_not_depend_on_who_else_is_drawn(monkeypatch, seeded):
    clients, vector = 24, tff.TensorType(F, [24])
    exact = sa.private_mean(1e-9, 1, clip=9.0).create(vector)
    scale = tff.tensorflow.computation(
        lambda own: own * (tf.random.uniform([], 1, 2, seed=1) if seeded == "op" else 1)
    )
    step = tff.federated_computation(
        lambda state, values: exact.next(state, tff.federated_map(scale, values)),
        *exact.next.type_signature.parameter,
    )
    process = types.SimpleNamespace(initialize=exact.initialize, next=step)
    settings = {
        "op": {},
        "dropout": {"dropout": sa.Dropout(0.5)},
        "attack": {"attack": sa.Attack(clients=[5, 9], noise=0.1)},
    }[seeded]

    def sums(cohort):
        monkeypatch.setattr(
            "tff_secagg.experiments.cohorts.Sampling.positions", lambda *_: list(cohort)
        )
        with sa.simulate(min_clients=0, **settings):
            result = run(process, 1, list(np.eye(clients, dtype=F)), sampling_rate=0.5)
        return result.history.filter(like="result/").to_numpy()[0]

    everyone, fewer = sums(range(clients)), sums(range(1, clients))
    assert everyone[1:].std() > 0.01
    np.testing.assert_allclose(everyone[1:], fewer[1:], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": sa.Network(server_capacity=1e6, deadline=1)}, "misses the dead"),
        ({"network": sa.Network(uplink=1e3, deadline=1)}, "misses the deadline"),
        ({"hooks": [lambda message, forward: forward(message)]}, "Hooks know clients"),
    ],
)
def test_settings_in_which_one_client_moves_others(process, settings, message):
    simulation = sa.simulate(min_clients=0, **settings)
    with simulation, pytest.raises(sa.InputError, match=message):
        run(process, sampling_rate=0.5)


# secret/


def test_ids_and_times_are_kept_in_secret(process, tmp_path):
    class Named:
        client_ids = ("ann", "bob", "cyd")

        def create_tf_dataset_for_client(self, name):
            return 0.5

    slow = sa.Network(latency={"ann": 1, "bob": 2, "cyd": 3})
    with sa.simulate(network=slow):
        result = run(process, 2, Named(), out=tmp_path)
        assert {path.name for path in tmp_path.iterdir()} == PUBLISHED
        text = "".join(path.read_text() for path in tmp_path.glob("*.*"))
        assert "bob" not in text and "time_seconds" not in text
        assert result.clients.empty and "time_seconds" not in result.history
        assert "bob" in set(sa.load_history(tmp_path, by_client=True).client)
        assert len(run(process, 3, Named(), out=tmp_path, resume=True).history) == 3

        shutil.rmtree(tmp_path / "secret")
        assert len(sa.load_history(tmp_path)) == 3
        with pytest.raises(sa.InputError, match="without its folder secret/"):
            run(process, 4, Named(), out=tmp_path, resume=True)


def test_a_run_becomes_private_before_its_first_noised_call(process, tmp_path):
    run(in_python(process), 2, out=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == PUBLISHED
    assert stat.S_IMODE((tmp_path / "secret").stat().st_mode) == 0o700
    plain = types.SimpleNamespace(initialize=int, next=lambda n, _: (n, {}))
    run(plain, 1, out=tmp_path, overwrite=True)
    assert not [path for path in (tmp_path / "secret").rglob("*") if path.is_file()]


def test_a_sweep_keeps_a_private_run_s_errors_and_values_in_secret(process, tmp_path):
    def one(out, seed, data):
        if seed == 0:
            run(process, 1, data, out=out, seed=seed)
        raise ValueError(f"The salary {data[0]} is too high.")

    for _ in range(2):
        with pytest.raises(sa.ExecutionError):
            sa.sweep(one, {"data": {"mine": [4321.0] * 3}}, seeds=2, out=tmp_path)
    files = [path for path in tmp_path.rglob("*.*") if b"4321.0" in path.read_bytes()]
    assert {path.parent.name for path in files} == {"secret"}
    assert len([path for path in files if path.name == "error.txt"]) == 2


@pytest.fixture(scope="module")
def correlated():
    mean = sa.correlated_private_mean(
        20.0, 5, clip=1.0, min_separation=1, max_participations=3, rounds=3
    )
    return mean, mean.create(F)


def buffers_in(nest):
    return [leaf for leaf in nest if np.shape(leaf) == (3,)]


@pytest.mark.parametrize("python", [False, True])
def test_noise_buffers_are_never_returned_and_go_at_the_end(
    correlated, tmp_path, python
):
    mean, process = correlated
    process, seen = in_python(process) if python else process, []
    options = {"out": tmp_path, "resume": True, "privacy": mean}
    options["evaluate"] = lambda state: seen.append(state) or {}
    for rounds, has_ended in (2, False), (2, False), (3, True), (3, True):
        result = run(process, rounds, **options)
        for state in result.state, *seen:
            (returned,) = buffers_in(tf.nest.flatten(state))
            assert np.isnan(returned).all()
        (stored,) = buffers_in(RunFolder(tmp_path).latest_checkpoint().arrays.values())
        assert np.isnan(stored).all() == has_ended
    assert len(list(tmp_path.rglob("*.npz"))) == 1
    assert result.epsilon == mean.epsilon(3, DELTA)


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (lambda first, old, new: old, "ended a round without"),
        (lambda first, old, new: [first[0], new[0]], "gave it another state"),
    ],
)
def test_a_stale_correlated_state_is_refused(correlated, keep, message):
    mean, process = correlated

    def step(states, values):
        output = process.next(states[0], values)
        return keep(states, states, [output.state]), {}

    stale = types.SimpleNamespace(initialize=lambda: [process.initialize()], next=step)
    with pytest.raises(sa.InputError, match=message):
        run(stale, privacy=mean)


def test_noise_buffers_as_a_metric_are_refused(correlated):
    with pytest.raises(sa.InputError, match="as a metric"):
        run(traced(correlated[1], lambda o, _: (o.state, o.result, o.state)))


def test_the_statement_names_the_adversary():
    process = sa.distributed_private_mean(1.0, 5, clip=1.0).create(F)
    assert run(process, 1).privacy.adversary.startswith("the server too")
    with sa.simulate(sa.Plaintext()):
        assert "sees each client's update" in run(process, 1).privacy.adversary
    with sa.simulate(attack=sa.Attack(clients=[0], scale=0), strict=False):
        assert run(process, 1).epsilon == math.inf
