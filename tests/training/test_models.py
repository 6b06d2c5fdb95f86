"""Users' models as they write them: each trains and predicts, or its fault is named."""

import functools
import json
import types

import numpy as np
import pytest
import scipy.special
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tests.training.sites import sites
from tff_secagg.training.models import objective

pytestmark = pytest.mark.slow

layers = tf.keras.layers
train = functools.partial(sa.train, quiet=True)
X = np.random.default_rng(0).normal(3, 2, (300, 3)).astype(np.float32)
Y = (X[:, 0] > 3).astype(int)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def float64():
    hidden = layers.Dense(4, "tanh", dtype="float64")
    last = layers.Dense(2, dtype="float64")
    return tf.keras.Sequential([tf.keras.Input([3], dtype="float64"), hidden, last])


def adapted():
    normalization = layers.Normalization()
    normalization.adapt(X)
    return tf.keras.Sequential([tf.keras.Input([3]), normalization, layers.Dense(2)])


def with_a_loss_on_activations():
    x = tf.keras.Input([3])
    hidden = layers.Dense(4, "tanh")(x)
    model = tf.keras.Model(x, layers.Dense(2)(hidden))
    model.add_loss(1e-3 * tf.reduce_mean(hidden**2))
    return model


def two_inputs():
    both = [tf.keras.Input([2]), tf.keras.Input([1])]
    return tf.keras.Model(both, layers.Dense(2)(layers.Concatenate()(both)))


def two_outputs():
    x = tf.keras.Input([3])
    return tf.keras.Model(x, [layers.Dense(2)(x), layers.Dense(1)(x)])


def test_an_adapted_layer_keeps_its_statistics():
    options = {"server_optimizer": "adam", "server_learning_rate": 0.1}
    result = train((X, Y), model=adapted, clients=3, rounds=50, **options)
    assert np.mean(sa.predict(result.folder, X).prediction == Y) > 0.85
    assert np.ravel(result.model.layers[0].mean) == pytest.approx(X.mean(0), rel=1e-5)


@pytest.mark.parametrize("unit", ["row", "client"])
def test_a_private_run_takes_only_statistics_that_are_given_as_public(unit):
    options = {"epsilon": 8, "public_share": 0.3, "privacy_unit": unit, "rounds": 1}
    with pytest.raises(sa.InputError, match=r"adapted to data.*standardize"):
        train((X, Y), model=adapted, **options)

    def given():
        scale = layers.Normalization(mean=1.0, variance=4.0)
        return tf.keras.Sequential([tf.keras.Input([3]), scale, layers.Dense(2)])

    result = train((X, Y), model=given, **options)
    assert "the given model, with its first weights" in result.privacy.public


def reloaded():
    adapted().save("adapted.keras")
    return tf.keras.models.load_model("adapted.keras")


def nested():
    return tf.keras.Sequential([tf.keras.Input([3]), adapted()])


def with_a_vocabulary():
    lookup = layers.IntegerLookup(output_mode="multi_hot")
    lookup.adapt(X.astype(int))
    return tf.keras.Sequential([tf.keras.Input([3]), lookup, layers.Dense(2)])


@pytest.mark.parametrize("build", [adapted, reloaded, nested, with_a_vocabulary])
def test_a_built_model_s_adapted_layer_is_refused_too(build):
    with pytest.raises(sa.InputError, match="adapted to data"):
        train((X, Y), model=build(), epsilon=8, public_share=0.3, rounds=1)


@pytest.mark.parametrize("activation", ["sigmoid", "softmax", None])
def test_probabilities_are_the_softmax_of_the_logits_in_any_company(activation):
    x = (X - X.mean(0)) / X.std(0)
    result = train((x, Y), model=ending_in(activation), clients=3, rounds=5)
    kernel, bias = result.model.get_weights()
    expected = scipy.special.softmax(x @ kernel + bias, axis=1)
    for rows in slice(None), slice(1):
        found = sa.predict(result.folder, x[rows]).filter(like="probability")
        assert found.to_numpy() == pytest.approx(expected[rows], abs=1e-4)
    _, test = sa.data.held_out_split(sa.data.load((x, Y)), seed=0)
    chances = scipy.special.softmax(test.x @ kernel + bias, axis=1)
    loss = -np.log(chances[np.arange(len(test)), test.y]).mean()
    assert result.history.test_loss.iloc[-1] == pytest.approx(loss, rel=1e-3)


def ending_in(activation):
    last = layers.Dense(2, activation, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.Input([3]), last])


