import functools
import shutil
import types
from pathlib import Path

import pandas as pd
import pytest
from distributed import Client, LocalCluster

import tff_secagg as sa
from tff_secagg.cli import main

FIXTURES = Path(__file__).parent / "fixtures"


def count(out, seed, step=1, stop=None, log=None, **ignored):
    """Adds up `step` times the one client that the seed draws in each round."""

    def next_round(total, drawn):
        if stop:
            stop(total)
        if log is not None:
            log.append((step, seed))
        return total + step * drawn[0], {"total": total + step * drawn[0]}

    process = types.SimpleNamespace(initialize=int, next=next_round)
    options = {"cohort_size": 1, "seed": seed, "out": out, "progress": False}
    return sa.run_experiment(process, range(1, 1000), 3, **options)


def timeless(table):
    return table.drop(columns="time_seconds")


def test_the_table_holds_each_run_under_its_labels(tmp_path):
    grid = {"step": {"one": 1, "ten": 10}, "protocol": [sa.Additive(), None]}
    table = sa.sweep(count, grid, seeds=[4, 7], out=tmp_path)
    assert list(table)[:4] == ["step", "protocol", "seed", "round"]
    runs = table.groupby(["step", "protocol", "seed"])
    assert len(runs) == 8
    assert set(table.protocol) == {"Additive(servers=2)", "None"}
    for (step, _, seed), rows in runs:
        alone = count(None, seed, grid["step"][step]).history
        assert list(rows.total) == list(alone.total)
    pd.testing.assert_frame_equal(sa.load_history(tmp_path), table)
    assert len(sa.load_history(tmp_path, by_client=True)) == 24
    assert main(["plot", str(tmp_path), "--y", "total", "--x", "time_seconds"]) == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_failure_spares_the_others_and_resumes_where_it_stopped(tmp_path):
    log, broken = [], [True]

    def run(out, seed, step):
        def stop(total):
            if broken and total and (step, seed) == (2, 0):
                raise ValueError("out of\nluck")

        count(out, seed, step, stop, log)

    with pytest.warns(RuntimeWarning, match=r"(?s)1 of 4.*step=2, seed=0: .*of luck"):
        table = sa.sweep(run, {"step": [1, 2]}, seeds=2, out=tmp_path)
    assert set(zip(table.step, table.seed, strict=True)) == {(1, 0), (1, 1), (2, 1)}
    (error,) = tmp_path.rglob("error.txt")
    assert "in stop" in error.read_text()
    log.clear()
    broken.clear()
    table = sa.sweep(run, {"step": [1.0, 2, 3]}, seeds=2, out=tmp_path)
    assert log == [(2, 0)] * 2 + [(3, 0)] * 3 + [(3, 1)] * 3
    assert not error.exists()
    fresh = sa.sweep(run, {"step": [1.0, 2, 3]}, seeds=2, out=tmp_path / "fresh")
    assert list(table.total) == list(fresh.total)


def test_a_run_that_ignores_its_folder_or_seed_fails(tmp_path):
    with pytest.raises(sa.ExecutionError, match="Pass out on"):
        sa.sweep(lambda out, seed: count(None, seed), {}, out=tmp_path)
    with pytest.warns(RuntimeWarning, match=r"(?s)2 of 3.*Pass seed on"):
        sa.sweep(lambda out, seed: count(out, 0), {}, out=tmp_path)


def test_a_label_cannot_change_its_value(tmp_path):
    sa.sweep(count, {"step": {"big": 10}}, seeds=1, out=tmp_path)
    with pytest.raises(sa.InputError, match=r"began with.*10.*20"):
        sa.sweep(count, {"step": {"big": 20}}, seeds=1, out=tmp_path)


def test_labels_stay_text_and_inside_the_folder(tmp_path):
    labels = ["../../up", "007", "7", "a/b", "A/B", "é" * 300, "$\\bad$", "_x", ""]
    table = sa.sweep(count, {"total": labels}, seeds=1, out=tmp_path / "in")
    assert list(table.total_setting.unique()) == labels
    assert len(list(tmp_path.glob("in/*/seed-0"))) == len(labels)
    assert len(list(tmp_path.iterdir())) == 1
    figure = sa.plot_runs(tmp_path / "in", y="total")
    assert [text.get_text() for text in figure.legends[0].texts][:-1] == labels[:-1]
    assert figure._repr_png_()


def test_a_list_of_grids_leaves_combinations_out(tmp_path):
    grids = [{"step": [1, 2], "kind": ["a"]}, {"kind": ["b"], "step": [1]}]
    table = sa.sweep(count, grids, seeds=1, out=tmp_path)
    assert set(table.kind + table.step.astype(str)) == {"a1", "a2", "b1"}


@pytest.mark.parametrize("stored", [FIXTURES / "sweep-v1", FIXTURES / "sweep-v2"])
def test_a_stored_sweep_opens_and_is_not_run_again(tmp_path, stored):
    out = shutil.copytree(stored, tmp_path / "sweep")
    table = sa.sweep(pytest.fail, {"step": [2]}, seeds=1, out=out)
    assert list(table.total) == list(count(None, 0, 2).history.total)
    pd.testing.assert_frame_equal(sa.load_history(stored), table)


def test_a_stored_run_of_version_3_resumes(tmp_path):
    out = shutil.copytree(FIXTURES / "sweep-v2", tmp_path / "sweep")
    (marker,) = out.rglob("sweep-finished.json")
    marker.unlink()
    sorted(out.rglob("round-*.npz"))[-1].unlink()
    log = []
    table = sa.sweep(functools.partial(count, log=log), {"step": [2]}, seeds=1, out=out)
    assert log == [(2, 0)]
    assert list(table.total) == list(count(None, 0, 2).history.total)


def test_a_cluster_gives_the_same_table(tmp_path):
    def run(out, seed, step):
        count(out, seed, 6 // step)

    grid = {"step": [1, 0, 2]}
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, processes=False, **loopback) as cluster,
        Client(cluster, set_as_default=False) as client,
        pytest.warns(RuntimeWarning, match="ZeroDivisionError"),
    ):
        spread = sa.sweep(run, grid, seeds=2, out=tmp_path / "a", cluster=client)
    here = sa.sweep(run, {"step": [1, 2]}, seeds=2, out=tmp_path / "b")
    pd.testing.assert_frame_equal(timeless(spread), timeless(here))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"run": 3}, "run must be a function"),
        ({"out": None}, "out must be"),
        ({"settings": "step"}, "settings must map"),
        ({"settings": {"step": 3}}, "needs a list"),
        ({"settings": {"step": "abc"}}, "needs a list"),
        ({"settings": {"seed": [1]}}, "cannot be called 'seed'"),
        ({"settings": {"step": [1, 1.0]}}, "Two runs"),
        ({"settings": {"step": [lambda: 1, lambda: 2]}}, "Two runs"),
        ({"settings": [{"a": [1]}, {"b": [1]}]}, "same settings"),
        ({"settings": {"a": range(10**12)}, "seeds": 1000}, "at most"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": [1, 1]}, "each seed once"),
        ({"cluster": "here"}, "dask.distributed.Client"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, change, message):
    with pytest.raises(sa.InputError, match=message):
        sa.sweep(**{"run": count, "settings": {}, "out": tmp_path / "s"} | change)
    assert not list(tmp_path.iterdir())
