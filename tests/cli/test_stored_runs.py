"""Stored runs resume as they began. Each fixture holds two rounds of

    train --data sites.csv --seed 5 --partition iid --clients 8 --cohort 4
        --batch-size 4

with dropouts or noise. A `-continued.csv` has five, run by the code that began it.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tff_secagg as sa
from tff_secagg.accounting import epsilon as accounting
from tff_secagg.accounting import toeplitz
from tff_secagg.cli import main
from tff_secagg.experiments import cohorts as sampler

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parent / "fixtures"
# Rounds 3 to 5, as the first release draws them.
FIRST_COHORTS = [[0, 2, 4, 5], [0, 1, 3, 7], [2, 4, 6, 7]]


def assert_begins_with(history, stored):
    """The later rounds have scores and measurements that the stored ones lack."""
    pd.testing.assert_frame_equal(history[:2][stored.columns], stored)
    added = history.drop(columns=stored.columns)
    assert added.columns.str.startswith(("test_", "expected_error", "wrapped")).all()
    assert added[:2].isna().all(axis=None)


@pytest.fixture
def resume(tmp_path, monkeypatch):
    cohorts, sample = [], sampler.sample_clients

    def recording(*arguments):
        cohorts.append(sample(*arguments))
        return cohorts[-1]

    def resume(name):
        out = shutil.copytree(FIXTURES / name, tmp_path / name)
        flags = ["--data", FIXTURES / "sites.csv", "--out", out, "--rounds", 5]
        assert main(["train", "--resume", *map(str, flags)]) == 0
        assert json.loads((out / "run.json").read_text())["version"] == 4
        history = sa.load_history(out, secret=True)
        assert_begins_with(history, sa.load_history(FIXTURES / name))
        return history, cohorts

    monkeypatch.setattr(sampler, "sample_clients", recording)
    return resume


@pytest.mark.parametrize("version", [1, 2])
def test_partition_cohorts_batches_and_dropouts_go_on_as_they_began(resume, version):
    history, cohorts = resume(f"run-v{version}-cohorts")
    assert (cohorts == FIRST_COHORTS) == (version == 1)
    expected = sa.load_history(FIXTURES / f"run-v{version}-cohorts-continued.csv")
    columns = ["contributors", "aborted", "test_loss", "train_loss", "clipping_norm"]
    pd.testing.assert_frame_equal(history[columns], expected[columns], rtol=1e-4)


@pytest.mark.parametrize("noise", ["central", "distributed"])
def test_a_private_run_keeps_its_cohorts_and_its_count(resume, noise):
    history, cohorts = resume(f"run-v1-{noise}")
    assert cohorts == FIRST_COHORTS
    assert not history.aborted.any()
    assert history.epsilon.diff()[1:].gt(0).all()
    mean = sa.private_mean if noise == "central" else sa.distributed_private_mean
    assert history.epsilon.iloc[-1] == pytest.approx(mean(0.5, 100).epsilon(5, 1e-5))
    if noise == "central":
        assert history.noise_stddev.nunique() == 1
    else:  # The ring's scale sets how much noise the rounding needs.
        assert history.noise_stddev.between(0.5 / 4, 0.5 / 4 * 1.001).all()


def test_a_budget_gives_the_noise_that_the_run_began_with(resume):
    """This one had `--epsilon 8 --rounds 5 --clip 1`, and was stopped after round 2."""
    history, _ = resume("run-v1-epsilon")
    assert len(history) == 5
    assert history.noise_stddev.nunique() == 1
    multiplier = history.noise_stddev[0] * 4
    assert multiplier > 1.05 * sa.noise_for_epsilon(8, 5, 1e-5)
    spent = sa.private_mean(multiplier, 4, clip=1).epsilon(5, 1e-5)
    assert history.epsilon.iloc[-1] == pytest.approx(spent)


def test_correlated_noise_goes_on_from_its_buffers(resume):
    """This one had `--privacy correlated --epsilon 8 --rounds 5`."""
    history, _ = resume("run-v2-correlated")
    assert history.epsilon.iloc[-1] == pytest.approx(8, rel=1e-3)


@pytest.mark.parametrize(("name", "rounds"), [("refitted", 12), ("sampled", 5)])
def test_a_budget_keeps_its_noise_when_a_search_would_end_elsewhere(
    tmp_path, monkeypatch, name, rounds
):
    """Both had `--epsilon 8`: one `--privacy correlated`, one `--sampling-rate 0.5`."""
    monkeypatch.setattr(toeplitz, "fitted", lambda *_: ((0.5, 0.2, 0.1), (0.1,) * 3))
    monkeypatch.setattr(accounting, "least_noise", lambda *_: 99.0)
    out = shutil.copytree(FIXTURES / f"run-v2-{name}", tmp_path / name)
    flags = ["--data", FIXTURES / "sites.csv", "--out", out]
    assert main(["train", "--resume", *map(str, flags)]) == 0
    history = sa.load_history(out)
    assert len(history) == rounds
    assert history.epsilon.iloc[-1] == pytest.approx(8, rel=1e-3)
    assert len(json.loads((out / "privacy.json").read_text())["rounds"]) == 1


@pytest.mark.parametrize("name", ["run-v2-sampled", "run-v2-correlated"])
def test_what_an_earlier_folder_showed_moves_into_secret(resume, tmp_path, name):
    resume(name)
    out = tmp_path / name
    shown = {path.name for path in out.iterdir()} - {"lock", "secret"}
    assert shown == {
        *("run.json", "metrics.csv", "privacy.json"),
        *("model.keras", "preprocessing.json"),
    }
    assert "data_sha256" not in (out / "run.json").read_text()
    assert ("contributors" in sa.load_history(out)) == ("sampled" not in name)
    assert "read from every row" in (out / "privacy.json").read_text()


def test_a_private_run_of_the_fourth_version_resumes(tmp_path):
    """It had `--public-share 0.3 --privacy correlated --epsilon 8 --rounds 5`."""
    out = shutil.copytree(FIXTURES / "run-v4-correlated", tmp_path / "run")
    flags = ["--data", FIXTURES / "sites.csv", "--out", out]
    assert main(["train", "--resume", *map(str, flags)]) == 0
    history = sa.load_history(out, secret=True)
    stored = sa.load_history(FIXTURES / "run-v4-correlated", secret=True)
    assert_begins_with(history, stored)
    assert history.epsilon.iloc[-1] == pytest.approx(8, rel=1e-3)


def test_a_run_that_protects_rows_resumes(tmp_path):
    """It had `--public-share 0.3 --noise-multiplier 2`."""
    out = shutil.copytree(FIXTURES / "run-v4-rows", tmp_path / "run")
    data = FIXTURES / "sites.csv"
    result = sa.train(data, out=out, resume=True, rounds=5, quiet=True)
    assert_begins_with(result.history, sa.load_history(FIXTURES / "run-v4-rows"))
    spent = sa.private_mean(2, 99).epsilon(5, 1e-5, sampling_rate=0.2)
    assert result.epsilon == pytest.approx(spent)


def test_a_run_on_a_table_with_categories_and_gaps_goes_on_as_it_began(tmp_path):
    out = shutil.copytree(FIXTURES / "run-v2-table", tmp_path / "run")
    flags = ["--data", FIXTURES / "wards.csv", "--out", out, "--rounds", 5]
    assert main(["train", "--resume", *map(str, flags)]) == 0
    expected = sa.load_history(FIXTURES / "run-v2-table-continued.csv")
    columns = ["test_accuracy", "test_loss", "train_loss", "clipping_norm"]
    history = sa.load_history(out)
    pd.testing.assert_frame_equal(history[columns], expected[columns], rtol=1e-4)


SITES = [[1018.9, 1.32], [1010, 0.5]]
WARDS = pd.DataFrame({"age": [None, 80.0, 25.0], "ward": ["west", "east", "north"]})


@pytest.mark.parametrize(
    ("name", "first_outputs"),  # As TensorFlow 2.14 gave them.
    [
        ("run-v1-cohorts", [0.7255052, 0.7358817]),
        ("run-v2-cohorts", [0.7677839, 0.8122602]),
        ("run-v2-table", [0.0235548, 0.1748479, 0.7277730]),
        ("run-v2-vertical", [1.1308206, 0.6467509, 0.2832407]),
    ],
)
def test_a_stored_model_predicts_what_it_did(name, first_outputs):
    rows, preprocessing = np.float32(SITES), FIXTURES / name / "preprocessing.json"
    if preprocessing.exists():
        rows = sa.data.Preprocessing.read(preprocessing).apply(WARDS)
    outputs = sa.load_model(FIXTURES / name)(rows)
    np.testing.assert_allclose(outputs[:, 0], first_outputs, rtol=1e-4)
