"""A model as one vector of fixed-point integers, and back."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tff_secagg.errors import InputError
from tff_secagg.sharefiles.models import Array

DEFAULT_SCALE = 2**10
DEFAULT_CLAMP = 8
_MAX_ENCODED = 2**38


@dataclasses.dataclass(frozen=True)
class Layer:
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
    uses = collections.Counter(list(model) if order is None else order)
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

    Floats are clamped to ±``clamp`` first. Integers, such as BatchNorm's counter, are
    never clamped.
    """

    layout: Layers
    scale: float = DEFAULT_SCALE
    clamp: float = DEFAULT_CLAMP

    def __post_init__(self) -> None:
        if not (self.scale >= 1 and 1 <= self.scale * self.clamp <= _MAX_ENCODED):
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
        """Return the largest magnitude of an encoded value in this layer."""
        return _MAX_ENCODED if layer.integer else round(self.scale * self.clamp)

    def parts(self, values: Array) -> Iterator[tuple[Layer, Array]]:
        """Yield each layer with a view of its part of ``values``."""
        start = 0
        for layer in self.layout:
            yield layer, values[start : start + layer.size]
            start += layer.size

    def encode(self, model: Mapping[str, Array], source: str) -> tuple[Array, int]:
        """Return the vector, and the number of values that were clamped."""
        values, clamped = np.empty(self.size, np.int64), 0
        for layer, part in self.parts(values):
            weights = model[layer.name].astype(np.float64).ravel()
            if bad := np.count_nonzero(~np.isfinite(weights)):
                raise InputError(
                    f"{source}: layer {layer.name!r} holds NaN or infinite weights "
                    f"({bad:,} of {layer.size:,})."
                )
            if not layer.integer:
                clamped += int(np.count_nonzero(np.abs(weights) > self.clamp))
                weights.clip(-self.clamp, self.clamp, out=weights)
            elif np.abs(weights).max(initial=0) * self.scale > _MAX_ENCODED:
                raise InputError(
                    f"{source}: layer {layer.name!r} holds integers beyond "
                    f"±{int(_MAX_ENCODED / self.scale):,}, the most at this scale."
                )
            part[:] = np.rint(weights * self.scale)
        return values, clamped

    def decode(
        self, total: Array, like: Mapping[str, Array], divisor: int
    ) -> dict[str, Array]:
        """Return ``total / divisor`` with the names, shapes and types of ``like``."""
        decoded = {}
        for layer, part in self.parts(total):
            values = part / (self.scale * divisor)
            values = np.rint(values).astype(np.int64) if layer.integer else values
            fitted = _narrowed(values, like[layer.name].dtype)
            decoded[layer.name] = fitted.reshape(layer.shape)
        return decoded


def _narrowed(values: Array, dtype: np.dtype[np.generic]) -> Array:
    """Return the values as ``dtype``, unless a sum has outgrown that type."""
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype)
    fits = np.isfinite(narrow) if dtype.kind == "f" else narrow == values
    return narrow if fits.all() else values
