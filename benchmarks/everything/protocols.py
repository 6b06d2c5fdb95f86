"""Each protocol and each setting of the network, beside the same call without it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping

import numpy as np
import tensorflow_federated as tff

import tff_secagg as sa
from benchmarks.everything.timing import Row, Trial, within
from benchmarks.updates import update
from tff_secagg.protocols import Protocol

LARGEST = 2**16 - 1


def a_sum(clients: int, size: int, **settings: object) -> Trial:
    """Time `secure_sum` with these settings, beside `Plaintext` with none."""
    vectors = np.random.default_rng(0).integers(0, LARGEST, (clients, size))
    summed = functools.partial(sa.secure_sum, list(vectors), max_input=LARGEST)

    def check(report: sa.Report, _: sa.Report) -> None:
        expected = vectors[list(report.contributors)].sum(axis=0)
        np.testing.assert_array_equal(report.total, expected)

    return Trial(
        lambda: summed(**settings), lambda: summed(protocol=sa.Plaintext()), check
    )


def by_length(name: str, protocol: Protocol) -> Row:
    trial = functools.partial(a_sum, 10, protocol=protocol)
    return Row(
        f"{name}, 10 clients", (1_000, 1_000_000), "values", "`Plaintext`", trial
    )


def by_cohort(name: str, most: int, settings: Mapping[str, object]) -> Row:
    trial = functools.partial(a_sum, size=100, **settings)
    return Row(
        f"{name}, 100 values", (most // 10, most), "clients", "`Plaintext`", trial
    )


def verified_round(size: int) -> Trial:
    updates = [update(client, size) for client in range(5)]
    factory = sa.verified_mean(clip=1.0, weighted=False)
    process = factory.create(tff.TensorType(np.float32, [size]))

    def mean(protocol: Protocol) -> np.ndarray:
        with sa.simulate(protocol):
            return process.next(process.initialize(), updates).result

    return Trial(
        lambda: mean(sa.Verified()), lambda: mean(sa.Plaintext(verify=True)), within(0)
    )


def attacked_round(clients: int) -> Trial:
    """Attackers that scale by 1 do all of an attack's work, and change nothing."""
    updates = [update(client, 1_000) for client in range(clients)]
    factory = sa.robust_mean(weighted=False)
    process = factory.create(tff.TensorType(np.float32, [1_000]))

    def mean(attack: sa.Attack | None) -> np.ndarray:
        with sa.simulate(attack=attack):
            return process.next(process.initialize(), updates).result

    attack = sa.Attack(fraction=0.1, scale=1.0)
    return Trial(lambda: mean(attack), lambda: mean(None), within(1e-5))


def a_select(rows: int, *, secure: bool) -> Trial:
    """Ten clients fetch four rows each, of 64 values."""
    rng = np.random.default_rng(0)
    table = rng.integers(0, 100, (rows, 64), np.int32)
    keys = rng.integers(0, rows, (10, 4), np.int32)
    select = tff.federated_secure_select if secure else tff.federated_select
    table_type = tff.TensorType(np.int32, table.shape)
    pick = tff.tensorflow.computation(lambda all_, key: all_[key], table_type, np.int32)

    @tff.federated_computation(
        tff.FederatedType(table_type, tff.SERVER),
        tff.FederatedType(tff.TensorType(np.int32, [4]), tff.CLIENTS),
    )
    def fetched_total(table: tff.Value, keys: tff.Value) -> tff.Value:
        last = tff.federated_value(rows - 1, tff.SERVER)
        slices = select(keys, last, table, pick)
        return tff.federated_secure_sum(tff.sequence_sum(slices), 400)

    def work() -> np.ndarray:
        with warnings.catch_warnings(), sa.simulate(strict=secure):
            warnings.simplefilter("ignore", sa.LeakWarning)
            return fetched_total(table, list(keys))

    def retrieved(key: int) -> np.ndarray:
        """Two servers each XOR a random half of the rows. They differ in one row."""
        first = rng.random(rows) < 0.5
        second = first ^ (np.arange(rows) == key)
        answers = [np.bitwise_xor.reduce(table[half]) for half in (first, second)]
        return answers[0] ^ answers[1]

    def floor() -> np.ndarray:
        fetch = retrieved if secure else table.__getitem__
        return np.sum([fetch(key) for key in keys.flat], axis=0)

    return Trial(work, floor, within(0))


ROWS = [
    by_length("`Additive`", sa.Additive()),
    by_length("`Threshold`", sa.Threshold()),
    by_length("`Pairwise`", sa.Pairwise()),
    by_cohort("`Additive`", 5_000, {}),
    by_cohort("`Threshold`", 2_000, {"protocol": sa.Threshold()}),
    by_cohort("`Pairwise`", 200, {"protocol": sa.Pairwise()}),
    by_cohort("`Dropout`", 5_000, {"dropout": sa.Dropout(0.1)}),
    by_cohort("`Network`", 5_000, {"network": sa.Network.preset("phones")}),
    by_cohort("`Transcript`", 5_000, {"transcript": True}),
    Row(
        "`Verified`, 5 clients",
        (1_000, 100_000),
        "floats",
        "`Plaintext(verify=True)`",
        verified_round,
    ),
    Row("`Attack`", (20, 500), "clients", "The round without it", attacked_round),
    Row(
        "`federated_select`",
        (100, 10_000),
        "rows",
        "NumPy's indexing",
        functools.partial(a_select, secure=False),
    ),
    Row(
        "`federated_secure_select`",
        (100, 10_000),
        "rows",
        "NumPy's retrieval by XOR",
        functools.partial(a_select, secure=True),
    ),
]
