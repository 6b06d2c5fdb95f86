"""The benchmarks' inputs, made from the numbers of the client and the round."""

from __future__ import annotations

import numpy as np

BATCH, LEARNING_RATE = 20, 0.05


def update(client: int, size: int, round_: int = 0) -> np.ndarray:
    """A vector of norm about 0.5, so that no aggregator clips it."""
    values = np.random.default_rng([client, round_]).random(size, np.float32)
    values -= 0.25
    values *= 1.3 / size**0.5
    return values


class LazyUpdates:
    def __init__(self, clients: int, size: int, round_: int = 0) -> None:
        self._clients, self._size, self._round = clients, size, round_

    def __len__(self) -> int:
        return self._clients

    def __getitem__(self, client: int) -> np.ndarray:
        return update(client, self._size, self._round)


def examples(clients: int, round_: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """A hundred random images and labels for each client."""
    rng = np.random.default_rng(round_)
    return [
        (rng.random((100, 784), np.float32), rng.integers(0, 10, 100, np.int32))
        for _ in range(clients)
    ]


def first_weights(shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.uniform(-0.08, 0.08, shape).astype(np.float32) for shape in shapes]
