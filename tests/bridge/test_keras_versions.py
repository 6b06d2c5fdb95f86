"""Keras 3 is refused by name wherever it meets TFF, and works as ever elsewhere."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tf_keras
from tensorflow.python.autograph.impl.api import StagingError  # Wraps what is traced.

import tff_secagg as sa
from tff_secagg import cli

SPEC = (tf.TensorSpec([None, 2]), tf.TensorSpec([None, 1]))
SGD = tff.learning.optimizers.build_sgdm(0.1)
models = tff.learning.models


def dense(package):
    return package.Sequential([package.Input([2]), package.layers.Dense(1)])


def for_tff(model, loss=tf_keras.losses.MeanSquaredError, **options):
    return models.from_keras_model(model, loss(), SPEC, **options)


class Holding(tf_keras.Model):
    """Keras 2 does not see the weights of a Keras 3 layer, and would not train them."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, x):
        return self.layer(x)


def holding_a_built_layer():
    layer = keras.layers.Dense(1)
    layer.build((None, 2))
    sa.build_fed_avg(lambda: for_tff(Holding(layer)), SGD)


def wrapped_as_functional():
    model = dense(keras)

    @tf.function
    def predict(weights, x, training=True):
        return model.stateless_call(*weights, x, training=training)[0]

    functional = models.FunctionalModel(
        initial_weights=(model.get_weights(), []),
        predict_on_batch_fn=predict,
        loss_fn=lambda output, label, sample_weight=None: tf.reduce_sum(output - label),
        input_spec=SPEC,
    )
    sa.build_fed_avg(functional, SGD)


def as_the_first_weights():
    process = sa.build_fed_avg(lambda: for_tff(dense(tf_keras)), SGD)
    sa.run_experiment(process, [[]] * 3, 1, keras_model_fn=lambda: dense(keras))


def in_vertical_learning():
    sa.build_vertical_learning(
        lambda: dense(keras),
        lambda: dense(keras),
        loss=tf_keras.losses.MeanSquaredError(),
        optimizer=SGD,
        example_batch=({"a": np.ones((1, 2))}, np.ones((1, 1))),
    )


MISTAKES = {
    "a model": lambda: for_tff(dense(keras)),
    "a loss": lambda: for_tff(dense(tf_keras), keras.losses.MeanSquaredError),
    "a metric": lambda: for_tff(dense(tf_keras), metrics=[keras.metrics.AUC()]),
    "a model for model_fn": lambda: sa.build_fed_avg(dense(keras), SGD),
    "made by model_fn": lambda: sa.build_fed_avg(lambda: for_tff(dense(keras)), SGD),
    "in TFF's FedAvg": lambda: tff.learning.algorithms.build_weighted_fed_avg(
        lambda: for_tff(dense(keras)), SGD
    ),
    "made functional": lambda: models.functional_model_from_keras(
        dense(keras), tf_keras.losses.MeanSquaredError(), SPEC
    ),
    "a layer in a stack": lambda: tf_keras.Sequential([keras.layers.Dense(1)]),
    "a stack of layers": lambda: keras.Sequential([tf_keras.layers.Dense(1)]),
    "a layer on an input": lambda: keras.layers.Dense(1)(tf_keras.Input([2])),
    "an input to a layer": lambda: tf_keras.layers.Dense(1)(keras.Input([2])),
    "a layer in a subclass": holding_a_built_layer,
    "wrapped by hand": wrapped_as_functional,
    "keras_model_fn": as_the_first_weights,
    "vertical": in_vertical_learning,
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_error_names_keras_3_and_tf_keras(mistake):
    with pytest.raises(
        (sa.InputError, StagingError), match=r"(?s)from Keras 3.*tf_keras"
    ):
        MISTAKES[mistake]()


@pytest.mark.parametrize("line", ["model = build()", "build_model = build"])
def test_the_command_says_it_in_one_line(tmp_path, capsys, line):
    (tmp_path / "mine.py").write_text(
        "import keras\n"
        "def build():\n"
        "    return keras.Sequential([keras.Input([64]), keras.layers.Dense(10)])\n"
        f"{line}\n"
    )
    flags = ["--model", str(tmp_path / "mine.py"), "--out", str(tmp_path / "run")]
    assert cli.main(["train", *flags]) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert "from Keras 3" in error


def test_keras_3_still_trains_outside_tff():
    assert tf.keras.Model is tf_keras.Model
    model = dense(keras)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    losses = model.fit(np.eye(2), np.full(2, 9), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
