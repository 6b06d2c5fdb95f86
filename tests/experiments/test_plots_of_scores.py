import io
import itertools

import numpy as np
import pandas as pd
import pytest

import tff_secagg as sa
from tff_secagg.experiments.studies.style import GREY

BASELINES = {"pooled_accuracy": 0.9, "alone_accuracy": 0.7, "majority_share": 0.6}


def run(**scores):
    columns = {f"test_{name}": values for name, values in scores.items()}
    return pd.DataFrame({"round": [1, 2], **columns})


def at_sites(sites, **scores):
    """A run whose scores are the same overall and at each site."""
    by_site = {f"{name}@{site}": scores[name] for site in sites for name in scores}
    return run(**scores, **by_site)


def titles(figure):
    return [axes.get_title() or axes.get_title("left") for axes in figure.axes]


def key(axes):
    return [text.get_text() for text in axes.get_legend().texts]


def levels(axes):
    dashed = [line for line in axes.lines if line.get_ls() != "-"]
    return [(line.get_ydata()[0], line.get_color()) for line in dashed]


def marks(axes, marker):
    lines = [line for line in axes.lines if line.get_marker() == marker]
    return [line.get_xydata().tolist() for line in lines]


def test_scores_get_panels_and_baselines_get_labelled_lines():
    scores = {"loss": 1, "auc": 0.8, "balanced_accuracy": 0.7, "accuracy": [0.7, 0.8]}
    figure = sa.plot_runs(
        at_sites("ab", **scores, **BASELINES, pooled_auc=[None, 0.85])
    )
    assert titles(figure) == [
        *("Accuracy", "Balanced accuracy", "AUC", "Loss"),
        "Accuracy by site, last round",
    ]
    accuracy, balanced, auc, *_ = figure.axes
    names = ["all rows pooled", "each site alone", "majority's share"]
    assert key(accuracy) == ["held out", *names]
    assert levels(accuracy) == [(0.9, GREY), (0.7, GREY), (0.6, GREY)]
    assert (levels(balanced), levels(auc)) == ([], [(0.85, GREY)])
    bottom, top = accuracy.get_ylim()
    assert bottom < 0.6 and top > 0.9
    figure.draw_without_rendering()
    assert accuracy.get_legend().get_window_extent().y0 >= accuracy.bbox.y1 - 1


def test_regression_is_shown_by_mae():
    figure = sa.plot_runs(at_sites("a", mae=[3, 2], rmse=4, loss=16, alone_mae=2.5))
    assert titles(figure) == ["Loss", "MAE", "RMSE", "MAE by site, last round"]
    assert levels(figure.axes[1]) == [(2.5, GREY)]
    assert key(figure.axes[-1]) == ["federated", "each site alone"]


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ([0.5, 0.5], [(0.5, GREY)]),
        ([0.5, 0.25], [(0.5, "C0"), (0.25, "C1")]),
        ([None, 0.25], [(0.25, "C1")]),
        ([0.5] * 6, [(0.5, GREY)]),
        ([0.25, 0.75, 0.25, 0.75], [(0.5, GREY)]),
    ],
)
def test_groups_share_a_baseline_only_if_it_is_the_same_or_they_are_many(
    shares, expected
):
    runs = [run(accuracy=0.8, majority_share=share) for share in shares]
    (axes,) = sa.plot_runs(runs).axes
    assert levels(axes) == expected
    assert len(axes.patches) == (len(shares) == 4)  # The band of baselines that differ.


def test_each_site_has_its_last_score_beside_its_baselines():
    def seed(b):
        return run(
            **{"accuracy": 0.5, "accuracy@b": [0, b], "accuracy@a": [0.125, np.nan]},
            **{"alone_accuracy@a": 0.25, "pooled_accuracy@b": 1, "auc@a": np.nan},
            **{"majority_share@a": 0.375, "majority_share@b": 0.625},
        )

    axes = sa.plot_runs({"seeds": [seed(0.5), seed(1.0)]}).axes[-1]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["b", "a"]
    assert marks(axes, "o") == [[[0, 0.75], [1, 0.125]]]
    assert axes.collections[0].get_segments()[0].tolist() == [[0, 0.5], [0, 1]]
    assert (marks(axes, "^"), marks(axes, "s")) == ([[[1, 0.25]]], [[[0, 1]]])
    assert marks(axes, "_") == [[[0, 0.625], [1, 0.375]]]


def test_runs_with_other_sites_or_none_stand_side_by_side():
    runs = [at_sites("ab", accuracy=0.5), at_sites("bc", accuracy=1), run(accuracy=0)]
    first, second = map(np.array, marks(sa.plot_runs(runs).axes[-1], "o"))
    assert first.round().tolist() == [[0, 0], [1, 0]]
    assert second.round().tolist() == [[1, 1], [2, 1]]
    assert first[1, 0] < second[0, 0]


def test_odd_names_stay_text_through_a_folder(tmp_path):
    sites = [r"$\bad$", "_x", "a@b/c", "1,5", "esc\x1b", "two\nlines"]
    at_sites(sites, accuracy=0.5).to_csv(tmp_path / "metrics.csv", index=False)
    figure = sa.plot_runs(tmp_path)
    figure.savefig(io.BytesIO(), format="svg")  # A formula would fail here.
    names = [label.get_text() for label in figure.axes[-1].get_xticklabels()]
    assert names == [*sites[:4], r"esc\x1b", r"two\nlines"]


@pytest.mark.parametrize("count", [1, 4, 12, 100])
@pytest.mark.parametrize(
    "name", ["{}", "Hospital number {}", "x" * 90 + "{}" + "y" * 90]
)
def test_names_neither_touch_nor_leave_the_figure_nor_read_alike(name, count):
    sites = [name.format(number) for number in range(count)]
    figure = sa.plot_runs(at_sites(sites, accuracy=0.8, **BASELINES))
    figure.draw_without_rendering()
    labels = figure.axes[-1].get_xticklabels()
    assert len({label.get_text() for label in labels}) == count
    boxes = [label.get_window_extent() for label in labels]
    assert all(left.x1 <= right.x0 for left, right in itertools.pairwise(boxes))
    assert all(
        figure.bbox.contains(*corner) for box in boxes for corner in box.corners()
    )
    assert figure.axes[-1].bbox.height > 2 * figure.dpi


def test_a_user_s_own_metrics_keep_their_panels():
    figure = sa.plot_runs(run(**{"recall": 1, "recall@5": 1, "pooled_output": 1}))
    assert titles(figure) == ["Recall", "Recall@5", "Pooled output"]


def test_a_column_that_is_asked_for_is_drawn_alone():
    history = at_sites("a", accuracy=[0.5, 0.75], **BASELINES)
    for column in "test_accuracy", "test_accuracy@a":
        (axes,) = sa.plot_runs(history, y=column).axes
        assert [line.get_ydata().tolist() for line in axes.lines] == [[0.5, 0.75]]


def test_an_error_does_not_list_every_site():
    history = at_sites(range(100), accuracy=1, auc=1)
    with pytest.raises(sa.InputError, match=r"'test_auc', .* and 163 more\.$"):
        sa.plot_runs(history, y="typo")
