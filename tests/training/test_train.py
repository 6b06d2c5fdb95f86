"""`train` in Python: its data, its options, its scores and its place in a sweep."""

import functools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn.datasets
import tensorflow as tf
import tensorflow_federated as tff
from sklearn import linear_model, metrics, pipeline, preprocessing

import tff_secagg as sa
from tests.training.sites import pooled, sites
from tff_secagg.cli import main

pytestmark = pytest.mark.slow

layers = tf.keras.layers
train = functools.partial(sa.train, quiet=True)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weights(result):
    return np.concatenate(list(map(np.ravel, result.model.get_weights())))


def linear(input_shape):
    last = layers.Dense(1, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.Input(input_shape), last])


def test_every_form_of_the_sites_and_the_command_give_one_model(tmp_path, capsys):
    tables = sites()
    (tmp_path / "sites").mkdir()
    for name, table in tables.items():
        table.to_csv(f"sites/{name}.csv", index=False)
    # One site saves its columns in another order, and in another layout.
    tables["west"].iloc[:, ::-1].to_csv(
        "sites/west.csv", sep=";", decimal=",", index=False
    )
    expected = train(tables, label="outcome", rounds=2)
    assert capsys.readouterr() == ("", "")
    assert expected.folder.resolve() == tmp_path / "runs" / "run-1"
    for data in "sites", pooled(tables):
        found = train(data, label="outcome", rounds=2)
        assert weights(found) == pytest.approx(weights(expected), abs=1e-5)

    files = [f"--data=sites/{name}.csv" for name in tables]
    assert main(["train", *files, "--label=outcome", "--rounds=1", "--out=run"]) == 0
    assert main(["train", "--resume", "--rounds=2", "--out=run"]) == 0
    resumed = sa.load_history("run").filter(like="test_")
    pd.testing.assert_frame_equal(
        resumed, expected.history.filter(like="test_"), atol=1e-4
    )


def test_scores_are_scikit_learn_s_over_all_and_at_each_site(capsys):
    x, y = sklearn.datasets.make_classification(
        600, 6, n_informative=4, n_classes=3, weights=[0.7, 0.2], random_state=0
    )
    names = np.array(["a", "=b@1", "c"], object)[np.arange(600) % 3]
    y[names == "c"] = 0
    held_out = np.arange(600) >= 300
    examples = sa.data.Examples(x, y, clients=names, held_out=held_out)
    result = sa.train(examples, rounds=2)
    last = sa.load_history(result.folder).iloc[-1]
    found = sa.predict(result.folder, x)
    guessed, chances = found.prediction.to_numpy(), found.iloc[:, 1:].to_numpy()
    for suffix, rows in ("", held_out), ("@=b@1", held_out & (names == "=b@1")):
        expected = {
            "accuracy": metrics.accuracy_score(y[rows], guessed[rows]),
            "balanced_accuracy": metrics.balanced_accuracy_score(
                y[rows], guessed[rows]
            ),
            "auc": metrics.roc_auc_score(y[rows], chances[rows], multi_class="ovr"),
            "loss": metrics.log_loss(y[rows], chances[rows]),
            "majority_share": np.mean(y[rows] == 0),
        }
        ours = {name: last[f"test_{name}{suffix}"] for name in expected}
        assert ours == pytest.approx(expected, abs=1e-5)
    assert np.isnan(last["test_auc@c"]) and last["test_majority_share@c"] == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert f"Balanced accuracy: {last.test_balanced_accuracy:.2%}" in printed
    assert f"c {last['test_accuracy@c']:.2%} 100.00%" in printed


def test_baselines_show_where_sites_disagree():
    x = np.random.default_rng(0).normal(size=(900, 2))
    data = {
        "north": (x[:400], (x[:400, 0] > 0).astype(int)),
        "south": (x[400:800], (x[400:800, 0] > 0).astype(int)),
        "odd": (x[800:], (x[800:, 0] < 0).astype(int)),
    }
    options = {"model": linear, "rounds": 6}
    result = train(data, baselines=True, **options)
    last = result.history.iloc[-1]
    assert last["test_alone_accuracy@odd"] > 0.85 and last.test_alone_accuracy > 0.93
    assert last["test_pooled_accuracy@odd"] < 0.2 and last["test_accuracy@odd"] < 0.2
    assert last["test_pooled_accuracy@north"] > 0.9
    assert "in_the_clear" not in last
    assert np.array_equal(weights(result), weights(train(data, **options)))


def test_dealt_clients_alone_are_scored_on_all_test_rows():
    iris = sklearn.datasets.load_iris(return_X_y=True)
    result = train(iris, partition="shards", clients=6, rounds=8, baselines=True)
    last = result.history.iloc[-1]
    assert last.test_alone_accuracy < 0.7 < last.test_pooled_accuracy
    assert not last.filter(like="@").size


@pytest.mark.parametrize("name", ["wine", "breast_cancer"])
def test_the_defaults_keep_up_with_logistic_regression(name):
    table = getattr(sklearn.datasets, f"load_{name}")(as_frame=True).frame
    rows, test = sa.data.held_out_split(sa.data.load(table))
    judge = pipeline.make_pipeline(
        preprocessing.StandardScaler(), linear_model.LogisticRegression()
    )
    expected = judge.fit(rows.x, rows.y).score(test.x, test.y)
    assert train(table).history.test_accuracy.iloc[-1] > expected - 0.03


def constant_clients(sizes_and_labels):
    """Rows with the feature 1, so that a step's gradient is known."""
    x, y, names = [], [], []
    for at, (size, label) in enumerate(sizes_and_labels):
        x, y, names = x + [[1.0]] * size, y + [label] * size, names + [str(at)] * size
    held_out = [False] * len(y) + [True]
    return sa.data.Examples(
        [*x, [1.0]], [*y, 0], clients=np.array([*names, "0"]), held_out=held_out
    )


