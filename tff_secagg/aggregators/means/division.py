"""Divides a total by its weight, and gives each tensor its dtype back.

A mean of clipped values is no longer than the clipping norm, and users may rely on
that. Rounding can add a little length, which is taken off again here. A mean that is
longer than rounding explains comes from a cheater, and is left as it is: shortening it
would hide the attack without stopping it.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import tensorflow as tf

from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.chain import Known
from tff_secagg.aggregators.compose.tensors import Tensor, double
from tff_secagg.errors import InputError

_NOT_WHOLE = InputError(
    "The mean of these integers is no whole number, and would be rounded to their "
    "dtype. Cast the values to floats."
)


class Clipped(NamedTuple):
    """The norm that a mean must stay within, and what rounding can add to it.

    Attributes:
        norm: The clipping norm.
        clients: How many values were rounded.
        step: The most that rounding adds to a weighted element, in clipping norms.
    """

    norm: Tensor
    clients: Tensor
    step: float


def divide(
    known: Known, totals: list[Tensor], weight: Tensor, clipped: Clipped | None
) -> list[Tensor]:
    """Return the mean's tensors, from the totals of a value of ``known.value_type``."""
    # One vector for each dtype, so that the graph does not grow with the model.
    dtypes = tensors.dtypes(known.value_type)
    groups = defaultdict[tf.DType, list[Tensor]](list)
    for dtype, tensor in zip(dtypes, totals, strict=True):
        groups[dtype].append(tensor)
    vectors = list(map(tensors.joined, groups.values()))

    weight = double(weight)
    exact = [tf.math.divide_no_nan(double(vector), weight) for vector in vectors]
    means = list(map(tensors.cast_nearest, exact, groups))
    has_floats = bool(tensors.floats(means))
    if has_floats and clipped is not None:
        means = _within_norm(means, exact, weight, clipped)
    if not has_floats and known.counts:
        means = _checked_whole(means, exact)

    by_dtype = {
        dtype: iter(tensors.parted(vector, like))
        for vector, (dtype, like) in zip(means, groups.items(), strict=True)
    }
    return [next(by_dtype[dtype]) for dtype in dtypes]


def _checked_whole(means: list[Tensor], exact: list[Tensor]) -> list[Tensor]:
    """Refuse to round a value of only integers. Beside floats they are counters."""
    errors = [
        abs(double(mean) - quotient) - abs(double(mean)) * 2**-40
        for mean, quotient in zip(means, exact, strict=True)
    ]
    rounded = tensors.any_of([tf.reduce_any(error > 2**-30) for error in errors])
    return tensors.refused_if(rounded, _NOT_WHOLE, means)


def _within_norm(
    means: list[Tensor], exact: list[Tensor], weight: Tensor, clipped: Clipped
) -> list[Tensor]:
    """Shorten a mean that rounding has made longer than the clipping norm."""
    radius = double(clipped.norm)
    size = tf.add_n([double(tf.size(vector)) for vector in exact])
    error = clipped.step * tf.sqrt(size) * double(clipped.clients) / weight
    explained = radius * (1 + 2**-20 + error)
    positions = [at for at, mean in enumerate(means) if mean.dtype.is_floating]
    floats = [exact[at] for at in positions]

    def shortened() -> list[Tensor]:
        result = list(means)
        for at, short in zip(positions, _shorten(floats, radius), strict=True):
            result[at] = tensors.cast_towards_zero(short, means[at].dtype)
        return result

    too_long = tensors.norm(means, 2) > radius
    by_rounding = tensors.norm(floats, 2) <= explained
    chosen = tf.cond(too_long & by_rounding, shortened, lambda: means)
    return list(tf.nest.flatten(chosen))


def _shorten(floats: list[Tensor], radius: Tensor) -> list[Tensor]:
    """Take the length that rounding added off float64 tensors.

    Scaling would charge a large element for the rounding of all the small ones. So each
    element moves towards zero by the same t, for which Σ(|x| − t)² is the radius².
    """
    excess = tf.maximum(tensors.norm(floats, 2) ** 2 - radius**2, 0)
    total = tensors.norm(floats, 1)
    nonzero = double(tf.add_n([tf.math.count_nonzero(tensor) for tensor in floats]))
    root = tf.sqrt(tf.maximum(total**2 - nonzero * excess, 0))
    shift = tf.math.divide_no_nan(excess, total + root)
    moved = [tensor - tf.clip_by_value(tensor, -shift, shift) for tensor in floats]
    factor = tf.minimum(radius / tensors.norm(moved, 2), 1) * tensors.SHRINK
    return [tensor * factor for tensor in moved]
