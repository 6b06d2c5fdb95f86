"""From the bounds that a user states to the range of each tensor."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.tensors import Tensor, Type
from tff_secagg.aggregators.norms.quantile import SUM_BOUND
from tff_secagg.aggregators.norms.thresholds import NormRule, NormSetting, threshold
from tff_secagg.errors import InputError
from tff_secagg.support import checks

# One bound for every tensor, or bounds arranged like the value.
Bounds: TypeAlias = "NormSetting | Sequence[Bounds] | Mapping[str, Bounds]"

_LARGEST_INTEGER = 2**61
_LARGEST_FLOAT = 1e200


@dataclasses.dataclass(frozen=True)
class Range:
    """The range of one tensor.

    Attributes:
        upper: The upper bound, unless it changes from round to round.
        lower: The lower bound; None mirrors the upper one.
        source: If the upper bound changes, its position among the round's ``limits``.
        counter: It is ``max_integer``, and not a bound that the user gave.
    """

    upper: float = math.nan
    lower: float | None = None
    source: int | None = None
    counter: bool = False

    def ends(self, limits: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return this round's lower and upper bounds, as float64."""
        if self.source is None:
            upper = tensors.double(self.upper)
        else:
            upper = tensors.double(limits[self.source])
        if self.lower is None:
            return -upper, upper
        return tensors.double(self.lower), tf.maximum(upper, tensors.double(self.lower))

    def fixed_ends(self) -> tuple[float, float]:
        """Return the lower and upper bounds of a range that does not change."""
        if self.lower is None:
            return -self.upper, self.upper
        return self.lower, self.upper

    def whole_ends(self) -> tuple[int, int]:
        lower, upper = self.fixed_ends()
        return math.ceil(lower), math.floor(upper)


def is_per_tensor(bound: Bounds) -> bool:
    if isinstance(bound, np.ndarray):
        return bound.ndim > 0
    return isinstance(bound, Mapping | list | tuple)


def check(upper: Bounds, lower: Bounds) -> None:
    """Refuse what is wrong whatever the type of the values."""
    if is_per_tensor(upper) or is_per_tensor(lower):
        # Which bounds form a pair depends on the type, so check each side alone.
        lowest = None if lower is None else -_LARGEST_FLOAT
        for leaf in _single_bounds(upper):
            check(leaf, lowest)
        if lower is not None:
            for leaf in _single_bounds(lower):
                check(_LARGEST_FLOAT, leaf)
        return
    if lower is not None:
        lower = checks.within("lower", lower, -_LARGEST_FLOAT, _LARGEST_FLOAT)
    if isinstance(upper, tff.templates.EstimationProcess):
        threshold("bound", upper, SUM_BOUND)
        return
    upper = checks.within("bound", upper, -_LARGEST_FLOAT, _LARGEST_FLOAT)
    if upper <= (lower or 0):
        least = "positive" if lower is None else f"above lower, which is {lower}"
        raise InputError(f"bound must be {least}, but is {upper}.")


def _single_bounds(given: Bounds) -> list[Bounds]:
    return [one for one in tf.nest.flatten(given) if not isinstance(one, np.ndarray)]


def resolve(
    value_type: Type, upper: Bounds, lower: Bounds, max_integer: int
) -> tuple[list[Range], list[NormRule]]:
    """Return each tensor's range, and the estimators that those refer to.

    One bound for a whole structure is for its floats, if it has any; the integers
    beside them are counters, and get ``max_integer``.
    """
    dtypes = tensors.dtypes(value_type)
    has_floats = any(dtype.is_floating for dtype in dtypes)
    uppers = _spread("bound", upper, value_type, ())
    lowers = _spread("lower", lower, value_type, ())
    sources: dict[tuple[int, ...], int] = {}
    estimators: list[NormRule] = []
    ranges = []
    for dtype, (path, high), (_, low) in zip(dtypes, uppers, lowers, strict=True):
        check(high, low)
        if low is not None:
            low = checks.number("lower", low)
        if dtype.is_integer and has_floats and not is_per_tensor(upper):
            ranges.append(Range(max_integer, counter=True))
        elif not isinstance(high, tff.templates.EstimationProcess):
            ranges.append(Range(checks.number("bound", high), low))
            if dtype.is_integer:
                _check_whole(ranges[-1])
        elif dtype.is_integer:
            raise InputError("The bound of an integer tensor must be a fixed number.")
        else:
            if path not in sources:
                sources[path] = len(estimators)
                estimators.append(threshold("bound", high, SUM_BOUND))
            ranges.append(Range(lower=low, source=sources[path]))
    return ranges, estimators


def for_floats(value_type: Type, floats: Range, max_integer: int) -> list[Range]:
    """Return each tensor's range: ``floats``, or ``max_integer`` for an integer."""
    integers = Range(max_integer, counter=True)
    return [floats if d.is_floating else integers for d in tensors.dtypes(value_type)]


def _check_whole(range_: Range) -> None:
    lower, upper = range_.whole_ends()
    if not -_LARGEST_INTEGER <= lower <= upper <= _LARGEST_INTEGER:
        raise InputError(
            "The range of an integer tensor must hold a whole number and lie within "
            f"±2**61, but it is from {lower} to {upper}."
        )


def _spread(
    name: str, bound: Bounds, type_: Type, path: tuple[int, ...]
) -> list[tuple[tuple[int, ...], Bounds]]:
    """Return for each tensor its bound, and where in the structure that was given."""
    if not is_per_tensor(bound):
        return [(path, bound)] * len(tensors.leaves(type_))
    elements = None
    if isinstance(type_, tff.StructType):
        elements = tff.structure.to_elements(type_)
    names = [element_name for element_name, _ in elements or ()]
    if isinstance(bound, Mapping) and set(bound) == set(names):
        bound = [bound[key] for key in names]
    if (
        elements is None
        or not isinstance(bound, Sequence | np.ndarray)
        or len(bound) != len(elements)
    ):
        raise InputError(
            f"{name} must be one bound or follow the structure of the value, but "
            f"{bound!r} does not match {type_}. A lower bound goes in lower=."
        )
    return [
        entry
        for index, (_, element) in enumerate(elements)
        for entry in _spread(name, bound[index], element, (*path, index))
    ]
