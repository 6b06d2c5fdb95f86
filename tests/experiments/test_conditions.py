"""Runs under dropouts, networks and attacks, whose clients keep their identity."""

import json
import shutil
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from scipy.stats import lognorm

import tff_secagg as sa

NAMES = ["007", "7", "=1+1", "a\nb", "NA", "é", "x", "y"]
VALUES = {name: 2**at for at, name in enumerate(NAMES)}  # A sum shows who was in it.
NAMED = types.SimpleNamespace(client_ids=NAMES, create_tf_dataset_for_client=VALUES.get)


@tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
def total(values):
    return tff.federated_secure_sum(values, 1024)


SUMMING = types.SimpleNamespace(
    initialize=int, next=lambda state, values: (state, {"sum": total(values)})
)


def run(simulation, rounds=6, process=SUMMING, clients=NAMED, **options):
    with simulation:
        return sa.run_experiment(process, clients, rounds, progress=False, **options)


def with_outcome(result, outcome):
    return set(result.clients.query("outcome == @outcome").client)


def test_slow_and_absent_clients_stay_so_and_are_stored_by_name(tmp_path):
    network = sa.Network(compute=[1, 1, 9, 1, 1, 1, 1, 1], deadline=5)
    dropout = sa.Dropout({name: float(name == "007") for name in NAMES})
    simulation = sa.simulate(network=network, dropout=dropout)
    for rounds in 3, 8:
        result = run(simulation, rounds, cohort_size=6, out=tmp_path, resume=True)
    clients, history = result.clients, result.history
    assert (with_outcome(result, "late"), with_outcome(result, "dropped")) == (
        {"=1+1"},
        {"007"},
    )
    assert "=1+1" not in with_outcome(result, "counted")
    assert list(clients.groupby("round").size()) == [6] * 8
    counted = clients.query("outcome == 'counted'").groupby("round").client
    assert list(history["sum"]) == [sum(map(VALUES.get, ids)) for _, ids in counted]
    late = clients.query("outcome == 'late'")["round"]
    assert list(history.late) == list(history["round"].isin(late))
    assert set(history.simulated_seconds[history.late == 1]) == {5}
    pd.testing.assert_frame_equal(sa.load_history(tmp_path, by_client=True), clients)
    assert simulation.settings.network is network


def test_attackers_are_ids_and_the_history_counts_them():
    attack = sa.Attack(clients=["NA", "7"], scale=-1)
    result = run(sa.simulate(sa.Plaintext(verify=True), attack=attack), cohort_size=5)
    cheats = result.clients[result.clients.attacker]
    assert set(cheats.client) == with_outcome(result, "rejected") == {"NA", "7"}
    counts = cheats.groupby("round").size().reindex(range(1, 7), fill_value=0)
    assert list(result.history.attackers) == list(result.history.rejected)
    assert list(result.history.attackers) == list(counts)
    assert not {"attackers", "rejected", "late"} & set(run(sa.simulate(), 1).history)


def test_an_aborted_round_takes_its_time():
    network = sa.Network(compute=[1, 1, 9, 9], deadline=5)
    result = run(sa.simulate(network=network), 1, clients=[1, 2, 4, 8])
    (row,) = result.history.to_dict("records")
    assert (row["aborted"], row["late"], row["simulated_seconds"]) == (1, 2, 5)
    outcomes = result.clients.set_index("client").outcome.sort_index()
    assert list(outcomes) == ["aborted", "aborted", "late", "late"]


def test_evaluation_meets_no_attack_and_takes_no_time():
    attack = sa.Attack(clients=["x"], scale=0)
    simulation = sa.simulate(network=sa.Network(compute=2), attack=attack)
    result = run(simulation, 1, evaluate=lambda _: total([1] * 8))
    (row,) = result.history.to_dict("records")
    assert (row["test_value"], row["sum"], row["simulated_seconds"]) == (8, 191, 2)


@pytest.mark.parametrize(
    "condition",
    [
        {"dropout": sa.Dropout(0.3)},
        {"attack": sa.Attack(fraction=0.4, scale=0)},
        {"network": sa.Network(compute=lognorm(1), deadline=2)},
    ],
    ids=lambda condition: next(iter(condition)),
)
def test_the_run_s_seed_varies_every_draw(condition):
    values = list(VALUES.values())
    sums = [
        tuple(run(sa.simulate(**condition), 3, clients=values, seed=s).history["sum"])
        for s in (0, 1, 2, 1)
    ]
    assert len(set(sums)) == 3
    assert sums[1] == sums[3]
    with sa.simulate(**condition):
        assert tuple(total(values) for _ in range(3)) == sums[0]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ({"network": sa.Network(latency=[1, 2])}, "latency has 2 entries.* its 8"),
        ({"attack": sa.Attack(clients=[7])}, "names the client 7"),
    ],
)
def test_conditions_that_miss_the_clients_are_refused_at_once(
    tmp_path, condition, message
):
    with pytest.raises(sa.InputError, match=message):
        run(sa.simulate(**condition), out=tmp_path / "run", cohort_size=2)
    assert not (tmp_path / "run").exists()


