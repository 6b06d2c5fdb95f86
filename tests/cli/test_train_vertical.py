import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tff_secagg as sa
from tff_secagg import cli, data

pytestmark = pytest.mark.slow

EPOCHS = 15


def train(out, *flags):
    assert cli.main(["train", "--quiet", "--out", str(out), *map(str, flags)]) == 0
    return pd.read_csv(out / "metrics.csv")


def accuracy_in_one_place(train, test, columns):
    """Plain Keras, with the command's network and settings, on some image columns."""
    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(10)]
    )
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf.keras.optimizers.Adam(0.01), loss)
    model.fit(train.x[..., columns], train.y, 128, EPOCHS, verbose=0)
    return np.mean(np.argmax(model(test.x[..., columns]), 1) == test.y)


def test_three_owners_beat_any_one_and_come_close_to_central_training(tmp_path):
    history = train(tmp_path, "--vertical", 3, "--rounds", EPOCHS)
    accuracy = history.test_accuracy.iloc[-1]
    digits = data.held_out_split(data.load_digits(), seed=0)
    alone = [accuracy_in_one_place(*digits, c) for c in np.s_[:2, 2:4, 4:]]
    assert accuracy > max(alone)
    assert accuracy >= accuracy_in_one_place(*digits, slice(None)) - 0.02
    assert set(history.contributors) == {3}

    test = digits[1]
    saved = sa.load_model(tmp_path)
    assert np.mean(np.argmax(saved(test.x), 1) == test.y) == pytest.approx(accuracy)


def test_a_table_is_scaled_and_a_resumed_run_equals_an_unbroken_one(tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 4))
    table = pd.DataFrame(x * [1e6, 1, 1e-3, 0] + [5e6, 0, 0, 7], columns=list("abcd"))
    table["label"] = np.where(x[:, 0] + x[:, 2] > 0, "high", "low")
    table.to_csv(tmp_path / "table.csv", index=False)
    flags = "--vertical", 3, "--data", tmp_path / "table.csv", "--batch-size", 50
    unbroken = train(tmp_path / "one", *flags, "--rounds", 3)
    train(tmp_path / "two", *flags, "--rounds", 1)
    resumed = train(tmp_path / "two", "--resume", "--rounds", 3)
    assert resumed.test_loss.tolist() == unbroken.test_loss.tolist()

    saved = sa.load_model(tmp_path / "two")
    predicted = np.argmax(saved(table[list("abcd")].to_numpy()), 1)
    assert np.mean(predicted == (table.label == "low")) > 0.9


def test_more_owners_than_columns_are_refused(tmp_path, capsys):
    assert cli.main(["train", "--vertical", "9", "--out", str(tmp_path / "run")]) == 1
    assert "8 columns are too few for 9 owners" in capsys.readouterr().err


def test_activations_beyond_the_sums_range_are_refused(tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(50, 6)) * 1e6
    np.savez(tmp_path / "large.npz", x=x, y=np.arange(50) % 2)
    flags = [
        "--vertical",
        3,
        "--data",
        tmp_path / "large.npz",
        "--out",
        tmp_path / "run",
    ]
    assert cli.main(["train", *map(str, flags)]) == 1
    assert "Scale the features" in capsys.readouterr().err


def test_every_round_is_scored_with_one_joined_model(tmp_path, monkeypatch):
    joins, to_keras = [], sa.VerticalProcess.to_keras

    def counted(process, state):
        joins.append(state)
        return to_keras(process, state)

    monkeypatch.setattr(sa.VerticalProcess, "to_keras", counted)
    history = train(tmp_path, "--vertical", 3, "--rounds", 4)
    assert len(joins) == 2  # One to score with, and one to save.
    test = data.held_out_split(data.load_digits(), seed=0)[1]
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    saved = loss(test.y, sa.load_model(tmp_path)(test.x))
    assert history.test_loss.iloc[-1] == pytest.approx(float(saved), rel=1e-6)
