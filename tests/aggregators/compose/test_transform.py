"""A step that a user writes keeps the norm, the attack points and the privacy."""

import dataclasses
from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa

UPDATES = np.array([[0.3, 0.4, 0], [0, 3, 4], [0, 0, 0], [0.1, 0, 0]], np.float32)
CLIPPED = np.array([[0.3, 0.4, 0], [0, 0.6, 0.8], [0, 0, 0], [0.1, 0, 0]])
VECTOR = tff.TensorType(np.float32, [3])


class Shuffle(sa.Transform):
    """Flips signs at random, and sends each tensor as a column."""

    def forward(self, tensors, seed):
        return [tf.reshape(t * self._signs(t.shape, seed), [-1, 1]) for t in tensors]

    def inverse(self, tensors, seed, shapes):
        return [
            tf.reshape(tensor, shape) * self._signs(shape, seed)
            for tensor, shape in zip(tensors, shapes, strict=True)
        ]

    def _signs(self, shape, seed):
        return tf.sign(tf.random.stateless_normal(shape, seed))


@dataclasses.dataclass
class Scale(sa.Transform):
    factor: float
    stretch: float = 1.0

    def forward(self, tensors, seed):
        return [tensor * self.factor for tensor in tensors]

    def inverse(self, tensors, seed, shapes):
        return [tensor / self.factor for tensor in tensors]


@dataclasses.dataclass
class Apply(sa.Transform):
    function: object

    def forward(self, tensors, seed):
        return self.function(tensors)


def robust(transform):
    return sa.robust_mean(clip=1.0, weighted=False, transform=transform)


def private(transform, noise=0.0):
    return sa.private_mean(noise, 4, clip=1.0, transform=transform)


def verified(transform):
    return sa.verified_mean(clip=1.0, weighted=False, transform=transform)


def correlated(transform):
    return sa.correlated_private_mean(
        0.0, 4, clip=1.0, min_separation=1, max_participations=2, transform=transform
    )


def distributed(transform):
    return sa.distributed_private_mean(0.0, 4, clip=1.0, bits=24, transform=transform)


@pytest.mark.parametrize("mean", [robust, private, verified, correlated, distributed])
def test_an_invertible_transform_leaves_the_clipped_mean(mean, driver):
    run = driver(mean([Shuffle(), Scale(3.0, stretch=3.0)]), UPDATES[0], strict=True)
    for _ in range(2):
        result, measurements = run(UPDATES)
        np.testing.assert_allclose(result, CLIPPED.mean(0), atol=1e-5)
    assert measurements["clipping_norm"] == 1


def test_weights_integers_and_zeroing_pass_through_a_transform(driver):
    values = [
        OrderedDict(n=np.int32(n), x=np.array(x, np.float32))
        for n, x in [(2, [3, 4]), (6, [0, 0]), (9, [np.nan, 0])]
    ]
    run = driver(sa.robust_mean(clip=1.0, transform=Shuffle()), values[0])
    result, measurements = run(values, [1, 3, 5])
    np.testing.assert_allclose(result["x"], [0.15, 0.2], atol=1e-6)
    assert (result["n"], measurements["zeroed_count"]) == (5, 1)


def test_the_seed_is_shared_and_new_in_each_round(driver):
    class Draw(sa.Transform):
        def forward(self, tensors, seed):
            return [tf.math.l2_normalize(tf.random.stateless_normal([3], seed))]

    run = driver(robust(Draw()), UPDATES[0])
    first, second = (run(UPDATES[:2])[0] for _ in range(2))
    assert np.linalg.norm(first) == pytest.approx(1, abs=1e-5)
    assert not np.allclose(first, second)


@pytest.mark.parametrize("mean", [robust, private])
def test_a_transform_cannot_pass_its_stretch_or_move_a_zero(mean, driver):
    run = driver(mean(Apply(lambda tensors: [tensors[0] * 0 + 100])), UPDATES[0])
    np.testing.assert_allclose(run(UPDATES)[0], [0.75 / 3**0.5] * 3, atol=1e-6)


def test_results_that_were_shortened_are_counted(driver):
    assert driver(robust(Shuffle()), UPDATES[0])(UPDATES)[1]["shortened_count"] == 0
    longer = np.count_nonzero(3 * np.linalg.norm(CLIPPED, axis=1) > 1)
    _, measurements = driver(robust(Scale(3.0)), UPDATES[0])(UPDATES)
    assert measurements["shortened_count"] == longer > 0


def test_noise_is_sized_for_the_stretch_and_covers_all(driver):
    mean = private(Scale(3.0, stretch=3.0), noise=2.0)
    run = driver(mean, np.zeros(4000, np.float32))
    result, measurements = run(np.zeros((4, 4000), np.float32))
    assert measurements["noise_stddev"] == 2 * 3 / 4
    assert result.std() == pytest.approx(2 / 4, rel=0.1)
    found = sa.audit(run.process.next)
    assert not found.uncovered
    assert found.epsilon(5, 1e-5) == private(None, noise=2.0).epsilon(5, 1e-5)


def test_nan_from_a_transform_is_an_error_unless_that_would_leak(driver):
    log = Apply(lambda tensors: [tf.math.log(tensors[0])])
    with pytest.raises(sa.InputError, match=r"Apply\.forward returned NaN"):
        driver(robust(log), UPDATES[0])(UPDATES)
    assert not driver(private(log), UPDATES[0])(UPDATES)[0].any()


@pytest.mark.parametrize("mean", [robust, private])
def test_an_attack_reaches_the_transformed_update(mean, driver):
    attack = sa.Attack(clients=[0], scale=-100, within_bound=True)
    run = driver(mean([Shuffle(), Scale(2.0, stretch=2.0)]), UPDATES[0], attack=attack)
    expected = (CLIPPED[1:].sum(0) - 2 * CLIPPED[0]) / 4
    np.testing.assert_allclose(run(UPDATES)[0], expected, atol=1e-3)


@pytest.mark.parametrize("mean", [private, verified])
def test_the_stretched_norm_is_proven(mean):
    process = mean(Scale(2.0, stretch=2.0)).create(VECTOR)
    attack = sa.Attack(clients=[1], scale=1.01)
    with sa.simulate(sa.Verified(), attack=attack) as run:
        process.next(process.initialize(), UPDATES)
    assert run.rounds[-1].rejected == (1,)


def test_a_dataclass_shows_its_settings():
    assert repr(robust(Scale(2.0))).endswith("transform=Scale(2.0))")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: robust(Shuffle), "must be an instance"),
        (lambda: robust(Scale(1.0, stretch=0)), "stretch"),
        (lambda: sa.secure_mean(weighted=False, transform=Shuffle()), "must clip"),
        (lambda: robust(Apply(lambda tensors: tensors[0])), "list of float tensors"),
        (lambda: robust(Apply(lambda tensors: [tensors[0][:2]])), "of the shapes"),
    ],
)
def test_a_transform_that_cannot_work_is_refused(make, message):
    with pytest.raises(sa.InputError, match=message):
        make().create(VECTOR)
