"""The pipeline that every aggregator is built from.

An aggregator is a `Chain`: some steps, and then one secure sum. A round's values pass
through the steps on their way to the sum, and the total comes back through the same
steps in reverse::

    at the clients:  screen -> transform -> weigh  -> encode -+
                                                              | secure sum
    at the server:   result <- inverse   <- divide <- decode -+
                                            or noise

`robust_mean` is ``Chain((zeroing, clipping, Mean()), FixedPointSum())``, and
`private_mean` is ``Chain((clipping, NoisyRelease(...)), NormBoundedSum())``.

Nested TFF factories each make a new copy of the value: one to zero it, one to clip it
and one to weight it. Our steps instead pass on the untouched value with a few scalars
that say what is still to be done (`Pending`), and the encoder applies them in one
multiplication.

A step is built once for a type of value. It gets `Known`, the facts that the steps
before it established, and builds the rest of the chain with the facts that hold after
it. The most important fact is the limit on the norm, by which the encoder chooses its
range and the noise is sized. So each step's docstring says what it does to the norm.
"""

from __future__ import annotations

import abc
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
    """What is known of a step's input, and wanted of its result, when it is built.

    Attributes:
        value_type: The type of one client's value.
        weight_type: The type of its weight, until a mean has dealt with that.
        max_weight: If set, the sum multiplies each value by a weight up to this.
        wide: The result is wanted as float64, for an earlier step to finish.
        finite: An earlier step has zeroed the values that are not finite.
        limited_by: What ``Pending.limit`` is, if an earlier step sets it. Clipping
            limits the L2 norm of the floats. Zeroing limits only each element.
        counts: Whether exact counts of clients may be summed. Privacy forbids that.
        exact: The user did not ask for clients to be left out, so that is an error.
        adapts: A threshold follows the values, so rounds must not fail for its sake.
        tag: What the value is to a simulated attacker: an update, a weight, or None
            for what attackers leave alone, such as metrics.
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
    def limit_factor(self) -> float:
        """How many times ``Pending.limit`` a weighted float element can be."""
        factor = self.max_weight or 1
        if self.limited_by == "zeroing":
            # Zeroing compares in float32, so an element may be one rounding too large.
            factor *= 1 + 2**-23
        return factor


@dataclasses.dataclass(frozen=True)
class Pending:
    """The clients' values in one round, and what is still to be done to them.

    Attributes:
        value: The values at the clients, not yet scaled or weighted.
        terms: Three scalars at each client. Its floats are to be multiplied by
            ``scale``, where zero clears its integers too; ``weight`` is its weight;
            ``kept`` says whether it counts in denominators and quantiles.
        limit: At the server, this round's limit on the scaled floats. See
            ``Known.limited_by``.
        limit_at_clients: Its broadcast, passed along so that it is sent only once.
        noise: At the server, the unit noise to add to each tensor of the total, if it
            is not to be drawn afresh.
    """

    value: Value
    terms: Value
    limit: Value = None
    limit_at_clients: Value = None
    noise: Value = None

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


class Built(NamedTuple):
    """A chain built for one type. Both functions run inside federated computations.

    The measurements that ``next`` returns are a dict of values at the server.
    """

    initialize: Callable[[], Value]
    next: Callable[[Value, Pending], Output]


class Step(Protocol):
    """Work on the values before the sum, on the total after it, or both."""

    def build(self, known: Known, rest: Chain) -> Built:
        """Return this step together with the ``rest`` of its chain."""


@dataclasses.dataclass(frozen=True)
class Precision:
    """What a sum tells a mean about its rounding. The defaults promise nothing.

    Attributes:
        bits: The bits of each float.
        bits_are_given: The user chose that number.
        true_to_float32: The bits are so many that no value needs a tight range.
        rounds_negligibly: Only a tiny rounding error can lengthen a clipped value.
        least_weight: Set by a sum that adds up the weights itself, and decodes straight
            to the mean: the least share of ``max_weight`` that it encodes well.
    """

    bits: int | None = None
    bits_are_given: bool = False
    true_to_float32: bool = False
    rounds_negligibly: bool = False
    least_weight: float | None = None


class Sum(abc.ABC):
    """The end of a chain: encodes the values, sums them securely and decodes."""

    @abc.abstractmethod
    def build(self, known: Known) -> Built: ...

    def precision(self, known: Known) -> Precision:
        return Precision()

    @property
    def is_exact(self) -> bool:
        """Whether its user expects the true total, with no client left out."""
        return False

    @property
    def adapts(self) -> bool:
        """Whether a bound of its own follows the values."""
        return False


@dataclasses.dataclass(frozen=True)
class Chain:
    """Steps, in the order in which a client's value meets them, and then a sum."""

    steps: tuple[Step, ...]
    sum: Sum

    def build(self, known: Known) -> Built:
        if not self.steps:
            return self.sum.build(known)
        return self.steps[0].build(known, Chain(self.steps[1:], self.sum))

    def after(self, *steps: Step) -> Chain:
        """Return this chain with more steps in front."""
        return Chain((*steps, *self.steps), self.sum)


def no_state() -> Value:
    return tensors.at_server(())


def zip_at_server(values: Mapping[str, Value]) -> Value:
    """Join named values into one, even if there are none."""
    if not values:
        return no_state()
    return tff.federated_zip(OrderedDict(values))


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


def secure_counts(flags: Value) -> dict[str, Value]:
    """Sum named zeros and ones securely."""
    totals = tff.federated_secure_sum(flags, 1)
    names = tff.structure.name_list(flags.type_signature.member)
    return {name: totals[name] for name in names}
