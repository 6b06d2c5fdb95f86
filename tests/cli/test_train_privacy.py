from pathlib import Path

import numpy as np
import pytest

import tff_secagg as sa
from tff_secagg.cli import main

TABLE = Path(__file__).parent / "fixtures" / "sites.csv"


def train(out, flags):
    return main(["train", "--data", str(TABLE), "--out", str(out), *flags.split()])


def test_a_sampled_run_says_against_whom_and_scales_by_public_rows(tmp_path, capsys):
    flags = (
        "--noise-multiplier 1 --rounds 2 --sampling-rate 0.3 --partition iid --clip 1"
    )
    assert train(tmp_path, flags) == 0
    spent = sa.private_mean(1, 99).epsilon(2, 1e-5, sampling_rate=0.3)
    printed = capsys.readouterr().out
    assert f"ε = {spent:.4g}" in printed
    assert "neither the cohorts nor their sizes" in printed
    scaling = sa.load_model(tmp_path).layers[0]
    means = -np.array(scaling.offset) / scaling.scale
    private, public = sa.data.held_out_split(sa.data.load(TABLE))
    assert means == pytest.approx(public.x.mean(0), rel=1e-4)
    assert means != pytest.approx(private.x.mean(0), rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--privacy correlated --clip-quantile 0.5", "needs a fixed --clip"),
        ("--privacy correlated --zero 3", "cannot go with --zero"),
        ("--privacy distributed --sampling-rate 0.5", "goes with --privacy central"),
        ("--cohort 3 --sampling-rate 0.5", "--cohort cannot go"),
    ],
)
def test_refusals(tmp_path, capsys, flags, message):
    assert train(tmp_path, f"--epsilon 1 {flags}") != 0
    assert message in capsys.readouterr().err
