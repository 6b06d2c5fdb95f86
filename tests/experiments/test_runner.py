import asyncio
import contextlib
import errno
import itertools
import json
import os
import re
import shutil
import types
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.experiments.store.state_arrays import from_arrays, to_arrays

CLIENTS = [2**power for power in range(10)]  # A sum shows who was in it.


@pytest.fixture(scope="module")
def process():
    @tff.federated_computation
    def initialize():
        return tff.federated_value(0, tff.SERVER)

    @tff.federated_computation(
        initialize.type_signature.result, tff.FederatedType(np.int32, tff.CLIENTS)
    )
    def add_up(total, values):
        added = tff.federated_secure_sum(values, 1024)
        add = tff.tensorflow.computation(lambda a, b: a + b)
        total = tff.federated_map(add, (total, added))
        return total, tff.federated_zip(OrderedDict(added=added))

    return tff.templates.IterativeProcess(initialize, add_up)


@pytest.fixture
def run(process):
    def run(rounds=4, *, dropout=0.3, process=process, **options):
        options = {"cohort_size": 7, "progress": False, **options}
        with sa.simulate(dropout=sa.Dropout(dropout, seed=1)):
            return sa.run_experiment(process, CLIENTS, rounds, **options)

    return run


def timeless(history):
    return history.drop(columns=["time_seconds", "epsilon"], errors="ignore")


def assert_same(history, expected):
    pd.testing.assert_frame_equal(timeless(history), timeless(expected))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_history_agrees_with_the_simulation_s_reports(process):
    with sa.simulate(dropout=sa.Dropout(0.3)) as simulation:
        result = sa.run_experiment(process, CLIENTS, 3, progress=False)
    reports, history = simulation.rounds, result.history
    assert list(history["round"]) == [1, 2, 3]
    assert list(history.added) == [sum(2**i for i in r.contributors) for r in reports]
    assert list(history.contributors) == [len(r.contributors) for r in reports]
    assert list(history.upload_bytes) == [max(r.traffic.uploaded) for r in reports]
    assert list(history.total_bytes) == [r.traffic.total for r in reports]
    assert result.state == history.added.sum()


def test_cohorts_follow_the_seed(run):
    first, again, other = (
        list(run(dropout=0, seed=seed).history.added) for seed in (0, 0, 1)
    )
    assert first == again != other
    assert len(set(first)) > 1
    assert [total.bit_count() for total in first] == [7] * 4


def test_a_run_of_the_first_format_keeps_its_cohorts(run, tmp_path):
    out = shutil.copytree(Path(__file__).parent / "fixtures/run-v1", tmp_path / "run")
    drawn_by_the_first_release = [956, 431, 1012, 734, 926]
    for rounds in 4, 5:  # The first call rewrites the folder in the newest format.
        history = run(rounds, dropout=0, out=out, resume=True).history
        assert list(history.added) == drawn_by_the_first_release[:rounds]
    anew = run(5, dropout=0, out=out, overwrite=True).history
    assert list(anew.added) == list(run(5, dropout=0).history.added)
    assert list(anew.added) != drawn_by_the_first_release


def test_a_huge_population_is_sampled_but_never_invited_whole():
    sizes = types.SimpleNamespace(initialize=int, next=lambda _, data: (len(data), ()))
    everyone = range(10**12)
    assert sa.run_experiment(sizes, everyone, 1, cohort_size=5.0).state == 5
    with pytest.raises(sa.InputError, match=r"cohort_size must be .* to 10000000,"):
        sa.run_experiment(sizes, everyone, 1)


def test_clients_may_be_lazy_or_a_function_of_the_round(process):
    lazy = sa.run_experiment(process, range(5), 1, progress=False)
    chosen = sa.run_experiment(process, lambda number: [number] * 3, 2, progress=False)
    assert (lazy.state, chosen.state) == (10, 9)


