"""Keeps a result from being one client's value.

``min_clients`` counts uploads, and a client that was zeroed or has no weight still
uploads. So the clients also sum a flag that says whether their value is in the result.
If only one is, the result is withheld.

The count arrives together with the values, so the servers have unmasked that client's
value by then. What this prevents is its release: in a result, a model or a run's
folder.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.chain import (
    Known,
)
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Value
from tff_secagg.bridge.mark_types import Tag
from tff_secagg.bridge.marks import tagged
from tff_secagg.errors import RoundAborted

_ALONE = RoundAborted(
    "The result would be the value of a single client, since the others were zeroed, "
    "or have no weight or data. Invite more clients, or allow that with min_clients=1."
)
_NOBODY = RoundAborted("Every weight is zero, so there is no mean.")


def flags(counts: Tensor) -> list[Tensor]:
    """Return what a client sends, given whether its value ``counts``."""
    return [tagged(tensors.as_count(counts), Tag.COUNT), minimum_flag()]


def minimum_flag() -> Tensor:
    """Return a 1 whose secure sum `is_alone` takes as ``minimum``."""
    return tagged(tf.constant(1), Tag.MINIMUM)


def is_alone(counted: Tensor, minimum: Tensor) -> Tensor:
    """Tell whether one client is alone in a result, where that is not allowed.

    ``minimum`` is ``min_clients`` or, on another runtime, the number of uploads.
    """
    return tf.equal(counted, 1) & (minimum > 1)


def refused_if_alone(result: Value, sent: Value) -> Value:
    """Return a value at the server, or fail the round if one client is alone in it."""

    def release(member: Struct, totals: Struct) -> object:
        values = tensors.refused_if(is_alone(*totals), _ALONE, tensors.leaves(member))
        return tensors.pack(result.type_signature.member, values)

    return tensors.apply(release, result, tff.federated_secure_sum(sent, 1))


def guarded(output: Output, sent: Value, known: Known) -> Output:
    """Fail the round if one client is alone in it.

    Where a threshold adapts, a failed round would leave it as it was, and so fail
    again. Then the result is zeros instead, and the measurement ``withheld`` is 1.
    """
    totals = tff.federated_secure_sum(sent, 1)
    result_type = output.result.type_signature.member
    measurements = dict(output.measurements)
    # The total weight is withheld too, since it would be the lone client's own.
    weight = measurements.get("total_weight", tensors.at_server(np.int32(0)))

    def release(result: Struct, weight: Tensor, totals: Struct) -> object:
        counted, minimum = totals
        alone, values = is_alone(counted, minimum), [weight, *tensors.leaves(result)]
        if known.adapts:
            values = [tf.where(alone, tf.zeros_like(one), one) for one in values]
        else:
            values = tensors.refused_if(alone, _ALONE, values)
        if known.exact:
            values = tensors.refused_if((counted < 1) & (minimum > 0), _NOBODY, values)
        weight, *leaves = values
        return tensors.pack(result_type, leaves), weight, tensors.as_count(alone)

    result, weight, withheld = tensors.apply(release, output.result, weight, totals)
    if "total_weight" in measurements:
        measurements["total_weight"] = weight
    if known.adapts:  # A sum that withholds rounds itself has counted this one.
        measurements.setdefault("withheld", withheld)
    return Output(output.state, result, measurements)
