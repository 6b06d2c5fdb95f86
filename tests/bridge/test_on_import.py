"""TFF in a new interpreter: in any order of imports, without extras, and forked."""

import asyncio
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tensorflow_privacy

import tff_secagg as sa

pytestmark = pytest.mark.slow

TRAIN = """
import tensorflow as tf, tensorflow_federated as tff, tff_secagg as sa, tf_keras
from tensorflow.keras import layers
assert tf.keras.Model is tf_keras.Model and tf.losses.Loss is tf_keras.losses.Loss
rows = tf.data.Dataset.from_tensors(([[1.0]], [[3.0]]))
def model_fn():
    layer = layers.Dense(1, kernel_initializer="zeros")
    model = tf.keras.Sequential([tf.keras.Input([1]), layer])
    loss = tf.keras.losses.MeanSquaredError()
    return tff.learning.models.from_keras_model(model, loss, rows.element_spec)
process = sa.build_fed_avg(model_fn, tff.learning.optimizers.build_sgdm(0.1))
with sa.simulate():
    _, metrics = process.next(process.initialize(), [rows] * 3)
assert metrics["training"]["loss"] == 9
"""


def run_python(code):
    environment = {k: v for k, v in os.environ.items() if k != "TF_USE_LEGACY_KERAS"}
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "first",
    [
        "import tensorflow_privacy; tensorflow_privacy.DPKerasSGDOptimizer",
        # Until TFF is imported, `tf.keras` is Keras 3, whatever else has been.
        "import tff_secagg, keras, tensorflow as tf, tensorflow.keras.layers\n"
        "assert tf.keras.Model is keras.Model and tf.losses.Loss is keras.losses.Loss",
    ],
    ids=["tensorflow_privacy", "Keras 3"],
)
def test_tff_trains_whatever_was_imported_first(first):
    run_python(first + TRAIN)


def test_tff_trains_without_extras_and_each_one_is_named():
    missing = """
import sys
for name in "jax", "vizier", "tensorflow_probability", "tensorboard", "distributed":
    sys.modules[name] = None
import tensorflow_federated
"""
    uses = """
import numpy as np, tensorflow_privacy
from tff_secagg import cli
def discrete_noise():
    query = tensorflow_privacy.DiscreteGaussianSumQuery(1.0, 1.0)
    tff.aggregators.DifferentiallyPrivateFactory(query).create(tff.TensorType(np.int32))
for use in (
    lambda: tff.jax.computation(lambda x: x, np.int32),
    lambda: tff.learning.programs.train_model_with_vizier(),
    discrete_noise,
    lambda: tff.program.TensorBoardReleaseManager("never made"),
    lambda: sa.simulate(cluster=object()),
):
    try:
        use()
    except ImportError as error:
        print(error)
sys.stderr = sys.stdout
assert cli.main(["train", "--tensorboard"]) == 1
"""
    said = run_python(missing + TRAIN + uses)
    for extra in "jax", "vizier", "probability", "tensorboard", "dask":
        assert f"needs the extra tff-secagg[{extra}]" in said
    assert "--tensorboard needs the extra" in said


def test_a_fork_works_before_tensorflow_starts_and_names_spawn_after():
    said = run_python("""
import multiprocessing, numpy as np, tensorflow_federated as tff, tff_secagg as sa
@tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
def total(counts):
    double = tff.tensorflow.computation(lambda x: 2 * x)
    return tff.federated_secure_sum(tff.federated_map(double, counts), 9)
def call():
    try:
        with sa.simulate():
            print(total([1, 2, 3]), flush=True)
    except sa.UnsupportedError as error:
        print(error, flush=True)
def in_a_fork():
    child = multiprocessing.get_context("fork").Process(target=call, daemon=True)
    child.start()
    child.join(60)
in_a_fork(), call(), in_a_fork()
""")
    before, parent, after = said.splitlines()
    assert before == parent == "12"
    assert '"spawn"' in after


def test_discrete_gaussian_noise_is_drawn_with_its_extra():
    query = tensorflow_privacy.DiscreteGaussianSumQuery(9.0, 3.0)
    zeros, state = tf.zeros([4000], tf.int32), query.initial_global_state()
    noise = query.get_noised_result(zeros, state)[0]
    assert np.std(noise) == pytest.approx(3, rel=0.1)


def test_vizier_is_reached_with_its_extra():
    with pytest.raises(TypeError, match="required keyword-only arguments: 'study'"):
        tff.learning.programs.train_model_with_vizier()


def test_tffs_training_loop_runs_after_asyncio_run():
    asyncio.run(asyncio.sleep(0))
    process = tff.templates.IterativeProcess(
        tff.tensorflow.computation(lambda: 0),
        tff.tensorflow.computation(lambda a, b: (a + b, {"b": b}), np.int32, np.int32),
    )
    released = tff.program.MemoryReleaseManager()
    with sa.simulate():
        state = tff.simulation.run_training_process(
            process, lambda number: number, 3, metrics_managers=[released]
        )
    assert (state, released.values()[3]["b"]) == (6, 3)


def test_tff_infers_the_narrowest_dtype_that_holds_a_constant():
    constants = tff.federated_computation(lambda: (2**31 - 1, 2**31, -(2**31) - 1))
    assert str(constants.type_signature.result) == "<int32,int64,int64>"
