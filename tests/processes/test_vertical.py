import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg import data

layers = tf.keras.layers
LOSS = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(16, 4, 8)).astype(np.float32)
SLICES, LABELS = data.vertical_split((X, RANDOM.integers(3, size=16)), ["a", "b", "c"])
ENDLESS = np.broadcast_to(0.0, (2**31, 1))  # Takes no memory.


def bottom_model():
    return tf.keras.Sequential(
        [
            layers.Flatten(),
            layers.Dense(6, "tanh", kernel_regularizer="l2"),
            layers.BatchNormalization(),
            layers.Dense(5),
        ]
    )


def top_model():
    return tf.keras.Sequential([layers.Activation("tanh"), layers.Dense(3)])


def build(bottom=bottom_model, top=top_model, **options):
    defaults = {
        "loss": LOSS,
        "optimizer": tff.learning.optimizers.build_sgdm(1.0),
        "example_batch": (SLICES, LABELS),
    }
    return sa.build_vertical_learning(bottom, top, **defaults | options)


@pytest.fixture(scope="module")
def process():
    tf.keras.utils.set_random_seed(0)
    return build()


def central_step(state):
    """The same network in one place: its loss, and weights less their gradients."""
    padded = [np.pad(s, [(0, 0), (0, 0), (0, 4 - s.shape[2])]) for s in SLICES.values()]
    bottoms, top = [bottom_model() for _ in padded], top_model()
    for model, party in zip(
        [*bottoms, top], [*state.owners, state.server], strict=True
    ):
        model.build((None, 5) if model is top else (None, 4, 4))
        model.set_weights(party.weights)
    with tf.GradientTape() as tape:
        total = sum(m(x, training=True) for m, x in zip(bottoms, padded, strict=True))
        loss = LOSS(LABELS, top(total))
        objective = loss + sum(sum(model.losses) for model in bottoms)
    variables = [v for model in [*bottoms, top] for v in model.trainable_variables]
    gradients = tape.gradient(objective, variables)
    assert min(np.abs(gradient).max() for gradient in gradients) > 1e-3
    for variable, gradient in zip(variables, gradients, strict=True):
        variable.assign_sub(gradient)
    return loss, [model.get_weights() for model in [*bottoms, top]]


def test_gradients_equal_those_of_the_same_network_in_one_place(process):
    with sa.simulate(strict=True) as run:
        state = process.initialize()
        for _ in range(2):
            loss, expected = central_step(state)
            state, metrics = process.next(state, process.pad(SLICES), LABELS)
            assert metrics["training"]["loss"] == pytest.approx(float(loss), abs=1e-5)
            found = [party.weights for party in [*state.owners, state.server]]
            for one, other in zip(
                *map(tf.nest.flatten, (found, expected)), strict=True
            ):
                np.testing.assert_allclose(one, other, rtol=0, atol=1e-5)
    assert len(run.rounds[-1].contributors) == 3


def test_the_audit_tells_owners_state_from_a_leak(process):
    audit = sa.audit(process.next)
    assert not audit.leaks
    assert audit.client_state
    assert {release.through for release in audit.released} == {"federated_secure_sum"}
    in_the_clear = build(aggregator=tff.aggregators.SumFactory())
    assert [leak.through for leak in sa.audit(in_the_clear.next).leaks] == [
        "federated_sum"
    ]


def test_the_joined_model_computes_what_the_parties_do():
    def bottom():
        return tf.keras.Sequential([layers.Flatten(), layers.Dense(3)], "same_name")

    process = build(bottom, lambda: tf.keras.Sequential([layers.Activation("tanh")]))
    with sa.simulate():
        state = process.initialize()
        loss = process.next(state, process.pad(SLICES), LABELS).metrics["training"]
    assert not np.array_equal(state.owners[0].weights[0], state.owners[1].weights[0])
    joined = process.to_keras(state)
    assert float(LOSS(LABELS, joined(SLICES))) == pytest.approx(loss["loss"], abs=1e-5)


def with_an_input():
    return tf.keras.Sequential(
        [tf.keras.Input([4, 4]), layers.Flatten(), layers.Dense(3)]
    )


