"""Checks for the numbers that configure an aggregator."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tff_secagg.errors import InputError

_FLOAT32 = np.finfo(np.float32)


def number(name: str, value: Any) -> float:
    """Return a Python, NumPy or eager TensorFlow scalar as a Python int or float."""
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    if isinstance(value, float) or hasattr(value, "dtype"):
        array = np.asarray(value)
        if array.ndim == 0 and array.dtype.kind in "iuf" and not np.isnan(array):
            return int(array) if array.dtype.kind in "iu" else float(array)
    raise InputError(f"{name} must be a number, but is {value!r}.")


def within(name: str, value: Any, lowest: float, highest: float = math.inf) -> float:
    """Return a finite number from ``lowest`` to ``highest``."""
    checked = number(name, value)
    if not lowest <= checked <= highest or math.isinf(checked):
        limit = "up, and finite" if highest == math.inf else f"to {highest:g}"
        raise InputError(f"{name} must be from {lowest:g} {limit}, but is {value!r}.")
    return checked


def positive(name: str, value: Any) -> float:
    """Return a positive number that float32, the type of TFF's norms, can hold."""
    checked = number(name, value)
    if not float(_FLOAT32.tiny) <= checked <= float(_FLOAT32.max):
        raise InputError(
            f"{name} must be positive and finite as a float32, but is {value!r}."
        )
    return checked


def whole(name: str, value: Any, lowest: int, highest: float = math.inf) -> int:
    """Return a whole number from ``lowest`` to ``highest``."""
    checked = within(name, value, lowest, highest)
    if checked != int(checked):
        raise InputError(f"{name} must be a whole number, but is {value!r}.")
    return int(checked)


def flag(name: str, value: Any) -> bool:
    """Return a setting that must be true or false."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)
