"""Real worker processes on loopback."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import dask
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from distributed import Client, LocalCluster, Status, Worker

import tff_secagg as sa
from tff_secagg.executor import datasets
from tff_secagg.network import Session
from tff_secagg.protocols.layout import Layout
from tff_secagg.runtime.dask import cluster as cluster_module
from tff_secagg.runtime.dask.cluster import Cluster, Lost
from tff_secagg.runtime.dask.workers import DaskWorkers

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning"),
]
federated, local = tff.federated_computation, tff.tensorflow.computation
PROTOCOLS = [sa.Plaintext(), sa.Additive(), sa.Threshold(), sa.Pairwise(dropout=0.5)]
NUMBERS = tff.FederatedType(np.int64, tff.CLIENTS)
FLAGS = [2**client for client in range(12)]
LOOPBACK = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "dashboard_address": "127.0.0.1:0",
    "memory_limit": None,
}


@pytest.fixture(scope="module")
def running():
    with (
        # By default, Dask gives up on a killed worker that needs over 15 s to return.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "10 minutes"}),
        LocalCluster(
            n_workers=2, threads_per_worker=2, silence_logs=50, **LOOPBACK
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(running):
    running.wait_for_workers(2, timeout=120)
    return running


@federated(NUMBERS)
def every_kind(values):
    add = local(lambda a, b: a + b, np.int64, np.int64)
    same = local(lambda x: x, np.int64)
    return (
        tff.federated_secure_sum_bitwidth(values, 40),
        tff.federated_sum(values),
        tff.federated_aggregate(values, np.int64(0), add, add, same),
    )


@federated(NUMBERS)
def two_stages(values):
    total = tff.federated_secure_sum_bitwidth(values, 40)
    pair = (tff.federated_broadcast(total), values)
    rest = tff.federated_map(local(lambda everyone, own: everyone - own), pair)
    return total, tff.federated_secure_sum_bitwidth(rest, 40)


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
def test_results_and_reports_equal_those_of_one_process(client, protocol):
    seen = []
    for cluster in (None, client):
        dropout = sa.Dropout(0.25, seed=3)
        with sa.simulate(
            protocol, dropout=dropout, cluster=cluster, transcript=True, strict=False
        ) as run:
            results = every_kind(FLAGS), two_stages(FLAGS)
        reports = [
            (r.contributors, list(r.traffic.uploaded), len(list(r.transcript)))
            for r in run.rounds
        ]
        seen.append((results, reports))
    assert seen[0] == seen[1]
    assert len(run.rounds[0].contributors) < len(FLAGS)
    assert results[0] == (sum(2**c for c in run.rounds[0].contributors),) * 3


def test_datasets_open_shapes_and_client_results(client):
    rows = tff.SequenceType(np.int64)

    @local(rows)
    def first_two(data):
        return data.batch(2).take(1).get_single_element(), data.skip(2)

    @federated(tff.FederatedType(rows, tff.CLIENTS))
    def run(data):
        parts = tff.federated_map(first_two, data)
        return tff.federated_secure_sum(parts[0], 9), parts[1]

    with sa.simulate(cluster=client, strict=False):
        total, rests = run([tf.data.Dataset.range(n, n + 3) for n in range(4)])
    assert total.tolist() == [6, 10]
    assert [list(rest.as_numpy_iterator()) for rest in rests] == [[2], [3], [4], [5]]


@pytest.mark.parametrize("wire_bits", [None, 16])
def test_training_gives_the_model_of_one_process(client, wire_bits):
    def model():
        layers = [
            tf.keras.layers.Dropout(0.5, seed=1, input_shape=(2,)),
            tf.keras.layers.Dense(1, kernel_initializer="zeros"),
        ]
        spec = tf.TensorSpec([None, 2]), tf.TensorSpec([None, 1])
        loss = tf.keras.losses.MeanSquaredError()
        return tff.learning.models.from_keras_model(
            tf.keras.Sequential(layers), loss, spec
        )

    class Lazy:
        def __len__(self):
            return 5

        def __getitem__(self, position):
            x = np.random.default_rng(position).random((6, 2), np.float32)
            return tf.data.Dataset.from_tensor_slices((x, x[:, :1])).batch(3)

    process = tff.learning.algorithms.build_weighted_fed_avg(
        model,
        tff.learning.optimizers.build_sgdm(0.1),
        model_aggregator=sa.robust_mean(wire_bits=wire_bits),
    )
    kernels = []
    for cluster in (None, client):
        with sa.simulate(cluster=cluster, strict=False):
            state = process.next(process.initialize(), Lazy()).state
        kernels.append(state.global_model_weights.trainable[0].tolist())
    assert kernels[0] == kernels[1] != [[0], [0]]


def test_fit_runs_once_on_the_workers_and_its_errors_name_the_client(client, tmp_path):
    def fit(weights, number):
        (tmp_path / f"{number} in {os.getpid()}").touch(exist_ok=False)
        return weights + 1 / number, 1, {"loss": number}

    options = {"model_aggregator": sa.secure_mean(), "metric_names": ["loss"]}
    process = sa.build_numpy_fed_avg(fit, np.zeros(3), **options)
    with sa.simulate(cluster=client) as run:
        state, metrics = process.next(process.initialize(), [1, 2, 4, 8])
        calls = [path.name.split(" in ") for path in sorted(tmp_path.iterdir())]
        with run.cohort(["a", "b", "c"]), pytest.raises(sa.ExecutionError, match="'c'"):
            process.next(state, [5, 6, 0])
    np.testing.assert_allclose(process.get_model_weights(state), 15 / 32)
    assert metrics["training"]["loss"] == 15 / 4
    assert [number for number, _ in calls] == ["1", "2", "4", "8"]
    assert str(os.getpid()) not in {pid for _, pid in calls}


def test_hooks_run_on_workers_and_the_plan_travels_once(client, tmp_path, monkeypatch):
    def note_process(message, forward):
        if message.phase == "upload":
            (tmp_path / str(os.getpid())).touch()
        forward(message)

    puts, put = Counter(), Cluster.put

    def counted(self, packed, worker):
        puts[worker] += 1
        return put(self, packed, worker)

    monkeypatch.setattr(Cluster, "put", counted)
    with sa.simulate(cluster=client, hooks=[note_process], strict=False):
        for _ in range(3):
            every_kind(FLAGS)
    assert {int(f.name) for f in tmp_path.iterdir()} == set(
        client.run(os.getpid).values()
    )
    assert list(puts.values()) == [1 + 3] * 2


def test_bad_input_is_named_from_a_worker(client):
    count = federated(
        lambda data: tff.federated_sum(tff.sequence_sum(data)),
        tff.FederatedType(tff.SequenceType(np.int32), tff.CLIENTS),
    )
    signature = tf.TensorSpec([], tf.int32)
    generated = tf.data.Dataset.from_generator(lambda: [1], output_signature=signature)
    with sa.simulate(cluster=client, strict=False):
        with pytest.raises(sa.InputError, match=r"(?s)cannot be sent.*client ids"):
            count([generated] * 3)
        with pytest.raises(sa.InputError, match=r"(?i)client 2"):
            every_kind([1, 2, -3])
        assert every_kind([1, 2, 3]) == (6, 6, 6)


def test_a_lazy_sequence_may_hold_a_computation(client):
    square = local(lambda n: n * n, np.int64)

    class Lazy:
        def __len__(self):
            return 4

        def __getitem__(self, position):
            return square(position)

    with sa.simulate(cluster=client, strict=False):
        assert every_kind(Lazy()) == (14, 14, 14)


def test_an_answer_may_take_longer_to_arrive_than_a_poll(client, monkeypatch):
    monkeypatch.setattr(cluster_module, "_POLL_SECONDS", 0.005)
    cluster = Cluster(client)
    worker = next(iter(cluster.threads()))
    future = cluster.submit(worker, bytes, 30_000_000)
    assert len(cluster.result(future, worker)) == 30_000_000


def wait_until(happened, seconds=60):
    deadline = time.monotonic() + seconds
    while not happened():
        assert time.monotonic() < deadline, f"It did not happen in {seconds} seconds."
        time.sleep(0.01)


def test_a_worker_that_returns_at_its_address_does_not_repeat_work(tmp_path):
    runs, retired = tmp_path / "runs", tmp_path / "retired"

    def work():
        with runs.open("a") as log:
            log.write("x")
        wait_until(retired.exists)

    async def replace(old):
        await old.close_gracefully()
        return await Worker(old.scheduler.address, port=old.port, **LOOPBACK)

    with (
        LocalCluster(n_workers=2, processes=False, **LOOPBACK) as threads,
        Client(threads, set_as_default=False) as client,
    ):
        cluster, old = Cluster(client), threads.workers[0]
        future = cluster.submit_once(old.address, work)
        wait_until(runs.exists)
        old.executors.pop("default").shutdown(wait=False)  # Closing would wait for it.
        new = threads.sync(replace, old)
        retired.touch()
        with pytest.raises(Lost):
            cluster.result(future, new.address)
        assert (
            cluster.result(cluster.submit_once(new.address, abs, -1), new.address) == 1
        )
        threads.sync(new.close)
    assert runs.read_text() == "x"


def test_every_worker_gives_the_same_random_slice_for_a_key(client):
    pick = local(lambda _, key: tf.random.uniform([]), np.int32, np.int32)

    @federated(tff.FederatedType(tff.TensorType(np.int32, [1]), tff.CLIENTS))
    def run(keys):
        one = tff.federated_value(1, tff.SERVER)
        return tff.sequence_sum(tff.federated_secure_select(keys, one, one, pick))

    with sa.simulate(cluster=client, strict=False):
        assert len(set(run([[1]] * 6))) == 1


@pytest.fixture
def in_process():
    with (
        LocalCluster(n_workers=2, processes=False, **LOOPBACK) as threads,
        Client(threads, set_as_default=False) as client,
    ):
        yield client


def pause(client, number):
    """Pauses a worker as a lack of memory would, and returns what resumes it."""
    worker, scheduler = client.cluster.workers[number], client.cluster.scheduler
    worker.loop.add_callback(setattr, worker, "status", Status.paused)
    wait_until(lambda: scheduler.workers[worker.address].status == Status.paused)
    return lambda: worker.loop.add_callback(setattr, worker, "status", Status.running)


def test_a_paused_worker_is_passed_over(in_process):
    pause(in_process, 0)
    with sa.simulate(sa.Pairwise(), cluster=in_process, strict=False):
        assert every_kind(FLAGS) == (sum(FLAGS),) * 3


@pytest.mark.parametrize("resumes", [True, False])
def test_a_paused_worker_that_holds_values_is_waited_for(
    in_process, resumes, monkeypatch
):
    release = Session.release

    def pause_before_the_first_release(session):
        monkeypatch.setattr(Session, "release", release)
        resume = pause(in_process, 1)
        if resumes:
            threading.Timer(3, resume).start()  # Longer than a scatter waits.
        return release(session)

    monkeypatch.setattr(Session, "release", pause_before_the_first_release)
    with sa.simulate(cluster=in_process):
        if resumes:
            assert two_stages(FLAGS) == (sum(FLAGS), 11 * sum(FLAGS))
        else:
            monkeypatch.setattr(cluster_module, "_WAIT_FOR_WORKERS_SECONDS", 0.5)
            with pytest.raises(sa.ExecutionError, match="stayed paused"):
                two_stages(FLAGS)


def test_an_adaptive_cluster_starts_from_no_worker():
    with (
        LocalCluster(n_workers=0, processes=False, **LOOPBACK) as threads,
        Client(threads, set_as_default=False) as client,
        sa.simulate(cluster=client, strict=False),
    ):
        threads.adapt(minimum=0, maximum=2, interval="100ms")
        assert two_stages(FLAGS) == (sum(FLAGS), 11 * sum(FLAGS))
        time.sleep(1)  # Long enough for it to retire what it can.
        assert every_kind(FLAGS) == (sum(FLAGS),) * 3


def test_a_scheduler_without_the_package_is_named(tmp_path):
    address = tmp_path / "scheduler.json"
    hidden = (
        "import sys; sys.modules['tff_secagg'] = None\n"
        "from distributed.cli.dask_scheduler import main; main()"
    )
    flags = ["--host", "127.0.0.1", "--port", "0", "--scheduler-file", address]
    flags += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    scheduler = subprocess.Popen(
        [sys.executable, "-c", hidden, *flags], stderr=subprocess.DEVNULL
    )
    try:
        with (
            Client(scheduler_file=address, set_as_default=False) as client,
            pytest.raises(
                sa.ExecutionError, match="scheduler cannot import tff_secagg"
            ),
            sa.simulate(cluster=client, strict=False),
        ):
            every_kind(FLAGS)
    finally:
        scheduler.kill()
        scheduler.wait()


def killing_hook(folder, phase, party):
    """Kills the worker that first carries such a message, and logs all uploads."""

    def hook(message, forward):
        if message.phase == "upload" and message.sender == "client 8":
            with (folder / f"uploads to {message.recipient}").open("a") as log:
                log.write(message.payload[-5:].hex() + "\n")
        marker = folder / "killed"
        hit = message.phase == phase and party in (message.sender, message.recipient)
        if hit and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        forward(message)

    return hook


@pytest.mark.parametrize("protocol", [sa.Additive(), sa.Pairwise()], ids=repr)
def test_a_killed_worker_loses_no_client_and_reuses_no_mask(client, protocol, tmp_path):
    hook = killing_hook(tmp_path, "upload", "client 9")
    with sa.simulate(protocol, cluster=client, hooks=[hook], strict=False) as run:
        assert every_kind(FLAGS) == (sum(FLAGS),) * 3
    assert run.rounds[0].contributors == tuple(range(12))
    logs = list(tmp_path.glob("uploads*"))
    assert len(logs) == protocol.servers
    for log in logs:
        before, after = log.read_text().split()
        assert before != after
    assert (tmp_path / "killed").exists()


@pytest.mark.parametrize("kill", [False, True])
def test_pairwise_unmasks_on_workers_and_masks_serve_once(client, tmp_path, kill):
    class Noted(sa.Pairwise):
        def layout(self, segments, clients):
            layout = super().layout(segments, clients)
            layout.__class__ = NotedLayout
            return layout

    class NotedLayout(Layout):
        def from_blocks(self, arrays):
            vector = super().from_blocks(arrays)
            masked = vector.masked

            def noted(seeds):  # Only the server puts masks on a sum.
                seeds = list(seeds)
                if kill and not (tmp_path / "killed").exists() and os.getpid() != here:
                    (tmp_path / "killed").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                with (tmp_path / f"seeds {os.getpid()}").open("a") as log:
                    log.writelines(seed.hex() + "\n" for _, seed in seeds)
                return masked(seeds)

            vector.masked = noted
            return vector

    def note_upload(message, forward):
        if message.phase == "upload":
            with (tmp_path / "uploads").open("a") as log:
                log.write(message.sender + "\n")
        forward(message)

    here, dropout = os.getpid(), sa.Dropout(clients=[5], phase="deliver")
    with sa.simulate(
        Noted(), cluster=client, dropout=dropout, hooks=[note_upload], strict=False
    ):
        assert every_kind(FLAGS) == (sum(FLAGS) - 2**5,) * 3
    uploads = (tmp_path / "uploads").read_text().splitlines()
    assert len(uploads) == len(set(uploads)) == 11
    assert not (tmp_path / f"seeds {here}").exists()
    seeds = [s for log in tmp_path.glob("seeds *") for s in log.read_text().split()]
    assert len(seeds) == len(set(seeds)) == 11 + 11  # Self masks, and client 5's pairs.
    assert (tmp_path / "killed").exists() == kill


def test_work_is_not_redone_after_a_release(client, tmp_path):
    hook = killing_hook(tmp_path, "broadcast", "client 9")
    with sa.simulate(cluster=client, hooks=[hook]):
        with pytest.raises(sa.RoundAborted, match="worker died") as caught:
            two_stages(FLAGS)
        assert caught.value.released_stages == 1
        assert two_stages(FLAGS) == (sum(FLAGS), 11 * sum(FLAGS))


def cached(value):
    return tf.data.Dataset.from_tensor_slices(np.full(3, value, np.int64)).cache()


def test_a_cached_dataset_is_not_taken_for_one_that_the_worker_has(client):
    sent = [cached(1), cached(10), cached(100)]
    text = b"".join(
        datasets.serialize(tf.data.experimental.to_variant(one)) for one in sent
    )
    highest = max(map(int, re.findall(rb"MemoryCache_(\d+)", text)))

    def fill_caches_of_the_same_names(dask_worker):
        import tensorflow as tf

        own = [tf.data.Dataset.range(3).cache() for _ in range(highest + 1)]
        dask_worker.cached_datasets = own
        return sum(len(list(one)) for one in own)

    client.run(fill_caches_of_the_same_names)
    rows = tff.SequenceType(np.int64)
    add = local(lambda data: data.reduce(np.int64(0), tf.add), rows)
    sums = federated(
        lambda data: tff.federated_map(add, data), tff.FederatedType(rows, tff.CLIENTS)
    )
    with sa.simulate(cluster=client, strict=False):
        assert sums(sent) == [3, 30, 300]


@pytest.mark.parametrize("protocol", [sa.Additive(), sa.Pairwise()], ids=repr)
@pytest.mark.parametrize("moment", ["between stages", "as a stage starts"])
def test_a_worker_may_retire_after_a_release(protocol, moment, monkeypatch):
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, processes=False, silence_logs=50, **LOOPBACK
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        retiring = [min(client.nthreads())]
        step = "run" if moment == "between stages" else "_start"
        original = getattr(DaskWorkers, step)

        def retire_first(workers, *arguments):
            if workers._holders and retiring:
                client.retire_workers([retiring.pop()], close_workers=True)
            return original(workers, *arguments)

        monkeypatch.setattr(DaskWorkers, step, retire_first)
        with sa.simulate(protocol, cluster=client):
            assert two_stages(FLAGS) == (sum(FLAGS), 11 * sum(FLAGS))
        assert not retiring
