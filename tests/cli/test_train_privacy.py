from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tff_secagg as sa
from tff_secagg.cli import main

pytestmark = pytest.mark.slow

TABLE = Path(__file__).parent / "fixtures" / "sites.csv"


def train(out, flags):
    return main(["train", "--data", str(TABLE), "--out", str(out), *flags.split()])


DEALT = "--privacy-unit client --partition iid --public-share 0.3 --seed 5"


def test_a_sampled_run_says_against_whom_and_scales_by_public_rows(tmp_path, capsys):
    flags = (
        "--noise-multiplier 1 --rounds 2 --sampling-rate 0.3 --partition iid --clip 1"
    )
    public = pd.read_csv(TABLE)[:30]
    public.to_csv(tmp_path / "public.csv", index=False)
    assert train(tmp_path, f"{flags} --public {tmp_path}/public.csv") == 0
    spent = sa.private_mean(1, 99).epsilon(2, 1e-5, sampling_rate=0.3)
    printed = " ".join(capsys.readouterr().out.split())
    assert f"ε = {spent:.4g}" in printed
    assert "the cohorts and their sizes are secret" in printed
    scaling = sa.load_model(tmp_path).layers[0]
    means = -np.array(scaling.offset) / scaling.scale
    assert means == pytest.approx(sa.data.load(public).x.mean(0), rel=1e-4)
    assert means != pytest.approx(sa.data.load(TABLE).x.mean(0), rel=1e-4)


def test_the_noise_is_forecast_as_it_turns_out(tmp_path, capsys):
    flags = f"--epsilon 8 --rounds 2 --clients 4 {DEALT}"
    assert train(tmp_path, flags) == 0
    printed = capsys.readouterr().out
    first = sa.load_history(tmp_path).iloc[0]
    size = sa.load_model(tmp_path).count_params()
    ratio = first.noise_stddev * size**0.5 / first.clipping_norm
    assert f"noise is at least {ratio:.3g} times" in printed
    assert "It swamps the updates" in printed and "more clients a round" in printed


def test_distributed_noise_is_sized_for_the_attackers(tmp_path):
    flags = f"--epsilon 8 --rounds 1 --privacy distributed {DEALT}"
    assert train(tmp_path, f"{flags} --attackers 0.1 --attack-scale -1") == 0
    assert "corrupt_clients=2" in (tmp_path / "run.json").read_text()


def test_clients_that_are_dealt_no_row_take_part(tmp_path):
    flags = f"--epsilon 8 --rounds 1 --clients 200 {DEALT}"
    assert train(tmp_path, flags) == 0
    assert sa.load_history(tmp_path).contributors[0] == 200


def test_the_digits_need_no_declaration(tmp_path, capsys):
    assert main(["train", "--epsilon=8", "--rounds=1", f"--out={tmp_path}"]) == 0
    assert "the held-out digits" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--privacy correlated --clip-quantile 0.5", "needs a fixed --clip"),
        ("--privacy correlated --zero 3", "cannot go with --zero"),
        ("--privacy distributed --sampling-rate 0.5", "goes with --privacy central"),
        ("", "with --public, or declare a share of this data public"),
        (f"--public {TABLE}", "names the data itself, so nothing of"),
        ("--public nowhere.csv", "nowhere.csv does not exist"),
        ("--public a.csv --public-share 0.2", "--public cannot go with"),
        ("--public-share 0.0001", "would make 0 of the 100 rows public"),
        ("--public-share 1e-4 --privacy-unit client", "0 of the 5 clients public"),
        ("--cohort 3 --sampling-rate 0.5", "--cohort cannot go"),
    ],
)
def test_refusals(tmp_path, capsys, flags, message):
    assert train(tmp_path, f"--epsilon 1 {flags}") != 0
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