def test_evaluation_is_periodic_and_ends_the_run(run, tmp_path):
    result = run(5, evaluate=lambda s: {"total": s}, evaluate_every=2, out=tmp_path)
    evaluated = result.history.dropna(subset="test_total")
    assert list(evaluated["round"]) == [2, 4, 5]
    assert evaluated.test_total.iloc[-1] == result.state
    pd.testing.assert_frame_equal(sa.load_history(tmp_path), result.history)


def test_each_row_is_on_disk_before_the_next_round(process, tmp_path):
    seen = []

    def cohort(number):
        seen.append(len(sa.load_history(tmp_path)))
        return CLIENTS

    sa.run_experiment(process, cohort, 3, out=tmp_path, progress=False)
    assert seen == [0, 1, 2]


def test_an_aborted_round_is_skipped(process, capsys):
    cohorts = {1: [1], 2: [1, 2, 4], 3: [8, 8]}
    result = sa.run_experiment(process, cohorts.get, 3, progress=False)
    assert list(result.history.aborted) == [1, 0, 1]
    assert list(result.history.contributors) == [0, 3, 0]
    assert result.state == 7
    assert "Round 3 aborted and was skipped" in capsys.readouterr().err


def test_an_aborted_round_is_charged_only_if_it_released_something():
    privacy = sa.private_mean(1.0, 100, clip=1.0)
    mean = privacy.create(tff.TensorType(np.float32))

    def call_for_each(state, cohorts):
        return [mean.next(state, cohort) for cohort in cohorts][-1]

    process = types.SimpleNamespace(initialize=mean.initialize, next=call_for_each)
    enough, too_few = [0.5] * 3, [0.5]
    calls = {1: [too_few], 2: [enough], 3: [too_few], 4: [enough, too_few]}
    history = sa.run_experiment(process, calls.get, 4, privacy=privacy).history
    assert list(history.aborted) == [1, 0, 1, 1]
    assert list(history.epsilon) == [0, *(privacy.epsilon(n, 1e-5) for n in (1, 1, 2))]


@pytest.mark.parametrize("checkpoint_every", [1, 3])
def test_a_full_disk_at_any_write_resumes_to_the_same_run(
    run, tmp_path, monkeypatch, checkpoint_every
):
    expected, replace = run(), Path.replace
    for failing in itertools.count():
        out, writes = tmp_path / str(failing), itertools.count()

        def replace_or_fail(source, target, writes=writes, failing=failing):
            if next(writes) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_fail)
            try:
                run(out=out, checkpoint_every=checkpoint_every)
                break
            except OSError:
                pass
        resumed = run(out=out, resume=True)
        assert resumed.state == expected.state
        assert_same(sa.load_history(out), expected.history)
    assert failing >= 6


def test_what_a_kill_leaves_is_cleared_on_resuming(run, tmp_path):
    run(2, out=tmp_path)
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("3,12")
    (tmp_path / "checkpoints" / ".partial-0a1b2c3d-round-000003.npz").write_bytes(b"PK")
    run(out=tmp_path, resume=True)
    assert_same(sa.load_history(tmp_path), run().history)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == [
        "round-000003.npz",
        "round-000004.npz",
    ]


def test_epsilon_counts_rounds_that_were_released_and_then_lost(run, tmp_path):
    privacy, evaluations = sa.private_mean(1.0, 100), itertools.count(1)
    process = privacy.create(tff.TensorType(np.float32))

    def die_after_the_third_release(state):
        if next(evaluations) == 3:
            raise KeyboardInterrupt
        return {}

    options = {"dropout": 0, "process": process, "out": tmp_path, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        run(evaluate=die_after_the_third_release, checkpoint_every=5, **options)
    history = run(**options).history
    expected = [privacy.epsilon(n, 1e-5) for n in (4, 5, 6, 7)]
    assert list(history.epsilon) == pytest.approx(expected, rel=1e-12)
    (tmp_path / "privacy.json").unlink()
    with pytest.raises(sa.InputError, match="ε cannot be known"):
        run(5, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resume": False}, "already holds a run"),
        ({"overwrite": True}, "not both"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"dropout": 0.1}, "rate=0.3.*rate=0.1"),
        ({"cohort_size": 8}, "cohort_size was 7"),
        ({"settings": {"clip": 0.5}}, "clip was 0.8 and is now 0.5"),
        ({"settings": None}, "clip was 0.8 and is now None"),
        ({"privacy": sa.private_mean(1.0, 100)}, "the process adds none"),
        ({"rounds": 1}, "already run 2 rounds"),
        ({"resume": False, "overwrite": True, "cohort_size": 11}, "from 10 clients"),
    ],
)
def test_a_refusal_leaves_the_run_untouched(run, tmp_path, change, message):
    options = {"out": tmp_path, "resume": True, "settings": {"clip": 0.8}}
    run(2, **options)
    before = contents(tmp_path)
    with pytest.raises(sa.InputError, match=message):
        run(**options | change)
    assert contents(tmp_path) == before


