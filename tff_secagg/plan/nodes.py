"""The nodes of a plan.

A plan is a dataflow graph. Its edges are slots: each is one tensor or sequence, at the
server or at every client. Its nodes are local work (`Call`) and aggregations
(`Reduction`, `Fold`), listed in an order in which they can run.

Structures are flattened, so zips and selections leave no node. Nor does a broadcast:
a client node that reads a server slot implies one.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from tff_secagg.bridge.mark_types import (
    ClientState,
    Declaration,
    Mark,
    Tag,
    declaration_in,
    of_kind,
)

DType: TypeAlias = "np.dtype[np.generic]"


class Place(enum.Enum):
    SERVER = "server"
    CLIENTS = "clients"


@dataclass(frozen=True)
class TensorSpec:
    """The declared type of a tensor. None stands for an open size or rank."""

    dtype: DType  # `object` for strings
    shape: tuple[int | None, ...] | None

    @property
    def known_shape(self) -> tuple[int, ...] | None:
        """The shape, if no part of it is left open."""
        if self.shape is None or None in self.shape:
            return None
        return self.smallest_shape

    @property
    def smallest_shape(self) -> tuple[int, ...]:
        return tuple(size or 0 for size in self.shape or ())

    def allows(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None or self.shape == shape:
            return True
        return len(shape) == len(self.shape) and all(
            own in (None, size) for own, size in zip(self.shape, shape, strict=True)
        )

    def __str__(self) -> str:
        name = "str" if self.dtype == object else self.dtype.name
        if self.shape is None:
            return f"{name}[...]"
        sizes = ",".join("?" if size is None else str(size) for size in self.shape)
        return f"{name}[{sizes}]" if sizes else name


@dataclass(frozen=True)
class SequenceSpec:
    """The declared type of a dataset's elements.

    Attributes:
        leaves: An element's tensors, in the order of its TFF type.
        order: The dataset's k-th component is the leaf ``order[k]``. None if the graph
            that made the dataset does not say.
    """

    leaves: tuple[TensorSpec, ...]
    order: tuple[int, ...] | None

    @property
    def known_order(self) -> tuple[int, ...]:
        assert self.order is not None  # The front end refuses a plan that needs it.
        return self.order

    def __str__(self) -> str:
        return f"<{','.join(map(str, self.leaves))}>*"


Spec: TypeAlias = TensorSpec | SequenceSpec


@dataclass(frozen=True)
class Slot:
    """One tensor or sequence: a single one at the server, or one for each client.

    Attributes:
        encodes: The dtype of the floats that these integers stand for, if any.
        tag: What the graph that made it says of it.
        maker: A number that the outputs of one call share.
    """

    id: int
    place: Place = field(compare=False)
    spec: Spec = field(compare=False)
    name: str = field(compare=False, default="")
    encodes: DType | None = field(compare=False, default=None)
    tag: Tag | None = field(compare=False, default=None)
    maker: int = field(compare=False, default=0)

    @property
    def tensor(self) -> TensorSpec:
        assert isinstance(self.spec, TensorSpec)
        return self.spec


class Flow(NamedTuple):
    """Outputs that each depend on all of the same sources."""

    sources: tuple[Slot, ...]
    outputs: tuple[Slot, ...]


@dataclass(frozen=True)
class Call:
    """Local work. Inputs and outputs are keyed by position, as pruning leaves gaps."""

    operation: object  # A TensorFlow graph, or one of `plan.operations`.
    place: Place
    inputs: Mapping[int, Slot]
    outputs: Mapping[int, Slot]
    needs: Mapping[int, frozenset[int]]  # The inputs that each output depends on.
    marks: frozenset[Mark] = frozenset()

    @cached_property
    def flows(self) -> tuple[Flow, ...]:
        """The outputs, grouped by the inputs that they depend on.

        In training, every weight depends on all the others. One flow then stands for
        as many edges as the square of their number.
        """
        grouped = defaultdict[frozenset[int], list[Slot]](list)
        for at, output in self.outputs.items():
            grouped[self.needs[at]].append(output)
        return tuple(
            Flow(tuple(self.inputs[at] for at in needed), tuple(outputs))
            for needed, outputs in grouped.items()
        )

    def dependents(self, slots: set[Slot]) -> list[Slot]:
        """Return the outputs that depend on any of ``slots``."""
        touched = (flow for flow in self.flows if not slots.isdisjoint(flow.sources))
        return [output for flow in touched for output in flow.outputs]

    @property
    def declared(self) -> Declaration:
        return declaration_in(self.marks)

    @property
    def reads(self) -> tuple[Slot, ...]:
        return tuple(self.inputs.values())

    @property
    def writes(self) -> tuple[Slot, ...]:
        return tuple(self.outputs.values())


@dataclass(frozen=True)
class Select(Call):
    """A client gets a slice for each of its keys, which are input 0.

    The other inputs stay at the server.
    """


@dataclass(frozen=True)
class SecureSelect(Select):
    """A `Select` in which no server learns the keys."""


@dataclass(frozen=True)
class Routine:
    """A local function that a node applies many times."""

    parameters: tuple[Slot, ...]
    captures: tuple[Slot, ...]
    calls: tuple[Call, ...]
    results: tuple[Slot, ...]


class Intrinsic(str, enum.Enum):
    """The aggregations, by the names under which users call them."""

    SECURE_SUM = "federated_secure_sum"
    SECURE_SUM_BITWIDTH = "federated_secure_sum_bitwidth"
    SECURE_MODULAR_SUM = "federated_secure_modular_sum"
    SUM = "federated_sum"
    MEAN = "federated_mean"
    MIN = "federated_min"
    MAX = "federated_max"
    AGGREGATE = "federated_aggregate"

    @property
    def secure(self) -> bool:
        return "secure" in self.value


@dataclass(frozen=True)
class Term:
    """One tensor of an aggregation."""

    name: str
    value: Slot
    result: Slot
    bound: Slot | None = None  # The maximum, bit width or modulus of a secure sum.


@dataclass(frozen=True)
class Reduction:
    """An aggregation that treats each tensor by itself."""

    intrinsic: Intrinsic
    terms: tuple[Term, ...]
    weight: Slot | None = None

    @property
    def sent(self) -> tuple[tuple[str, Slot], ...]:
        """What each client contributes, by name."""
        values = tuple((term.name, term.value) for term in self.terms)
        if self.weight is None:
            return values
        return (*values, (self.weight.name or "weight", self.weight))

    @property
    def server_inputs(self) -> tuple[Slot, ...]:
        return tuple(term.bound for term in self.terms if term.bound is not None)

    @property
    def reads(self) -> tuple[Slot, ...]:
        return (*(slot for _, slot in self.sent), *self.server_inputs)

    @property
    def writes(self) -> tuple[Slot, ...]:
        return tuple(term.result for term in self.terms)


@dataclass(frozen=True)
class Fold:
    """``federated_aggregate``, up to its report step."""

    sent: tuple[tuple[str, Slot], ...]
    zero: tuple[Slot, ...]
    accumulate: Routine
    merge: Routine
    writes: tuple[Slot, ...]
    intrinsic: Intrinsic = Intrinsic.AGGREGATE

    @property
    def server_inputs(self) -> tuple[Slot, ...]:
        return (*self.zero, *self.accumulate.captures, *self.merge.captures)

    @property
    def reads(self) -> tuple[Slot, ...]:
        return (*(slot for _, slot in self.sent), *self.server_inputs)


Aggregation: TypeAlias = Reduction | Fold
Node: TypeAlias = Call | Aggregation


@dataclass(frozen=True)
class Plan:
    """A whole computation.

    Attributes:
        arguments: Those with a single value. Clients load their own through a `Call`.
        nodes: In an order in which they can run.
        results: The leaves of the result, by name.
        held_by_clients: The ``arguments`` that are one value for all the clients. That
            value is still theirs, and not the server's.
        verifies: A boolean that the runtime fills in, if the computation asks whether
            the protocol checks uploads. Clients read it without a broadcast.
    """

    arguments: tuple[Slot, ...]
    nodes: tuple[Node, ...]
    results: tuple[tuple[str, Slot], ...]
    held_by_clients: frozenset[Slot] = frozenset()
    verifies: Slot | None = None

    @property
    def client_state(self) -> dict[Slot, ClientState]:
        """The slots that were declared to go back to their owners alone."""
        return {
            slot: mark
            for node in self.nodes
            if isinstance(node, Call)
            for mark in of_kind(ClientState, node.marks)
            for slot in node.writes
        }
