"""Unchanged programs from TFF's libraries agree with TFF's test runtime."""

import inspect

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tests.programs.catalogue import CATALOGUE, client_data, model, two_rounds

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning"),
]
aggregators, algorithms = tff.aggregators, tff.learning.algorithms
sgd = tff.learning.optimizers.build_sgdm


def assert_agree(stock_tff, run):
    with sa.simulate(strict=False):
        ours = run()
    with stock_tff():
        theirs = run()
    tf.nest.assert_same_structure(ours, theirs, expand_composites=True)
    leaves = [tf.nest.flatten(x, expand_composites=True) for x in (ours, theirs)]
    assert leaves[0]
    for one, other in zip(*leaves, strict=True):
        one, other = np.asarray(one), np.asarray(other)
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        if one.dtype.kind == "f":
            np.testing.assert_allclose(
                one, other, rtol=1e-4, atol=1e-5, equal_nan=False
            )
        else:
            assert one.tolist() == other.tolist()


@pytest.mark.parametrize("name", CATALOGUE)
def test_factory_or_builder(name, stock_tff):
    assert_agree(stock_tff, CATALOGUE[name]())


def builders_in(module):
    """Name what a public namespace offers for making computations and processes."""
    for name, member in vars(module).items():
        if name.startswith("_"):
            continue
        if inspect.isclass(member) and name.endswith(("Factory", "Process")):
            presets = [
                f"{name}.{method}"
                for method, value in vars(member).items()
                if isinstance(value, classmethod)
            ]
            yield from presets or ([] if inspect.isabstract(member) else [name])
        elif inspect.isfunction(member) and (
            module is aggregators or name.startswith(("build_", "create_federated_"))
        ):
            yield name


def test_the_catalogue_lacks_nothing():
    analytics = tff.analytics
    namespaces = [
        aggregators,
        algorithms,
        analytics,
        analytics.count_distinct,
        analytics.data_processing,
        analytics.differential_privacy,
        analytics.heavy_hitters.iblt,
        analytics.histogram_processing,
    ]
    public = {name for module in namespaces for name in builders_in(module)}
    # Any other class with presets is made through one of them.
    assert public | {"DifferentiallyPrivateFactory"} == set(CATALOGUE)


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
    with sa.simulate(strict=False):
        np.testing.assert_allclose(
            two_rounds(process, list(values)).result, values.sum(0), rtol=1e-5
        )


def test_reservoir_sampling():
    process = aggregators.UnweightedReservoirSamplingFactory(3).create(
        tff.TensorType(np.int32)
    )
    with sa.simulate(strict=False):
        sample = two_rounds(process, list(range(10, 20))).result
    assert len(set(sample)) == 3
    assert set(sample) <= set(range(10, 20))


def test_run_training_process(stock_tff):
    process = algorithms.build_weighted_fed_avg(model, sgd(0.1))
    run = tff.simulation.run_training_process
    assert_agree(stock_tff, lambda: run(process, lambda _: client_data(), 2))


def test_heavy_hitters():
    find = CATALOGUE["build_iblt_computation"]()
    with sa.simulate() as run:
        counts = find()
    assert counts == {b"sum": 3, b"share": 1, b"mask": 1}
    assert run.rounds[0].contributors == (0, 1, 2)


def test_fed_avg_with_distributed_privacy_builds_and_learns():
    aggregator = tff.learning.ddp_secure_aggregator(0.01, 4, bits=20)
    process = algorithms.build_unweighted_fed_avg(
        model, sgd(0.1), model_aggregator=aggregator
    )
    with sa.simulate(strict=False):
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

    with sa.simulate(strict=False):
        after_one = train(1, program_state_manager=manager)
        assert train(2, program_state_manager=manager) == train(2) != after_one