def test_overwriting_removes_only_the_run(run, tmp_path):
    run(out=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    run(1, out=tmp_path, overwrite=True, seed=5)
    assert_same(sa.load_history(tmp_path), run(1, seed=5).history)
    assert len(os.listdir(tmp_path / "checkpoints")) == 2
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_result_plots_like_its_folder_and_no_budget_is_kept_unasked(run, tmp_path):
    result = run(out=tmp_path)
    assert not (tmp_path / "privacy.json").exists()
    lines = sa.plot_runs([result, tmp_path]).axes[-1].lines
    first, second = [line.get_xydata().tolist() for line in lines[:2]]
    assert first == second == result.history[["round", "upload_bytes"]].values.tolist()
    with pytest.raises(sa.InputError, match="not this int"):
        sa.plot_runs(3)


def test_a_lock_left_on_another_machine_says_how_to_free_it(run, tmp_path, monkeypatch):
    # As on a file system without flock, where a lock is a file that a kill leaves.
    run(1, out=tmp_path)
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)
    (lock := tmp_path / "lock").write_text("4242\nanother-machine\n")
    with pytest.raises(sa.InputError, match=f"delete {re.escape(str(lock))}"):
        run(out=tmp_path, resume=True)
    lock.unlink()
    assert len(run(out=tmp_path, resume=True).history)


def test_a_folder_in_use_is_refused(run, tmp_path):
    def intrude(state):
        run(out=tmp_path, overwrite=True)

    with pytest.raises(sa.InputError, match="in use by another run"):
        run(out=tmp_path, evaluate=intrude)


def test_damage_to_a_checkpoint_is_named_or_harmless(run, tmp_path):
    expected = run(2, out=tmp_path).history
    newest = tmp_path / "checkpoints" / "round-000002.npz"
    whole, refused = newest.read_bytes(), 0
    flipped = (
        whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :]
        for at in range(0, len(whole), 13)
    )
    for damaged in b"", whole[:-40], *flipped:
        newest.write_bytes(damaged)
        try:
            assert_same(run(2, out=tmp_path, resume=True).history, expected)
        except sa.InputError as error:
            assert "round-000002.npz" in str(error)
            assert "resume from round-000001.npz" in str(error)
            refused += 1
    assert refused > 50
    newest.unlink()
    assert_same(run(2, out=tmp_path, resume=True).history, expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: (out / "run.json").write_text("{"), "run.json is damaged"),
        (lambda out: (out / "run.json").unlink(), "run.json is missing"),
        (lambda out: (out / "run.json").write_text('{"version": 5}'), "newer"),
        (lambda out: shutil.rmtree(out / "checkpoints"), "lost its checkpoints"),
    ],
)
def test_a_damaged_folder_is_refused(run, tmp_path, damage, message):
    run(1, out=tmp_path)
    damage(tmp_path)
    with pytest.raises(sa.InputError, match=message):
        run(out=tmp_path, resume=True)


