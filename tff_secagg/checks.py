"""Checks for the numbers that users configure."""

from __future__ import annotations

import numbers

from tff_secagg.errors import InputError


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """Returns ``value`` as a Python integer, or says what is wrong with it."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    limits = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise InputError(f"{name} must be a whole number {limits}, not {value!r}.")


def fraction(name: str, value: object) -> float:
    """Returns ``value`` as a float from 0 to 1, or says what is wrong with it."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if 0 <= number <= 1:
            return number
    raise InputError(f"{name} must be a fraction from 0 to 1, not {value!r}.")


def store(settings: object, **checked: object) -> None:
    """Puts checked values into a frozen dataclass while it is being built."""
    for name, value in checked.items():
        object.__setattr__(settings, name, value)
