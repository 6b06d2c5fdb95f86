"""Checks, limits and helpers for messages, which the data tools share."""

from __future__ import annotations

import collections
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tff_secagg.errors import InputError
from tff_secagg.support.checks import whole_number

MAX_VALUES = 2**29  # 2 GiB of float32.

Array = NDArray[Any]  # Users' arrays hold numbers, text or objects.
Seed = int | Sequence[int] | None


class LeftOutWarning(UserWarning):
    """Some of a table's rows or columns did not become examples or features."""


def generator(seed: Seed) -> np.random.Generator:
    """Return NumPy's generator for a seed, for several, or for None a fresh one."""
    if seed is None:
        return np.random.default_rng()
    parts = np.asarray(seed, object).ravel()
    return np.random.default_rng([whole_number("seed", part, 0) for part in parts])


def aligned_arrays(
    named_arrays: Mapping[str, ArrayLike],
) -> collections.OrderedDict[str, Array]:
    """Return the named arrays, which must have the same, positive number of rows."""
    if not isinstance(named_arrays, Mapping) and not hasattr(named_arrays, "columns"):
        raise InputError(
            "Expected a mapping from names to arrays, such as {'x': x, 'y': y}, not "
            f"{type(named_arrays).__name__}."
        )
    arrays = collections.OrderedDict(
        (name, np.asarray(array)) for name, array in named_arrays.items()
    )
    if not arrays:
        raise InputError("No arrays were given. Pass at least one, such as {'x': x}.")
    for name, array in arrays.items():
        if array.ndim == 0:
            raise InputError(f"{name!r} is a single value, not an array of rows.")
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name!r} has {n}" for name, n in lengths.items())
        raise InputError(f"The arrays must have the same length, but {listed} rows.")
    if not any(lengths.values()):
        raise InputError("The arrays are empty: they have no rows.")
    return arrays


def name_key(name: str) -> str:
    """Return a name as it is compared: case, spaces, _ and - make no difference."""
    name = unicodedata.normalize("NFC", name)  # macOS writes accents apart.
    return "".join(name.casefold().replace("_", " ").replace("-", " ").split())


def some(items: Iterable[object], most: int = 12) -> str:
    """List items with commas, leaving out the middle of a long list."""
    texts = list(map(str, items))
    if len(texts) > most:
        texts[most - 3 : -2] = ["…"]
    return ", ".join(texts)


def counted(count: int, noun: str) -> str:
    """Return "1 row" or "2,000 rows"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"
