"""`build_fed_buff` in `run_experiment`."""

import functools
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parent.parent / "fixtures"
run = functools.partial(sa.run_experiment, progress=False)
SGD = tff.learning.optimizers.build_sgdm(0.25)
PHONES = sa.Network.preset("phones")
# A client with the target y moves the model's one weight halfway to y.
CLIENTS = [[([[1.0]], [[float(y)]])] for y in range(1, 13)]


def model_fn():
    layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    return tff.learning.models.from_keras_model(
        tf.keras.Sequential([tf.keras.Input([1]), layer]),
        tf.keras.losses.MeanSquaredError(),
        (tf.TensorSpec([None, 1]), tf.TensorSpec([None, 1])),
    )


@functools.cache
def buffered(size, **options):
    options.setdefault("model_aggregator", sa.secure_mean())
    return sa.build_fed_buff(model_fn, SGD, buffer_size=size, **options)


def weight(result):
    return result.state.global_model_weights.trainable[0].item()


def comparable(result):
    return result.history.drop(columns="time_seconds")


def test_each_client_trains_from_its_download_and_weights_its_update():
    with sa.simulate(network=sa.Network(compute=[1, 3, 4.5]), min_clients=2):
        result = run(buffered(2), CLIENTS[:3], 3)
    # The buffers are those of the schedule's first test.
    first = (1 / 2 + 2 / 2) / 2
    second = first + ((1 - first) / 2 + (3 - 0) / 2 / 2**0.5) / 2
    third = second + ((1 - second) / 2 + (2 - first) / 2 / 2**0.5) / 2
    assert weight(result) == pytest.approx(third)
    history, clients = result.history, result.clients
    assert history.simulated_seconds.tolist() == [3, 1.5, 1.5]
    assert history.staleness.tolist() == [0, 0.5, 0.5]
    assert history.largest_share.tolist() == [0.5] * 3
    assert clients.staleness.tolist() == [0, 0, 0, 1, 0, 1]
    assert clients.groupby("client").share.first().tolist() == [3 / 6, 2 / 6, 1 / 6]


@pytest.mark.parametrize(
    "protocol", [sa.Additive(), sa.Threshold(), sa.Plaintext()], ids=repr
)
def test_with_all_clients_in_one_buffer_it_is_fed_avg(protocol):
    with sa.simulate(protocol, network=PHONES):
        ours, theirs = (run(p, CLIENTS[:5], 3) for p in (buffered(5), synchronous()))
    assert weight(ours) == weight(theirs) != 0
    columns = list(comparable(theirs))
    pd.testing.assert_frame_equal(ours.history[columns], comparable(theirs), rtol=0.01)


@functools.cache
def synchronous():
    return sa.build_fed_avg(model_fn, SGD, model_aggregator=sa.secure_mean())


def test_bytes_count_the_downloads_of_wasted_work():
    network = sa.Network.preset("phones", deadline=6)
    with sa.simulate(network=network, dropout=sa.Dropout(0.3)) as simulation:
        result = run(buffered(3, max_staleness=1), CLIENTS, 12, cohort_size=8)
    history, outcomes = result.history, result.clients.outcome.value_counts()
    assert set(outcomes.index) == {"counted", "late", "dropped", "stale"}
    assert (history.contributors == 3).all() and history.max_staleness.max() == 1
    assert (history.late.sum(), history.too_stale.sum()) == (
        outcomes.late,
        outcomes.stale,
    )
    assert 0 <= history.downloads.sum() - outcomes.sum() < 8  # Some are still at work.

    small = max(simulation.rounds[0].traffic.downloaded)
    model = history.download_bytes[0] - small
    in_buffers = sum(report.traffic.total for report in simulation.rounds)
    wasted = outcomes.sum() - outcomes.counted
    assert model > 4
    assert (
        history.total_bytes.sum()
        == in_buffers + history.downloads.sum() * model + wasted * small
    )


def on_phones(rounds, **options):
    with sa.simulate(network=PHONES, dropout=sa.Dropout(0.2)):
        return run(buffered(3), CLIENTS, rounds, cohort_size=8, **options)


def test_results_repeat_for_a_seed_and_after_a_kill(tmp_path):
    unbroken = on_phones(9)
    assert weight(on_phones(9, seed=1)) != weight(unbroken)
    calls = iter(range(6))

    def killed_in_round_7(weights):
        next(calls)

    options = {"out": tmp_path, "checkpoint_every": 4}
    with pytest.raises(StopIteration):
        on_phones(9, evaluate=killed_in_round_7, **options)
    resumed = on_phones(9, resume=True, **options)
    assert weight(resumed) == weight(unbroken)
    pd.testing.assert_frame_equal(comparable(resumed), comparable(unbroken))
    stored = sa.load_history(tmp_path, by_client=True)
    pd.testing.assert_frame_equal(stored, unbroken.clients)


