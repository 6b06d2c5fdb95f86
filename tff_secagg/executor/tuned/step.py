"""A group of fused graphs as one step of a program."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tff_secagg.executor import building, draws
from tff_secagg.executor.batches import SlicedBatches
from tff_secagg.executor.runner import Runner
from tff_secagg.executor.tuned.fused import FusedGraphs, graph_of
from tff_secagg.plan.nodes import Call, SequenceSpec, Slot


class TunedStep:
    """Compiles its graphs when it first needs them, for datasets or for slices.

    A seeded graph must be alone in its step.
    """

    def __init__(
        self, calls: Sequence[Call], inputs: Sequence[Slot], outputs: Sequence[Slot]
    ) -> None:
        self._parts = calls, inputs, outputs
        self._sequences = [
            at for at, slot in enumerate(inputs) if isinstance(slot.spec, SequenceSpec)
        ]
        first = graph_of(calls[0])
        self._seeded = first if draws.is_seeded(first) else None
        self._compiled: dict[bool, list[FusedGraphs]] = {False: [], True: []}

    def __call__(self, values: list[tf.Tensor], runner: Runner) -> Sequence[tf.Tensor]:
        given = [at for at in self._sequences if isinstance(values[at], SlicedBatches)]
        sliced = bool(given) and given == self._sequences
        for at in given:
            values[at] = values[at].packed() if sliced else values[at].as_dataset()
        idle = self._compiled[sliced]
        if not self._seeded:
            if not idle:
                with building.alone():
                    if not idle:
                        idle.append(FusedGraphs(*self._parts, sliced))
            return idle[0](values, 0)

        # A copy's counters of seeded draws serve one thread at a time.
        try:
            fused = idle.pop()
        except IndexError:
            with building.alone():
                fused = FusedGraphs(*self._parts, sliced)
        try:
            return fused(values, runner.draw(self._seeded))
        finally:
            idle.append(fused)
