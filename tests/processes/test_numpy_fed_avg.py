import dataclasses
import functools
import os
import threading
import time
from collections import Counter

import numpy as np
import pytest
import tensorflow_federated as tff

import tff_secagg as sa

F = np.float32
run = functools.partial(sa.run_experiment, progress=False)
FIRST = {"w": np.zeros(3, F), "b": F(0)}


def clients(count=6):
    random = np.random.default_rng(0)
    xs = [random.normal(size=(4 + n, 3)) for n in range(count)]
    return [(x, x @ [1, 2, 3] + 0.5) for x in xs]


def fit(weights, client):
    x, y = client
    error = x @ weights["w"] + weights["b"] - y
    weights["w"] -= 0.1 * error @ x / len(y)
    weights["b"] -= 0.1 * error.mean()
    return weights, len(y), {"loss": np.mean(error**2)}


@functools.cache
def exact():
    momentum = tff.learning.optimizers.build_sgdm(1.0, 0.5)
    return sa.build_numpy_fed_avg(
        fit, FIRST, momentum, model_aggregator=sa.secure_mean()
    )


def test_it_is_fed_avg_on_the_clients_that_finish():
    data, weights, velocity = clients(), np.zeros(4), np.zeros(4)
    with sa.simulate(dropout=sa.Dropout(clients=[1])):
        result = run(exact(), data, 3)
    del data[1]
    for row in result.history.itertuples():
        fitted = [fit({"w": weights[:3].copy(), "b": weights[3]}, one) for one in data]
        sizes = [size for _, size, _ in fitted]
        updates = [weights - np.r_[own["w"], own["b"]] for own, _, _ in fitted]
        velocity = 0.5 * velocity + np.average(updates, 0, sizes)
        weights = weights - velocity
        losses = [metrics["loss"] for _, _, metrics in fitted]
        assert row.train_loss == pytest.approx(np.average(losses, 0, sizes), rel=1e-5)
        assert row.train_num_examples == sum(sizes)
    trained = exact().get_model_weights(result.state)
    np.testing.assert_allclose(np.r_[trained["w"], trained["b"]], weights, rtol=1e-5)
    assert not FIRST["w"].any()


def test_fit_runs_once_for_each_client_on_several_threads_and_bytes_count():
    calls, threads = Counter(), set()

    def counting(weights, client):
        calls[client] += 1
        threads.add(threading.get_ident())
        return [weights[0] + 1e-3], 1, {"loss": 1.0}

    process = sa.build_numpy_fed_avg(counting, [np.zeros(10_000, F)])
    with sa.simulate(network=sa.Network(downlink=40_000)):
        history = run(process, range(8), 2).history
    assert calls == dict.fromkeys(range(8), 2)
    assert len(threads - {threading.get_ident()}) >= 2 or os.cpu_count() == 1
    assert history.download_bytes.between(40_000, 40_300).all()
    assert history.simulated_seconds.between(1, 1.01).all()
    assert not sa.audit(process.computation).leaks


def test_fit_gets_what_its_client_downloaded():
    seen = []

    def noting(weights, client):
        seen.append(float(weights[0]))
        return weights, 1, {}

    def altering(message, forward):
        if message.phase == "broadcast":
            before, after = F(1.5).tobytes(), F(2.5).tobytes()
            payload = bytes(message.payload).replace(before, after)
            message = dataclasses.replace(message, payload=payload)
        return forward(message)

    process = sa.build_numpy_fed_avg(noting, np.array([1.5], F), metric_names=[])
    with sa.simulate(sa.Plaintext(), hooks=[altering]):
        process.next(process.initialize(), range(3))
    assert seen == [2.5] * 3


def test_one_shared_model_is_refused_unless_clients_take_turns():
    model, meet = np.zeros(100, F), threading.Barrier(2, timeout=5)

    def shared(weights, client, wait):
        if wait and client < 2:
            meet.wait()  # Both threads take part.
        model[:] = weights + client / 100
        return model, 1, {}

    options = {"metric_names": [], "model_aggregator": sa.secure_mean()}
    build = functools.partial(sa.build_numpy_fed_avg, weights=model, **options)
    racing = build(functools.partial(shared, wait=True), concurrent=True)
    careful = build(functools.partial(shared, wait=False), concurrent=False)
    with pytest.raises(sa.InputError, match="concurrent=False"):
        run(racing, range(9), 1)
    weights = careful.get_model_weights(run(careful, range(9), 1).state)
    np.testing.assert_allclose(weights, 0.04, rtol=1e-5)


class Model:
    def train(self, weights, target):
        self.weights = weights + target
        time.sleep(0.005)  # Another thread would now overwrite them.
        return self.weights.copy(), 1, {"error": abs(self.weights[0] - target)}


