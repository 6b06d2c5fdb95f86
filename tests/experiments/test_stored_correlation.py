"""Runs begun with SciPy 1.11, whose fit of the correlation differs from today's."""

import json
import shutil
import types
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.accounting import toeplitz
from tff_secagg.experiments.store.folder import RunFolder

FIXTURES = Path(__file__).parent / "fixtures"
DECAYS, SCALES = np.array([0.013, 0.0002, 0.0]), np.array([0.0, 0.0063, 0.565])
VECTOR = tff.TensorType(np.float32, [2])
CLIENTS = [np.float32([0.1, 0.2])] * 8


@pytest.fixture(autouse=True)
def another_fit(monkeypatch):
    monkeypatch.setattr(toeplitz, "fitted", lambda *_: ((0.9, 0.5, 0.3), (0.2,) * 3))


def resume(out, rounds, kind, multiplier=1.0):
    mean = sa.correlated_private_mean(
        multiplier, 4, clip=1.0, min_separation=2, max_participations=6, rounds=12
    )
    inner = mean.create(VECTOR)
    first = tff.tensorflow.computation(lambda vector: vector[0])

    @tff.federated_computation(
        inner.initialize.type_signature.result, tff.FederatedType(VECTOR, tff.CLIENTS)
    )
    def step(state, values):
        output = inner.next(state, values)
        metrics = OrderedDict(first=tff.federated_map(first, output.result))
        return output.state, tff.federated_zip(metrics)

    process, options = types.SimpleNamespace(initialize=inner.initialize, next=step), {}
    if kind == "python":
        process.initialize = lambda: inner.initialize()
        process.next, options = lambda *both: step(*both), {"privacy": mean}
    return sa.run_experiment(
        process, CLIENTS, rounds, cohort_size=4, out=out, resume=True, **options
    )


def buffers(out):
    arrays = RunFolder(out).latest_checkpoint().arrays
    (found,) = (array for array in arrays.values() if array.shape == (3, 2))
    return found


@pytest.mark.parametrize("kind", ["traced", "python"])
def test_noise_and_epsilon_go_on_with_the_stored_correlation(tmp_path, kind):
    out = shutil.copytree(FIXTURES / f"run-v2-correlated-{kind}", tmp_path / "run")
    before = buffers(out)
    resume(out, 3, kind)
    # Each buffer decays at its own rate, and all gain the same draw.
    gained = buffers(out) - DECAYS[:, None] * before
    np.testing.assert_allclose(gained, gained[[0, 0, 0]], atol=1e-12)

    assert resume(out, 12, kind).epsilon == pytest.approx(15.404396498, rel=1e-9)
    (counted,) = json.loads((out / "privacy.json").read_text())["rounds"].items()
    assert (json.loads(counted[0])[0][2:4], counted[1]) == ([[*DECAYS], [*SCALES]], 12)


def test_other_noise_is_still_refused(tmp_path):
    out = shutil.copytree(FIXTURES / "run-v2-correlated-traced", tmp_path / "run")
    with pytest.raises(sa.InputError, match="changed settings"):
        resume(out, 3, "traced", multiplier=2.0)


def test_a_figure_from_another_dp_accounting_does_not_stop_a_run(tmp_path):
    out = shutil.copytree(FIXTURES / "run-v2-correlated-traced", tmp_path / "run")
    manifest = json.loads((out / "run.json").read_text())
    manifest["settings"]["run/privacy"]["epsilon_of_a_round"] = "4.72"
    (out / "run.json").write_text(json.dumps(manifest))
    assert len(resume(out, 3, "traced").history) == 3
