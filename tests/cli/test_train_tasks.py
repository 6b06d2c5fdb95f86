"""Real tables, numeric targets, single outputs, attackers and networks."""

import json

import numpy as np
import pandas as pd
import pytest
import sklearn.datasets
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg import cli, data
from tff_secagg.experiments.store.folder import RunFolder
from tff_secagg.processes.local import ModelWeights
from tff_secagg.training.models.predictor import Predictor
from tff_secagg.training.options.resolve import from_given

pytestmark = pytest.mark.slow


@pytest.fixture
def train(tmp_path, monkeypatch):
    # TFF's own runtime would start its worker, which not every machine can run.
    default = tff.framework.get_context_stack().current
    monkeypatch.setattr(default, "invoke", None)

    def train(frame, flags):
        frame.to_csv(tmp_path / "a.csv", index=False)
        fixed = ["--quiet", "--data", tmp_path / "a.csv", "--out", tmp_path / "run"]
        assert cli.main(["train", *map(str, fixed), *flags.split()]) == 0
        return sa.load_history(tmp_path / "run")

    return train


@pytest.fixture
def visits():
    random = np.random.default_rng(0)
    ward, age = random.choice(["east", "west"], 200), random.normal(50, 10, 200)
    return pd.DataFrame(
        {
            "name": [f"case {n}" for n in range(200)],
            "ward": ward,
            "age": np.where(random.random(200) < 0.1, np.nan, age),
            "label": np.where(ward == "east", "stay", "go"),
        }
    )


@pytest.mark.parametrize("kind", ["--clients 5", "--vertical 3 --rounds 10"])
def test_regression_reports_and_predicts_in_the_targets_units(train, tmp_path, kind):
    frame = sklearn.datasets.load_diabetes(as_frame=True, scaled=False).frame
    last = train(frame, f"--task regression --evaluate-every 50 {kind}").iloc[-1]
    assert last.test_mae < 55
    _, test = data.held_out_split(data.load(frame, task="regression"))
    model = sa.load_model(tmp_path / "run")
    errors = model(test.x).numpy().ravel() - test.y
    assert last.test_mae == pytest.approx(np.mean(abs(errors)), 1e-4)
    assert last.test_rmse == pytest.approx(np.sqrt(np.mean(errors**2)), 1e-4)


def test_a_sigmoid_learns_a_table_and_applies_to_new_rows(
    train, visits, tmp_path, capsys
):
    (tmp_path / "mine.py").write_text(
        "from tensorflow import keras as k\n"
        "def model(): return k.Sequential([k.layers.Dense(1, 'sigmoid')])\n"
    )
    flags = f"--model {tmp_path}/mine.py --standardize --clients 4 --rounds 8"
    assert train(visits, flags).test_accuracy.iloc[-1] == 1
    assert capsys.readouterr().out.startswith("Read 200 rows")
    saved = data.Preprocessing.read(tmp_path / "run" / "preprocessing.json")
    new = saved.apply(pd.DataFrame({"age": [None, 60.0], "ward": ["west", "east"]}))
    chances = sa.load_model(tmp_path / "run")(new)
    assert [saved.classes[int(p > 0.5)] for (p,) in chances] == ["go", "stay"]


def test_a_single_logit_that_starts_at_zero_is_no_probability(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tensorflow import keras as k\n"
        "def model(): return k.Sequential([k.layers.Dense(1, None, True, 'zeros')])\n"
    )
    rows = data.Examples(np.float32([[0.2], [-3]]), [1, 0])
    model = Predictor(from_given({"model": tmp_path / "mine.py", "seed": 0}), rows)
    weights = ModelWeights([np.ones((1, 1), "f"), [0.0]], [])
    loss = np.mean(np.log1p(np.exp([-0.2, -3])))
    found = model.predict(weights, rows.x, rows.y)
    assert list(found.predicted) == [1, 0]
    assert found.losses.mean() == pytest.approx(loss)


def test_a_private_run_saves_nothing_fitted_to_training_rows(train, visits, tmp_path):
    flags = "--noise-multiplier 1 --rounds 1 --clients 5 --protocol verified"
    held_out = visits[:60].assign(age=visits.age[:60] + 5)
    held_out.to_csv(tmp_path / "public.csv", index=False)
    flags += f" --public {tmp_path}/public.csv"
    history = train(visits, f"{flags} --attackers 0.2 --attack-scale -100")
    assert (history.rejected[0], history.contributors[0]) == (1, 4)
    saved = json.loads((tmp_path / "run" / "preprocessing.json").read_text())
    assert saved["columns"][1]["mean"] == pytest.approx(held_out.age.mean())


def test_cheaters_are_rejected_and_the_rest_learn(train, visits, capsys):
    flags = "--verify --attackers 0.2 --attack-scale -100 --clients 5 --partition iid"
    history = train(visits, f"{flags} --rounds 4")
    assert set(history.rejected) == set(history.attackers) == {1}
    assert history.test_accuracy.iloc[-1] == 1
    assert "4 uploads in all" in capsys.readouterr().out


def test_pairwise_survives_late_clients_and_an_interruption_gets_a_summary(
    train, visits, monkeypatch, capsys
):
    save = RunFolder.save_checkpoint

    def interrupting(folder, *arguments):
        save(folder, *arguments)
        if (folder.path / "checkpoints" / "round-000002.npz").exists():
            raise KeyboardInterrupt

    flags = "--protocol pairwise --network phones,deadline=7 --clients 12"
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="130"):
        patch.setattr(RunFolder, "save_checkpoint", interrupting)
        train(visits, f"{flags} --rounds 500 --evaluate-every 100")
    history = train(visits, "--resume --rounds 2")
    assert history.late.min() > 0
    assert (history.contributors + history.late).tolist() == [12, 12]
    said = capsys.readouterr().out
    assert "% after 2 rounds" in said
    assert f"{history.simulated_seconds.sum():.1f} s in all" in said


def test_a_lambda_layer_in_a_copied_model_finds_its_file_s_names(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import tensorflow as tf\n"
        "SCALE = 2\n"
        "layers = tf.keras.layers\n"
        "scaled = layers.Lambda(lambda x: x * SCALE)\n"
        "model = tf.keras.Sequential([tf.keras.Input([1]), scaled, layers.Dense(2)])\n"
    )
    rows = data.Examples(np.float32([[1], [2]]), [0, 1])
    model = Predictor(
        from_given({"model": tmp_path / "mine.py", "seed": 0}), rows
    ).build()
    assert model.layers[0](rows.x).numpy().tolist() == [[2], [4]]
