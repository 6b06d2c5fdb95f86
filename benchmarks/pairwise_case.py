"""The work that Pairwise and Flower are both given. It needs only NumPy."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

TOLERANCE = 1e-4  # Both quantise [-8, 8] to 22 bits, in steps of 4e-6.


@dataclasses.dataclass(frozen=True)
class Case:
    """``dropouts`` clients vanish after sharing keys and before they upload."""

    clients: int
    length: int
    neighbours: int
    threshold: int
    dropouts: int

    @property
    def dropped(self) -> list[int]:
        return list(range(self.dropouts))  # Both sides shuffle their ring.

    def vector(self, client: int) -> NDArray[Any]:
        return np.random.default_rng(client).random(self.length, np.float32) * 2 - 1

    def check_mean(self, mean: NDArray[Any]) -> None:
        survivors = range(self.dropouts, self.clients)
        total = np.zeros(self.length)
        for client in survivors:
            total += self.vector(client)
        error = np.abs(mean - total / len(survivors)).max()
        if not error < TOLERANCE:
            raise SystemExit(f"The mean is off by {error} in {self}.")


def serve(measure: Callable[[Case], dict[str, float]]) -> None:
    """Runs the case given as JSON on the command line, and prints every round."""
    case, rounds = Case(**json.loads(sys.argv[1])), int(sys.argv[2])
    print(json.dumps({"rounds": [measure(case) for _ in range(rounds)]}))
