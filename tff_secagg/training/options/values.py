"""Reads an option's value from text. Each function raises `InputError` for bad text."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

from tff_secagg.errors import InputError

_Value = TypeVar("_Value")

# What --clip and --zero hold: a fixed norm, "off", or {"quantile": 0.8}.
Norm = float | str | dict[str, float]


def _parser(
    convert: Callable[[str], _Value], accept: Callable[[_Value], bool], wanted: str
) -> Callable[[str], _Value]:
    def parse(text: str) -> _Value:
        try:
            if accept(value := convert(text)):
                return value
        except ValueError:
            pass
        raise InputError(f"expected {wanted}, not {text!r}")

    return parse


def _numbers_as_text(text: str) -> list[str]:
    """They stay text because run.json stores them, and JSON has no NaN."""
    return [str(float(part)) for part in text.split(",")]


count = _parser(int, lambda n: n >= 1, "a whole number from 1 up")
seed = _parser(int, lambda n: 0 <= n < 2**32, "a whole number from 0 to 2^32 - 1")
positive = _parser(float, lambda x: 0 < x < math.inf, "a positive number")
fraction = _parser(float, lambda x: 0 <= x <= 1, "a fraction from 0 to 1")
open_fraction = _parser(float, lambda x: 0 < x < 1, "a fraction between 0 and 1")
chance = _parser(float, lambda x: 0 < x <= 1, "a fraction above 0, up to 1")
rate = _parser(float, lambda x: 0 <= x < 1, "a fraction from 0 to below 1")
finite = _parser(float, math.isfinite, "a finite number")
size = _parser(float, lambda x: 0 <= x < math.inf, "a number from 0 up")
factors = _parser(_numbers_as_text, bool, "numbers with commas between")
_row = _parser(int, lambda n: n >= 1, "a row from 1 up, or none")
_fixed_norm = _parser(float, lambda x: 0 < x < math.inf, "a positive number or off")


def norm(text: str) -> Norm:
    if text.lower() in ("off", "none"):
        return "off"
    return _fixed_norm(text)


def quantile(text: str) -> Norm:
    return {"quantile": fraction(text)}


def class_weights(text: str) -> str | dict[str, float]:
    if text.lower() == "balanced":
        return "balanced"
    pairs = [part.rpartition("=") for part in text.split(",")]
    if not all(name.strip() for name, _, _ in pairs):
        raise InputError(f"expected balanced, or as in ill=5,well=1, not {text!r}")
    return {name.strip(): positive(weight) for name, _, weight in pairs}


def header(text: str) -> int:
    if text.lower() in ("none", "false", "no"):
        return False
    return _row(text)


def separator(text: str) -> str:
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(text.lower(), text)
