"""A sweep reuses a run only for the values that it began with."""

import functools
import json
import subprocess
import sys
import types

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.experiments.studies.fingerprints import fingerprint

pytestmark = pytest.mark.slow


class Schedule:
    def __init__(self, rate):
        self.rate = rate


def compiled(source, **names):
    return eval(source, {"__name__": "__main__", **names})


MAKERS = {
    "optimizer": tff.learning.optimizers.build_sgdm,
    "lambda": lambda x: compiled(f"lambda: {x}"),
    "global": lambda x: compiled("lambda: [RATE for _ in 'ab']", RATE=x),
    "closure": lambda x: lambda: x,
    "partial": lambda x: functools.partial(max, x),
    "object": Schedule,
    "array": lambda x: np.r_[np.zeros(5000), x, np.zeros(5000)],
    "frame": lambda x: pd.DataFrame({"a": [x], "b": ["text"]}),
    "attack": lambda x: sa.Attack(fraction=0.1, update=lambda u: x * u),
    "network": lambda x: sa.Network(uplink=scipy.stats.lognorm(0.8, scale=x)),
    "nested": lambda x: sa.mean_factory(
        tff.aggregators.HadamardTransformFactory(sa.fixed_point_sum(x))
    ),
    "keras": lambda x: tf.keras.losses.Huber(x),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_equal_values_agree_and_others_do_not(make):
    assert fingerprint(make(0.1)) == fingerprint(make(0.1)) != fingerprint(make(0.5))
    assert fingerprint(make(0.1)).complete


def test_another_process_agrees():
    code = """
import tff_secagg as sa
from tff_secagg.experiments.studies.fingerprints import fingerprint
print(fingerprint([{"a", "b", "c"}, lambda x: x in {"d", "e"}, sa.Pairwise(0.1)]))
"""
    command = [sys.executable, "-c", code]
    assert subprocess.check_output(command) == subprocess.check_output(command)


def sweep(out, values, rounds=2, stop=False):
    def run(out, seed, value):
        counting = types.SimpleNamespace(initialize=int, next=lambda n, _: (n, {}))
        sa.run_experiment(counting, [0], rounds, out=out, seed=seed, progress=False)
        if stop:
            raise KeyboardInterrupt

    return sa.sweep(run, {"value": values}, seeds=1, out=out, progress=False)


def test_a_changed_value_with_the_same_repr_is_refused(tmp_path):
    sgd = tff.learning.optimizers.build_sgdm
    assert sweep(tmp_path, [sgd(0.1)]).equals(sweep(tmp_path, [sgd(0.1)]))
    with pytest.raises(sa.InputError, match="other contents"):
        sweep(tmp_path, [sgd(0.5)])


def test_a_stopped_run_goes_on_only_with_its_value(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        sweep(tmp_path, {"big": 1}, rounds=1, stop=True)
    with pytest.raises(sa.InputError, match=r"as 1, and would now have 100"):
        sweep(tmp_path, {"big": 100})
    assert len(sweep(tmp_path, {"big": 1.0})) == 2


def test_a_value_with_hidden_contents_needs_a_label(tmp_path):
    noised = functools.partial(tff.learning.dp_aggregator, clients_per_round=100)
    with pytest.raises(sa.InputError, match="Give it a label"):
        sweep(tmp_path, [noised(0.1)])
    assert sweep(tmp_path, {"dp": noised(0.1)}).equals(
        sweep(tmp_path, {"dp": noised(0.1)})
    )


def as_version_1(folder, description):
    (path,) = folder.rglob("sweep-values.json")
    path.unlink()
    content = {"version": 1, "values": {"value": description}}
    path.with_name("sweep-finished.json").write_text(json.dumps(content))


def test_version_1_is_reused_only_as_far_as_it_can_be_told(tmp_path):
    sweep(tmp_path / "mean", [sa.secure_mean(clip=1)])
    as_version_1(tmp_path / "mean", "secure_mean(clip=1)")
    with pytest.raises(sa.InputError, match=r"as robust_mean\(clip=1\)"):
        sweep(tmp_path / "mean", [sa.secure_mean(clip=1)])
    assert len(
        sweep(tmp_path / "mean", {"secure_mean(clip=1)": sa.robust_mean(clip=1)})
    )

    sweep(tmp_path / "lambda", [lambda: 1])
    as_version_1(tmp_path / "lambda", "<lambda>")
    with pytest.raises(sa.InputError, match="give it the label '<lambda>'"):
        sweep(tmp_path / "lambda", [lambda: 1])
    assert len(sweep(tmp_path / "lambda", {"<lambda>": lambda: 1}))
