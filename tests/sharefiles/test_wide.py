"""By default, share files keep a float32 model as it is."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest

from tff_secagg import InputError, sharefiles
from tff_secagg.sharefiles import wide

FIXTURES = Path(__file__).parent / "version_2"


def as_integers(numbers):
    return [(int(high) << 64) + int(low) % 2**64 for low, high in numbers]


def total(models, **options):
    report = sharefiles.split(models, "shares", servers=3, **options)
    for server, paths in report.shares.items():
        sharefiles.add(paths, f"{server}.sum")
    return sharefiles.combine(["A.sum", "B.sum", "C.sum"], models[0])


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_arithmetic_is_that_of_python_integers():
    edges = np.array([0, 1, -1, 2**63 - 1, -(2**63), 12345])
    one, other = np.random.default_rng(0).choice(edges, (2, 500, 2))
    pairs = list(zip(as_integers(one), as_integers(other), strict=True))
    for operation, sign in (wide.add, 1), (wide.subtract, -1):
        found = [n % 2**128 for n in as_integers(operation(one, other))]
        assert found == [(a + sign * b) % 2**128 for a, b in pairs]


def test_one_model_comes_back_bit_for_bit():
    random = np.random.default_rng(0)
    weights = random.choice([-1, 1], 1000) * 10 ** random.uniform(-12, 12, 1000)
    model = {"w": np.float32(weights), "variance": np.float32([50, 900, 0.0003])}
    result = total([model])
    assert all(result[name].tobytes() == model[name].tobytes() for name in model)


def test_a_sum_is_numpys():
    random = np.random.default_rng(0)
    scales = 10.0 ** np.arange(-9, 10)
    weights = np.float32(random.normal(size=(5, 19)) * scales)
    result = total([{"w": w, "steps": np.array(-(2**42))} for w in weights])
    np.testing.assert_allclose(result["w"], weights.sum(0, np.float64), rtol=2**-23)
    assert result["steps"] == -5 * 2**42


def test_only_a_given_clamp_clamps():
    assert total([{"w": [0.0003, 900.0]}], clamp=8)["w"].tolist() == pytest.approx(
        [0.0003, 8], rel=1e-12
    )


def test_a_given_scale_does_not_clamp():
    assert total([{"w": [0.5, 900.0]}], scale=1024)["w"].tolist() == [0.5, 900]


@pytest.mark.parametrize("text", [False, True])
def test_only_the_owner_can_read_shares_and_sums(text):
    usual = os.umask(0)
    try:
        report = sharefiles.split({"w": [1.0]}, "out", text=text)
        sharefiles.add(report.shares["A"], "out/A.sum")
    finally:
        os.umask(usual)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("out").iterdir()} == {
        0o600
    }


def test_stored_files_of_version_2_open():
    like = {"variance": np.zeros(3, np.float32), "steps": np.array(0)}
    result = sharefiles.combine(sorted(FIXTURES.iterdir()), like)
    assert result["variance"].tolist() == np.float32([50, -900, 0.0003]).tolist()
    assert result["steps"] == 7


def test_the_mean_of_only_integers_is_not_rounded():
    report = sharefiles.split([{"w": [1]}, {"w": [2]}], "shares")
    files = [*report.shares["A"], *report.shares["B"]]
    with pytest.raises(InputError, match="no whole number"):
        sharefiles.combine(files, {"w": [0]}, mean=True)
