import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import tff_secagg as sa


def history(**columns):
    rounds = len(next(iter(columns.values())))
    return pd.DataFrame({"round": range(1, rounds + 1), **columns})


def drawn(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


def test_a_group_is_averaged_at_each_moment_that_all_its_runs_cover():
    fast = history(simulated_seconds=[1, 1, 1, 1], score=[10, 20, np.nan, 40])
    slow = history(simulated_seconds=[1.5, 2, 9], score=[0, 2, 100])
    figure = sa.plot_runs({"both": [fast, slow]}, x="simulated_seconds", y="score")
    (axes,) = figure.axes
    assert drawn(axes) == [[[1.5, 5], [2, 10], [3.5, 11], [4, 21]]]
    corners = {tuple(point) for point in axes.collections[0].get_paths()[0].vertices}
    lows, highs = [0, 0, 2, 2], [10, 20, 20, 40]
    assert corners == set(zip([1.5, 2, 3.5, 4] * 2, lows + highs, strict=True))


@pytest.mark.parametrize(("x", "xs"), [("epsilon", [2, 3]), ("upload_bytes", [2, 5])])
def test_bytes_are_added_up_and_epsilon_is_not(x, xs):
    axes = Figure().add_subplot()
    run = history(**{x: [2, 3]}, score=[7, 8])
    assert sa.plot_runs(run, x=x, y="score", axes=axes) is axes.figure
    assert drawn(axes) == [[[xs[0], 7], [xs[1], 8]]]


@pytest.mark.parametrize(
    ("columns", "titles"),
    [
        (["loss", "accuracy"], ["Accuracy", "Loss"]),
        (["test_mae", "train_loss", "train_num_examples", "other"], ["Loss", "MAE"]),
        (["mine", "contributors"], ["mine"]),
    ],
)
def test_metrics_of_any_name_are_drawn(columns, titles):
    run = history(**{name: [3, 4] for name in columns}, upload_bytes=[1, 1])
    *metrics, last = sa.plot_runs(run).axes
    assert [axes.get_title() for axes in metrics] == titles
    assert all(drawn(axes) == [[[1, 3], [2, 4]]] for axes in metrics)
    assert last.get_title() == "Bytes per client"


def test_a_sweep_s_table_is_grouped_by_the_settings_that_vary():
    rows = [("x", b, seed, 1, b + seed) for b in (4, 8) for seed in (0, 2)]
    table = pd.DataFrame(rows, columns=["same", "bits", "seed", "round", "score"])
    figure = sa.plot_runs(table)
    assert [text.get_text() for text in figure.legends[0].texts] == ["bits=4", "bits=8"]
    assert [drawn(axes) for axes in figure.axes] == [[[[1, 5]], [[1, 9]]]]
    with pytest.raises(sa.InputError, match="must come before round"):
        sa.plot_runs(table[["round", "seed", "score"]])


def test_a_list_of_folders_loads_as_one_table(tmp_path):
    for name, score in ("007", 1), ("7", 2):
        (tmp_path / name).mkdir()
        history(score=[score]).to_csv(tmp_path / name / "metrics.csv", index=False)
    table = sa.load_history([tmp_path / "007", str(tmp_path / "7")])
    assert table.values.tolist() == [["007", 1, 1], ["7", 1, 2]]
    assert list(table) == ["run", "round", "score"]
    with pytest.raises(sa.InputError, match="a list of folders"):
        sa.load_history([3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": "typo"}, "No run has numbers in 'typo'"),
        ({"x": "simulated_seconds"}, "no column simulated_seconds"),
        ({"x": "score"}, "never fall"),
        ({"x": "total_bytes"}, "every round from the first"),
        ({"axes": Figure().add_subplot()}, "one column as y"),
    ],
)
def test_what_cannot_be_drawn_is_named(options, message):
    run = history(score=[3, 2, 1], total_bytes=[1, 1, 1])[1:]
    with pytest.raises(sa.InputError, match=message):
        sa.plot_runs(run, **options)
