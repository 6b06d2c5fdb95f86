"""The public factories that zero and clip, in front of a secure mean by default."""

from __future__ import annotations

import math
from collections.abc import Callable

import tensorflow as tf

from tff_secagg.aggregators.compose import adapters, tensors
from tff_secagg.aggregators.compose.adapters import AnyFactory, Factory
from tff_secagg.aggregators.compose.calls import described
from tff_secagg.aggregators.compose.chain import (
    Chain,
    Step,
    Sum,
)
from tff_secagg.aggregators.compose.tensors import Tensor
from tff_secagg.aggregators.compose.transform import Transforms, transform_steps
from tff_secagg.aggregators.means.factories import mean_factory
from tff_secagg.aggregators.means.mean import Mean, checked_max_weight
from tff_secagg.aggregators.modular.ring import wire_bits_or_none
from tff_secagg.aggregators.modular.tuned_sum import TunedSum
from tff_secagg.aggregators.norms import quantile
from tff_secagg.aggregators.norms.quantile import Quantile, Tracker
from tff_secagg.aggregators.norms.screen import Screen
from tff_secagg.aggregators.norms.thresholds import (
    OFF,
    Estimated,
    NormSetting,
    threshold,
)
from tff_secagg.aggregators.sums.bounds import Bounds
from tff_secagg.aggregators.sums.encoding import Rounding
from tff_secagg.aggregators.sums.fixed_point import MAX_INTEGER, FixedPointSum
from tff_secagg.errors import InputError
from tff_secagg.support import checks

_ZERO = Quantile(0.98)
_CLIP = Quantile(0.8)


@described
def secure_mean(
    *,
    zero: NormSetting = None,
    clip: NormSetting = None,
    weighted: bool = True,
    max_weight: float | None = None,
    bits: int | None = None,
    rounding: str = "nearest",
    bound: Bounds = None,
    max_integer: int = MAX_INTEGER,
    keep_zeroed_weight: bool = False,
    transform: Transforms = None,
) -> Factory:
    """Return a factory for the mean, through secure sums.

    With no arguments the mean is true to float32, or else the round raises an error
    that says why. That takes about 245 bits for each float. For a model's updates, use
    `robust_mean`, which takes about 47.

    Args:
        zero: Leave out values whose L∞ norm is above this: a number, a `Quantile` or a
            ``tff.templates.EstimationProcess``. Given this or ``clip``, values that are
            not finite are left out too.
        clip: Scale values down to this L2 norm, given in the same ways.
        weighted: Whether the factory takes weights.
        max_weight: Larger weights count as this. By default none is capped.
        bits: Round each float to so many bits. It needs ``clip``, ``zero`` or
            ``bound``, and with weights usually ``max_weight``.
        rounding: "nearest", or "stochastic", which is unbiased.
        bound: Clip each element to this size, and encode with it in place of the norms.
        max_integer: Integer tensors are exact up to this size, at most 2⁴⁸.
        keep_zeroed_weight: Keep a zeroed client in the denominator, as TFF does.
        transform: A `Transform`, or a list of them, to run after ``clip``.

    Returns:
        A ``tff.aggregators`` factory. Each tensor of the mean keeps its dtype and
        shape. The measurements are those of `zeroing_factory`, `clipping_factory` and
        `mean_factory`; with integer tensors, a ``bound`` or neither threshold, those of
        `fixed_point_sum` too.

    Raises:
        InputError: A setting is out of range. ``create`` raises it for a bad type.

    Example:
        >>> import numpy as np, tff_secagg as sa
        >>> process = sa.secure_mean().create(np.float32, np.float32)
        >>> with sa.simulate():
        ...     print(process.next(process.initialize(), [30, 40, 50], [1] * 3).result)
        40.0
    """
    total = FixedPointSum(
        bound, None, bits, Rounding.named(rounding), max_integer, precise=True
    )
    zeroing = Screen.zeroing(
        threshold("zero", zero, quantile.ZEROING),
        keep_zeroed_weight=keep_zeroed_weight,
        exact=zero is None and clip is None,
    )
    return _screened_mean(zeroing, clip, transform, total, weighted, max_weight)


