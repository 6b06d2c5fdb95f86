"""What a Keras model says of its weights and its training is kept, or refused."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.cli import main

pytestmark = pytest.mark.slow

keras, layers = tf.keras, tf.keras.layers
sgd = tff.learning.optimizers.build_sgdm
X = np.float32([[1, 0], [0, 1], [1, 1], [2, 1]])
Y = X @ np.float32([[1], [-1]])
ROWS = tf.data.Dataset.from_tensor_slices((X, Y)).batch(2)
KERNEL = np.float32([[0.25], [0.5]])


@pytest.fixture(autouse=True)
def simulation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with sa.simulate():
        yield


def linear(**options):
    return keras.Sequential([keras.Input([2]), layers.Dense(1, **options)])


def fed_avg(build, server_rate=1.0, aggregator=None):
    def model_fn():
        loss = keras.losses.MeanSquaredError()
        return tff.learning.models.from_keras_model(build(), loss, ROWS.element_spec)

    return sa.build_fed_avg(
        model_fn,
        sgd(0.3),
        sgd(server_rate),
        model_aggregator=aggregator or sa.secure_mean(),
    )


def with_set_weights():
    model = linear()
    model.set_weights([KERNEL, np.zeros(1)])
    return model


def with_assign():
    model = linear()
    model.weights[0].assign(KERNEL)
    return model


def with_loaded(path):
    def build():
        model = linear()
        model.load_weights(path)
        return model

    return build


@pytest.mark.parametrize(
    "build",
    [
        with_set_weights,
        with_assign,
        with_loaded("weights.h5"),
        with_loaded("weights"),
        lambda: linear(weights=[KERNEL, np.zeros(1)]),
        lambda: sa.load_model("model.keras"),
    ],
    ids=range(6),
)
def test_training_starts_from_the_weights_that_model_fn_sets(build):
    saved = with_set_weights()
    saved.save_weights("weights.h5"), saved.save_weights("weights")
    saved.save("model.keras")
    kernel, _ = fed_avg(build).initialize().global_model_weights.trainable
    np.testing.assert_array_equal(kernel, KERNEL)


def test_other_weights_are_drawn_anew():
    first, second = (
        fed_avg(linear).initialize().global_model_weights for _ in range(2)
    )
    assert (first.trainable[0] != second.trainable[0]).all()


def non_negative():
    return linear(kernel_constraint="non_neg", kernel_initializer="zeros")


def test_a_constraint_acts_as_in_keras_and_after_the_servers_step():
    model = non_negative()
    model.compile(keras.optimizers.SGD(0.3), "mse")
    model.fit(ROWS, verbose=0)
    process = fed_avg(non_negative)
    state = process.next(process.initialize(), [ROWS] * 3).state
    kernel = state.global_model_weights.trainable[0]
    np.testing.assert_allclose(kernel, model.get_weights()[0], atol=1e-6)

    backwards = fed_avg(non_negative, aggregator=sa.private_mean(100.0, 3, clip=1.0))
    state = backwards.initialize()
    for _ in range(10):
        state = backwards.next(state, [ROWS] * 3).state
        assert (state.global_model_weights.trainable[0] >= 0).all()


def test_vertical_learning_applies_constraints():
    slices = dict.fromkeys("abc", X)
    process = sa.build_vertical_learning(
        non_negative,
        lambda: keras.Sequential([layers.Identity()]),
        loss=keras.losses.MeanSquaredError(),
        optimizer=sgd(0.1),
        example_batch=(slices, -X[:, :1]),
    )
    state = process.next(process.initialize(), process.pad(slices), -X[:, :1]).state
    kernel, bias = state.owners[0].weights
    assert (kernel == 0).all() and bias < 0


@pytest.mark.parametrize("method", ["train_step", "compute_loss"])
def test_a_models_own_training_is_refused(method):
    own = type("Own", (keras.Sequential,), {method: lambda self, *_: {}})
    with pytest.raises(sa.InputError, match=f"Own has a {method}"):
        fed_avg(lambda: own([keras.Input([2]), layers.Dense(1)]))


def test_noise_leaves_no_variance_negative():
    def build():
        first = [keras.Input([2]), layers.Dense(16), layers.BatchNormalization()]
        return keras.Sequential([*first, layers.Dense(1)])

    process = fed_avg(build, aggregator=sa.private_mean(100.0, 3, clip=1.0))
    state = process.next(process.initialize(), [ROWS] * 3).state
    mean, variance = state.global_model_weights.non_trainable
    assert mean.min() < 0 <= variance.min() and variance.max() > 1


def train(source, *flags):
    with open("mine.py", "w") as file:
        file.write(f"import tf_keras as keras\nlayers = keras.layers\n{source}")
    return main(["train", "--model", "mine.py", "--out", "run", *map(str, flags)])


def test_train_starts_from_a_top_level_models_weights():
    frozen = layers.Dense(16, trainable=False)
    saved = keras.Sequential([keras.Input([64]), frozen, layers.Dense(10)])
    saved.save("saved.keras")
    expected = frozen.get_weights()[0]
    assert train("model = keras.models.load_model('saved.keras')", "--rounds", 1) == 0
    np.testing.assert_array_equal(sa.load_model("run").get_weights()[0], expected)


def test_an_embedding_gets_bytes_as_ids(capsys):
    ids = np.random.default_rng(0).integers(1, 5, (400, 1), np.uint8)
    np.savez("tokens.npz", x=ids, y=ids[:, 0] % 2)
    source = """
def build_model():
    table = layers.Embedding(5, 2)
    return keras.Sequential([keras.Input([1]), table, layers.Flatten()])
"""
    assert train(source, "--data", "tokens.npz", "--rounds", 10) == 0
    said = capsys.readouterr().out
    assert "divided by 255" in said and "undivided" in said
    assert (np.argmax(sa.load_model("run")(ids), 1) == ids[:, 0] % 2).all()
