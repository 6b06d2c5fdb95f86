import io
import itertools
import math
import types

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import tff_secagg as sa
from tff_secagg.cli import main
from tff_secagg.experiments.histories import stacked
from tff_secagg.experiments.store.sweeps import FINISHED


def swept(grid, columns=lambda **_: {"score": [0, 1]}):
    """A table as `sweep` returns it, with two seeds and two rounds."""
    combinations = itertools.product(*grid.values(), [0, 1])
    labels = [dict(zip([*grid, "seed"], one, strict=True)) for one in combinations]
    runs = [pd.DataFrame({"round": [1, 2], **columns(**one)}) for one in labels]
    return stacked(labels, runs)


def points(axes):
    return [one.get_xydata().tolist() for one in axes.lines if one.get_marker() == "o"]


def joined(axes):
    return [one.get_xdata().tolist() for one in axes.lines if one.get_ls() == "-"]


def ticks(axes):
    return [label.get_text() for label in axes.get_xticklabels()]


def test_each_other_setting_has_a_line_of_last_values_with_the_seeds_range():
    def columns(bits, kind, seed):
        return {"score": [-1, bits + 2 * seed + 100 * (kind == "b")]}

    figure = sa.plot_runs(swept({"bits": [8, 4], "kind": "ab"}, columns), x="bits")
    (axes,) = figure.axes
    assert [text.get_text() for text in figure.legends[0].texts] == ["a", "b"]
    assert points(axes) == [[[4, 5], [8, 9]], [[4, 105], [8, 109]]]
    bars = [bar.tolist() for bar in axes.collections[0].get_segments()]
    assert bars == [[[4, 4], [4, 6]], [[8, 8], [8, 10]]]
    assert (axes.get_xlabel(), ticks(axes)) == ("bits", ["4", "8"])


def test_a_run_counts_with_its_last_number_and_without_one_not_at_all():
    scores = {(1, 0): [3, np.nan], (1, 1): [np.nan] * 2, (3, 0): [0, 4], (3, 1): [0, 6]}

    def columns(rate, seed):
        return {"score": scores.get((rate, seed), [np.nan] * 2)}

    shuffled = swept({"rate": [1, 2, 3]}, columns)[::-1]
    assert points(sa.plot_runs(shuffled, x="rate").axes[0]) == [[[1, 3], [3, 5]]]


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([0, 0.1, 0.3], "linear"),
        ([1e-4, 1e-2, 1], "log"),
        ([0, 1e-2, 1], "symlog"),
        ([-100, 1, 100], "linear"),
        ([0], "linear"),
    ],
)
def test_the_scale_suits_the_numbers_and_shows_them_all(values, scale):
    (axes,) = sa.plot_runs(swept({"rate": values}), x="rate").axes
    assert axes.get_xscale() == scale
    assert ticks(axes) == [f"{value:g}" for value in values]
    left, right = axes.get_xlim()
    assert left < values[0] <= values[-1] < right


@pytest.mark.parametrize(
    ("values", "names", "numbers"),
    [
        (["None", 20, 8], ["8", "20", "None"], 2),
        ([np.nan, 0.5], ["0.5", "None"], 1),
        ([math.inf, 8, 1], ["1", "8", "inf"], 2),
        (["z", r"$\bad$", "a\x1b"], ["z", r"$\bad$", r"a\x1b"], 0),
        ([True, False], ["True", "False"], 0),
    ],
)
def test_other_values_follow_the_numbers_and_are_not_joined(values, names, numbers):
    figure = sa.plot_runs(swept({"$x^$": values}), x="$x^$")
    figure.savefig(io.BytesIO(), format="svg")  # A formula would fail here.
    (axes,) = figure.axes
    assert ticks(axes) == names
    assert points(axes) == [[[place, 1] for place in range(len(values))]]
    assert joined(axes) == [list(range(numbers))]


def test_a_shared_name_means_the_history_and_the_suffix_the_setting():
    def columns(epsilon, seed):
        return {"epsilon": [epsilon / 2, epsilon - 0.25], "score": [0, 10 * epsilon]}

    table = swept({"epsilon": [1, 2]}, columns)
    (spent,) = sa.plot_runs(table, x="epsilon", y="score").axes
    assert joined(spent) == [[0.5, 0.75], [1, 1.75]]
    (setting,) = sa.plot_runs(table, x="epsilon_setting", y="score").axes
    assert points(setting) == [[[1, 10], [2, 20]]]


def test_the_suffix_works_for_any_setting_and_sweeps_may_be_compared():
    axes = Figure().add_subplot()
    sweeps = {"old": swept({"bits": [4]}), "new": swept({"bits": [8, 16]})}
    sa.plot_runs(sweeps, x="bits_setting", y="score", axes=axes)
    assert points(axes) == [[[4, 1]], [[8, 1], [16, 1]]]
    assert [text.get_text() for text in axes.get_legend().texts] == ["old", "new"]


def test_a_baseline_follows_the_setting_and_sites_get_no_panel():
    def columns(clients, seed):
        alone = {"test_alone_accuracy": 1 / clients}
        return {"test_accuracy": 0.9, "test_accuracy@a": 0.8, **alone}

    (axes,) = sa.plot_runs(swept({"clients": [2, 4]}, columns), x="clients").axes
    assert axes.lines[-1].get_xydata().tolist() == [[2, 0.5], [4, 0.25]]


def test_what_is_no_setting_is_named():
    table = swept({"bits": [4, 8]})
    with pytest.raises(sa.InputError, match=r"no column bit, .* are \['bits', 'seed'"):
        sa.plot_runs(table, x="bit")
    alone = pd.DataFrame({"round": [1], "score": [1]})
    with pytest.raises(sa.InputError, match="setting of 'sweep', but not of 'alone'"):
        sa.plot_runs({"sweep": table, "alone": alone}, x="bits")


@pytest.mark.slow
def test_a_sweep_s_folder_is_drawn_and_unfinished_runs_are_announced(tmp_path):
    def run(out, seed, step):
        counting = types.SimpleNamespace(
            initialize=int, next=lambda n, _: (n + 1, {"count": n * (step or 7)})
        )
        sa.run_experiment(counting, [0], 2, out=out, seed=seed, progress=False)

    sa.sweep(run, {"step": [None, 5, 1]}, seeds=2, out=tmp_path, progress=False)
    (axes,) = sa.plot_runs(tmp_path, x="step", y="count").axes
    assert (ticks(axes), points(axes)) == (
        ["1", "5", "None"],
        [[[0, 1], [1, 5], [2, 7]]],
    )
    assert main(["plot", str(tmp_path), "--x", "step"]) == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    next(tmp_path.rglob(FINISHED)).unlink()
    with pytest.warns(RuntimeWarning, match="1 of the runs .* not finished"):
        sa.plot_runs(tmp_path, x="step")
