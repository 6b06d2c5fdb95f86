"""Tells when tracing a Python function again would give the same graph.

A trace depends on the function's code and on all that the code reads: its defaults, its
closure and its globals. If those are plain values, TensorFlow itself, or more such
functions, then they describe the trace completely. Anything else, such as an array, an
object or a random generator, may change unseen, and the function must be traced anew.
"""

from __future__ import annotations

import builtins
import collections
import dis
import functools
import itertools
from collections.abc import Hashable
from types import CodeType, FunctionType, ModuleType

import numpy as np
import tensorflow as tf

_PLAIN = {int, float, bool, str, bytes, type(None)}
_PURE_CALLABLES = (
    *(bool, dict, enumerate, float, int, isinstance, len, list, max, min, range),
    *(sorted, str, sum, tuple, zip, collections.OrderedDict),
)
_SIDE_EFFECTS = {"IMPORT_NAME", "STORE_ATTR", "STORE_GLOBAL"}
_DEEPEST = 8  # It also ends a recursion.


class _Unknown(Exception):
    """A value may change unseen."""


def trace_key(function: object) -> Hashable | None:
    """Return what determines a function's trace, or None if that is not known."""
    try:
        return _key(function, 0)
    except _Unknown:
        return None


def _key(value: object, depth: int) -> Hashable:
    if depth > _DEEPEST:
        raise _Unknown
    if type(value) in _PLAIN:
        return repr(value)
    if _is_constant(value):
        return id(value), value
    parts: list[object]
    if type(value) is tuple or type(value) is list:
        parts = list(value)
    elif type(value) is dict:
        parts = list(value.items())
    elif type(value) is functools.partial:
        parts = [value.func, value.args, value.keywords]
    elif type(value) is FunctionType and not vars(value):
        return value.__code__, _key(_read_by(value), depth + 1)
    else:
        raise _Unknown
    return type(value).__name__, *(_key(part, depth + 1) for part in parts)


def _is_constant(value: object) -> bool:
    if value is tf or isinstance(value, tf.DType):
        return True
    if isinstance(value, FunctionType):
        return value.__module__.startswith("tensorflow.python.ops.")
    if isinstance(value, type) and issubclass(value, np.generic | tuple):
        return True  # A dtype or a named tuple.
    return any(value is known for known in _PURE_CALLABLES)


def _read_by(function: FunctionType) -> list[object]:
    """Return the values from outside that a function may read."""
    scope = collections.ChainMap(function.__globals__, vars(builtins))
    try:
        values = [cell.cell_contents for cell in function.__closure__ or ()]
        for name, attribute in _globals_in(function.__code__):
            value = scope[name]
            if isinstance(value, ModuleType) and value is not tf:
                value = getattr(value, attribute)
            values.append(value)
    except (AttributeError, KeyError, ValueError):  # A name has no value yet.
        raise _Unknown from None
    return [function.__defaults__, function.__kwdefaults__, *values]


@functools.lru_cache(256)
def _globals_in(code: CodeType) -> list[tuple[str, str]]:
    """Return each global that code loads, and the attribute that it then takes."""
    found = []
    for this, following in itertools.pairwise(dis.get_instructions(code)):
        if this.opname in _SIDE_EFFECTS:
            raise _Unknown
        if this.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            takes = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
            found.append((this.argval, following.argval if takes else ""))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found += _globals_in(constant)
    return found
