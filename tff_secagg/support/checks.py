"""The one set of checks for arguments. Each returns a built-in Python value.

A number is a Python, NumPy or eager TensorFlow scalar, but never a bool or NaN.
"""

from __future__ import annotations

import itertools
import math
import numbers
from collections import Counter
from collections.abc import Hashable, Iterable, Sized
from typing import TypeVar

import numpy as np

from tff_secagg.errors import InputError

_FLOAT32 = np.finfo(np.float32)
_Item = TypeVar("_Item")


def _as_number(value: object) -> float | None:
    """Return a scalar as a Python int or float, and None for anything else."""
    if not isinstance(value, numbers.Real) and hasattr(value, "dtype"):
        array = np.asarray(value)
        if array.ndim > 0:
            return None
        value = array.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    if isinstance(value, numbers.Integral):
        return int(value)
    if math.isnan(value):
        return None
    return float(value)


def _refusal(name: str, wanted: str, value: object) -> InputError:
    return InputError(f"{name} must be {wanted}, not {value!r}.")


def number(name: str, value: object) -> float:
    """Check for any number, infinite ones included."""
    if (checked := _as_number(value)) is None:
        raise _refusal(name, "a number", value)
    return checked


def within(name: str, value: object, least: float, most: float = math.inf) -> float:
    """Check for a finite number from ``least`` to ``most``."""
    checked = number(name, value)
    if not least <= checked <= most or abs(checked) == math.inf:
        if most == math.inf:
            raise _refusal(name, f"from {least:g} up, and finite", value)
        raise _refusal(name, f"from {least:g} to {most:g}", value)
    return checked


def positive(name: str, value: object) -> float:
    """Check for a positive number that a float32 can hold."""
    checked = number(name, value)
    if not float(_FLOAT32.tiny) <= checked <= float(_FLOAT32.max):
        raise _refusal(name, "positive and finite as a float32", value)
    return checked


def fraction(name: str, value: object) -> float:
    """Check for a number from 0 to 1."""
    checked = _as_number(value)
    if checked is None or not 0 <= checked <= 1:
        raise _refusal(name, "a fraction from 0 to 1", value)
    return float(checked)


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """Check for a whole number in a range. 8.0 counts as one, and 8.5 does not."""
    checked = _as_number(value)
    highest = math.inf if most is None else most
    if checked is None or checked % 1 != 0 or not least <= checked <= highest:
        if most is None:
            raise _refusal(name, f"a whole number of at least {least}", value)
        raise _refusal(name, f"a whole number from {least} to {most}", value)
    return int(checked)


def at_most(name: str, items: Iterable[_Item], most: int) -> list[_Item]:
    """Check the number of items, without walking a huge range or an endless stream."""
    if isinstance(items, range):
        too_many = bool(items[most:])  # Its length may not fit a machine word.
    else:
        too_many = isinstance(items, Sized) and len(items) > most
    if not too_many:
        listed = list(itertools.islice(items, most + 1))
        if len(listed) <= most:
            return listed
    raise InputError(f"{name} must have at most {most:,} entries.")


def distinct_clients(name: str, ids: Iterable[Hashable]) -> None:
    """Check that no client's id is there twice."""
    if twice := [id_ for id_, count in Counter(ids).items() if count > 1]:
        raise InputError(f"{name} has the client {twice[0]!r} twice.")


def flag(name: str, value: object) -> bool:
    """Check for True or False."""
    if not isinstance(value, bool | np.bool_):
        raise _refusal(name, "True or False", value)
    return bool(value)


def store(settings: object, **checked: object) -> None:
    """Put checked values into a frozen dataclass while it is being built."""
    for name, value in checked.items():
        object.__setattr__(settings, name, value)
