"""Clients that keep a state of their own between rounds."""

import functools
import shutil
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pytest
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.experiments.store import folder as folders

FIXTURES = Path(__file__).parent / "fixtures"
run = functools.partial(sa.run_experiment, progress=False, client_state=np.float32(0))
AT_CLIENTS = tff.FederatedType(np.float32, tff.CLIENTS)
VALUES = [float(n) for n in range(1, 9)]


@functools.cache
def accumulating(private=False):
    """Each client adds its value to its own total, and the totals are averaged."""
    factory = sa.secure_mean(weighted=False)
    if private:
        factory = sa.private_mean(1.0, 4, clip=1.0)
    mean = factory.create(np.float32)
    add = tff.tensorflow.computation(lambda a, b: a + b)

    @tff.federated_computation(mean.state_type, AT_CLIENTS, AT_CLIENTS)
    def next_round(state, values, totals):
        totals = tff.federated_map(add, (values, totals))
        output = mean.next(state, totals)
        return output.state, {"mean": output.result}, sa.client_state(totals)

    return tff.templates.IterativeProcess(mean.initialize, next_round)


def expected_states(result):
    counted = result.clients.query("outcome == 'counted'").client.value_counts()
    return {client: rounds * VALUES[client] for client, rounds in counted.items()}


def test_a_state_moves_on_only_in_rounds_that_its_client_finishes():
    with sa.simulate(dropout=sa.Dropout(0.3)):
        result = run(accumulating(), VALUES, 12, cohort_size=4)
    assert {"counted", "dropped", "aborted"} == set(result.clients.outcome)
    assert dict(result.client_states) == expected_states(result)


def test_a_killed_run_resumes_with_the_states_of_its_checkpoint(tmp_path, monkeypatch):
    unbroken = run(accumulating(), VALUES, 9, cohort_size=3)
    write = folders.write_checkpoint

    def killed_after_the_shelf(path, *arguments):
        if path.name == "round-000006.npz":
            raise KeyboardInterrupt
        write(path, *arguments)

    options = {"cohort_size": 3, "out": tmp_path, "checkpoint_every": 2}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folders, "write_checkpoint", killed_after_the_shelf)
        run(accumulating(), VALUES, 9, **options)
    resumed = run(accumulating(), VALUES, 9, resume=True, **options)
    assert dict(resumed.client_states) == dict(unbroken.client_states)
    assert resumed.history["mean"].equals(unbroken.history["mean"])

    (tmp_path / "checkpoints" / "round-000009.npz").unlink()
    again = run(accumulating(), VALUES, 9, resume=True, **options)
    assert dict(again.client_states) == dict(unbroken.client_states)
    with pytest.raises(sa.InputError, match="client_state was"):
        run(accumulating(), VALUES, 9, resume=True, client_state=1.0, **options)
    max(tmp_path.glob("checkpoints/shelf-*")).unlink()
    with pytest.raises(sa.InputError, match=r"shelf-\d+.npz is missing"):
        run(accumulating(), VALUES, 9, resume=True, **options)


def test_a_stored_run_resumes(tmp_path):
    """It has the first three rounds of this run."""
    out = shutil.copytree(FIXTURES / "run-v4-client-state", tmp_path / "run")
    resumed = run(accumulating(), VALUES, 6, cohort_size=3, out=out, resume=True)
    assert len(resumed.history) == 6
    assert dict(resumed.client_states) == expected_states(resumed)


def adding_in_place(state, values, own):
    for array in own:
        array += 1
    return state, {}, [None, *own[1:]]


IN_PYTHON = types.SimpleNamespace(initialize=lambda: 0, next=adding_in_place)


def test_only_changed_states_are_written_and_old_files_go(tmp_path):
    first = np.zeros(10_000)
    options = {"client_state": first, "out": tmp_path}
    result = run(IN_PYTHON, range(3), 8, **options)
    assert not first.any()
    assert {k: v[0] for k, v in result.client_states.items()} == {1: 8, 2: 8}
    assert len(list(tmp_path.glob("checkpoints/shelf-*"))) == 2

    run(IN_PYTHON, range(10_000), 8, cohort_size=3, overwrite=True, **options)
    sizes = [path.stat().st_size for path in tmp_path.glob("checkpoints/*")]
    assert sum(sizes) < 1.2 * 8 * 2 * first.nbytes


def test_clients_that_are_never_drawn_take_no_memory():
    first = np.zeros(100_000)
    tracemalloc.start()
    try:
        run(IN_PYTHON, range(10**8), 2, cohort_size=3, client_state=first)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 25 * first.nbytes


@pytest.mark.parametrize(
    "cohorts", [{"cohort_size": 4}, {"sampling_rate": 0.5}], ids=str
)
def test_a_private_run_keeps_the_states_secret(tmp_path, cohorts):
    result = run(accumulating(private=True), VALUES, 3, out=tmp_path, **cohorts)
    rate = cohorts.get("sampling_rate")
    spent = sa.private_mean(1.0, 4, clip=1.0).epsilon(3, 1e-5, sampling_rate=rate)
    assert result.epsilon == pytest.approx(spent)
    assert not result.client_states
    files = list(tmp_path.rglob("shelf-*"))
    assert files
    assert all("secret" in f.parts and f.stat().st_mode & 0o077 == 0 for f in files)


def test_a_process_that_does_not_fit_is_refused():
    plain = sa.secure_mean(weighted=False).create(np.float32)
    with pytest.raises(
        sa.InputError, match=r"must take \(state, data, client_states\)"
    ):
        run(plain, VALUES, 1)
    with pytest.raises(sa.InputError, match="first value as client_state"):
        run(accumulating(), VALUES, 1, client_state=None)
    with pytest.raises(sa.InputError, match="function of the round"):
        run(accumulating(), lambda number: VALUES, 1)
    other = types.SimpleNamespace(initialize=int, next=lambda s, v, o: (s, [{"a": 1}]))
    with pytest.raises(sa.InputError, match="client 0 must be arranged like"):
        run(other, [1], 1)
