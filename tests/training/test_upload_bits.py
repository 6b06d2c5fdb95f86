"""What a parameter takes in `train`'s uploads."""

import functools
import json

import numpy as np
import pytest

import tff_secagg as sa
from tff_secagg.cli import main

pytestmark = pytest.mark.slow

PARAMETERS = 9610  # Of the built-in model, on the digits.
train = functools.partial(sa.train, quiet=True, rounds=3)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bits(result):
    return 8 * result.history.upload_bytes.max() / PARAMETERS


def weights(result):
    return np.concatenate(list(map(np.ravel, result.model.get_weights())))


def test_the_default_is_under_float32_and_gives_the_model_of_a_wide_sum():
    default, wide = train(), train(bits=42)
    assert weights(default).size == PARAMETERS
    assert bits(default) < 31 < 47 < bits(wide)
    np.testing.assert_allclose(weights(default), weights(wide), atol=1e-5)


def test_so_is_that_of_a_private_run():
    assert bits(train(epsilon=8, privacy_unit="client", clients=100, rounds=1)) < 31


def test_a_norm_far_above_the_updates_keeps_the_wide_sum():
    assert bits(train(clip=1000, rounds=1)) > 47


@pytest.mark.parametrize("privacy", [None, "central", "distributed"])
def test_wire_bits_are_kept_on_resuming(tmp_path, privacy):
    options = {"wire_bits": 2, "out": "run", "rounds": 1}
    if privacy:
        options |= {"privacy": privacy, "noise_multiplier": 0.1}
    train(**options)
    resumed = train(out="run", resume=True, rounds=2)
    assert bits(resumed) == pytest.approx(2, rel=0.1)
    assert (resumed.history.expected_error > 0).all()
    settings = json.loads((tmp_path / "run" / "run.json").read_text())["settings"]
    assert "wire_bits=2" in settings["run/aggregators"][0]


@pytest.mark.parametrize(
    "flags",
    ["--plain", "--bits 8", "--protocol threshold", "--verify", "--vertical 2"],
)
def test_what_cannot_go_with_wire_bits_is_named(capsys, flags):
    assert main(["train", "--wire-bits", "2", *flags.split()]) != 0
    assert "--wire-bits" in capsys.readouterr().err
