import shutil
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from tff_secagg import sharefiles

FIXTURES = Path(__file__).parent / "version_1"


def summed(models, folder="shares", mean=False, **options):
    report = sharefiles.split(models, folder, overwrite=True, **options)
    for server, paths in report.shares.items():
        sharefiles.add(paths, f"{server}.sum", overwrite=True)
    sums = [f"{server}.sum" for server in report.shares]
    return sharefiles.combine(sums, models[0], mean=mean), report


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.lists(st.tuples(*[st.floats(-300, 300)] * 3), min_size=1, max_size=4),
    st.sampled_from([(2**10, 8), (1, 100), (2**28, 4), (2**30, 256)]),
    st.integers(2, 4),
)
def test_sums_equal_exact_arithmetic(rows, encoding, servers):
    scale, clamp = encoding
    models = [{"w": np.array(row)} for row in rows]
    result, report = summed(models, servers=servers, scale=scale, clamp=clamp)
    encoded = [
        [round(Fraction(max(-clamp, min(v, clamp))) * scale) for v in r] for r in rows
    ]
    assert (result["w"] * scale).tolist() == [
        sum(c) for c in zip(*encoded, strict=True)
    ]
    assert report.clamped == sum(abs(v) > clamp for row in rows for v in row)


def test_a_mean_keeps_names_shapes_and_types_and_counters_are_exact(models, text):
    mean, report = summed(models, mean=True, text=text)
    for name, layer in models[0].items():
        assert (mean[name].shape, mean[name].dtype) == (layer.shape, layer.dtype)
        expected = np.mean([model[name] for model in models], axis=0)
        np.testing.assert_allclose(mean[name], expected, rtol=0, atol=2**-11)
    assert report.clamped == 0
    assert summed(models, text=text)[0]["bn.count"] == 300_003


def test_a_sum_that_outgrows_its_type_is_widened():
    model = {"half": np.float16([6e4]), "byte": np.uint8([200]), "flag": [True]}
    result, _ = summed([model, model], clamp=1e5)
    assert {k: v.item() for k, v in result.items()} == {
        "half": 12e4,
        "byte": 400,
        "flag": 2,
    }


def test_a_list_of_weights_comes_back_as_a_list():
    weights = [np.full(2, index / 4) for index in range(12)]
    result, _ = summed([weights, weights], mean=True)
    np.testing.assert_array_equal(result, weights)
    assert sharefiles.split(weights, "one").values == 24


def test_bfloat16_is_read_from_arrays_and_safetensors():
    model = {"w": np.array([1.5, -0.25], ml_dtypes.bfloat16)}
    safetensors.numpy.save_file(model, "model.safetensors")
    result, _ = summed(["model.safetensors", model])
    assert result["w"].tolist() == [3, -0.5]


def test_sites_split_separately(models, text):
    for client, model in enumerate(models):
        sharefiles.split(
            model, f"site{client}", run="week 1", client=client, clients=3, text=text
        )
    for server in "AB":
        assert sharefiles.add(Path().glob(f"site*/{server}_*"), server) == 3
    result = sharefiles.combine(["B", "A"], models[0])
    assert result["bn.count"] == 300_003


@pytest.mark.parametrize("weight", [0, 8])
def test_each_share_is_uniform_and_fresh_whatever_the_model(weight):
    model = {"w": np.full(20_000, float(weight))}
    report = sharefiles.split([model, model], "shares", servers=3)
    lanes = [
        np.frombuffer(path.read_bytes()[-80_032:-32], np.uint8)
        for paths in report.shares.values()
        for path in paths
    ]
    assert len({lane.tobytes() for lane in lanes}) == 6
    for lane in lanes:
        for byte in lane.reshape(-1, 4).T:
            assert scipy.stats.chisquare(np.bincount(byte, minlength=256))[1] > 1e-9


@pytest.mark.parametrize("suffix", ["share", "txt"])
def test_version_1_files_still_open(suffix):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
    like = {"w": np.zeros((2, 2), np.float32), "count": np.array(0)}
    sharefiles.add([f"A_C000.{suffix}", f"A_C001.{suffix}"], "A.sum")
    result = sharefiles.combine(["A.sum", f"sum_B.{suffix}"], like)
    assert result["w"].tolist() == [[1.5, -2], [0.25, 16]]
    assert result["count"] == 1234
