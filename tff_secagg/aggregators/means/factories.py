"""The public means that neither zero nor clip."""

from __future__ import annotations

import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import adapters, chain, tensors
from tff_secagg.aggregators.compose.adapters import (
    AnyFactory,
    Factory,
)
from tff_secagg.aggregators.compose.calls import described
from tff_secagg.aggregators.compose.chain import (
    Chain,
    Known,
    Pending,
    Sum,
)
from tff_secagg.aggregators.compose.tensors import Value
from tff_secagg.aggregators.means.mean import Mean, checked_max_weight
from tff_secagg.aggregators.norms.screen import EnsureFinite
from tff_secagg.aggregators.sums.bounds import Bounds
from tff_secagg.aggregators.sums.encoding import Rounding
from tff_secagg.aggregators.sums.fixed_point import (
    FixedPointSum,
)
from tff_secagg.bridge.mark_types import Tag
from tff_secagg.errors import InputError
from tff_secagg.support import checks


@described
def mean_factory(
    value_sum: AnyFactory | None = None,
    weight_sum: AnyFactory | None = None,
    *,
    weighted: bool = True,
    max_weight: float | None = None,
) -> Factory:
    """Return a factory for the mean.

    Args:
        value_sum: An unweighted factory that sums the weighted values; by default
            ``fixed_point_sum()``, whose bounds apply to values before weighting.
        weight_sum: An unweighted factory that sums float32 weights or, if not
            ``weighted``, int32 counts. The default is a secure sum.
        weighted: Whether the factory takes weights.
        max_weight: Larger weights count as this. Without it no weight is capped, and
            one that is too large to encode is an error.

    Returns:
        A factory that measures ``client_count`` and ``total_weight``. With weights it
        also counts those above ``max_weight`` (``capped_weight_count``), the unusable
        (``invalid_weight_count``) and those too small for the encoding
        (``small_weight_count``). With a bound, or inside clipping or zeroing, a client
        whose value or weight is unusable is left out. Otherwise that is an error.

    Raises:
        InputError: A sum is no unweighted factory, or ``max_weight`` is out of range.

    Example:
        >>> import numpy as np, tff_secagg as sa
        >>> factory = sa.mean_factory(max_weight=2)
        >>> process = factory.create(np.float32, np.float32)
        >>> with sa.simulate():
        ...     output = process.next(process.initialize(), [1, 1, 4], [1, 1, 50])
        >>> print(output.result, output.measurements["capped_weight_count"])
        2.5 1
    """
    values = _as_sum("value_sum", value_sum) or FixedPointSum()
    weights = _as_sum("weight_sum", weight_sum)
    mean = Mean(checked_max_weight(max_weight), weights)
    steps = Chain((EnsureFinite(), mean), values)
    return adapters.as_factory(steps, weighted=checks.flag("weighted", weighted))


def _as_sum(name: str, factory: AnyFactory | None) -> Sum | None:
    if factory is None:
        return None
    if adapters.is_weighted(factory):
        raise InputError(f"{name} must be an unweighted factory, but takes weights.")
    inner = adapters.as_chain(name, factory)
    # A bare sum applies the weights itself. Other steps must see weighted values.
    if inner.steps == (EnsureFinite(),):
        return inner.sum
    return adapters.FactorySum(factory)


def federated_secure_mean(
    value: Value,
    weight: Value | None = None,
    *,
    bound: Bounds = None,
    lower: Bounds = None,
    max_weight: float | None = None,
    bits: int | None = None,
    rounding: str = "nearest",
    with_measurements: bool = False,
) -> Value | tuple[Value, Value]:
    """The secure stand-in for ``tff.federated_mean``, inside a federated computation.

    The mean is true to float32, or else the call raises an `InputError`: nothing is
    clipped, capped or left out. For that, see `robust_mean`.

    Args:
        value: Numbers at the clients.
        weight: One number at each client, or None.
        bound: No element is larger: a number, or numbers arranged like the value.
        lower: No element is smaller; by default minus ``bound``.
        max_weight: No weight is larger; by default 2³⁸, or 2²⁰ with ``bits``.
        bits: Round each float to so many bits, as `fixed_point_sum` does.
        rounding: See `fixed_point_sum`.
        with_measurements: Return ``(mean, measurements)``, among which are
            ``client_count`` and ``total_weight``.

    Returns:
        The mean at the server, or the pair that ``with_measurements`` asks for.

    Raises:
        InputError: The value or weight is not at the clients, or a bound is not fixed.

    Example:
        >>> import numpy as np, tensorflow_federated as tff, tff_secagg as sa
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def mean_temperature(readings):
        ...     return sa.federated_secure_mean(readings)
        >>> with sa.simulate():
        ...     print(mean_temperature([18.0, 21.5, 20.5]))
        20.0
    """
    total = FixedPointSum(
        bound, lower, bits, Rounding.named(rounding), precise=True, clips=False
    )
    if total.adapts:
        raise InputError(
            "federated_secure_mean keeps no state, so its bound must be fixed numbers. "
            "For a bound that adapts, use secure_mean."
        )
    value = _at_clients("value", value)
    value_type = tensors.numeric_type(value.type_signature.member)
    weight_type = None
    if weight is not None:
        weight = _at_clients("weight", weight)
        weight_type = tensors.weight_type(weight.type_signature.member)
    mean = Mean(checked_max_weight(max_weight), caps=False)
    known = Known(value_type, weight_type, tag=Tag.UPDATE)
    built = Chain((EnsureFinite(), mean), total).build(known)
    output = built.next(built.initialize(), Pending.of(value, weight))
    if with_measurements:
        return output.result, chain.zip_at_server(output.measurements)
    return output.result


def _at_clients(name: str, given: object) -> Value:
    if not any(isinstance(leaf, tff.Value) for leaf in tf.nest.flatten(given)):
        raise InputError(
            f"{name} must be a value at tff.CLIENTS. Call federated_secure_mean inside "
            "a tff.federated_computation."
        )
    value = tff.to_value(given, None)
    if isinstance(value.type_signature, tff.StructType):
        value = tff.federated_zip(value)
    if getattr(value.type_signature, "placement", None) is not tff.CLIENTS:
        raise InputError(
            f"{name} must be at tff.CLIENTS, but its type is {value.type_signature}."
        )
    return value
