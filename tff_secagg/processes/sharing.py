"""Tells whether calls of a user's ``fit`` might share a model.

Two threads that train one model mix up their clients, and nothing in the result shows
it. So ``fit`` runs on several threads only if all that it can reach is known to be
harmless. Anything else counts as shared: to be wrong about that costs only time.
"""

from __future__ import annotations

import dataclasses
import dis
import gc
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import numpy as np

_ATOMS = float | int | str | bytes | np.number | np.bool_ | None
_INSTALLED = {"site-packages", "dist-packages"}


def may_share(root: object, *, owns_arrays: bool) -> bool:
    """Tell whether ``root`` reaches anything that another thread may be changing.

    Args:
        root: A function, or a client's data.
        owns_arrays: Its arrays, tensors and tables are its own, as a client's are.
    """
    waiting, seen = [root], dict[int, object]()
    while waiting:
        value = waiting.pop()
        if isinstance(value, _ATOMS | threading.local) or id(value) in seen:
            continue
        seen[id(value)] = value
        if owns_arrays and _is_array(value):
            continue
        if (parts := _parts(value)) is None:
            return True
        waiting.extend(parts)
    return False


def _is_array(value: object) -> bool:
    is_of_objects = isinstance(value, np.ndarray) and value.dtype == object
    return hasattr(type(value), "__array__") and not is_of_objects


def _parts(value: object) -> Iterable[object] | None:
    """Return what a value leads to, or None if it may have a state of its own."""
    if isinstance(value, FunctionType):
        return () if _is_standard(value.__module__) else _used_by(value)
    if isinstance(value, ModuleType):
        if _is_library(value.__name__):
            return ()
        return [one for name, one in vars(value).items() if not name.startswith("__")]
    if isinstance(value, type):
        if _is_library(value.__module__):
            return ()
        return [*vars(value).values(), *value.__bases__]
    # A cache may be empty now, and hand every later call the same model.
    if isinstance(value, random.Random) or hasattr(type(value), "cache_info"):
        return None
    is_record = isinstance(value, tuple) or dataclasses.is_dataclass(value)
    if is_record or _is_standard(type(value).__module__):
        return gc.get_referents(value)
    return None


def _used_by(function: FunctionType) -> list[object] | None:
    """Return its closure, defaults and globals, or None if it sets a global."""
    steps = list(_instructions(function.__code__))
    if any(step.opname == "STORE_GLOBAL" for step in steps):
        return None
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    imported = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    if not all(map(_is_library, imported)):
        return None
    return [
        function.__closure__,
        function.__defaults__,
        function.__kwdefaults__,
        vars(function),
        *map(function.__globals__.get, names),
    ]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_standard(module: str | None) -> bool:
    return (module or "").partition(".")[0] in sys.stdlib_module_names


def _is_library(module: str) -> bool:
    package = sys.modules.get(module.partition(".")[0])
    file = getattr(package, "__file__", None) or ""
    return _is_standard(module) or not _INSTALLED.isdisjoint(Path(file).parts)
