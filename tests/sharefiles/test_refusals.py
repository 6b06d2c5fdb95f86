from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tff_secagg import sharefiles
from tff_secagg.errors import InputError


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refused(message, step, *args, **options):
    """Assert that a step names the cause, and leaves every file as it was."""
    before = everything()
    with pytest.raises(InputError, match=message):
        step(*args, **options)
    assert everything() == before


@pytest.fixture
def split(models, text):
    def split(folder, models=models, **options):
        options = {"run": "week 1", "text": text} | options
        return sharefiles.split(models, folder, **options).shares.values()

    return split


def test_add_refuses_shares_that_do_not_belong_together(models, split, text):
    a, b = split("shares")
    turned = [model | {"fc.weight": model["fc.weight"].T} for model in models]
    for odd, message in [
        (b[2], "different servers, A and B"),
        (a[1], "Repeated client 1"),
        (next(iter(split("1", run="week 2")))[2], "runs: 'week 1' and 'week 2'"),
        (next(iter(split("2", scale=512)))[2], "different scales"),
        (next(iter(split("3", turned)))[2], r"different layout: 'fc.weight'.*\(3, 4\)"),
        (next(iter(split("4", models * 2)))[2], "numbers of clients: 3 and 6"),
        (next(iter(split("5", text=not text)))[2], "only one of them is text"),
    ]:
        refused(message, sharefiles.add, [*a[:2], odd], "sum")
    refused("Missing client 2 of 3", sharefiles.add, a[:2], "sum")
    refused("No share files", sharefiles.add, [], "sum")


def test_combine_refuses_sums_that_do_not_belong_together(models, split):
    like = models[0]
    for folder in "first", "again":
        for server, paths in zip("AB", split(folder), strict=True):
            sharefiles.add(paths, f"{folder}.{server}")
    sums = ["first.A", "first.B"]
    for files, model, message in [
        (["first.A"], like, "Missing the sum of server B"),
        (["first.A", "first.A"], like, "Repeated client 0 for server A"),
        (["first.A", "again.B"], like, "different runs of split for clients 0, 1, 2"),
        (sums, like | {"extra": np.zeros(1)}, "different layout: layer 'extra'"),
        (sums, {"fc.bias": like["fc.bias"]}, "different layout: no layer 'bn.count'"),
        (sums, like | {"fc.bias": np.zeros((2, 2))}, "different layout: 'fc.bias'"),
    ]:
        refused(message, sharefiles.combine, files, model, "result.npz")
    refused(r"scale (1024|2\^64), not 2", sharefiles.combine, sums, like, scale=2)
    refused(".npz or .safetensors", sharefiles.combine, sums, like, "result.pt")


def test_no_truncated_or_altered_sum_is_accepted(models, split):
    a, b = split("shares")
    sharefiles.add(a, "sum")
    content = Path("sum").read_bytes()
    for length in range(0, len(content) - 1, 7):
        Path("sum").write_bytes(content[:length])
        refused("sum .*truncated", sharefiles.combine, ["sum", *b], models[0])
    for position in range(20, len(content) - 1, 7):
        altered = bytearray(content)
        altered[position] ^= 1
        Path("sum").write_bytes(altered)
        refused("sum", sharefiles.combine, ["sum", *b], models[0])


def test_a_truncated_share_is_named(split):
    a, _ = split("shares")
    a[1].write_bytes(a[1].read_bytes()[:-3])
    refused("A_C001.* is truncated", sharefiles.add, a, "sum")


def test_a_newer_format_is_named(split):
    sharefiles.add(next(iter(split("shares"))), "sum")
    content = Path("sum").read_bytes().replace(b"SHARE\2", b"SHARE\3")
    Path("sum").write_bytes(content.replace(b'"format": 1', b'"format": 3'))
    refused("version 3 .*Upgrade", sharefiles.add, ["sum"], "again")


