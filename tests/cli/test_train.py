import json
import logging
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster

import tff_secagg as sa
from tff_secagg.cli import main

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parent / "fixtures"
TABLE = str(FIXTURES / "sites.csv")
COMMAND = [sys.executable, "-m", "tff_secagg", "train"]
OWN_MODEL = """
import tensorflow as tf

def network(input_shape, num_classes):
    layers = tf.keras.layers
    model = tf.keras.Sequential([
        layers.BatchNormalization(momentum=0.5),
        layers.Dense(8, "relu"),
        layers.Dropout(0.3),
        layers.Dense(num_classes),
    ])
    model.compile("adam", "mse")
    return model
"""


def train(*flags):
    return main(["train", *map(str, flags)])


# The child kills itself, so that it cannot finish before the kill arrives.
KILLED_IN_ROUND_4 = """
import os, signal, sys
from tff_secagg.cli import main
from tff_secagg.experiments.store.journal import Journal
add = Journal.add
def add_or_die(journal, record):
    add(journal, record)
    if journal.rounds == 4:
        os.kill(os.getpid(), signal.SIGKILL)
Journal.add = add_or_die
main(sys.argv[1:])
"""


def weights(out):
    model = sa.load_model(out)
    return [array.tobytes() for array in model.get_weights()]


def timeless(out):
    return sa.load_history(out).drop(columns="time_seconds")


