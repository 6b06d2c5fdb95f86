"""A model as one vector of fixed-point integers, and back.

Shares must cancel exactly, which floats do not. So each weight is multiplied by a
*scale* and rounded. With a scale that the user chose, a value is one int64. With none,
it is a *wide* number of 128 bits (see `wide`), and the vector has two columns.

Long vectors are worked on in blocks. NumPy's temporary arrays then stay in the cache,
where whole ones would each need fresh memory from the system.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tff_secagg.errors import InputError
from tff_secagg.sharefiles import wide
from tff_secagg.sharefiles.models import Array

TEXT_SCALE = 2**10
TEXT_RANGE = 8
MAX_ENCODED = 2**38
_BLOCK = 2**13


@dataclasses.dataclass(frozen=True)
class Layer:
    """One named array of a model, without its values."""

    name: str
    shape: tuple[int, ...]
    integer: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        kind = "integers" if self.integer else "floats"
        return f"{self.name!r} ({kind} of shape {self.shape})"


Layers = tuple[Layer, ...]


def layout_of(
    model: Mapping[str, Array], order: Sequence[str] | None, source: str
) -> Layers:
    """Return the model's layers, in ``order`` if that is given."""
    if order is None:
        order = list(model)
    uses = collections.Counter(order)
    for name, count in uses.items():
        if name not in model:
            raise InputError(f"{source} has a different layout: no layer {name!r}.")
        if count > 1:
            raise InputError(f"The order names layer {name!r} {count} times.")
    for name in model:
        if name not in uses:
            raise InputError(
                f"{source} has a different layout: layer {name!r} is not expected."
            )
    return tuple(Layer(n, model[n].shape, model[n].dtype.kind != "f") for n in uses)