SCALED = {"standardize": True, "clients": 3, "rounds": 4}


@pytest.mark.parametrize("options", [{}, {"class_weights": "balanced"}])
def test_sigmoids_train_as_their_logits_do(options):
    first, second = (
        train((X, Y), model=ending_in(last), **SCALED, **options).model.get_weights()[0]
        for last in (None, "sigmoid")
    )
    assert second == pytest.approx(first, abs=1e-3)


def test_a_run_that_took_sigmoids_for_logits_goes_on_so(monkeypatch, tmp_path):
    def run(out, **options):
        return train((X, Y), model=ending_in("sigmoid"), out=out, **SCALED | options)

    with monkeypatch.context() as earlier:
        earlier.setattr(objective, "_by_outputs", lambda *_: objective.Classes(True))
        whole = run("whole")
        run("half", rounds=2)
    path = tmp_path / "half" / "run.json"
    content = json.loads(path.read_text())
    del content["notes"]["outputs"]
    path.write_text(json.dumps(content))
    run("half", rounds=3, resume=True)
    resumed = run("half", resume=True)
    assert list(resumed.history.test_loss) == pytest.approx(whole.history.test_loss)


def test_a_model_is_told_what_a_table_s_features_are(capsys):
    def taking(width):
        return tf.keras.Sequential([tf.keras.Input([width]), layers.Dense(2)])

    options = {"label": "outcome", "rounds": 1}
    with pytest.raises(sa.InputError, match="'age is missing', 'ward=a'"):
        sa.train(sites(), model=taking(2), **options)
    sa.train(sites(), model=taking(4), **options)
    assert "unscaled, and 'age' reaches" in capsys.readouterr().out
    sa.train(sites(), model=taking(4), standardize=True, **options)
    assert "unscaled" not in capsys.readouterr().out


def test_a_loss_that_the_model_adds_on_its_weights_is_trained():
    def model():
        last = layers.Dense(2)
        model = tf.keras.Sequential([tf.keras.Input([3]), last])
        model.add_loss(lambda: tf.reduce_sum((last.kernel - 5) ** 2))
        return model

    kernel, _ = train(
        (X, Y), model=model, clients=3, server_optimizer="sgd", rounds=20
    ).model.get_weights()
    assert kernel == pytest.approx(5, abs=0.5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (float64, "has float64 weights"),
        (two_inputs, "has 2 inputs"),
        (two_outputs, "has 2 outputs"),
        (with_a_loss_on_activations, "add_loss"),
    ],
)
def test_what_cannot_train_is_named(model, message):
    with pytest.raises(sa.InputError, match=message):
        train((X, Y), model=model, rounds=1)


@pytest.mark.parametrize("privacy", [{}, {"epsilon": 50, "public_share": 0.3}])
def test_a_next_character_model_learns_the_alphabet(privacy):
    def model(num_classes):
        steps = [layers.Embedding(num_classes, 8), layers.GRU(8, return_sequences=True)]
        return tf.keras.Sequential(
            [tf.keras.Input([6]), *steps, layers.Dense(num_classes)]
        )

    random = np.random.default_rng(0)
    x = random.integers(5, size=(400, 6))
    data, options = (
        (x, (x + 1) % 5),
        {"server_optimizer": "adam", "server_learning_rate": 0.1},
    )
    result = train(data, model=model, clients=3, rounds=15, **options, **privacy)
    assert result.history.test_accuracy.iloc[-1] > 0.9
    found = sa.predict(result.folder, np.array([[0, 4, 2, 2, 1, 3]]))
    assert list(found.prediction.loc[0]) == [1, 0, 3, 3, 2, 4]
    with pytest.raises(sa.InputError, match="sequence of labels"):
        train(data)


def test_a_layer_that_cannot_be_saved_is_found_before_the_first_round():
    class Scale(layers.Layer):
        def __init__(self, table):
            super().__init__()
            self.table = table

    def keras_model():
        return tf.keras.Sequential(
            [tf.keras.Input([1]), Scale(object()), layers.Dense(1)]
        )

    process = types.SimpleNamespace(
        initialize=lambda: tff.learning.models.ModelWeights.from_model(keras_model()),
        get_model_weights=lambda state: state,
        set_model_weights=lambda state, weights: weights,
        next=lambda state, data: pytest.fail("A round ran."),
    )
    with pytest.raises(sa.InputError, match="get_config"):
        sa.run_experiment(process, [0], 1, keras_model_fn=keras_model, out="run")
