"""Runs one party's local work in a stage, on the reference path or the tuned one.

The plan gives that work as a list of `Call`s. Each applies an operation, usually a
TensorFlow graph, to some *slots* and fills others. A slot stands for one tensor or
dataset, and at run time a dict maps its id to the party's value.

The same calls run for every client in every round, so a `Program` makes its decisions
once. It joins neighbouring graphs that the tuned path can take into one step, and gives
every other call a step of its own. `Program.run` then only calls the steps in turn.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tff_secagg.bridge import refusals
from tff_secagg.errors import ExecutionError
from tff_secagg.executor import building, datasets, draws, sequences, tensors, xla
from tff_secagg.executor.local_graph import LocalGraph
from tff_secagg.executor.reference import run_reference
from tff_secagg.executor.runner import Runner
from tff_secagg.executor.sequences import Action
from tff_secagg.executor.tuned.eligibility import obstacle, only_reduces
from tff_secagg.executor.tuned.fused import graph_of
from tff_secagg.executor.tuned.fused_encoding import FusedEncoding
from tff_secagg.executor.tuned.step import TunedStep
from tff_secagg.plan import operations
from tff_secagg.plan.nodes import Call, Place, Routine, SequenceSpec, Slot

Values: TypeAlias = dict[int, tensors.Value]  # By slot id.


class _Group(NamedTuple):
    """The calls that make one step. Only a tuned step can have more than one."""

    tuned: bool
    calls: list[Call]


class Program:
    """Computes the slots in ``wanted``. Any number of threads may run it at once.

    With ``optimize``, neighbouring graphs that meet the tuned path's conditions are
    fused. Otherwise each runs alone.
    """

    @building.alone()
    def __init__(
        self, calls: Sequence[Call], wanted: Iterable[Slot], optimize: bool
    ) -> None:
        self._steps: list[tuple[Action, list[int], list[int]]] = []
        groups = _grouped(_sources_first(calls), optimize)
        needed = set(wanted)
        sliceable = _sliceable(groups, needed)
        # Backwards, so that a tuned step returns only what something later reads.
        for tuned, group in reversed(groups):
            if tuned:
                made = [slot for call in group for slot in call.writes]
                read = {slot for call in group for slot in call.reads}
                inputs = sorted(read.difference(made), key=lambda slot: slot.id)
                outputs = [slot for slot in made if slot in needed]
                self._prepend(TunedStep(group, inputs, outputs), inputs, outputs)
            else:
                (call,) = group
                step = _single(call, optimize, sliceable)
                self._prepend(step, call.reads, call.writes)
            needed.update(slot for call in group for slot in call.reads)

    def _prepend(
        self, step: Action, inputs: Sequence[Slot], outputs: Sequence[Slot]
    ) -> None:
        self._steps.insert(0, (step, [s.id for s in inputs], [s.id for s in outputs]))

    def run(self, values: Values, runner: Runner) -> None:
        """Add the results to ``values``."""
        try:
            with tensors.on_cpu():
                for step, inputs, outputs in self._steps:
                    results = step([values[slot] for slot in inputs], runner)
                    values.update(zip(outputs, results, strict=True))
        except tf.errors.OpError as error:
            if refusal := refusals.read(error.message):
                raise refusal from None
            raise ExecutionError(
                f"TensorFlow failed at {runner}: {error.message}"
            ) from error


class Function:
    """A `Routine`, such as the function of a ``sequence_map``, ready to be applied."""

    def __init__(self, routine: Routine, optimize: bool) -> None:
        self._program = Program(routine.calls, routine.results, optimize)
        self._inputs = [slot.id for slot in (*routine.parameters, *routine.captures)]
        self._results = routine.results

    def __call__(self, inputs: Sequence[tf.Tensor], runner: Runner) -> list[tf.Tensor]:
        """Apply it to its parameters followed by its captures."""
        values = dict(zip(self._inputs, inputs, strict=True))
        self._program.run(values, runner)
        return [tensors.to_tensor(values[slot.id]) for slot in self._results]


def _sources_first(calls: Sequence[Call]) -> list[Call]:
    """Move the calls that depend on no graph, such as constants, to the front.

    Otherwise one could stand between two graphs, and keep them from being fused.
    """
    early, late, from_graphs = [], [], set[Slot]()
    for call in calls:
        if isinstance(call.operation, LocalGraph) or from_graphs & set(call.reads):
            late.append(call)
            from_graphs.update(call.writes)
        else:
            early.append(call)
    return early + late


def _grouped(calls: list[Call], optimize: bool) -> list[_Group]:
    """Cut calls into steps, and say which take the tuned path."""
    groups: list[_Group] = []
    last_is_open = False  # Whether the last group can take another graph.
    for call in calls:
        graph = call.operation
        if not optimize or not isinstance(graph, LocalGraph) or obstacle(graph):
            groups.append(_Group(tuned=False, calls=[call]))
            last_is_open = False
        elif draws.is_seeded(
            graph
        ):  # It needs a draw number, and so a step, to itself.
            groups.append(_Group(tuned=_counts_draws(call), calls=[call]))
            last_is_open = False
        elif last_is_open:
            groups[-1].calls.append(call)
        else:
            groups.append(_Group(tuned=True, calls=[call]))
            last_is_open = True
    return groups


def _counts_draws(call: Call) -> bool:
    """Tell whether a seeded graph gets its draws by `draws.counted`.

    The server's graphs never do. They keep TensorFlow's own random ops, so that a
    seeded model starts with the same weights as on TFF's runtime.
    """
    return call.place is Place.CLIENTS and draws.can_be_counted(graph_of(call))


def _sliceable(groups: list[_Group], wanted: set[Slot]) -> set[Slot]:
    """Return the datasets that nothing reads but tuned graphs that only reduce them."""
    reduced, otherwise = set[Slot](), set(wanted)
    for tuned, group in groups:
        read = [slot for call in group for slot in call.reads]
        if tuned and all(only_reduces(graph_of(call)) for call in group):
            reduced.update(read)
        else:
            otherwise.update(read)
    return {slot for slot in reduced - otherwise if isinstance(slot.spec, SequenceSpec)}


def _single(call: Call, optimize: bool, sliceable: set[Slot]) -> Action:
    """Return the step for a call that is not on the tuned path."""
    if isinstance(call.operation, LocalGraph):
        return _on_reference_path(call, call.operation, optimize)
    loaded = {s for s in call.writes if isinstance(s.spec, SequenceSpec)}
    step = _operation(call, optimize, as_slices=loaded <= sliceable)

    def live_outputs(values: list[tf.Tensor], runner: Runner) -> list[tf.Tensor]:
        if not isinstance(call.operation, FusedEncoding):
            values = list(map(tensors.to_tensor, values))
        results = step(values, runner)
        return [results[at] for at in call.outputs]

    return live_outputs


def _on_reference_path(call: Call, graph: LocalGraph, optimize: bool) -> Action:
    reason = "optimize is false"
    if optimize:
        reason = obstacle(graph) or "a seeded random op has no stateless twin"
    seeded = draws.is_seeded(graph)
    # Counted if the tuned path would count it, so that both paths draw the same.
    counted = seeded and _counts_draws(call)
    if counted:
        graph = draws.counted(graph, "reference")

    def run(values: list[tf.Tensor], runner: Runner) -> list[tf.Tensor]:
        runner.paths.add(f"a graph run on the reference path, because {reason}")
        own, draw = graph, 0
        if seeded:
            draw = runner.draw(graph)
            if not counted:
                own = draws.reseeded(graph, draw)
        inputs = dict(zip(call.inputs, map(tensors.to_tensor, values), strict=True))
        return run_reference(own, inputs, list(call.outputs), draw)

    return run


def _operation(call: Call, optimize: bool, as_slices: bool) -> Action:
    """Return the step for a call whose operation is not a TensorFlow graph."""
    match operation := call.operation:
        case operations.Literal(value):
            constant = [tensors.as_tensor(value, call.writes[0].tensor)]
            return lambda values, runner: constant
        case operations.ClientArgument(index):
            return lambda values, runner: runner.load(index, as_slices)
        case operations.Xla():
            compiled = xla.compile_call(operation)
            return lambda values, runner: compiled(values)
        case operations.Tamper(tags):
            return lambda values, runner: runner.tamper(tags, values)
        case FusedEncoding():
            return lambda values, runner: [operation(values)]
        case operations.Copy():
            return lambda values, runner: [datasets.fresh_copy(values[0])]
        case operations.Reorder(source, result):
            return lambda values, runner: [datasets.reorder(values[0], source, result)]
        case operations.SequenceSum():
            return sequences.sequence_sum(operation)
        case operations.SequenceMap(routine=routine):
            return sequences.sequence_map(operation, Function(routine, optimize))
        case operations.SequenceReduce(routine=routine):
            return sequences.sequence_reduce(operation, Function(routine, optimize))
        case operations.Slices(routine=routine):
            return sequences.select(operation, Function(routine, optimize))
    raise AssertionError(f"Unknown operation {operation!r}.")