@described
def robust_mean(
    *,
    zero: NormSetting = _ZERO,
    clip: NormSetting = _CLIP,
    weighted: bool = True,
    max_weight: float | None = None,
    wire_bits: float | None = None,
    expected_clients: float | None = None,
    bits: int | None = None,
    rounding: str = "nearest",
    bound: Bounds = None,
    max_integer: int = MAX_INTEGER,
    keep_zeroed_weight: bool = False,
    transform: Transforms = None,
) -> Factory:
    """Return a factory that zeroes outliers, clips the rest and averages, securely.

    It is meant for a model's updates, and is not their true mean. Its thresholds are
    those of ``tff.learning.robust_aggregator``: they start near 1, and then follow the
    updates. Values and weights that are not finite are left out.

    Args:
        zero: As for `secure_mean`; None turns it off.
        clip: Likewise.
        weighted: Whether the factory takes weights.
        max_weight: Larger weights count as this. Without it, a weight above 2²⁰ or a
            mean weight under 0.01 is an error.
        wire_bits: What each float takes in an upload: any number from 0.001 to 8, or a
            whole one up to 32. The mean is then unbiased, and no longer exact. It
            replaces ``bits``, ``rounding`` and ``bound``, and takes floats only.
        expected_clients: The cohort for which ``wire_bits`` chooses its ring. Without
            it there is room for at least 700 clients, and too many are an error.
        bits: Bits for each float, before the sum adds room for the cohort. The
            default keeps the error under 10⁻⁶ of the clipping norm for weights of at
            least 1.
        rounding: As for `secure_mean`.
        bound: Likewise.
        max_integer: Likewise.
        keep_zeroed_weight: Likewise.
        transform: Likewise.

    Returns:
        A factory like `secure_mean`'s. With no usable client its result is zeros. So it
        is with just one, unless ``min_clients`` allows that; the measurement
        ``withheld`` is then 1. With ``wire_bits``, that also happens if the sum did
        not fit its ring, when ``wrapped`` is 1 too, or was lost in rounding. And
        ``expected_error`` is then the root mean square error of the result's elements.

    Raises:
        InputError: A setting is out of range. ``create`` raises it for a bad type.

    Example:
        >>> import numpy as np, tff_secagg as sa
        >>> process = sa.robust_mean(clip=4.0).create(np.float32, np.float32)
        >>> with sa.simulate():
        ...     output = process.next(process.initialize(), [1, 3, np.nan], [3, 1, 1])
        >>> print(output.result, output.measurements["zeroed_count"])
        1.5 1
    """
    wire_bits = wire_bits_or_none(
        wire_bits,
        bits=bits is not None,
        rounding=rounding != "nearest",
        bound=bound is not None,
    )
    total: Sum
    if wire_bits is not None:
        total = TunedSum(wire_bits, expected_clients)
    elif expected_clients is not None:
        raise InputError("expected_clients sizes the ring of wire_bits, so give both.")
    else:
        total = FixedPointSum(bound, None, bits, Rounding.named(rounding), max_integer)
    zeroing = Screen.zeroing(
        threshold("zero", zero, quantile.ZEROING), keep_zeroed_weight=keep_zeroed_weight
    )
    return _screened_mean(zeroing, clip, transform, total, weighted, max_weight)


def _screened_mean(
    zeroing: Screen,
    clip: NormSetting,
    transform: Transforms,
    total: Sum,
    weighted: bool,
    max_weight: float | None,
) -> Factory:
    clipping = Screen.clipping(threshold("clip", clip, quantile.CLIPPING))
    screens_are_off = zeroing.threshold == clipping.threshold == OFF
    if (
        screens_are_off
        and isinstance(total, FixedPointSum)
        and total.bound is None
        and total.bits is not None
    ):
        raise InputError(
            f"bits={total.bits} needs a range to spread them over. Give clip, zero or "
            "bound, and with weights max_weight. Or leave bits at None."
        )
    mean = Mean(checked_max_weight(max_weight))
    steps = Chain((zeroing, clipping, *transform_steps(transform), mean), total)
    return adapters.as_factory(steps, weighted=checks.flag("weighted", weighted))


@described
def clipping_factory(
    norm: NormSetting = _CLIP, inner: AnyFactory | None = None
) -> Factory:
    """Return a factory that scales each value down to an L2 norm.

    Args:
        norm: A number, a `Quantile` or an estimation process.
        inner: The factory that follows; by default ``mean_factory()``.

    Returns:
        A factory that takes weights if ``inner`` does. It adds the measurements
        ``clipping_norm`` and ``clipped_count``.

    Raises:
        InputError: The norm is not positive, or ``inner`` is no factory.

    Example:
        >>> import numpy as np, tff_secagg as sa
        >>> factory = sa.clipping_factory(2.0, sa.fixed_point_sum())
        >>> process = factory.create(np.float32)
        >>> with sa.simulate():
        ...     output = process.next(process.initialize(), [1.0, 1.0, 9.0])
        >>> print(output.result, output.measurements["clipped_count"])
        4.0 1
    """
    clipping = threshold("norm", norm, quantile.CLIPPING)
    return _in_front_of(inner, Screen.clipping(clipping))


