"""Client weighting and the proximal term, against TFF and NumPy; and fresh batches."""

import types
from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa

pytestmark = pytest.mark.slow

SPEC = OrderedDict(x=tf.TensorSpec([None, 2]), y=tf.TensorSpec([None, 1]))
SGD = tff.learning.optimizers.build_sgdm(0.1)
SIZES = [2, 5, 17]


def model_fn():
    layer = tf.keras.layers.Dense(1, kernel_initializer="ones")
    model = tf.keras.Sequential([tf.keras.Input([2]), layer])
    loss = tf.keras.losses.MeanSquaredError()
    return tff.learning.models.from_keras_model(model, loss, SPEC)


def datasets():
    values = np.random.default_rng(0).normal(size=(sum(SIZES), 3)).astype(np.float32)
    return [
        list(sa.data.Batches({"x": part[:, :2], "y": part[:, 2:]}, 2))
        for part in np.split(values, np.cumsum(SIZES)[:-1])
    ]


def trained(process, clients):
    with sa.simulate(sa.Plaintext(), min_clients=1):
        state = process.next(process.initialize(), clients).state
        weights = process.get_model_weights(state).trainable
    return np.concatenate(list(map(np.ravel, weights)))


def ours(**options):
    return sa.build_fed_avg(model_fn, SGD, model_aggregator=sa.secure_mean(), **options)


def by_numpy(strength, weights):
    start, ends = np.array([1.0, 1, 0]), []
    for dataset in datasets():
        w = start
        for batch in dataset:
            x = np.c_[batch["x"], np.ones(len(batch["x"]))]
            gradient = 2 * x.T @ (x @ w - batch["y"][:, 0]) / len(x)
            w = w - 0.1 * (gradient + strength * (w - start))
        ends.append(w)
    return np.average(ends, 0, weights)


@pytest.mark.parametrize("weighting", list(tff.learning.ClientWeighting))
def test_weighting_is_tff_s(weighting):
    stock = tff.learning.algorithms.build_weighted_fed_avg(
        model_fn, SGD, client_weighting=weighting
    )
    found = trained(ours(client_weighting=weighting), datasets())
    assert found == pytest.approx(trained(stock, datasets()), abs=1e-5)


def test_the_proximal_term_pulls_towards_the_model_where_tff_s_pushes_away():
    found = trained(ours(proximal_strength=2), datasets())
    assert found == pytest.approx(by_numpy(2, SIZES), abs=1e-5)
    stock = tff.learning.algorithms.build_weighted_fed_prox(model_fn, 2.0, SGD)
    assert trained(stock, datasets()) == pytest.approx(by_numpy(-2, SIZES), abs=1e-5)


def test_given_weights_follow_any_factor():
    start, plain = np.array([1, 1, 0]), ours()
    updates = [start - trained(plain, [dataset]) for dataset in datasets()]
    factors, weights = [1.0, -2.0, 1.0], [7.0, 1.0, 2.0]
    process = ours(client_weighting="given", faulty_clients=True)
    found = trained(process, list(zip(datasets(), factors, weights, strict=True)))
    mean = np.average(np.array(factors)[:, None] * updates, 0, weights)
    assert found == pytest.approx(start - mean, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"client_weighting": "size"}, "client_weighting must be"),
        ({"proximal_strength": -1}, "proximal_strength must be"),
        (
            {"client_weighting": "given", "model_aggregator": sa.private_mean(0.1, 99)},
            "would ignore the weights",
        ),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(sa.InputError, match=message):
        sa.build_fed_avg(model_fn, SGD, **options)


def seen_by(clients, rounds, **options):
    seen = []
    watching = types.SimpleNamespace(
        initialize=int, next=lambda state, cohort: (seen.append(list(cohort)) or 0, {})
    )
    result = sa.run_experiment(watching, clients, rounds, progress=False, **options)
    return seen, result


def order(batches):
    return np.concatenate([batch["x"] for batch in batches]).tolist()


WARDS = {"x": np.arange(40)}, ["east"] * 30 + ["west"] * 10


def test_fresh_batches_are_new_in_each_round_and_keep_their_clients_ids(tmp_path):
    clients = sa.data.partition_by_client(*WARDS).batches(8)
    seen, result = seen_by(clients, 3)
    orders = [order(cohort[0]) for cohort in seen]
    assert all(sorted(one) == list(range(30)) for one in orders)
    assert len(set(map(tuple, orders))) == 3
    assert list(result.clients.client[:2]) == ["east", "west"]
    assert order(seen_by(clients, 1, seed=1)[0][0][0]) != orders[0]

    seen_by(clients, 2, out=tmp_path)
    (last,), _ = seen_by(clients, 3, out=tmp_path, resume=True)
    assert order(last[0]) == orders[2]
    with pytest.raises(sa.InputError, match="batch_size=4"):
        other = sa.data.partition_by_client(*WARDS).batches(4)
        seen_by(other, 4, out=tmp_path, resume=True)


def test_steps_go_through_whole_epochs_at_clients_of_any_size():
    partition = sa.data.partition_by_client(*WARDS)
    (cohort,), _ = seen_by(partition.batches(5, steps=4, with_sizes=True), 1)
    assert [(len(batches), size) for batches, size in cohort] == [(4, 30), (4, 10)]
    east, west = (order(batches) for batches, _ in cohort)
    assert len(set(east)) == 20
    assert sorted(west[:10]) == sorted(west[10:]) == list(range(30, 40))
    assert west[:10] != west[10:]
    with pytest.raises(sa.InputError, match="epochs or steps"):
        partition.batches(5, steps=4, epochs=1)
