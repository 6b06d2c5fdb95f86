"""Client updates, made from the client's number."""

from __future__ import annotations

import numpy as np


def update(client: int, size: int) -> np.ndarray:
    """A vector of norm about 0.5, so that no aggregator clips it."""
    values = np.random.default_rng(client).random(size, np.float32)
    values -= 0.25
    values *= 1.3 / size**0.5
    return values


class LazyUpdates:
    def __init__(self, clients: int, size: int) -> None:
        self._clients, self._size = clients, size

    def __len__(self) -> int:
        return self._clients

    def __getitem__(self, client: int) -> np.ndarray:
        return update(client, self._size)