def test_nothing_is_overwritten_unasked(models, split):
    a, b = split("shares")
    sharefiles.add(a, "sum")
    sharefiles.combine(a + b, models[0], "result.npz")
    refused("already exists", sharefiles.add, b, "sum")
    refused("already exists", sharefiles.combine, a + b, models[0], "result.npz")
    a[0].unlink()
    refused("already exists", split, "shares")
    old = b[0].read_bytes()
    split("shares", overwrite=True)
    assert b[0].read_bytes() != old


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"fc.bias": np.array([0, np.nan, 0, 0])}, {}, "Model 2: .*'fc.bias' .*NaN"),
        ({"fc.bias": np.full(4, np.inf)}, {}, "NaN or infinite"),
        ({"fc.bias": np.zeros(5)}, {}, "Model 2 has a different layout: 'fc.bias'"),
        ({"fc.bias": np.zeros(4, complex)}, {}, "not real numbers"),
        ({"z": np.zeros(1)}, {}, "different layout: 'z'"),
        (
            {"bn.count": np.array(2**29)},
            {"scale": 1024},
            "integers beyond ±268,435,456",
        ),
        ({"bn.count": np.array(2**43)}, {}, "integers beyond"),
        ({"fc.bias": np.full(4, 1e13)}, {}, "'fc.bias' holds values beyond.*clamp"),
        ({"fc.bias": np.full(4, 9.0)}, {"text": True}, "beyond ±8.*clamp"),
        ({"fc.bias": np.full(4, 3e-4)}, {"text": True}, "round to zero.*scale"),
        ({}, {"order": ["fc.bias"]}, "'bn.count' is not expected"),
        ({}, {"order": ["file", "file"]}, "'file' 2 times"),
        ({}, {"servers": 1}, "servers must be .* from 2 to 26"),
        ({}, {"scale": float("nan")}, "scale"),
        ({}, {"scale": 2.5}, "'bn.count' holds integers"),
        ({}, {"clamp": -1}, "clamp"),
        ({}, {"client": 0, "clients": 3, "run": None}, "common `run=`"),
        ({}, {"client": 3, "clients": 5}, "no client 5"),
        ({}, {"text": True, "servers": 3}, "for 2 servers"),
        ({}, {"text": True, "client": 0, "clients": 4097}, "at most 4,096"),
        ({}, {"text": True, "scale": 2**30}, "hide little"),
        ({}, {"text": False, "global_model": {"w": [1]}}, "Add `text=True`"),
    ],
)
def test_a_refused_split_writes_nothing(models, split, change, options, message):
    refused(message, split, "shares", [*models[:2], models[2] | change], **options)


@pytest.mark.parametrize("name", ["model.npz", "model.safetensors", "model.pt"])
def test_a_file_that_is_no_model_is_named(name):
    Path(name).write_bytes(b"not a model")
    refused(name, sharefiles.split, name, "shares")


def test_a_safetensors_type_that_numpy_lacks_is_named():
    header = b'{"w": {"dtype": "F8_E4M3", "shape": [2], "data_offsets": [0, 2]}}'
    content = len(header).to_bytes(8, "little") + header + bytes(2)
    Path("model.safetensors").write_bytes(content)
    refused("'w' has the type F8_E4M3", sharefiles.split, "model.safetensors", "shares")


@pytest.mark.parametrize(
    ("names", "unfit", "cause", "fit"),
    [
        (["__metadata__"], "safetensors", "'__metadata__': safetensors keeps", "npz"),
        (["a\0b"], "npz", "null character", "safetensors"),
        (["é" * 2**15], "npz", "too long", "safetensors"),
        (["a", "a.npy"], "npz", "in place of the layer 'a.npy'", "safetensors"),
    ],
    ids=["metadata", "null", "long", "suffix"],
)
def test_a_name_that_one_format_cannot_hold_fits_the_other(names, unfit, cause, fit):
    model = {name: np.full(2, index + 1.0) for index, name in enumerate(names)}
    first, second = sharefiles.split([model, model], "shares").shares.values()
    refused(cause, sharefiles.combine, first + second, model, f"sum.{unfit}")
    sharefiles.combine(first + second, model, f"sum.{fit}")
    load = np.load if fit == "npz" else safetensors.numpy.load_file
    written = {name: layer.tolist() for name, layer in load(f"sum.{fit}").items()}
    assert written == {name: (2 * layer).tolist() for name, layer in model.items()}


@pytest.mark.parametrize("out", ["sum.npz", "sum.safetensors"])
def test_a_name_that_is_not_unicode_is_not_written(out):
    model = {"\ud800": np.ones(2)}
    first, second = sharefiles.split([model, model], "shares").shares.values()
    refused("not valid Unicode", sharefiles.combine, first + second, model, out)


def test_layers_whose_names_read_alike_are_not_merged():
    model = {0: np.ones(2), 1: np.ones(2), "1": np.zeros(2)}
    refused("several layers called '1'", sharefiles.split, model, "shares")
