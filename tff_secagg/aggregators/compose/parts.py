"""How our aggregators nest so that a client's tensors are multiplied only once.

Nested TFF factories each make a new copy of the value: one to zero it, one to clip it
and one to weight it. A `Part` instead hands its inner part the untouched value and a
few scalars that say what is still to be done, and the innermost applies them at once.

A part is built from what is `Known` of its input. That gives a `Step`, which in each
round takes a `Pending` value.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, Protocol

import numpy as np
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.tensors import Output, Tensor, Type, Value
from tff_secagg.bridge.mark_types import Tag
from tff_secagg.bridge.marks import tagged


@dataclasses.dataclass(frozen=True)
class Known:
    """What is known of a part's input, and wanted of its result, when it is built.

    Attributes:
        value_type: The type of one client's value.
        weight_type: The type of its weight, until a mean has dealt with that.
        max_weight: If set, a sum multiplies each value by a weight up to this.
        wide: A sum gives float64, for an outer part to finish.
        finite: An outer part has already zeroed the values that are not finite.
        limited_by: Which outer part sets ``Pending.limit``, if any does.
        counts: Whether counts of clients may be summed; privacy forbids it.
        exact: Nobody asked for clients to be left out, so doing that is an error.
        adapts: A threshold follows the values, and must go on doing so in every round.
        tag: What the value is to a simulated attacker: an update, a weight, or
            something that it leaves alone, as metrics are.
    """

    value_type: Type
    weight_type: Type | None = None
    max_weight: float | None = None
    wide: bool = False
    finite: bool = False
    limited_by: Literal["clipping", "zeroing"] | None = None
    counts: bool = True
    exact: bool = False
    adapts: bool = False
    tag: Tag | None = None

    @property
    def reach(self) -> float:
        """How many times ``Pending.limit`` a weighted float element can be."""
        # Zeroing compares in float32, so an element may be one rounding above it.
        slack = 1 + 2**-23 if self.limited_by == "zeroing" else 1
        return (self.max_weight or 1) * slack


@dataclasses.dataclass(frozen=True)
class Pending:
    """The clients' values in one round, and what is still to be done to them.

    Attributes:
        value: The values, as the clients gave them.
        terms: Three scalars at each client. Its floats are to be multiplied by
            ``scale``, where zero clears its integers too; ``weight`` is its weight;
            ``kept`` says whether it counts in denominators and quantiles.
        limit: At the server, a size that no scaled float element is above.
        limit_at_clients: Its broadcast, passed along so that it is sent only once.
    """

    value: Value
    terms: Value
    limit: Value = None
    limit_at_clients: Value = None

    @classmethod
    def of(cls, value: Value, weight: Value | None = None) -> Pending:
        """Start from values to which nothing has been done."""
        if weight is None:
            terms = OrderedDict(
                scale=np.float64(1), weight=np.float64(1), kept=np.True_
            )
            return cls(value, tff.federated_value(terms, tff.CLIENTS))

        def start(weight: Tensor) -> dict[str, Tensor]:
            return OrderedDict(
                scale=tensors.double(1), weight=tensors.double(weight), kept=True
            )

        return cls(value, tensors.apply(start, weight))


class Step(NamedTuple):
    """A part built for one type. Both functions run inside federated computations.

    The measurements that ``next`` returns are a dict of values at the server.
    """

    initialize: Callable[[], Value]
    next: Callable[[Value, Pending], Output]


class Part(Protocol):
    """An aggregator that writes its intrinsics into the computation being traced."""

    def build(self, known: Known) -> Step: ...


def zip_at_server(values: Mapping[str, Value]) -> Value:
    """Join named values into one, even if there are none."""
    return tff.federated_zip(OrderedDict(values)) if values else tensors.at_server(())


def secure_counts(flags: Value) -> dict[str, Value]:
    """Sum named zeros and ones securely."""
    totals = tff.federated_secure_sum(flags, 1)
    names = tff.structure.name_list(flags.type_signature.member)
    return {name: totals[name] for name in names}


def merge(own: Mapping[str, Value], inner: Mapping[str, Value]) -> dict[str, Value]:
    """Join measurements: flat, unless a name would appear twice."""
    if own.keys() & inner.keys():
        return {**own, "inner": zip_at_server(inner)}
    return {**own, **inner}


def as_counts(flags: Mapping[str, Tensor]) -> OrderedDict[str, Tensor]:
    """Prepare a client's flags, inside its graph, for `secure_counts`."""
    return OrderedDict(
        (name, tagged(tensors.as_count(flag), Tag.COUNT))
        for name, flag in flags.items()
    )
