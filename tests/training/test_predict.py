import functools
import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.special
import tensorflow as tf

import tff_secagg as sa
from tests.training.sites import sites
from tff_secagg.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*saw 'new'")]

FIXTURES = Path(__file__).parent.parent / "cli" / "fixtures"
train = functools.partial(sa.train, quiet=True, rounds=3)
NEW = pd.DataFrame({"ward": ["a", "b", "new"], "age": [85, 35, None]}, [7, 3, 5])


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return train(sites(), label="outcome", missing="unknown", out=out)


def test_rows_keep_their_index_and_meet_the_training_rows_preprocessing(run):
    with pytest.warns(UserWarning, match="never saw 'new' in 'ward'"):
        found = sa.predict(run.folder, NEW)
    assert list(found.index) == [7, 3, 5]
    assert list(found.prediction[:2]) == ["ill", "well"]
    x = sa.data.Preprocessing.read(run.folder / "preprocessing.json").apply(NEW)
    chances = found[["probability_ill", "probability_well"]].to_numpy()
    assert chances == pytest.approx(run.model(x).numpy())
    pd.testing.assert_frame_equal(sa.predict(run, NEW), found)


@pytest.mark.parametrize("empty", [[0], [1], [0, 1]])
@pytest.mark.parametrize("name", ["new.csv", "new.tsv", "new.xlsx", "spaced.csv"])
def test_a_row_of_gaps_displaces_no_other(run, empty, name):
    table = NEW.reset_index(drop=True)
    table.loc[empty] = np.nan
    if name == "new.xlsx":
        table.to_excel(name, index=False)
    else:
        separator = "\t" if name == "new.tsv" else ","
        ending = "\n\n" if name == "spaced.csv" else "\n"
        table.to_csv(name, index=False, sep=separator, lineterminator=ending)
    pd.testing.assert_frame_equal(sa.predict(run, name), sa.predict(run, table))


@pytest.mark.parametrize("encoding", ["cp1251", "utf-8", "utf-16"])
def test_a_file_that_is_not_unicode_has_the_run_s_encoding(encoding):
    table = pd.DataFrame({"smoker": ["да", "нет"] * 40, "label": ["ill", "well"] * 40})
    table.to_csv("old.csv", index=False, encoding="cp1251")
    table.to_csv("new.csv", index=False, encoding=encoding)
    result = train("old.csv", encoding="cp1251", clients=3, partition="iid")
    assert list(sa.predict(result.folder, "new.csv").prediction) == list(table.label)


def test_swapped_arguments_are_named(run):
    with pytest.raises(sa.InputError, match="folder first, not a DataFrame"):
        sa.predict(NEW, run.folder)


def test_the_command_writes_each_site_s_rows_and_replaces_no_file(run, capsys):
    NEW.to_csv("=east.csv", index=False, na_rep="unknown")
    NEW.to_csv("west.csv", index=False, sep=";", decimal=",")
    command = ["predict", str(run.folder), "=east.csv", "west.csv"]
    assert main(command) == 0
    printed = capsys.readouterr().out
    found = pd.read_csv(io.StringIO(printed))
    assert list(found.site) == ['"=east"'] * 3 + ["west"] * 3
    expected = list(sa.predict(run, NEW).probability_ill) * 2
    assert list(found.probability_ill) == pytest.approx(expected)

    before = Path("west.csv").read_text()
    assert main([*command, "--out", "west.csv"]) == 1
    assert Path("west.csv").read_text() == before
    assert main([*command, "--out", "found.csv"]) == 0
    assert Path("found.csv").read_text() == printed


@pytest.mark.parametrize(
    ("units", "activation"), [(1, None), (1, "sigmoid"), (2, None), (2, "softmax")]
)
def test_logits_and_probabilities_both_give_probabilities(units, activation):
    def model():
        last = tf.keras.layers.Dense(units, activation)
        return tf.keras.Sequential([tf.keras.Input([1]), last])

    x = np.linspace(-1, 1, 90)[:, None]
    result = train((x, x[:, 0] > 0), model=model, clients=3)
    kernel, bias = result.model.get_weights()
    new = np.array([[0.1], [0.2]])  # Their logits may well lie within [0, 1].
    logits = new @ kernel + bias
    if units == 1:
        logits = np.c_[[0, 0], logits]
    found = sa.predict(result, new)
    expected = scipy.special.softmax(logits, 1)
    assert found.iloc[:, 1:].to_numpy() == pytest.approx(expected, abs=1e-6)
    assert found.prediction.dtype == bool
    assert np.array_equal(result.model.get_weights()[0], kernel)


def test_a_number_is_predicted_in_its_own_units():
    table = pd.DataFrame(
        {"area": np.arange(200.0), "target": 1e5 + 2e3 * np.arange(200)}
    )
    result = train(table, task="regression", partition="iid", clients=3, rounds=40)
    found = sa.predict(result.folder, pd.DataFrame({"area": [50, 150]}))
    assert list(found) == ["prediction"]
    assert list(found.prediction) == pytest.approx([2e5, 4e5], rel=0.1)


def test_a_private_run_predicts_without_its_secrets():
    result = train(sites(), label="outcome", epsilon=8, public_share=0.3)
    shutil.rmtree(result.folder / "secret")
    pd.testing.assert_frame_equal(
        sa.predict(result.folder, NEW), sa.predict(result, NEW)
    )


@pytest.mark.parametrize("name", ["run-v2-table", "run-v2-vertical"])
def test_an_earlier_release_s_run_predicts_too(name):
    run, table = FIXTURES / name, FIXTURES / "wards.csv"
    x = sa.data.Preprocessing.read(run / "preprocessing.json").apply(table)
    outputs = sa.load_model(run)(x).numpy()
    found = sa.predict(run, table)
    if outputs.shape[1] == 1:
        assert list(found.prediction) == pytest.approx(outputs[:, 0])
    else:
        assert list(found.iloc[:, 1:].to_numpy().argmax(1)) == list(outputs.argmax(1))


def test_mistakes_are_named(run, tmp_path):
    with pytest.raises(sa.InputError, match="no column 'age'"):
        sa.predict(run.folder, NEW.drop(columns="age"))
    with pytest.raises(sa.InputError, match="row 1, column 'age'"):
        sa.predict(run.folder, NEW.assign(age=[1, "old", 3]))
    with pytest.raises(sa.InputError, match="not the folder of a run"):
        sa.predict(tmp_path, NEW)
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    (copy / "preprocessing.json").unlink()
    with pytest.raises(sa.InputError, match="lacks its preprocessing"):
        sa.predict(copy, NEW)
