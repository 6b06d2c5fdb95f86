"""Descriptions of aggregators that read like the calls that made them.

The same call gives the same text in every process, so it holds no addresses.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

import numpy as np
import tensorflow as tf

_QUOTED_OR_FLOAT = re.compile(
    r"'[^']*'|(?<![\w.])(?P<float>\d+(\.\d+(e[+-]\d+)?|e[+-]\d+))(?![\w.])"
)


class Described:
    """An object whose ``repr`` is the call that `described` recorded."""

    _call = ""
    _arguments: tuple[object, ...] = ()  # The function's name, and what was given.

    def __repr__(self) -> str:
        return self._call or f"{type(self).__name__}(...)"


_Arguments = ParamSpec("_Arguments")
_Made = TypeVar("_Made", bound=Described)


def described(make: Callable[_Arguments, _Made]) -> Callable[_Arguments, _Made]:
    """Decorate a function so that its result remembers how it was called."""

    @functools.wraps(make)
    def recording(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Made:
        made = make(*args, **kwargs)
        given = inspect.signature(make).bind(*args, **kwargs).arguments
        object.__setattr__(made, "_call", _call_text(make, given))
        changed = _changed(make, given)
        object.__setattr__(made, "_arguments", (make.__name__, changed))
        return made

    return recording


def comparable(description: str) -> str:
    """Return a description in which 1.0 is 1, since they are the same setting.

    It works on text, because run folders and sweeps store descriptions as text.
    """

    def as_integer(match: re.Match[str]) -> str:
        if match["float"] and float(match[0]).is_integer():
            return str(int(float(match[0])))
        return match[0]

    return _QUOTED_OR_FLOAT.sub(as_integer, description)


def _changed(
    function: Callable[..., object], given: Mapping[str, object]
) -> dict[str, object]:
    """Return the arguments that are not at their defaults."""
    parameters = inspect.signature(function).parameters
    return {
        name: value
        for name, value in given.items()
        if name in parameters
        and comparable(_value_text(value))
        != comparable(_value_text(parameters[name].default))
    }


def _call_text(function: Callable[..., object], given: Mapping[str, object]) -> str:
    """Write a call with its arguments in their declared order, less the defaults."""
    arguments: list[str] = []
    changed = _changed(function, given)
    parameters = inspect.signature(function).parameters.values()
    for position, parameter in enumerate(parameters):
        if parameter.name in changed:
            text = _value_text(changed[parameter.name])
            if parameter.kind == parameter.KEYWORD_ONLY or position > len(arguments):
                text = f"{parameter.name}={text}"
            arguments.append(text)
    return f"{function.__name__}({', '.join(arguments)})"


def _value_text(value: object) -> str:
    """Write a value. An object whose settings are hidden is known by its class."""
    if isinstance(value, np.ndarray | np.generic | tf.Tensor | tf.Variable):
        value = np.asarray(value).tolist()
    if value is None or isinstance(value, Described | str | int | float):
        return repr(value)
    if isinstance(value, Mapping):
        pairs = sorted(
            f"{_value_text(key)}: {_value_text(value[key])}" for key in value
        )
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value_text, value))}]"
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__name__
    if dataclasses.is_dataclass(value):
        shown = [field.name for field in dataclasses.fields(value) if field.init]
        return _call_text(type(value), {name: getattr(value, name) for name in shown})
    return f"{type(value).__name__}(...)"