@pytest.mark.parametrize(
    ("options", "shares", "gains"),
    [
        ({}, [60, 10, 30], [1, 1, 1]),
        (
            {"client_weighting": tff.learning.ClientWeighting.UNIFORM},
            [1, 1, 1],
            [1, 1, 1],
        ),
        ({"class_weights": {1: 3}}, [60, 10, 30], [3, 1, 1]),
        ({"class_weights": "balanced"}, [60, 10, 30], [5 / 6, 5 / 4, 5 / 4]),
        ({"proximal_strength": 2}, [60, 10, 30], [1, 1, 1]),
    ],
)
def test_steps_weights_and_the_proximal_term_do_what_numpy_does(options, shares, gains):
    labels = [1, 0, 0]
    data = constant_clients(zip([60, 10, 30], labels, strict=True))
    result = train(
        data,
        model=linear,
        rounds=1,
        local_steps=3,
        learning_rate=0.1,
        batch_size=5,
        **options,
    )
    ends = []
    for label, gain in zip(labels, gains, strict=True):
        w = 0.0  # The kernel and the bias stay equal.
        for _ in range(3):
            gradient = gain * (1 / (1 + np.exp(-2 * w)) - label)
            w -= 0.1 * (gradient + options.get("proximal_strength", 0) * w)
        ends.append(w)
    assert weights(result) == pytest.approx([np.average(ends, 0, shares)] * 2, abs=1e-5)


def test_a_keras_model_gives_its_weights_and_is_left_as_it_was():
    model = linear([1])
    model.set_weights([np.array([[2.0]]), np.array([-1.0])])
    data = constant_clients([(9, 1), (9, 0), (9, 0)])
    result = train(data, model=model, rounds=1, learning_rate=1e-3, out="run")
    assert 0 < np.abs(weights(result) - [2, -1]).max() < 0.01
    assert [w.item() for w in model.get_weights()] == [2, -1]
    with pytest.raises(sa.InputError, match=r"a Python object.*`data=` again"):
        train(out="run", resume=True)
    with pytest.raises(sa.InputError, match="`model=` again"):
        train(data, out="run", resume=True)
    assert len(train(data, model=model, out="run", resume=True, rounds=2).history) == 2


def test_the_server_s_optimizer_may_be_one_of_tff_s():
    options = {"label": "outcome", "rounds": 2}
    adam = tff.learning.optimizers.build_adam
    named = train(sites(), server_optimizer="adam", server_learning_rate=0.3, **options)
    own = train(sites(), server_optimizer=adam(0.3), out="run", **options)
    assert np.array_equal(weights(own), weights(named))
    with pytest.raises(sa.InputError, match="`server_optimizer=` again"):
        train(sites(), out="run", resume=True)
    with pytest.raises(sa.InputError, match="learning_rate was"):
        train(sites(), server_optimizer=adam(0.1), out="run", resume=True)


def test_a_sweep_runs_it_quietly_and_resumes_it(capsys):
    run = functools.partial(sa.train, sites(), label="outcome", rounds=2)
    grid = {"learning_rate": [None, 0.01]}
    table = sa.sweep(run, grid, seeds=1, out="study", progress=False)
    assert table.groupby("learning_rate").test_loss.last().nunique() == 2
    assert capsys.readouterr().out == ""
    for marker in list(Path("study").rglob("sweep-finished.json")):
        marker.unlink()
    again = sa.sweep(run, grid, seeds=1, out="study", progress=False)
    pd.testing.assert_frame_equal(again, table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"round": 3}, "no option 'round'. Did you mean rounds"),
        ({"rounds": 2.5}, "rounds: expected a whole number"),
        ({"rounds": True}, "rounds: expected a whole number"),
        ({"plain": "no"}, "plain must be True or False"),
        ({"protocol": sa.Pairwise()}, "protocol takes text or a number"),
        ({"protocol": "shamir"}, "protocol must be one of"),
        ({"clip": 1, "clip_quantile": 0.5}, "Give clip or clip_quantile"),
        ({"threshold": 2}, '`threshold=` goes with `protocol="threshold"`'),
        ({"epochs": 2, "local_steps": 3}, "`local_steps=` cannot go with `epochs=`"),
        ({"class_weights": {"sick": 2}}, "names 'sick', but the classes are 'ill'"),
        ({"class_weights": "5"}, "class_weights: expected balanced"),
        ({"model": 3}, "model must be a Keras model"),
        ({"model": linear, "weight_decay": 0.1}, "for the built-in model"),
        ({"baselines": True, "epsilon": 8}, "protected rows without noise"),
        ({"label": "result"}, "no column 'result'"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(options, message, tmp_path):
    with pytest.raises(sa.InputError, match=message):
        train(sites(), **{"label": "outcome", **options})
    assert list(tmp_path.iterdir()) == []


def test_a_run_is_not_stored_among_its_sites(tmp_path):
    for name, table in sites().items():
        table.to_csv(f"{name}.csv", index=False)
    with pytest.raises(sa.InputError, match="is the data"):
        sa.train(tmp_path, label="outcome", out=".")
    assert len(list(tmp_path.iterdir())) == 3


def test_values_are_stored_as_the_flags_store_them():
    options = {"ignore": "ward", "faults": [np.nan], "clip_quantile": np.float32(0.5)}
    result = train(
        sites(), label="outcome", rounds=np.int64(1), batch_size=8.0, **options
    )
    stored = json.loads((result.folder / "run.json").read_text())["settings"]
    assert [stored[name] for name in ("ignore", "faults", "clip", "batch_size")] == [
        ["ward"],
        ["nan"],
        {"quantile": 0.5},
        8,
    ]