def test_another_network_or_attack_is_refused_on_resuming(tmp_path):
    def resume(deadline=5, clients=("x", "y"), scale=2):
        attack = sa.Attack(clients=clients, scale=scale)
        network = sa.Network.preset("phones", deadline=deadline)
        run(sa.simulate(network=network, attack=attack), 1, out=tmp_path, resume=True)

    resume()
    resume(5.0, ["y", "x"], 2.0)
    with pytest.raises(sa.InputError, match=r"deadline=5.*deadline=6"):
        resume(deadline=6)
    with pytest.raises(sa.InputError, match=r"scale=2.*scale=3"):
        resume(scale=3)


def test_another_aggregator_is_refused_inside_a_stock_process(tmp_path):
    def resume(out=tmp_path, **settings):
        ours = sa.robust_mean(zero=None, weighted=False, **settings)
        stock = tff.aggregators.concat_factory(ours)
        process = stock.create(tff.TensorType(np.float32))
        run(sa.simulate(), 1, process, [0.5] * 3, out=out, resume=True)

    resume(clip=1)
    resume(clip=1.0)
    with pytest.raises(sa.InputError, match=r"robust_mean.*clip=1\b.*clip=1\.5"):
        resume(clip=1.5)
    manifest = json.loads((tmp_path / "run.json").read_text())
    del manifest["settings"]["run/aggregators"]  # As in version 1.
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    resume(clip=1.5)
    with pytest.raises(sa.InputError, match=r"clip=1\.5.*clip=1\b"):
        resume(clip=1)


def test_secret_cohorts_are_not_recorded(tmp_path):
    mean = sa.private_mean(1.0, 5, clip=1.0).create(tff.TensorType(np.float32))
    options = {"sampling_rate": 0.5, "out": tmp_path}
    result = run(sa.simulate(min_clients=0), 2, mean, [0.5] * 40, **options)
    assert sa.load_history(tmp_path, secret=True).contributors.min() > 0
    assert result.clients.empty
    assert sa.load_history(tmp_path, by_client=True).empty


def test_checkpoints_do_not_grow_with_the_run(tmp_path):
    idle = types.SimpleNamespace(initialize=int, next=lambda state, _: (state, {}))
    sizes = []
    for rounds in 10, 99:
        run(sa.simulate(), rounds, idle, out=tmp_path, resume=True, checkpoint_every=50)
        sizes.append((tmp_path / f"checkpoints/round-{rounds:06}.npz").stat().st_size)
    assert sizes[0] == sizes[1]


def test_the_journal_is_cut_back_after_a_kill_and_checked(tmp_path):
    options = {"cohort_size": 4, "resume": True}
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    expected = run(sa.simulate(), 4, out=whole, **options).clients
    run(sa.simulate(), 3, out=killed, **options)
    (killed / "checkpoints/round-000003.npz").unlink()
    journal = killed / "rounds.jsonl"
    journal.write_bytes(journal.read_bytes() + b'{"metr')
    assert len(sa.load_history(killed, by_client=True)) == 12
    run(sa.simulate(), 4, out=killed, **options)
    pd.testing.assert_frame_equal(sa.load_history(killed, by_client=True), expected)
    journal.write_bytes(journal.read_bytes().replace(b"counted", b"dropped", 1))
    with pytest.raises(sa.InputError, match=r"rounds\.jsonl is missing or damaged"):
        run(sa.simulate(), 5, out=killed, **options)


def test_a_folder_of_the_first_format_has_no_clients(tmp_path):
    first = shutil.copytree(Path(__file__).parent / "fixtures/run-v1", tmp_path / "run")
    with pytest.raises(sa.InputError, match="did not record its clients"):
        sa.load_history(first, by_client=True)


def test_any_name_of_a_metric_reloads_and_stays_text(tmp_path):
    names = [
        "Round",
        "a\nb",
        "=1+1",
        " @x",
        "Epsilon",
        '"q"',
        "a;b;" * 20,
        "a;=1+1;",
        "c\rd",
        "late",
    ]
    metrics = {name: at for at, name in enumerate(names)}
    process = types.SimpleNamespace(initialize=int, next=lambda s, _: (s, metrics))
    history = run(sa.simulate(), 2, process, out=tmp_path).history
    assert history[names].to_dict("records") == [metrics] * 2
    pd.testing.assert_frame_equal(sa.load_history(tmp_path), history)
    headers = pd.read_csv(tmp_path / "metrics.csv").columns
    assert not any(header.lstrip().startswith(("=", "@")) for header in headers)
    assert ";" not in (tmp_path / "metrics.csv").read_text()
    timed = run(sa.simulate(network=sa.Network()), 1, process).history
    assert (timed.late[0], timed["metrics/late"][0]) == (0, metrics["late"])


def test_a_keras_model_built_before_the_process_can_evaluate():
    def keras_model():
        layer = tf.keras.layers.Dense(1, kernel_initializer="ones")
        return tf.keras.Sequential([tf.keras.Input([1]), layer])

    judge = keras_model()
    with tf.Graph().as_default():  # As TFF does when it builds a process.
        keras_model()
    result = run(sa.simulate(), 1, evaluate=lambda _: judge(np.ones((1, 1)))[0, 0])
    assert result.history.test_value[0] == 1
