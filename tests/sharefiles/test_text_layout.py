from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from tff_secagg import sharefiles
from tff_secagg.errors import InputError

LIKE = {"b": np.zeros(1), "a": np.zeros(2)}


def foreign_files(spell="{}".format, encoding="utf-8"):
    """Two clients as other tools write them. Their sum is 1, -2, 0.5."""
    for name, values in {
        "A_C000": [1234, -8000, 12],
        "B_C000": [-210, 6976, 500],
        "A_C001": [7000, 0, -1],
        "B_C001": [-7000, -1024, 1],
    }.items():
        lines = "".join(f"{spell(value)}\n" for value in values)
        Path(f"{name}.txt").write_bytes(lines.encode(encoding))
    return sorted(Path().glob("*.txt"))


@pytest.mark.parametrize(
    ("order", "expected"),
    [(None, [0, 2, 2, -2, 8192, -8192]), (["b", "a"], [8192, -8192, 0, 2, 2, -2])],
)
def test_other_tools_can_add_the_two_files(order, expected):
    model = {"b": np.array([9.0, -1e9]), "a": np.array([0.5, 1.5, 2.5, -2.5]) / 1024}
    report = sharefiles.split(
        model, ".", text=True, order=order, global_model=model, clamp=8
    )
    assert (np.loadtxt("A_C000.txt") + np.loadtxt("B_C000.txt")).tolist() == expected
    assert Path("global.txt").read_text() == "".join(f"{v}\n" for v in expected)
    assert report.clamped == 4


@pytest.mark.parametrize("weight", [-8.0, 8.0])
def test_text_shares_spread_evenly_over_their_range(weight):
    sharefiles.split({"w": np.full(5000, weight)}, ".", text=True)
    for server in "AB":
        share = np.loadtxt(f"{server}_C000.txt") / 2**40
        assert np.abs(share).max() <= 1
        assert scipy.stats.kstest(share, scipy.stats.uniform(-1, 2).cdf)[1] > 1e-9


@pytest.mark.parametrize(
    ("spell", "encoding"),
    [
        ("{}".format, "utf-8"),
        ("{:.3e}".format, "utf-8"),
        ("{:.18e}".format, "utf-8-sig"),
        (" {:+.1f}\r".format, "utf-16"),
    ],
)
def test_files_from_other_tools_are_read(spell, encoding):
    files = foreign_files(spell, encoding)
    sharefiles.add(files[:2], "A.sum")
    sharefiles.add(files[2:], "B.sum")
    assert np.loadtxt("A.sum").tolist() == [8234, -8000, 11]
    for sums in ["A.sum", "B.sum"], files:
        mean = sharefiles.combine(sums, LIKE, mean=True)
        assert (mean["a"].tolist(), mean["b"].tolist()) == ([0.5, -1], [0.25])


def test_sums_from_other_tools_need_to_be_told_what_they_do_not_say():
    np.savetxt("one.txt", [100, 200, 300])
    np.savetxt("two.txt", [-96, -192, -288])
    sums = ["one.txt", "two.txt"]
    with pytest.raises(InputError, match="Give `clients=`"):
        sharefiles.combine(sums, LIKE, mean=True)
    with pytest.raises(InputError, match="Repeated share"):
        sharefiles.combine(["one.txt", "one.txt"], LIKE)
    mean = sharefiles.combine(sums, LIKE, mean=True, clients=2, scale=2, order="ba")
    assert (mean["b"].tolist(), mean["a"].tolist()) == ([1], [2, 3])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1\n2.5\n3\n", "A_C001.txt .* line 2 is not one whole number"),
        ("1\n\nnan\n3\n", "line 3"),
        ("1\n2 3\n", "line 2"),
        ("1\n2\n1e99\n", "line 3"),
        ("1\n2\n", "3 and 2 values: one is truncated"),
        ("", "empty or truncated"),
        ("1.0995e+12\n2\n3\n", "only 5 digits"),
        ("1099511627000\n2\n3\n", "do not cancel in layer 'a'"),
    ],
)
def test_bad_files_from_other_tools_are_refused(content, message):
    files = foreign_files()
    Path("A_C001.txt").write_text(content)
    with pytest.raises(InputError, match=message):
        sharefiles.combine(files, LIKE)


def test_file_names_show_missing_clients_and_mixed_servers():
    a0, a1, b0, b1 = foreign_files()
    for shares, options, message in [
        ([a1], {}, "Missing client 0"),
        ([a0, a1], {"clients": 3}, "Missing client 2"),
        ([a0, a1], {"clients": 1}, "of 2 clients, not 1"),
        ([a0, b1], {}, "different servers"),
        ([a0, a0], {}, "Repeated client 0"),
    ]:
        with pytest.raises(InputError, match=message):
            sharefiles.add(shares, "sum", **options)
    with pytest.raises(InputError, match="Missing client 1 from one of"):
        sharefiles.combine([a0, a1, b0], LIKE)
    with pytest.raises(InputError, match=r"holds 3 values and .* holds 4"):
        sharefiles.combine([a0, b0], {"w": np.zeros(4)})
