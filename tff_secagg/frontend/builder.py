"""Collects the nodes of a plan while a computation is traced.

Most of the care here goes to datasets. A dataset is an opaque tensor whose components
have an order, and that order depends on the Python containers that a graph was traced
with: ``tf.data`` sorts a mapping's keys, and keeps a named tuple's order. So each
dataset's slot records its order, and a `Reorder` is added where a reader expects
another.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import tensorflow_federated as tff

from tff_secagg.bridge.mark_types import Mark, Tag
from tff_secagg.errors import UnsupportedError
from tff_secagg.frontend import lineage, types
from tff_secagg.plan import operations
from tff_secagg.plan.copies import with_copies
from tff_secagg.plan.nodes import Call, Node, Place, Routine, SequenceSpec, Slot, Spec
from tff_secagg.plan.prune import prune

# What an expression evaluates to while tracing: a slot, a tuple of traced values, or a
# Python function of one traced value. Only the expression's TFF type says which.
Traced: TypeAlias = Any


def flatten(value: Traced) -> list[Slot]:
    if isinstance(value, Slot):
        return [value]
    return [slot for element in value or () for slot in flatten(element)]


def nest(type_spec: tff.Type, slots: Iterable[Slot]) -> Traced:
    """Undo ``flatten``."""
    remaining = iter(slots)
    if isinstance(type_spec, tff.FederatedType):
        return nest(type_spec.member, remaining)
    if isinstance(type_spec, tff.StructType):
        return tuple(nest(element, remaining) for element in type_spec)
    return next(remaining)


class Builder:
    """The nodes so far, and the place where local work now runs."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.place = Place.SERVER  # Unplaced work runs at the server too.
        self._ids = itertools.count()
        self._ordered_by_us: set[Slot] = set()

    @contextlib.contextmanager
    def at(self, place: Place) -> Iterator[None]:
        outer, self.place = self.place, place
        yield
        self.place = outer

    def slot(self, spec: Spec, name: str = "", place: Place | None = None) -> Slot:
        return Slot(next(self._ids), place or self.place, spec, name)

    def slots(self, type_spec: tff.Type) -> list[Slot]:
        """Make slots for a routine's parameters or an aggregation's state."""
        leaves = types.leaves(type_spec)
        slots = [self.slot(spec, types.name_in(path)) for path, spec in leaves]
        self._ordered_by_us.update(slots)
        return slots

    def call(
        self,
        operation: object,
        inputs: Sequence[Slot],
        result_type: tff.Type,
        *,
        specs: Sequence[Spec] | None = None,
        needs: Sequence[frozenset[int]] | None = None,
        marks: frozenset[Mark] = frozenset(),
        tags: Sequence[Tag | None] = (),
        kind: type[Call] = Call,
    ) -> Traced:
        """Add local work, and return its result.

        Args:
            operation: What the executor runs.
            inputs: The slots that it reads.
            result_type: The type of what it returns.
            specs: The outputs, as a graph makes them. By default we choose the order of
                a dataset's fields.
            needs: The inputs that each output depends on. By default all.
            marks: What a graph tells the runtime.
            tags: What it says of each output.
            kind: The class of the node.
        """
        leaves = dict(types.leaves(result_type))
        own_specs = specs or list(leaves.values())
        if needs is None:
            needs = [frozenset(range(len(inputs)))] * len(leaves)
        sources = lineage.sources(own_specs, inputs, needs)
        maker = next(self._ids)
        outputs = [
            Slot(
                next(self._ids),
                self.place,
                spec,
                lineage.name(path, source),
                lineage.floats(source),
                tag,
                maker,
            )
            for path, spec, source, tag in itertools.zip_longest(
                leaves, own_specs, sources, tags
            )
        ]
        if specs is None:
            self._ordered_by_us.update(outputs)
        self.nodes.append(
            kind(
                operation,
                self.place,
                dict(enumerate(inputs)),
                dict(enumerate(outputs)),
                dict(enumerate(needs)),
                marks,
            )
        )
        return nest(result_type, outputs)

    def in_graph_order(
        self, slots: Iterable[Slot], wanted: Iterable[Spec]
    ) -> list[Slot]:
        """Return ``slots`` with each dataset's fields in the order that a graph wants.

        Where a graph does not say, a dataset goes from graph to graph as it is, as on
        TFF. One that we put together is refused, since any order would be a guess.
        """
        ordered = []
        for slot, spec in zip(slots, wanted, strict=True):
            if isinstance(spec, SequenceSpec) and isinstance(slot.spec, SequenceSpec):
                if spec.order is None and slot in self._ordered_by_us:
                    raise _unknown_order(slot)
                if spec.order is not None and slot.spec.order not in (None, spec.order):
                    slot = self._reordered(slot, slot.spec, spec.order)
            ordered.append(slot)
        return ordered

    def in_type_order(self, value: Traced, type_spec: tff.Type) -> list[Slot]:
        """Flatten a value whose datasets we will read, in ``type_spec``'s order."""
        slots = flatten(value)
        for slot in slots:
            if isinstance(slot.spec, SequenceSpec):
                self.readable(slot)
        return self.in_graph_order(slots, (spec for _, spec in types.leaves(type_spec)))

    def readable(self, slot: Slot) -> SequenceSpec:
        """Describe a dataset whose elements we will read. Its order must be known."""
        assert isinstance(slot.spec, SequenceSpec)
        if slot.spec.order is None:
            raise _unknown_order(slot)
        return slot.spec

    def _reordered(
        self, slot: Slot, spec: SequenceSpec, order: tuple[int, ...]
    ) -> Slot:
        wanted = replace(spec, order=order)
        result = self.slot(wanted, slot.name, slot.place)
        operation, needs = operations.Reorder(spec, wanted), {0: frozenset([0])}
        self.nodes.append(Call(operation, slot.place, {0: slot}, {0: result}, needs))
        return result

    def finish(self, results: Sequence[Slot]) -> tuple[Node, ...]:
        """Return the nodes that ``results`` need."""
        return with_copies(prune(self.nodes, results), results, self._ids)

    def routine(
        self,
        function: Callable[[Traced], Traced],
        parameter: tff.Type,
        result: tff.Type,
    ) -> Routine:
        """Trace a local function of these types apart from the plan."""
        outer, self.nodes = self.nodes, []
        parameters = self.slots(parameter)
        results = self.in_type_order(function(nest(parameter, parameters)), result)
        inner, self.nodes = prune(self.nodes, results), outer
        calls = [node for node in inner if isinstance(node, Call)]
        if len(calls) < len(inner):
            raise UnsupportedError("A local function cannot contain an aggregation.")
        own = {*parameters, *(slot for call in calls for slot in call.writes)}
        read = [*(slot for call in calls for slot in call.reads), *results]
        captures = tuple(dict.fromkeys(slot for slot in read if slot not in own))
        # The next application may read the same captures and parameters again.
        copying = with_copies(calls, [*results, *captures, *parameters], self._ids)
        return Routine(tuple(parameters), captures, copying, tuple(results))


def _unknown_order(slot: Slot) -> UnsupportedError:
    return UnsupportedError(
        f"The dataset `{slot.name or slot.spec}` has named fields out of alphabetical "
        "order, and a graph that makes or reads it does not record whether its "
        "elements are mappings or named tuples, so fields could be swapped. Run the "
        "computation as it was defined, not compiled to another form or loaded from "
        "elsewhere. Or put the fields in alphabetical order."
    )
