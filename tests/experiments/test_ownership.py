"""A run deletes only what it wrote, and shares no round with another."""

import json
import shutil
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tff_secagg as sa
from tff_secagg.cli import main

pytestmark = pytest.mark.slow

TABLE = Path(__file__).parent.parent / "cli" / "fixtures" / "sites.csv"
FIXTURES = Path(__file__).parent / "fixtures"
COUNTING = types.SimpleNamespace(initialize=int, next=lambda n, _: (n + 1, {"n": n}))
SAVING = types.SimpleNamespace(
    **vars(COUNTING),
    to_keras=lambda _: tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[1])]),
)


def run(out, rounds=1, process=COUNTING, **options):
    return sa.run_experiment(process, [0], rounds, out=out, progress=False, **options)


def place(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    return lambda: all((folder / name).read_text() == "mine" for name in names)


@pytest.mark.parametrize(
    "name",
    ["model.keras", "metrics.csv", "lock", "run.json", "checkpoints/round-1.npz"],
)
def test_overwrite_refuses_files_that_no_run_wrote(tmp_path, name):
    kept = place(tmp_path, name)
    with pytest.raises(sa.InputError, match=name):
        run(tmp_path, overwrite=True)
    assert kept()


def test_files_put_beside_a_run_outlive_it(tmp_path):
    run(tmp_path)
    names = "model.keras", "preprocessing.json", ".partial-x"
    kept = place(tmp_path, *names, "tensorboard/events.out.tfevents.1")
    run(tmp_path, 2, resume=True)
    run(tmp_path, overwrite=True)
    with pytest.raises(sa.InputError, match=r"model\.keras is in the way"):
        run(tmp_path, process=SAVING, overwrite=True)
    assert kept()
    assert len(sa.load_history(tmp_path)) == 1


def test_overwrite_removes_all_that_the_run_wrote(tmp_path):
    flags = ["--data", TABLE, "--rounds", 1, "--out", tmp_path, "--tensorboard"]
    assert main(["train", *map(str, flags)]) == 0
    assert len(json.loads((tmp_path / "run.json").read_text())["files"]) == 3
    run(tmp_path, overwrite=True)
    left = {p.name for p in tmp_path.rglob("*.*") if p.parent.name != "checkpoints"}
    assert left == {"run.json", "metrics.csv", "rounds.jsonl"}


def test_train_keeps_a_preprocessing_of_the_users(tmp_path, capsys):
    kept = place(tmp_path, "preprocessing.json", ".partial-x")
    flags = ["train", "--rounds", "1", "--out", str(tmp_path)]
    assert main([*flags, "--data", str(TABLE)]) == 1
    assert "preprocessing.json is in the way" in capsys.readouterr().err
    assert main(flags) == 0
    assert kept()


def test_a_sweep_keeps_an_index_that_is_not_its_own(tmp_path):
    kept = place(tmp_path, "sweep.json")
    with pytest.raises(sa.InputError, match=r"sweep\.json"):
        sa.sweep(lambda out, seed, x: run(out), {"x": [1]}, seeds=1, out=tmp_path)
    assert kept()


def test_an_old_secure_mean_resumes_as_robust_mean_alone(tmp_path):
    out = shutil.copytree(FIXTURES / "run-v2-secure-mean", tmp_path / "run")

    def resume(factory):
        process = factory(clip=2.0, weighted=False).create(np.float32)
        options = {"out": out, "resume": True, "progress": False}
        return sa.run_experiment(process, [1.0, 2.0, 3.0], 2, **options).history

    with pytest.raises(sa.InputError, match=r"was.*robust_mean.*now.*secure_mean"):
        resume(sa.secure_mean)
    assert resume(sa.robust_mean).result.tolist() == pytest.approx([5 / 3] * 2)


def test_threads_that_share_a_simulation_get_their_own_rounds():
    process = sa.robust_mean(weighted=False).create(np.float32)

    def history(simulation, clients):
        values = list(np.linspace(0, 1, clients, dtype=np.float32))
        with simulation:
            result = sa.run_experiment(
                process, values, 15, seed=clients, progress=False
            )
        return result.history.drop(columns="time_seconds")

    def simulation():
        return sa.simulate(dropout=sa.Dropout(0.2, seed=0))

    shared, sizes = simulation(), [10, 40]
    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(history, [shared] * 2, sizes))
    for clients, found in zip(sizes, together, strict=True):
        pd.testing.assert_frame_equal(found, history(simulation(), clients))
    assert len(shared.rounds) == 30
    assert shared.settings == simulation().settings


def test_a_thread_that_a_round_starts_is_counted_and_charged():
    mean = sa.private_mean(1.0, 3, clip=1.0)
    inner, simulation = mean.create(np.float32), sa.simulate()

    def elsewhere(state, values):
        with simulation:
            return inner.next(state, values)

    with simulation, ThreadPoolExecutor(1) as thread:
        process = types.SimpleNamespace(
            initialize=inner.initialize,
            next=lambda *both: thread.submit(elsewhere, *both).result(),
        )
        result = sa.run_experiment(process, [0.0] * 3, 2, progress=False)
    assert result.history.contributors.tolist() == [3, 3]
    assert result.epsilon == pytest.approx(mean.epsilon(2, 1e-5))