def test_a_killed_run_with_its_own_model_resumes_bit_for_bit(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(OWN_MODEL)
    flags = ["--data", TABLE, "--model", tmp_path / "mine.py", "--rounds", 40]
    flags += ["--dropout", 0.2, "--cohort", 4, "--protocol", "pairwise", "--seed", 3]
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    arguments = ["train", *map(str, flags), "--out", killed]
    ended = subprocess.run([sys.executable, "-c", KILLED_IN_ROUND_4, *arguments])
    assert ended.returncode == -signal.SIGKILL
    assert not (killed / "model.keras").exists()

    resumed = subprocess.run(
        [*COMMAND, "--out", killed, "--resume"], capture_output=True, text=True
    )
    assert resumed.returncode == 0
    assert train(*flags, "--out", unbroken) == 0
    pd.testing.assert_frame_equal(timeless(killed), timeless(unbroken))
    assert weights(killed) == weights(unbroken)
    assert timeless(killed).aborted.any()
    assert "aborted and was skipped" in capsys.readouterr().err

    for expected in "Held-out accuracy", "Bytes per client", "Pairwise(", "Skipped":
        assert expected in resumed.stdout
    lines = [line for line in resumed.stderr.splitlines() if line.strip()]
    assert "40/40" in lines[-1]
    assert [
        line
        for line in lines
        if "round/s" not in line and "s/round" not in line and "skipped" not in line
    ] == []


def test_raw_columns_that_stall_clipping_are_noted_and_can_be_standardized(
    tmp_path, capsys
):
    (tmp_path / "mine.py").write_text(OWN_MODEL)
    flags = ["--data", TABLE, "--model", tmp_path / "mine.py", "--rounds", 12]
    assert train(*flags, "--out", tmp_path / "raw") == 0
    assert "was clipped or zeroed" in capsys.readouterr().out
    assert train(*flags, "--standardize", "--out", tmp_path / "scaled") == 0
    assert "was clipped or zeroed" not in capsys.readouterr().out

    rows, _ = sa.data.held_out_split(sa.data.load(TABLE), by_client=True)
    model = sa.load_model(tmp_path / "scaled")
    scaled = model.layers[0](rows.x).numpy()
    np.testing.assert_allclose([scaled.mean(0), scaled.std(0) - 1], 0, atol=1e-3)
    assert np.mean(model(rows.x).numpy().argmax(1) == rows.y) > 0.8


def test_a_stored_run_of_the_first_format_opens_and_resumes(tmp_path, capsys):
    out = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    stored = sa.load_history(out)
    model = sa.load_model(out)
    _, test = sa.data.held_out_split(sa.data.load(TABLE))
    right = np.argmax(model(test.x), 1) == test.y
    assert right.mean() == stored.test_accuracy.iloc[-1]

    assert train("--out", out, "--resume", "--data", TABLE, "--rounds", 3) == 0
    history = sa.load_history(out, secret=True)
    pd.testing.assert_frame_equal(history[:2].dropna(axis=1, how="all"), stored)
    epsilon = sa.private_mean(0.5, 100).epsilon(3, 1e-5)
    assert history.epsilon.iloc[-1] == pytest.approx(epsilon)
    assert f"ε = {epsilon:.4g} at δ = 1e-05" in capsys.readouterr().out
    assert not any(name.startswith("train_") or "_count" in name for name in history)


def test_a_dask_cluster_gives_the_same_model(tmp_path):
    flags = ["--data", TABLE, "--rounds", 2, "--faults", "nan"]
    with LocalCluster(
        n_workers=1,
        processes=False,
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address="127.0.0.1:0",
    ) as cluster:
        address = cluster.scheduler_address
        assert train(*flags, "--out", tmp_path / "there", "--scheduler", address) == 0
        assert cluster.scheduler.n_tasks > 0
    assert train(*flags, "--out", tmp_path / "here") == 0
    assert weights(tmp_path / "there") == weights(tmp_path / "here")


@pytest.mark.parametrize(
    ("protocol", "scope"),
    [("additive", "the server too"), ("plaintext", "sees each client's")],
)
def test_distributed_noise_meets_a_target_epsilon(tmp_path, capsys, protocol, scope):
    flags = ["--privacy", "distributed", "--epsilon", 5, "--rounds", 2, "--clip", 0.5]
    flags += ["--public-share", 0.3, "--privacy-unit", "client"]
    assert (
        train("--data", TABLE, "--out", tmp_path, "--protocol", protocol, *flags) == 0
    )
    assert scope in capsys.readouterr().out
    history = sa.load_history(tmp_path)
    assert history.epsilon.iloc[-1] == pytest.approx(5, rel=1e-3)
    assert set(history.clipping_norm) == {0.5}


def test_bits_partition_and_tensorboard_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--partition", "shards", "--clients", 6, "--cohort", 4, "--bits", 8]
    assert train("--rounds", 1, "--tensorboard", "--zero", "off", *flags) == 0
    out = tmp_path / "runs" / "run-1"
    (row,) = sa.load_history(out).itertuples()
    assert (row.contributors, row.zeroing_norm) == (4, np.inf)
    assert 9610 < row.upload_bytes < 9610 * 1.5
    assert list(out.glob("tensorboard/events.*"))
    assert json.loads((out / "run.json").read_text())["settings"]["bits"] == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "already holds a run. Continue it with --resume, replace"),
        ("--overwrite --protocol pairwise --servers 2", "--servers goes with"),
        ("--overwrite --protocol pairwise --threshold 2", "--threshold goes with"),
        ("--overwrite --epsilon 1 --noise-multiplier 1", "--epsilon cannot go"),
        ("--overwrite --bits 8 --clip off --zero off", "--bits needs a range"),
        ("--overwrite --vertical 2 --clients 3", "cannot go with --clients"),
        ("--overwrite --vertical 1000000000", "--vertical must be a whole number"),
        ("--overwrite --clients 1000000000", "--clients must be a whole number"),
        ("--overwrite --servers 1000000000", "--servers must be a whole number"),
        ("--overwrite --epochs 1000000000", "--epochs must be a whole number"),
        ("--resume --seed 1", "seed was 0 and is now 1"),
        ("--resume --plain", "plain was None and is now True"),
        ("--resume --data changed.csv", "data_sha256 was"),
        ("--overwrite --plain --clip 1", "--plain cannot go with --clip"),
        ("--overwrite --vertical 3 --dropout 0.1", "cannot go with --dropout"),
        ("--overwrite --delta 0.01", "--delta needs --noise-multiplier or --epsilon"),
        ("--overwrite --epsilon 1 --clip off", "needs clipping"),
        ("--overwrite --threshold 2", "goes with --protocol threshold"),
        ("--overwrite --partition iid --alpha 1", "--alpha goes with"),
        ("--overwrite --standardize", "goes with --model"),
        ("--overwrite --label y", "--label needs --data"),
        ("--overwrite --cohort 21", "needs 21 clients, but there are 20"),
        ("--overwrite --cohort 2", "lower --min-clients"),
        ("--overwrite --protocol verified --vertical 2", "cannot go with --vertical"),
        ("--overwrite --verify --epsilon 1 --privacy distributed", "no proof covers"),
        ("--overwrite --protocol verified --zero 1", "go with --zero: no proof"),
        ("--overwrite --protocol verified --clip off", "--clip off: no proof"),
        ("--overwrite --protocol verified --bits 8", "--bits: no proof"),
        ("--overwrite --protocol additive --verify", "with --protocol plaintext"),
        ("--overwrite --attack-scale 0", "--attack-scale needs --attackers"),
        ("--overwrite --attackers 0.1", "Say what --attackers do"),
        ("--overwrite --attackers 0.01 --attack-scale -1", "of 20 is nobody"),
        ("--overwrite --attackers 0.1 --attack-forge proof", "goes with --protocol v"),
        ("--overwrite --network radio", "--network cannot read"),
        ("--resume --network phones", "network was None"),
        ("--overwrite --model bad.py:active", "'busy' has an activity_regularizer"),
        ("--overwrite --model bad.py:unsaved", "a get_config"),
        ("--overwrite --model absent.py", "there is no file"),
        ("--overwrite --model absent", "No module named 'absent'"),
        ("--overwrite --model bad.py", "it defines narrow, wide, nothing, fails"),
        ("--overwrite --model bad.py:narrow", "score for each of 10 classes"),
        ("--overwrite --model bad.py:wide", "takes examples of shape (784,)"),
        ("--overwrite --model bad.py:nothing", "not a Keras model"),
        ("--overwrite --model bad.py:fails", "ZeroDivisionError"),
    ],
)
def test_a_refusal_names_its_cause_and_keeps_the_run(
    tmp_path, monkeypatch, capsys, flags, message
):
    monkeypatch.chdir(tmp_path)
    out = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    Path("changed.csv").write_text(Path(TABLE).read_text() + "north,1,1,low\n")
    Path("bad.py").write_text(
        "from tensorflow import keras as k\n"
        "def narrow(): return k.Sequential([k.Input([64]), k.layers.Dense(2)])\n"
        "def wide(): return k.Sequential([k.Input([784]), k.layers.Dense(10)])\n"
        "def nothing(): pass\n"
        "def fails(): 1 / 0\n"
        "def active():\n"
        "    busy = k.layers.Dense(10, activity_regularizer='l2', name='busy')\n"
        "    return k.Sequential([k.layers.Flatten(), busy])\n"
        "class Own(k.layers.Layer):\n"
        "    def __init__(self, thing): super().__init__()\n"
        "def unsaved():\n"
        "    own = Own(object())\n"
        "    return k.Sequential([own, k.layers.Flatten(), k.layers.Dense(10)])\n"
    )
    assert train("--out", out, *flags.split()) == 1
    assert message in capsys.readouterr().err
    for name in "metrics.csv", "model.keras", "run.json":
        assert (out / name).read_bytes() == (FIXTURES / "run-v1" / name).read_bytes()