@described
def zeroing_factory(
    norm: NormSetting = _ZERO,
    inner: AnyFactory | None = None,
    *,
    order: float = math.inf,
    keep_zeroed_weight: bool = False,
) -> Factory:
    """Return a factory that leaves out values with a norm above a threshold.

    Args:
        norm: A number, a `Quantile` or an estimation process.
        inner: The factory that follows; by default ``mean_factory()``.
        order: Which norm: 1, 2 or ``math.inf``.
        keep_zeroed_weight: Keep a zeroed client in the denominator, as TFF does.

    Returns:
        A factory that takes weights if ``inner`` does. It adds the measurements
        ``zeroing_norm`` and ``zeroed_count``, which includes values that are not
        finite, unless their weight is zero.

    Raises:
        InputError: The norm or ``order`` is unusable, or ``inner`` is no factory.

    Example:
        >>> import numpy as np, tff_secagg as sa
        >>> factory = sa.zeroing_factory(2.0, sa.fixed_point_sum())
        >>> process = factory.create(np.float32)
        >>> with sa.simulate():
        ...     output = process.next(process.initialize(), [1.0, 1.0, 9.0])
        >>> print(output.result, output.measurements["zeroed_count"])
        2.0 1
    """
    if checks.number("order", order) not in (1, 2, math.inf):
        raise InputError(f"order must be 1, 2 or math.inf, but is {order!r}.")
    zeroing = threshold("norm", norm, quantile.ZEROING)
    screen = Screen.zeroing(zeroing, order, keep_zeroed_weight=keep_zeroed_weight)
    return _in_front_of(inner, screen)


def _ten_times(clipping_norm: Tensor) -> Tensor:
    return 10 * clipping_norm


@described
def clip_and_zero_factory(
    norm: NormSetting = _CLIP,
    inner: AnyFactory | None = None,
    *,
    zeroing_norm: Callable[[Tensor], Tensor] = _ten_times,
    keep_zeroed_weight: bool = False,
) -> Factory:
    """Return a factory that clips and zeroes by one L2 norm and one estimate.

    Args:
        norm: The clipping norm: a number, a `Quantile` or an estimation process.
        inner: The factory that follows; by default ``mean_factory()``.
        zeroing_norm: A TensorFlow function from the clipping norm to the norm above
            which a value is left out. By default, ten times as much.
        keep_zeroed_weight: Keep a zeroed client in the denominator, as TFF does.

    Returns:
        A factory that takes weights if ``inner`` does. It adds the measurements
        of both `clipping_factory` and `zeroing_factory`.

    Raises:
        InputError: Either norm is not positive, or ``inner`` is no factory.

    Example:
        >>> import numpy as np, tff_secagg as sa
        >>> factory = sa.clip_and_zero_factory(2.0, sa.fixed_point_sum())
        >>> process = factory.create(np.float32)
        >>> with sa.simulate():
        ...     output = process.next(process.initialize(), [1.0, 9.0, 99.0])
        >>> print(output.result, output.measurements["zeroing_norm"])
        3.0 20.0
    """
    clipping = threshold("norm", norm, quantile.CLIPPING)
    if not callable(zeroing_norm):
        raise InputError(
            "zeroing_norm must be a function of the clipping norm, such as "
            f"lambda norm: 10 * norm, but is {zeroing_norm!r}."
        )
    if tf.executing_eagerly() and not isinstance(clipping, Estimated):
        first = clipping.initial if isinstance(clipping, Tracker) else clipping.value
        checks.positive(
            "zeroing_norm's result", zeroing_norm(tf.constant(float(first)))
        )

    def checked(clipping_norm: Tensor) -> Tensor:
        result = tf.cast(zeroing_norm(clipping_norm), tf.float32)
        return tensors.checked(result, result > 0, "The zeroing norm is not positive.")

    screen = Screen(
        clipping,
        order=2,
        clips=True,
        zeroing_norm=checked,
        keep_zeroed_weight=keep_zeroed_weight,
    )
    return _in_front_of(inner, screen)


def _in_front_of(inner: AnyFactory | None, step: Step) -> Factory:
    """Put a step before a factory. The result takes weights if that factory does."""
    if inner is None:
        inner = mean_factory()
    steps = adapters.as_chain("inner", inner).after(step)
    return adapters.as_factory(steps, weighted=adapters.is_weighted(inner))
