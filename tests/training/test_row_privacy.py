"""`train` with an ε that protects rows. `test_dp_sgd.py` has the mechanism."""

import functools
import json

import dp_accounting
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tff_secagg as sa
from tests.training.sites import pooled, sites
from tff_secagg.training import job

pytestmark = pytest.mark.slow

PRIVATE = {"label": "outcome", "epsilon": 8, "public_share": 0.3}
train = functools.partial(sa.train, quiet=True, **PRIVATE)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_learns_within_its_budget_and_says_against_whom(capsys):
    result = sa.train(sites((600, 300, 200)), rounds=30, **PRIVATE)
    last = result.history.iloc[-1]
    assert last.test_accuracy > 0.75 and last["test_auc@west"] > 0.75
    noise = json.loads((result.folder / "run.json").read_text())["notes"]["multiplier"]
    gaussian = dp_accounting.GaussianDpEvent(noise)
    accountant = dp_accounting.pld.PLDAccountant()
    accountant.compose(dp_accounting.PoissonSampledDpEvent(0.2, gaussian), 30)
    assert result.epsilon == pytest.approx(accountant.get_epsilon(1e-5), rel=1e-3)
    assert 7.99 < result.epsilon <= 8
    printed = " ".join(capsys.readouterr().out.split())
    assert "ε protects each row, as the data names only 3 clients" in printed
    assert "Protected: one row" in printed
    assert "anyone but the row's own client, and the server" in printed


def test_a_resumed_run_goes_on_counting_rows():
    options = {"epsilon": None, "noise_multiplier": 2, "row_rate": 0.1, "out": "run"}
    train(sites(), rounds=2, **options)
    result = sa.train(sites(), out="run", resume=True, rounds=4, quiet=True)
    spent = sa.private_mean(2, 99).epsilon(4, 1e-5, sampling_rate=0.1)
    assert result.epsilon == pytest.approx(spent)
    with pytest.raises(sa.InputError, match="privacy_unit was 'row'"):
        sa.train(sites(), out="run", resume=True, privacy_unit="client")


def prepared(data, **options):
    return job.prepare({"data": data, **PRIVATE, **options}, lambda text: None)


def with_clients(count):
    table = pooled(sites())
    return table.assign(client=np.arange(len(table)) % count)


@pytest.mark.parametrize(
    ("data", "options", "unit"),
    [
        (pooled(sites()).drop(columns="client"), {}, "row"),
        (with_clients(49), {"clip": 0.5, "cohort": 9, "dropout": 0.1}, "row"),
        (with_clients(50), {}, "client"),
        (with_clients(50), {"privacy_unit": "row"}, "row"),
        (with_clients(20), {"privacy_unit": "client"}, "client"),
        (with_clients(50), {"epochs": 2}, "client"),
    ],
)
def test_the_unit_decides_whether_whole_clients_become_public(data, options, unit):
    found = prepared(data, **options)
    assert found.options.privacy_unit == unit
    assert found.rows.declared.whole_clients == (unit == "client")
    assert found.options.rounds == {"row": 100, "client": 50}[unit]


@pytest.mark.parametrize(
    "options",
    [
        {"privacy": "distributed"},
        {"sampling_rate": 0.5},
        {"batch_size": 32},
        {"clip": {"quantile": 0.5}},
    ],
    ids=str,
)
def test_an_option_of_fed_avg_selects_clients_but_gives_none_of_a_few_away(options):
    with pytest.raises(sa.InputError, match="whole ones of the data's 20"):
        prepared(with_clients(20), **options)
    found = prepared(with_clients(20), public=sites(), public_share=None, **options)
    assert found.options.privacy_unit == "client"


@pytest.mark.parametrize("clients", [3, 50])
def test_every_seed_makes_the_same_rows_public(clients):
    first, *others = (prepared(with_clients(clients), seed=n).rows for n in range(3))
    assert all(np.array_equal(first.test.x, rows.test.x) for rows in others)


@pytest.mark.parametrize(
    "spelling", [{"ill": "x", "well": "y"}, {"ill": "sick"}, {"ill": "", "well": ""}]
)
def test_a_site_whose_labels_are_spelt_otherwise_is_not_left_out(spelling):
    tables = sites((120, 60, 80))
    tables["west"]["outcome"] = tables["west"].outcome.replace(spelling)
    with pytest.raises(sa.InputError, match="protected rows of 'west'"):
        prepared(tables, public=sites(seed=1), public_share=None)


def test_rows_without_a_label_may_be_many():
    tables = sites()
    tables["east"].loc[:49, "outcome"] = None
    found = prepared(tables, public=sites(seed=1), public_share=None)
    assert found.rows.declared.left_out == 50


def test_other_files_are_not_passed_off_as_covered(tmp_path, capsys):
    sa.train(sites(), label="outcome", rounds=1, out="run", quiet=True)
    options = {**PRIVATE, "rounds": 1, "out": "run", "overwrite": True}
    plot = tmp_path / "run" / "plot.png"
    plot.touch()
    with pytest.raises(sa.InputError, match=r"without privacy, and plot\.png"):
        sa.train(sites(), **options)
    assert len(sa.load_history("run")) == 1
    plot.unlink()
    sa.train(sites(), **options)
    assert capsys.readouterr().out.endswith("published without its secret/\n")
    plot.touch()
    sa.train(sites(), **options)
    assert capsys.readouterr().out.endswith("without its secret/, plot.png\n")


@pytest.mark.parametrize(
    "options",
    [
        {"privacy": "correlated"},
        {"protocol": "verified"},
        {"local_steps": 5},
        {"batch_size": 5},
        {"server_optimizer": "sgd"},
        {"attackers": 0.3, "attack_scale": -1},
    ],
    ids=str,
)
def test_what_belongs_to_fed_avg_is_refused(options):
    with pytest.raises(sa.InputError, match=f"cannot go with.*{next(iter(options))}"):
        train(sites(), privacy_unit="row", **options)


def test_neighbouring_sites_publish_the_same_but_for_the_noised_model():
    def published(tables, out):
        tf.keras.backend.clear_session()  # Layers are numbered through a process.
        result = train(
            tables, rounds=2, out=out, public=sites(seed=1), public_share=None
        )
        names = "run.json", "privacy.json", "preprocessing.json"
        files = [(result.folder / name).read_bytes() for name in names]
        scores = result.history.filter(regex="^test_(?!majority)").columns
        return files, result.model.to_json(), result.history.drop(columns=scores)

    tables = sites()
    first = published(tables, "first")
    rare = pd.DataFrame({"age": [140.0], "ward": ["isolation"], "outcome": ["ill"]})
    second = published(tables | {"west": pd.concat([rare, tables["west"]])}, "second")
    assert first[:2] == second[:2]
    pd.testing.assert_frame_equal(first[2], second[2])


def test_layers_that_act_only_in_training_are_said_to_be_off(capsys):
    def model(input_shape):
        layers = tf.keras.layers
        hidden = [layers.BatchNormalization(), layers.Dropout(0.5)]
        return tf.keras.Sequential(
            [tf.keras.Input(input_shape), *hidden, layers.Dense(2)]
        )

    sa.train(sites(), model=model, rounds=1, **PRIVATE)
    assert "dropout is off" in capsys.readouterr().out
    sa.train(sites(), rounds=1, **PRIVATE)
    assert "dropout is off" not in capsys.readouterr().out
