"""The party on whose behalf a program runs: the server, or one client in one stage.

A `Program` is compiled once and shared by all clients, so whatever differs between them
comes from the `Runner` that is passed to each step: the number for seeded random ops,
the client's own arguments, and its selects and attacks. The executor knows nothing of
the network, so `runtime/turn.py` supplies those last three in its subclass `Turn`.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from tff_secagg.bridge.mark_types import Tag
from tff_secagg.executor.local_graph import LocalGraph
from tff_secagg.plan.operations import Slices


def number_for(*identity: object) -> int:
    """Return a 56-bit number that depends only on the reprs of ``identity``."""
    return int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:7], "big")


@dataclass
class Runner:
    """The server. A subclass adds what only clients can do.

    Attributes:
        call: How often the computation was called before.
        client: The client's position, or None for the server.
        draw_key: What makes a client's seeded draws its own: its position, or a number
            for its id.
        has_own_core: Whether clients run side by side, so that no op should be split.
        paths: Sentences on how its work was run, for the report.
    """

    call: int
    client: int | None = None
    stage: int = 0
    draw_key: int | None = None
    has_own_core: bool = False
    paths: set[str] = field(default_factory=set)
    _runs: Counter[bytes] = field(default_factory=Counter)

    def draw(self, graph: LocalGraph) -> int:
        """Return the draw number for this run of a seeded graph; see `draws.py`.

        The server's very first is 0, which leaves the seeds as they are on TFF.
        """
        identity = (self.call, self.draw_key, self.stage, self._runs[graph.digest])
        self._runs[graph.digest] += 1
        return 0 if identity == (0, None, 0, 0) else number_for(*identity)

    def load(self, argument: int, as_slices: bool) -> list[tf.Tensor]:
        """Return this client's member of a client-placed argument.

        With ``as_slices``, a dataset comes as `SlicedBatches` or `Unsliced`.
        """
        raise AssertionError("Only clients have arguments of their own.")

    def select(
        self,
        operation: Slices,
        keys: tf.Tensor,
        max_key: int | None,
        make_slice: Callable[[int], list[tf.Tensor]],
    ) -> list[list[tf.Tensor]]:
        """Get the slice for each of this client's keys from the server."""
        raise AssertionError("Only clients select.")

    def tamper(self, tags: Sequence[Tag], values: list[tf.Tensor]) -> list[tf.Tensor]:
        """Return what this attacker puts in the place of tagged tensors."""
        raise AssertionError("Only clients attack.")

    def __str__(self) -> str:
        return "the server" if self.client is None else f"client {self.client}"