def test_a_stored_run_resumes(tmp_path):
    """It has the first three rounds of this run."""
    out = shutil.copytree(FIXTURES / "run-v4-buffered", tmp_path / "run")
    assert weight(on_phones(6, out=out, resume=True)) == pytest.approx(
        weight(on_phones(6))
    )


def test_proofs_reject_an_attacker_in_its_buffer():
    mean = sa.verified_mean(clip=1.0, weighted=False)
    attack = sa.Attack(clients=[0], scale=-99)
    with sa.simulate(sa.Verified(), attack=attack):
        result = run(buffered(4, model_aggregator=mean), CLIENTS[:4], 1)
    assert result.clients.query("outcome == 'rejected'").client.tolist() == [0]
    assert weight(result) > 0


def participations(folder):
    clients = sa.load_history(folder, by_client=True, secret=True)
    return clients.query("outcome == 'counted'").groupby("client")["round"]


def test_a_cap_is_enforced_and_is_all_that_epsilon_counts(tmp_path):
    mean = sa.private_mean(2.0, 3, clip=1.0)
    process = buffered(3, model_aggregator=mean, max_participations=2)
    with sa.simulate(network=PHONES):
        run(process, CLIENTS, 3, out=tmp_path)
        result = run(process, CLIENTS, 7, out=tmp_path, resume=True)
        with pytest.raises(sa.InputError, match="can fill only 8 buffers"):
            run(process, CLIENTS, 9)
        uncapped = run(buffered(3, model_aggregator=mean), CLIENTS, 7)
    assert participations(tmp_path).size().max() == 2
    assert result.epsilon == pytest.approx(mean.epsilon(2, 1e-5))
    assert "at most 2 rounds" in result.privacy.sampling
    assert uncapped.epsilon == pytest.approx(mean.epsilon(7, 1e-5))
    assert not list(tmp_path.glob("checkpoints/*"))


def named(ids):
    rows = tf.data.Dataset.from_tensors(CLIENTS[0][0])
    return tff.simulation.datasets.ClientData.from_clients_and_tf_fn(
        ids, lambda _: rows
    )


@pytest.mark.parametrize("kind", ["capped", "correlated"])
def test_ids_that_would_break_a_cap_are_refused(tmp_path, kind):
    if kind == "capped":
        mean = sa.private_mean(2.0, 3, clip=1.0)
        process = buffered(3, model_aggregator=mean, max_participations=1)
    else:
        pattern = {"min_separation": 2, "max_participations": 1}
        mean = sa.correlated_private_mean(2.0, 3, clip=1.0, **pattern)
        process = sa.build_fed_avg(model_fn, SGD, model_aggregator=mean)
    options = {"cohort_size": 3, "out": tmp_path, "resume": True}
    run(process, named(list("abcdef")), 1, **options)
    assert "client_ids" not in (tmp_path / "run.json").read_text()
    with pytest.raises(sa.InputError, match="client_ids_sha256 was"):
        run(process, named(list("fedcba")), 2, **options)
    with pytest.raises(sa.InputError, match="client 'a' twice"):
        run(process, named(list("abcabc")), 2, cohort_size=3)
    assert len(run(process, named(list("abcdef")), 2, **options).history) == 2


def test_correlated_noise_keeps_its_separation(tmp_path):
    pattern = {"min_separation": 3, "max_participations": 3}
    mean = sa.correlated_private_mean(2.0, 3, clip=1.0, **pattern)
    with sa.simulate(network=PHONES):
        result = run(buffered(3, model_aggregator=mean), CLIENTS, 8, out=tmp_path)
    rounds = participations(tmp_path)
    assert rounds.diff().min() == 3 and rounds.size().max() <= 3
    assert result.epsilon == pytest.approx(mean.epsilon(8, 1e-5))


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"protocol": sa.Pairwise()}, {}, "not known until they have uploaded"),
        ({"min_clients": 4}, {}, "min_clients is 4"),
        ({}, {"sampling_rate": 0.5}, "not sampling_rate"),
        ({}, {"cohort_size": 13}, "cohort_size is 13"),
        ({}, {"clients": CLIENTS[:2]}, "buffer_size is 3"),
        ({}, {"clients": lambda number: CLIENTS}, "Pass all the clients"),
    ],
    ids=["pairwise", "minimum", "sampling", "cohort", "population", "function"],
)
def test_what_cannot_run_is_refused(settings, options, message):
    with sa.simulate(**settings), pytest.raises(sa.InputError, match=message):
        run(buffered(3), rounds=1, **{"clients": CLIENTS, **options})