@pytest.mark.parametrize("holder", ["fit", "clients"])
def test_by_default_a_shared_model_gives_each_client_its_own_update(holder):
    model, targets = Model(), np.arange(8) / 100
    function, data = model.train, targets
    if holder == "clients":
        data = [(model, target) for target in targets]

        def function(weights, client):
            return client[0].train(weights, client[1])

    process = sa.build_numpy_fed_avg(function, np.zeros(2))
    result = run(process, data, 1)
    assert result.history.train_error[0] == 0
    np.testing.assert_allclose(result.state.weights[0], 0.035, rtol=1e-4)


@pytest.mark.parametrize(
    ("returned", "error", "message"),
    [
        (lambda: 1 / 0, sa.ExecutionError, "client 'c': ZeroDivisionError"),
        (lambda: ([np.zeros(3)], 1, {}), sa.InputError, r"'c', weights\[0\] .* \(3,\)"),
        (lambda: ([np.zeros(1)], 1, {}), sa.InputError, r"'c', weights\[0\] .* \(1,\)"),
        (lambda: ([], 1, {}), sa.InputError, "client 'c' must be arranged like"),
        (lambda: [np.zeros(2)], sa.InputError, "did not for client 'c'"),
        (lambda: ([np.zeros(2)], -1, {}), sa.InputError, "examples .* 'c' is -1"),
        (
            lambda: ([np.zeros(2)], 1, {"a": 1}),
            sa.InputError,
            r"\['a'\] for client 'c'",
        ),
        (
            lambda: ([np.zeros(2)], 1, {"a": "x"}),
            sa.InputError,
            "'c' must be one number",
        ),
    ],
    ids=["raises", "longer", "shorter", "empty", "bare", "negative", "other", "text"],
)
def test_what_goes_wrong_names_the_client(misbehaving, returned, error, message):
    with (
        sa.simulate() as simulation,
        simulation.cohort(["a", "b", "c"]),
        pytest.raises(error, match=message),
    ):
        misbehaving.next(misbehaving.initialize(), [None, None, returned])


@pytest.fixture(scope="module")
def misbehaving():
    def as_told(weights, client):
        return client() if client else (weights, 1, {})

    return sa.build_numpy_fed_avg(as_told, [np.zeros(2, F)])


def test_counters_move_and_a_client_without_data_does_no_harm():
    def counting(weights, rows):
        metrics = {"loss": 2.0} if rows else {}
        return (weights[0] + 0.25, weights[1] + 5), rows, metrics

    process = sa.build_numpy_fed_avg(counting, (np.zeros(1), np.int64(10)))
    result = run(process, [0, 3, 4, 5], 1)
    floats, counter = process.get_model_weights(result.state)
    assert (floats[0], counter, result.history.train_loss[0]) == (0.25, 15, 2)


def test_attackers_are_bound_by_proofs():
    mean = sa.verified_mean(clip=1.0, max_weight=10)
    process = sa.build_numpy_fed_avg(fit, FIRST, model_aggregator=mean)
    with sa.simulate(
        sa.Plaintext(verify=True), attack=sa.Attack(clients=[2], scale=-99)
    ):
        result = run(process, clients(), 1)
    assert result.clients.query("outcome == 'rejected'").client.tolist() == [2]


@pytest.mark.parametrize("noise", ["sampled", "correlated"])
def test_its_privacy_is_read_from_its_computation(noise):
    mean, cohorts = sa.private_mean(1.0, 3, clip=1.0), {"sampling_rate": 0.5}
    if noise == "correlated":
        pattern = {"min_separation": 2, "max_participations": 2}
        mean = sa.correlated_private_mean(1.0, 3, clip=1.0, **pattern)
        cohorts = {"cohort_size": 3}
    process = sa.build_numpy_fed_avg(fit, FIRST, model_aggregator=mean)
    result = run(process, clients(), 3, **cohorts)
    spent = mean.epsilon(3, 1e-5, sampling_rate=cohorts.get("sampling_rate"))
    assert result.epsilon == pytest.approx(spent)
    assert not result.history.columns.str.startswith("train").any()


def test_a_new_process_resumes_the_run(tmp_path):
    def final(*rounds):
        for count in rounds:
            process = sa.build_numpy_fed_avg(fit, FIRST)
            out = tmp_path / str(len(rounds))
            result = run(process, clients(), count, cohort_size=4, out=out, resume=True)
        return process.get_model_weights(result.state)["w"].tolist()

    assert final(2, 4) == final(4)


def test_slips_are_named():
    private = {"model_aggregator": sa.private_mean(1.0, 50)}
    with pytest.raises(sa.InputError, match=r"integers are weights\['batches'\]"):
        sa.build_numpy_fed_avg(fit, {"w": F(0), "batches": 0}, **private)
    with pytest.raises(sa.InputError, match="leave metric_names out"):
        sa.build_numpy_fed_avg(fit, FIRST, metric_names=["loss"], **private)
    with pytest.raises(sa.InputError, match="neither client_state"):
        run(exact(), clients(), 1, client_state=0.0)


def test_it_says_that_it_needs_our_runtime():
    with sa.simulate():
        state = exact().initialize()
    with pytest.raises(sa.InputError, match=r"sa\.simulate"):
        exact().next(state, clients())
