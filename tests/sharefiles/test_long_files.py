"""Working in blocks, and reading bare integers at once, change no result."""

from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from tff_secagg import InputError, sharefiles
from tff_secagg.sharefiles import encoding, text_format, wide

LONG = 2 * encoding._BLOCK + 5


@pytest.mark.parametrize("options", [{}, {"scale": 1024}, {"text": True}], ids=str)
def test_a_sum_over_several_blocks_is_numpys(options):
    weights = np.random.default_rng(0).integers(-9000, 9000, (3, LONG)) / 1024
    models = [{"a": [1.0], "w": w, "z": np.arange(LONG)} for w in weights]
    report = sharefiles.split(models, "shares", clamp=8, **options)
    assert report.clamped == np.count_nonzero(np.abs(weights) > 8)
    for server, paths in report.shares.items():
        sharefiles.add(paths, f"{server}.sum")
    total = sharefiles.combine(["A.sum", "B.sum"], models[0])
    np.testing.assert_array_equal(total["w"], weights.clip(-8, 8).sum(axis=0))
    np.testing.assert_array_equal(total["z"], 3 * np.arange(LONG))


@pytest.mark.parametrize(("bad", "problem"), [(np.nan, "NaN"), (1e13, "beyond")])
def test_bad_weights_are_counted_in_every_block(bad, problem):
    weights = np.zeros(LONG)
    weights[[0, LONG // 2, -1]] = bad
    with pytest.raises(InputError, match=rf"{problem}.*\(3 of {LONG:,}\)"):
        sharefiles.split({"w": weights}, "shares")


def test_no_temporary_array_is_longer_than_a_block(monkeypatch):
    lengths = []
    for name in "add", "subtract", "from_floats", "to_floats":

        def spy(*arrays, function=getattr(wide, name)):  # noqa: B008
            lengths.append(len(arrays[0]))
            return function(*arrays)

        monkeypatch.setattr(wide, name, spy)
    model = {"w": np.ones(LONG)}
    shares = sharefiles.split(model, "shares").shares
    sharefiles.combine(shares["A"] + shares["B"], model)
    assert max(lengths) == encoding._BLOCK


def outcome(parse, *arguments):
    try:
        return parse(Path("share.txt"), *arguments).tolist()
    except InputError as error:
        return str(error)


LINES = st.integers(-(2**64), 2**64).map(str) | st.text("-+019.e #_٣", max_size=4)


@hypothesis.given(st.lists(LINES, max_size=4), st.sampled_from(["", "\n"]))
@hypothesis.example([str(2**63)], "\n")
@hypothesis.example(["1-2"], "\n")
@hypothesis.example(["1 2"], "\n")
@hypothesis.example(["# only a header"], "\n")
@hypothesis.example(["-0", "007"], "\n")
def test_text_is_read_as_it_is_line_by_line(lines, end):
    text = "\n".join(lines) + end
    expected = outcome(text_format._parse_lines, text.split("\n"))
    assert outcome(text_format._parse, text) == expected


def test_our_own_text_files_are_not_read_line_by_line(monkeypatch):
    monkeypatch.delattr(text_format, "_parse_lines")
    model = {"w": [0.5, -1.0]}
    for server, paths in sharefiles.split(model, "shares", text=True).shares.items():
        sharefiles.add(paths, f"{server}.sum")
    assert sharefiles.combine(["A.sum", "B.sum"], model)["w"].tolist() == model["w"]