def test_release_managers_work_inside_a_running_event_loop(run, tmp_path):
    memory = tff.program.MemoryReleaseManager()
    managers = [memory, tff.program.TensorBoardReleaseManager(tmp_path)]

    async def as_in_jupyter():
        return run(2, release_managers=managers).history

    # asyncio.run would leave this thread without the loop that TFF's tests need.
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        added = list(loop.run_until_complete(as_in_jupyter()).added)
    assert [memory.values()[number]["added"] for number in (1, 2)] == added
    (events,) = tmp_path.iterdir()
    records = tf.data.TFRecordDataset([str(events)]).as_numpy_iterator()
    logged = [
        tf.make_ndarray(value.tensor)
        for record in records
        for value in tf.compat.v1.Event.FromString(record).summary.value
        if value.tag == "added"
    ]
    assert logged == added


def test_any_nest_of_tensors_survives_a_checkpoint():
    class Pair(NamedTuple):
        words: object
        rest: object

    def state(word, number):
        half = tf.constant([number], tf.bfloat16).numpy()
        struct = tff.structure.Struct([("a", np.int64(number)), (None, half)])
        return Pair(np.array([word, b""], object), [{"z": struct, "b": ()}, word])

    arrays = to_arrays(state(b"\xff\0", 3))
    assert not any(array.dtype.hasobject for array in arrays.values())
    restored = from_arrays(arrays, state(b"", 0))
    assert list(restored.words) == [b"\xff\0", b""]
    assert restored.rest[1] == b"\xff\0"
    struct = restored.rest[0]["z"]
    assert (struct.a, struct[1][0], struct[1].dtype.name) == (3, 3, "bfloat16")
    with pytest.raises(sa.InputError, match="another process"):
        from_arrays(arrays, [0])


@pytest.mark.filterwarnings("ignore")
def test_a_stock_process_on_client_data_resumes_and_saves_its_model(tmp_path):
    def keras_model():
        return tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])

    x = np.linspace(-1, 1, 40, dtype="f")[:, None]
    clients = sa.data.partition_iid({"x": x, "y": 3 * x}, 5).preprocess(
        lambda dataset: dataset.batch(4)
    )
    process = tff.learning.algorithms.build_weighted_fed_avg(
        lambda: tff.learning.models.from_keras_model(
            keras_model(),
            tf.keras.losses.MeanSquaredError(),
            clients.element_type_structure,
        ),
        tff.learning.optimizers.build_sgdm(0.3),
        model_aggregator=tff.learning.robust_aggregator(),
    )
    options = {"cohort_size": 3, "keras_model_fn": keras_model, "progress": False}
    with pytest.raises(sa.LeakError, match=r"(?s)robust_mean.*strict=False"):
        sa.run_experiment(process, clients, 4, **options)
    with sa.simulate(sa.Pairwise(), strict=False):
        unbroken = sa.run_experiment(process, clients, 4, **options)
        for rounds in 2, 4:
            sa.run_experiment(
                process, clients, rounds, out=tmp_path, resume=True, **options
            )
    history = sa.load_history(tmp_path)
    leaks = [str(leak) for leak in sa.audit(process.next).leaks]
    recorded = json.loads((tmp_path / "run.json").read_text())["in_the_clear"]
    assert set(recorded) == set(leaks)
    assert history.in_the_clear.tolist() == [len(leaks)] * 4
    assert_same(history, unbroken.history)
    assert {"clipping_norm", "zeroing_norm"} <= set(history)
    assert history.train_loss.is_monotonic_decreasing
    saved = tf.keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(saved(x), unbroken.model(x))
    (libraries,) = json.loads((tmp_path / "run.json").read_text())["libraries"]
    assert libraries["tensorflow"] == tf.__version__


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rounds": 0}, "rounds"),
        ({"seed": -1}, "seed"),
        ({"process": print}, "initialize and next"),
        ({"resume": True}, "needs the run's folder"),
        ({"evaluate": 3}, "evaluate must be"),
        ({"release_managers": ["logs"]}, "ReleaseManager"),
        ({"privacy": 1.0}, "private aggregators"),
    ],
)
def test_bad_arguments(run, change, message):
    with pytest.raises(sa.InputError, match=message):
        run(**change)