def functional():
    inputs = tf.keras.Input([4, 4])
    return tf.keras.Model(inputs, layers.Dense(3)(layers.Flatten()(inputs)))


class Subclassed(tf.keras.Model):
    def __init__(self):
        super().__init__(name="same_name")
        self.flatten, self.dense = layers.Flatten(), layers.Dense(3)

    def call(self, inputs):
        return self.dense(self.flatten(inputs))


@pytest.mark.parametrize("bottom", [with_an_input, functional, lambda: Subclassed()])
def test_any_kind_of_model_is_joined_with_its_owners_weights(bottom):
    process = build(bottom, lambda: tf.keras.Sequential([layers.Identity()]))
    with sa.simulate():
        state = process.initialize()
    expected = 0
    for owner, part in zip(state.owners, process.pad(SLICES), strict=True):
        kernel, bias = owner.weights
        expected += part.reshape(len(part), -1) @ kernel + bias
    np.testing.assert_allclose(process.to_keras(state)(SLICES), expected, atol=1e-5)


@pytest.mark.parametrize("owners", [1, 4])
def test_the_joined_model_adds_all_owners_in_one_layer(owners):
    """Keras walks a model by recursion, so its depth may not grow with the owners."""
    slices, labels = data.vertical_split((X, LABELS), owners)
    process = build(example_batch=(slices, labels))
    with sa.simulate():
        joined = process.to_keras(process.initialize())
    assert len(tf.nest.flatten(joined.layers[-2].input)) == owners
    assert len(joined(slices)) == len(labels)


def test_two_owners_are_too_few_by_default():
    slices, labels = data.vertical_split((X, LABELS), 2)
    process = build(example_batch=(slices, labels))
    with sa.simulate(), pytest.raises(sa.RoundAborted):
        process.next(process.initialize(), process.pad(slices), labels)


def test_a_short_batch_is_explained(process):
    with pytest.raises(sa.InputError, match="last='pad'"):
        process.pad({owner: part[:3] for owner, part in SLICES.items()})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bottom": lambda: tf.keras.Sequential([layers.Dropout(0.5)])}, "is random"),
        ({"bottom": bottom_model()}, "function that builds"),
        (
            {"bottom": lambda: tf.keras.Sequential([layers.Dense(2, input_dim=7)])},
            r"examples of shape \(4, 4\)",
        ),
        ({"optimizer": "adam"}, "tff.learning.optimizers"),
        ({"aggregator": tff.aggregators.MeanFactory()}, "unweighted factory"),
        ({"example_batch": X}, "pair"),
        ({"example_batch": (SLICES, LABELS[:3])}, "one row for each label"),
        (
            {"example_batch": (dict.fromkeys(range(10_001), X), LABELS)},
            "owners must be a whole number from 1 to 10000",
        ),
        ({"example_batch": ({"a": ENDLESS}, ENDLESS)}, "batch size must be"),
        ({"example_batch": ({"a": X[:0]}, LABELS[:0])}, "batch size must be"),
    ],
)
def test_unusable_settings_are_refused(options, message):
    with pytest.raises(sa.InputError, match=message):
        build(**options)


def test_an_owners_normalization_uses_the_statistics_in_its_state():
    def bottom():
        one = tf.keras.layers.Dense(1, kernel_initializer="ones")
        return tf.keras.Sequential([tf.keras.layers.Normalization(), one])

    def top():
        one = tf.keras.layers.Dense(1, kernel_initializer="ones")
        return tf.keras.Sequential([one])

    slices = dict.fromkeys("abc", np.full((2, 1), 7, np.float32))
    labels = np.zeros((2, 1), np.float32)
    process = sa.build_vertical_learning(
        bottom,
        top,
        loss=tf.keras.losses.MeanSquaredError(),
        optimizer=tff.learning.optimizers.build_sgdm(0.0),
        example_batch=(slices, labels),
    )
    with sa.simulate():
        state = process.initialize()
        for owner in state.owners:
            owner.weights[:2] = np.float32([3]), np.float32([16])  # So 7 becomes 1.
        for _ in range(40):
            state, metrics = process.next(state, process.pad(slices), labels)
            assert metrics["training"]["loss"] == pytest.approx(3**2)
    np.testing.assert_allclose(process.to_keras(state)(slices), 3)