def check_same_layout(found: Layers, source: str, wanted: Layers, other: str) -> None:
    for one, another in zip((*found, "nothing"), (*wanted, "nothing"), strict=False):
        if one != another:
            raise InputError(
                f"{source} has a different layout: {one} where {other} has {another}."
            )


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Each value times ``scale``, rounded with ties to even, layer after layer.

    Attributes:
        scale: None for the numbers of `wide`, which need no choice of scale.
        clamp: The largest magnitude of a float.
    """

    layout: Layers
    scale: float | None
    clamp: float

    def __post_init__(self) -> None:
        if self.scale is None:
            if not 0 < self.clamp <= wide.LIMIT:
                raise InputError(
                    f"clamp must be above 0 and at most 2^42, not {self.clamp:g}."
                )
            return
        if not (self.scale >= 1 and 1 <= self.scale * self.clamp <= MAX_ENCODED):
            raise InputError(
                f"The scale must be at least 1, and scale × clamp from 1 to 2^38, not "
                f"{self.scale:g} × {self.clamp:g}."
            )
        whole = [layer.name for layer in self.layout if layer.integer]
        if whole and self.scale % 1:
            raise InputError(
                f"Layer {whole[0]!r} holds integers, which a scale of {self.scale:g} "
                "would round. Use a whole number as the scale."
            )

    @property
    def size(self) -> int:
        return sum(layer.size for layer in self.layout)

    def limit(self, layer: Layer) -> int:
        """Return a layer's largest encoded value, or a wide number's whole part."""
        if self.scale is None:
            return wide.LIMIT
        if layer.integer:
            return MAX_ENCODED
        return round(self.scale * self.clamp)

    def empty(self) -> Array:
        """Return a vector to fill."""
        if self.scale is None:
            return np.empty((self.size, 2), np.int64)
        return np.empty(self.size, np.int64)

    def parts(self, values: Array) -> Iterator[tuple[Layer, Array]]:
        """Yield each layer with a view of its part of ``values``."""
        start = 0
        for layer in self.layout:
            yield layer, values[start : start + layer.size]
            start += layer.size

    def encode(
        self, model: Mapping[str, Array], source: str, *, clamps: bool
    ) -> tuple[Array, int]:
        """Return the vector, and how many floats were clamped if ``clamps`` allows."""
        values, clamped = self.empty(), 0
        for layer, part in self.parts(values):
            weights = model[layer.name].ravel()
            beyond = self._checked(layer, weights, source, clamps)
            clamped += beyond
            for block in blocks(weights):
                floats = weights[block].astype(np.float64)
                if beyond:
                    floats.clip(-self.clamp, self.clamp, out=floats)
                if self.scale is None:
                    part[block] = wide.from_floats(floats)
                else:
                    part[block] = np.rint(floats * self.scale)
        return values, clamped

    def _checked(self, layer: Layer, weights: Array, source: str, clamps: bool) -> int:
        """Refuse weights that cannot be encoded. Return how many must be clamped."""
        place = f"{source}: layer {layer.name!r}"
        if bad := _count(lambda floats: ~np.isfinite(floats), weights):
            raise InputError(
                f"{place} holds NaN or infinite weights ({bad:,} of {layer.size:,})."
            )
        if layer.integer:
            most = int(MAX_ENCODED / self.scale if self.scale else wide.LIMIT)
            if _count(lambda floats: np.abs(floats) > most, weights):
                raise InputError(
                    f"{place} holds integers beyond ±{most:,}, the most at this scale."
                )
            return 0
        beyond = _count(lambda floats: np.abs(floats) > self.clamp, weights)
        if beyond and not clamps:
            raise InputError(
                f"{place} holds values beyond ±{self.clamp:g} ({beyond:,} of "
                f"{layer.size:,}), which these shares cannot hold. Give `clamp=` to "
                "set the range and cut off what lies outside it."
            )
        return beyond

    def decode(
        self, total: Array, like: Mapping[str, Array], divisor: int
    ) -> dict[str, Array]:
        """Return ``total / divisor`` with the names, shapes and types of ``like``."""
        decoded = {}
        for layer, part in self.parts(total):
            if self.scale:
                values = part / (self.scale * divisor)
            elif layer.integer and divisor == 1:
                values = part[:, 1]  # It may be too long for a float.
            else:
                values = np.empty(len(part))
                for block in blocks(part):
                    values[block] = wide.to_floats(part[block]) / divisor
            if layer.integer and values.dtype.kind == "f":
                # Beside floats, integers are counters, such as BatchNorm's.
                if (values % 1).any() and all(one.integer for one in self.layout):
                    raise InputError(
                        f"The mean of layer {layer.name!r} is no whole number, and "
                        "would be rounded. Split the models as floats, or take their "
                        "sum."
                    )
                values = np.rint(values).astype(np.int64)
            fitted = _narrowed(values, like[layer.name].dtype)
            decoded[layer.name] = fitted.reshape(layer.shape)
        return decoded


def blocks(vector: Array) -> Iterator[slice]:
    """Yield the slices that cut a vector into blocks."""
    for start in range(0, len(vector), _BLOCK):
        yield slice(start, start + _BLOCK)


def add_to(total: Array, other: Array) -> None:
    """Add to a vector in place. Both are of wide numbers, or of int64."""
    add = wide.add if _is_wide(total) else np.add
    for block in blocks(total):
        total[block] = add(total[block], other[block])


def subtract_from(total: Array, other: Array) -> None:
    """Subtract from a vector in place. Both are of wide numbers, or of int64."""
    subtract = wide.subtract if _is_wide(total) else np.subtract
    for block in blocks(total):
        total[block] = subtract(total[block], other[block])


def _count(test: Callable[[Array], Array], weights: Array) -> int:
    """Count the weights that pass a test, as float64."""
    passed = (test(weights[block].astype(np.float64)) for block in blocks(weights))
    return int(sum(map(np.count_nonzero, passed)))


def _is_wide(vector: Array) -> bool:
    return vector.ndim == 2


def _narrowed(values: Array, dtype: np.dtype[np.generic]) -> Array:
    """Return the values as ``dtype``, unless a sum has outgrown that type."""
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype)
    fits = np.isfinite(narrow) if dtype.kind == "f" else narrow == values
    if fits.all():
        return narrow
    return values
