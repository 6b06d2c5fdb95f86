"""Where the server adds noise to a sum, unless it is a modular one (`noisy_ring.py`).

The central mean, the correlated mean, private metrics, DP-SGD and the votes of a
private quantile all end in `NoisyRelease`. It also makes the two declarations from
which the audit reads ε: that the clients' values are within the sensitivity, and what
the noise on their total costs. An ε therefore comes from the traced computation, and
does not depend on which factories stand around a private one.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.accounting import costs
from tff_secagg.accounting.costs import Correlated, Gaussian, SampledRows
from tff_secagg.aggregators.compose import chain, noise, tensors
from tff_secagg.aggregators.compose.chain import Built, Chain, Known, Pending, Sum
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Value
from tff_secagg.bridge.mark_types import Declaration, Tag
from tff_secagg.bridge.marks import marked, tagged


@dataclasses.dataclass(frozen=True)
class NoisyRelease:
    """Adds Gaussian noise to the total, and divides by a fixed number.

    Norm: takes ``Pending.limit`` as the sensitivity. The rest of the chain must
    therefore never lengthen a value.

    Attributes:
        cost: What a round spends. Its multiplier is the noise over the sensitivity.
        divisor: A public number. The true count of clients would need noise too.
    """

    cost: Gaussian | Correlated | SampledRows
    divisor: float = 1

    def build(self, known: Known, rest: Chain) -> Built:
        summed = rest.after(WithinSensitivity())
        inner = summed.build(dataclasses.replace(known, wide=True))

        def add_noise(
            sums: Struct, sensitivity: Tensor, draws: Struct = None
        ) -> object:
            totals = tensors.leaves(sums)
            if draws is None:
                draws = map(noise.gaussian, totals)
            stddev = tensors.double(sensitivity) * self.cost.multiplier
            noisy = [
                noise.add_scaled(total, draw, stddev) / self.divisor
                for total, draw in zip(totals, draws, strict=True)
            ]
            if not known.wide:
                dtypes = tensors.dtypes(known.value_type)
                noisy = list(map(tensors.cast_saturating, noisy, dtypes))
            reported = tf.cast(stddev / self.divisor, tf.float32)
            return tensors.pack(known.value_type, noisy), reported

        def next_fn(state: Value, pending: Pending) -> Output:
            output = inner.next(state, pending)
            inputs = [output.result, pending.limit]
            if pending.noise is not None:
                inputs.append(pending.noise)
            result, stddev = tensors.apply(add_noise, *inputs)
            result = declared_noisy(result, self.cost)
            return Output(output.state, result, {"noise_stddev": stddev})

        return Built(inner.initialize, next_fn)


def declared_noisy(value: Value, cost: Gaussian | Correlated | SampledRows) -> Value:
    """Declare that all of a value at the server has noise that costs this much."""
    return marked(value, Declaration(costs=costs.to_text([cost])))


@dataclasses.dataclass(frozen=True)
class WithinSensitivity:
    """Declares that the values are within the sensitivity that their noise assumes.

    Norm: unchanged.
    """

    def build(self, known: Known, rest: Chain) -> Built:
        inner = rest.build(known)

        def next_fn(state: Value, pending: Pending) -> Output:
            value = marked(pending.value, Declaration(within_sensitivity=True))
            return inner.next(state, dataclasses.replace(pending, value=value))

        return Built(inner.initialize, next_fn)


@dataclasses.dataclass(frozen=True)
class Uncounted:
    """Keeps exact counts of clients, which no budget covers, from being summed.

    Norm: unchanged.
    """

    def build(self, known: Known, rest: Chain) -> Built:
        return rest.build(dataclasses.replace(known, counts=False))


def gaussian_vote_sum(count_stddev: float) -> Callable[[Value], Value]:
    """Return a function that sums votes of -1, 0 or 1, with noise from the server."""
    # A vote of ±1 is twice a count's ±½, so its noise is twice as large.
    cost = Gaussian(2 * float(count_stddev))
    return functools.partial(noisy_integer_sum, cost=cost, sensitivity=1, bound=1)


def noisy_integer_sum(
    integers: Value, cost: Gaussian | SampledRows, sensitivity: int, bound: int
) -> Value:
    """Sum a tensor of integers within ±``bound``, and add the server's noise."""
    known = Known(integers.type_signature.member, wide=True)
    built = Chain((NoisyRelease(cost),), _IntegerSum(bound)).build(known)
    limit = tensors.at_server(np.float64(sensitivity))
    return built.next(built.initialize(), Pending(integers, None, limit=limit)).result


@dataclasses.dataclass(frozen=True)
class _IntegerSum(Sum):
    """The exact sum of a tensor of integers within ±``bound``, as float64."""

    bound: int

    def build(self, known: Known) -> Built:
        (dtype,) = tensors.dtypes(known.value_type)
        number = dtype.as_numpy_dtype

        def encode(integers: Tensor) -> tuple[Tensor, Tensor]:
            # A sum takes no negative numbers, so each client adds an offset, and counts
            # itself. The tag keeps a cheater from using that count as a second value.
            first = integers
            if integers.shape.rank:
                first = tf.reshape(integers, [-1])[0]
            one = tagged(1 + 0 * first, Tag.ONE)
            return integers + self.bound, one

        def decode(totals: Struct) -> Tensor:
            shifted, clients = totals
            return tensors.double(shifted - clients * self.bound)

        def next_fn(state: Value, pending: Pending) -> Output:
            sent = tensors.apply(encode, pending.value)
            largest = number(2 * self.bound), number(1)
            totals = tff.federated_secure_sum(sent, largest)
            return Output(state, tensors.apply(decode, totals), {})

        return Built(chain.no_state, next_fn)
