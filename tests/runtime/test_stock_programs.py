"""Unchanged programs from TFF's libraries agree with TFF's test runtime."""

from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tensorflow_privacy

import tff_secagg as sa

pytestmark = pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning")
aggregators, algorithms = tff.aggregators, tff.learning.algorithms
sgd = tff.learning.optimizers.build_sgdm
VALUE = tff.to_type(OrderedDict(w=tff.TensorType(np.float32, [8]), b=np.float32))
BATCH = OrderedDict(x=tf.TensorSpec([None, 3]), y=tf.TensorSpec([None, 1]))


def model():
    initializer = tf.keras.initializers.Constant(0.1)
    layer = tf.keras.layers.Dense(1, kernel_initializer=initializer, input_shape=(3,))
    return tff.learning.models.from_keras_model(
        tf.keras.Sequential([layer]), tf.keras.losses.MeanSquaredError(), BATCH
    )


def client_data():
    rng = np.random.default_rng(0)
    xs = [rng.normal(size=(rows, 3)).astype(np.float32) for rows in (3, 5, 8, 2)]
    rows = [OrderedDict(x=x, y=x[:, :1] - x[:, 1:2]) for x in xs]
    return [tf.data.Dataset.from_tensor_slices(own).batch(2) for own in rows]


def two_rounds(process, *arguments):
    first = process.next(process.initialize(), *arguments)
    return process.next(first.state, *arguments)


def assert_agree(stock_tff, run):
    with sa.simulate():
        ours = run()
    with stock_tff():
        theirs = run()
    tf.nest.assert_same_structure(ours, theirs)
    for one, other in zip(tf.nest.flatten(ours), tf.nest.flatten(theirs), strict=True):
        assert np.asarray(one).dtype == np.asarray(other).dtype
        if isinstance(one, bytes):
            assert one == other
        else:
            np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5)


FACTORIES = {
    "secure": tff.learning.secure_aggregator,
    "robust": tff.learning.robust_aggregator,
    "secure sum": lambda: aggregators.SecureSumFactory(1.0, -0.5),
    "noiseless privacy": lambda: aggregators.DifferentiallyPrivateFactory(
        tensorflow_privacy.GaussianSumQuery(1.0, 0.0)
    ),
    "concatenated": lambda: aggregators.concat_factory(
        aggregators.UnweightedMeanFactory()
    ),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_aggregator(name, stock_tff):
    factory = FACTORIES[name]()
    rng = np.random.default_rng(1)
    values = [
        OrderedDict(w=rng.normal(size=8).astype("f4"), b=b) for b in (0.5, 99.0, -1.0)
    ]
    if isinstance(factory, aggregators.WeightedAggregationFactory):
        process = factory.create(VALUE, tff.TensorType(np.float32))
        assert_agree(stock_tff, lambda: two_rounds(process, values, [1.0, 2.0, 3.0]))
    else:
        process = factory.create(VALUE)
        assert_agree(stock_tff, lambda: two_rounds(process, values))


def test_modular_sum_in_a_symmetric_range():
    factory = aggregators.SecureModularSumFactory(5, symmetric_range=True)
    process = factory.create(tff.TensorType(np.int32, [2]))
    with sa.simulate():
        total = two_rounds(process, [[-4, 3], [-3, 3], [1, -2]]).result
    assert total.tolist() == [3, 4]  # Modulo 9, from -4 to 4.


def test_rotation_is_undone():
    process = aggregators.HadamardTransformFactory().create(
        tff.TensorType(np.float32, [5])
    )
    values = np.arange(15, dtype=np.float32).reshape(3, 5)
    with sa.simulate():
        np.testing.assert_allclose(
            two_rounds(process, list(values)).result, values.sum(0), rtol=1e-5
        )


def test_reservoir_sampling():
    process = aggregators.UnweightedReservoirSamplingFactory(3).create(
        tff.TensorType(np.int32)
    )
    with sa.simulate():
        sample = two_rounds(process, list(range(10, 20))).result
    assert len(set(sample)) == 3
    assert set(sample) <= set(range(10, 20))


ALGORITHMS = {
    "secure FedAvg": lambda: algorithms.build_weighted_fed_avg(
        model,
        sgd(0.1),
        model_aggregator=tff.learning.secure_aggregator(),
        metrics_aggregator=tff.learning.metrics.secure_sum_then_finalize,
    ),
    "FedProx": lambda: algorithms.build_unweighted_fed_prox(
        model,
        0.5,
        sgd(0.1),
        loop_implementation=tff.learning.LoopImplementation.DATASET_ITERATOR,
    ),
    "FedSGD": lambda: algorithms.build_fed_sgd(model, sgd(0.1)),
    "Mime": lambda: algorithms.build_weighted_mime_lite(model, sgd(0.1, momentum=0.9)),
    "evaluation": lambda: algorithms.build_fed_eval(model),
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_learning_algorithm(name, stock_tff):
    process = ALGORITHMS[name]()
    assert_agree(stock_tff, lambda: two_rounds(process, client_data()))


def test_kmeans(stock_tff):
    process = algorithms.build_fed_kmeans(2, (3,), random_seed=(1, 2))
    points = [data.unbatch().map(lambda row: row["x"]) for data in client_data()]
    assert_agree(stock_tff, lambda: two_rounds(process, points))


def test_run_training_process(stock_tff):
    process = algorithms.build_weighted_fed_avg(model, sgd(0.1))
    run = tff.simulation.run_training_process
    assert_agree(stock_tff, lambda: run(process, lambda _: client_data(), 2))


def test_heavy_hitters():
    find = tff.analytics.heavy_hitters.iblt.build_iblt_computation(
        capacity=10, string_max_bytes=8, secure_sum_bitwidth=32
    )
    words = [["sum", "share"], ["sum", "sum"], ["mask"]]
    with sa.simulate() as run:
        found = find(
            [tf.data.Dataset.from_tensor_slices(own).batch(1) for own in words]
        )
    counts = dict(zip(found.heavy_hitters, found.heavy_hitters_counts, strict=True))
    assert counts == {b"sum": 3, b"share": 1, b"mask": 1}
    assert run.rounds[0].contributors == (0, 1, 2)


def test_fed_avg_with_distributed_privacy_builds_and_learns():
    aggregator = tff.learning.ddp_secure_aggregator(0.01, 4, bits=20)
    process = algorithms.build_unweighted_fed_avg(
        model, sgd(0.1), model_aggregator=aggregator
    )
    with sa.simulate():
        state, losses = process.initialize(), []
        for _ in range(5):
            output = process.next(state, client_data())
            state = output.state
            losses.append(output.metrics["client_work"]["train"]["loss"])
    assert losses[-1] < 0.8 * losses[0]


def test_training_resumes_through_a_state_manager(tmp_path):
    process = algorithms.build_weighted_fed_avg(model, sgd(0.1))
    manager = tff.program.FileProgramStateManager(tmp_path)

    def train(rounds, **options):
        run = tff.simulation.run_training_process
        state = run(process, lambda _: client_data(), rounds, **options)
        return state.global_model_weights.trainable[0].tolist()

    with sa.simulate():
        after_one = train(1, program_state_manager=manager)
        assert train(2, program_state_manager=manager) == train(2) != after_one
