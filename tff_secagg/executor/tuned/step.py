"""Makes a group of fused graphs one step of a `Program`.

Some things are not known until a client's turn. Its data may come as a dataset or as
`SlicedBatches`, with or without maps, and it may have a core to itself or share them
all. Each such `Form` is compiled when it is first met.

Several threads may run the step at once. They can share one compiled function, unless
it has seeded random ops: those count their draws in variables, so each thread then
borrows a copy of its own.
"""

from __future__ import annotations

from collections.abc import Sequence

from tff_secagg.executor import building, draws
from tff_secagg.executor.pipelines.batches import SlicedBatches, Unsliced
from tff_secagg.executor.runner import Runner
from tff_secagg.executor.tensors import Value
from tff_secagg.executor.tuned import inline
from tff_secagg.executor.tuned.eligibility import reduces_once
from tff_secagg.executor.tuned.fused import Form, FusedGraphs, graph_of
from tff_secagg.plan.nodes import Call, SequenceSpec, Slot

_MOST_FORMS = 16  # If every client had maps of its own, compiling would never pay.


class TunedStep:
    """Runs ``calls`` as one function. A seeded graph must be alone in its step."""

    def __init__(
        self, calls: Sequence[Call], inputs: Sequence[Slot], outputs: Sequence[Slot]
    ) -> None:
        self._parts = calls, inputs, outputs
        self._sequences = [
            at for at, slot in enumerate(inputs) if isinstance(slot.spec, SequenceSpec)
        ]
        self._suits_inline = inline.suits(inputs, outputs)
        graphs = list(map(graph_of, calls))
        self._reads_once = bool(self._sequences) and all(map(reduces_once, graphs))
        self._seeded = graphs[0] if draws.is_seeded(graphs[0]) else None
        # The compiled copies that no thread has borrowed.
        self._compiled: dict[Form, list[FusedGraphs]] = {}

    def __call__(self, values: list[Value], runner: Runner) -> Sequence[Value]:
        form, values = self._prepared(values, runner)
        idle = self._compiled.setdefault(form, [])
        if not self._seeded:
            if not idle:
                with building.alone():
                    if not idle:  # Another thread may have compiled it meanwhile.
                        idle.append(FusedGraphs(*self._parts, form))
            return idle[0](values, 0)

        # A copy's counters of seeded draws serve one thread at a time.
        try:
            fused = idle.pop()
        except IndexError:
            with building.alone():
                fused = FusedGraphs(*self._parts, form)
        try:
            return fused(values, runner.draw(self._seeded))
        finally:
            idle.append(fused)

    def _prepared(
        self, values: list[Value], runner: Runner
    ) -> tuple[Form, list[Value]]:
        """Choose the form of this call, and return it with the function's inputs."""
        given = [values[at] for at in self._sequences]
        slices = [data for data in given if isinstance(data, SlicedBatches)]
        form = Form(inline=runner.has_own_core and self._suits_inline)
        if slices:
            form = form._replace(sliced=True, maps=slices[0].maps)
        if given and (reason := self._why_not_sliced(given, form)):
            form = Form()
            for at, data in zip(self._sequences, given, strict=True):
                if isinstance(data, SlicedBatches | Unsliced):
                    values[at] = data.as_dataset()
            runner.paths.add(f"data read by tf.data, because {reason}")
        elif given:
            runner.paths.add("data read as slices of tensors")
            for at, data in zip(self._sequences[::-1], slices[::-1], strict=True):
                values[at : at + 1] = data.parts()
        threads = "the client's own thread" if form.inline else "TensorFlow's threads"
        runner.paths.add(f"graphs compiled, and run on {threads}")
        return form, values

    def _why_not_sliced(self, given: Sequence[object], form: Form) -> str | None:
        """A function takes all of its datasets as slices, or none."""
        for data in given:
            if isinstance(data, Unsliced):
                return data.reason
            if not isinstance(data, SlicedBatches):
                return "the computation does more with it than reduce it in one graph"
            if data.shuffles and not self._reads_once:
                return "it shuffles, and the computation makes several passes over data"
            if data.maps and len(given) > 1:
                return "it has a map, and the computation reads several datasets"
        is_full = len(self._compiled) >= _MOST_FORMS
        if form.maps and is_full and form not in self._compiled:
            return "too many clients have maps with different code"
        return None