@pytest.mark.parametrize(
    "flags", ["--rounds 0", "--dropout 20", "--clip nan", "--seed -1", "--faults x"]
)
def test_bad_numbers_are_refused_at_once(capsys, flags):
    with pytest.raises(SystemExit):
        train(*flags.split())
    assert f"argument {flags.split()[0]}: expected" in capsys.readouterr().err


def test_the_command_leaves_warnings_and_logs_as_they_were(tmp_path, capsys):
    before = list(warnings.filters), logging.getLogger("tensorflow").level
    assert train("--rounds", 1, "--out", tmp_path) == 0
    assert (warnings.filters, logging.getLogger("tensorflow").level) == before
    assert "robust_mean, with zeroing by an adaptive norm" in capsys.readouterr().out


def test_a_second_label_is_refused(capsys):
    with pytest.raises(SystemExit):
        train("--data", "a.csv", "--label", "age", "--label", "outcome")
    assert "--label: it was given twice" in capsys.readouterr().err


def test_a_model_that_gives_nan_gets_no_accuracy(tmp_path, capsys):
    assert train("--plain", "--faults", "nan", "--rounds", 1, "--out", tmp_path) == 0
    assert "none, as the model gives NaN" in capsys.readouterr().out
    assert sa.load_history(tmp_path).test_accuracy.tolist() == [0]
