"""Makes a group of fused graphs one step of a `Program`.

Two things are not known until a client's turn. Its data may come as a dataset or as
`SlicedBatches`, which need different loops, so each form is compiled when it is first
met. And several threads may run the step at once. They can share one compiled function,
unless it has seeded random ops: those count their draws in variables, so each thread
then borrows a copy of its own.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tff_secagg.executor import building, draws
from tff_secagg.executor.batches import SlicedBatches
from tff_secagg.executor.runner import Runner
from tff_secagg.executor.tuned.fused import FusedGraphs, graph_of
from tff_secagg.plan.nodes import Call, SequenceSpec, Slot


class TunedStep:
    """Runs ``calls`` as one function. A seeded graph must be alone in its step."""

    def __init__(
        self, calls: Sequence[Call], inputs: Sequence[Slot], outputs: Sequence[Slot]
    ) -> None:
        self._parts = calls, inputs, outputs
        self._sequences = [
            at for at, slot in enumerate(inputs) if isinstance(slot.spec, SequenceSpec)
        ]
        first = graph_of(calls[0])
        self._seeded = first if draws.is_seeded(first) else None
        # By whether they take slices: the compiled copies that no thread has borrowed.
        self._compiled: dict[bool, list[FusedGraphs]] = {False: [], True: []}

    def __call__(self, values: list[tf.Tensor], runner: Runner) -> Sequence[tf.Tensor]:
        given = [at for at in self._sequences if isinstance(values[at], SlicedBatches)]
        sliced = bool(given) and given == self._sequences
        for at in given:  # A function takes all of its datasets in the same form.
            values[at] = values[at].packed() if sliced else values[at].as_dataset()
        idle = self._compiled[sliced]
        if not self._seeded:
            if not idle:
                with building.alone():
                    if not idle:  # Another thread may have compiled it meanwhile.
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
