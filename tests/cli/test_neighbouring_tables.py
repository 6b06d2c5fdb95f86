"""From end to end: what a private `train` publishes depends on a protected row only
through the noise.

Two runs on neighbouring tables must agree in every published byte, apart from the
model's weights and what is computed from them. And the tables must reach the mechanism
as neighbours: with one client's data changed.
"""

import io
import json
import shutil
import stat
import zipfile

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tff_secagg as sa
from tff_secagg.cli import main
from tff_secagg.data.client_data import Partition

pytestmark = pytest.mark.slow

NOISED_COLUMNS = (
    r"^test_(accuracy|balanced_accuracy|auc|loss)|^clipping_norm|^noise_std"
    r"|^expected_error|^wrapped"  # Of a ring, from its noisy sum.
)
NOISED_LINES = "Held-out accuracy", "Balanced accuracy", "AUC", "volunteer-"
VICTIM = 20  # Protected under each declaration below, before and after its change.


def patients(rows, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "patient": [f"patient-{row // 10:02}" for row in range(rows)],
            "salary": rng.integers(30_000, 50_000, rows).astype(float),
            "drug": rng.choice(["a", "b"], rows),
            "outcome": rng.choice(["well", "ill"], rows),
        }
    )


def with_an_outlier(table):
    table = table.copy()
    table.loc[VICTIM, ["salary", "drug"]] = 123_456, "antiretroviral"
    table.loc[VICTIM + 1, "salary"] = np.nan
    table.loc[VICTIM + 2, "outcome"] = "rare-disease"
    return pd.concat([table, table.loc[[VICTIM] * 50]])


def without_a_row(table):
    return table.drop(VICTIM)


def with_another_label(table):
    table = table.copy()
    table.loc[VICTIM, "outcome"] = {"well": "ill", "ill": "well"}[table.outcome[VICTIM]]
    return table


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    public = patients(60, seed=1).replace("^patient", "volunteer", regex=True)
    public.to_csv("public.csv", index=False)
    partitions, make = [], Partition.__init__

    def recording(self, arrays, rows):
        make(self, arrays, rows)
        partitions.append(self)

    monkeypatch.setattr(Partition, "__init__", recording)

    def train(table, flags):
        folder = tmp_path / f"home-{len(partitions)}"
        folder.mkdir()
        table.to_csv(folder / "table.csv", index=False)
        tf.keras.backend.clear_session()  # Layers are numbered through a process.
        usual = f"train --data {folder}/table.csv --label outcome --epsilon 8 --out run"
        assert main([*usual.split(), "--rounds", "3", "--quiet", *flags.split()]) == 0
        run = shutil.move("run", folder / "run")
        clients = partitions[-1]
        held = [clients.arrays(name) for name in clients.client_ids]
        inputs = [(rows["x"].tobytes(), rows["y"].tobytes()) for rows in held]
        return run, published(run, capsys.readouterr().out), inputs

    return train


def published(run, printed):
    """Return all that is outside secret/, less what is noised."""
    files = {
        path.relative_to(run).as_posix(): path.read_bytes()
        for path in run.rglob("*")
        if path.is_file() and not path.is_relative_to(run / "secret")
    }
    history = pd.read_csv(io.BytesIO(files["metrics.csv"]), dtype=str)
    noised = history.filter(regex=NOISED_COLUMNS).columns
    files["metrics.csv"] = history.drop(columns=noised).to_csv()
    with zipfile.ZipFile(io.BytesIO(files["model.keras"])) as model:
        dates = [(member.filename, member.date_time) for member in model.infolist()]
        texts = model.read("config.json"), model.read("metadata.json")
        files["model.keras"] = dates, texts
    lines = [line for line in printed.splitlines() if not line.startswith(NOISED_LINES)]
    return files | {"printed": lines}


BY_CLIENT = "--privacy-unit client --client patient --public-share 0.3"
BY_ROW = "--ignore patient --public-share 0.3"


@pytest.mark.parametrize(
    ("flags", "neighbour"),
    [
        (f"{BY_CLIENT} --tensorboard", with_an_outlier),
        (f"{BY_CLIENT} --sampling-rate 0.5 --dropout 0.2", with_an_outlier),
        ("--client patient --public public.csv --privacy distributed", with_an_outlier),
        (f"{BY_CLIENT} --privacy correlated --cohort 4", with_an_outlier),
        (BY_ROW, with_another_label),
        (f"{BY_ROW} --privacy-unit client", with_another_label),
        (f"{BY_ROW} --partition dirichlet", without_a_row),
        ("--ignore patient --public public.csv --partition shards", without_a_row),
    ],
)
def test_only_what_is_noised_differs(train, flags, neighbour):
    if "--tensorboard" in flags:
        pytest.importorskip("tensorboard", reason="It needs the extra tensorboard.")
    table = patients(200, seed=0)
    run, first, inputs = train(table, flags)
    _, second, other_inputs = train(neighbour(table), flags)

    assert first == second
    assert sum(a != b for a, b in zip(inputs, other_inputs, strict=True)) == 1
    assert "patient-" not in repr(first)
    assert stat.S_IMODE((run / "secret").stat().st_mode) == 0o700
    for path in (run / "secret").rglob("*.*"):
        if path.parent.name != "tensorboard":
            assert stat.S_IMODE(path.stat().st_mode) == 0o600
    for path in run.rglob("*.npz"):
        buffers = [a for a in np.load(path).values() if a.dtype == np.float64]
        assert all(np.isnan(buffer).all() for buffer in buffers if buffer.ndim)
    stored = json.loads(first["privacy.json"])["statement"]
    assert stored["epsilon"] == sa.load_history(run).epsilon.iloc[-1] <= 8
    if "public.csv" in flags:  # The scores are computed from the model and those rows.
        preprocessing = sa.data.Preprocessing.read(run / "preprocessing.json")
        outputs = sa.load_model(run)(preprocessing.apply("public.csv")).numpy()
        labels = pd.read_csv("public.csv").outcome.map(preprocessing.classes.index)
        loss = -np.log(outputs[np.arange(len(labels)), labels]).mean()
        assert sa.load_history(run).test_loss.iloc[-1] == pytest.approx(loss, rel=1e-4)
