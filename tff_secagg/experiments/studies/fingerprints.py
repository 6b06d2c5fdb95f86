"""Tells whether a setting of a sweep has the value that it had in an earlier process.

A ``repr`` will not do: that of an optimizer or a lambda is the same for any rate. Nor
will a pickle, which differs between processes. So a value is taken apart, down to
numbers and text, and those are hashed: a function into its bytecode and what it refers
to, an object into its settings, an array into its bytes.

A library's code counts only by its name, so that upgrading it does not change the
fingerprint. Where an object cannot be taken apart, the fingerprint is incomplete, and
`sweep` asks its user for a label. Sweeps store these digests, so the order and the
form of the parts must stay as they are.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import hashlib
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

import numpy as np
import pandas as pd

from tff_secagg.aggregators.compose.calls import Described, comparable

# Their objects hold settings, and no caches that fill with use.
_OPEN_LIBRARIES = ("tensorflow_federated", "tensorflow_privacy", "types")
_DEEPEST = 24


class Fingerprint(NamedTuple):
    """A digest of what can be seen of a value, and whether that is all of it."""

    digest: str
    complete: bool


def fingerprint(value: object) -> Fingerprint:
    """Return the fingerprint of a value, with all that it holds or calls."""
    reader = _Reader()
    return Fingerprint(reader.digest(value), reader.complete)


class _Reader:
    def __init__(self) -> None:
        self.complete = True
        self._open: list[int] = []  # The objects that hold the one being read.
        self._done: dict[int, tuple[object, str]] = {}

    def digest(self, value: object) -> str:
        if value is None or isinstance(value, str | bytes | enum.Enum | os.PathLike):
            return repr(value)
        if isinstance(value, int | float | complex):
            return comparable(str(value))
        if id(value) in self._open:
            return "itself"
        if id(value) not in self._done:
            self._open.append(id(value))
            parts = [self.digest(part) for part in self._parts(value)]
            self._open.pop()
            self._done[id(value)] = value, _hash(repr(parts).encode())
        return self._done[id(value)][1]

    def _parts(self, value: object) -> Iterator[object]:
        kind = type(value)
        if len(self._open) > _DEEPEST:
            self.complete = False
        elif isinstance(value, Described) and value._arguments:
            yield from value._arguments
        elif isinstance(value, Mapping):
            yield from sorted(
                f"{self.digest(k)}: {self.digest(value[k])}" for k in value
            )
        elif isinstance(value, Set):
            yield from sorted(map(self.digest, value))
        elif isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, types.ModuleType):
            yield value.__name__
        elif isinstance(value, type):
            yield value.__qualname__
            for base in value.__mro__:
                # A class that a function made may keep its settings in closures.
                if _is_users(base.__module__) or "<locals>" in base.__qualname__:
                    yield {n: v for n, v in vars(base).items() if _is_definition(n, v)}
        elif isinstance(value, types.FunctionType):
            yield from _function_parts(value)
        elif isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_consts, value.co_names)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, pd.DataFrame | pd.Series):
            yield from (
                value.axes[-1].tolist(),
                pd.util.hash_pandas_object(value).values,
            )
        elif hasattr(kind, "__array__"):
            array = np.asarray(value)
            if array.ndim and array.dtype != object:
                yield from (array.shape, str(array.dtype), _hash(array.tobytes()))
            else:  # A scalar counts by its value, whatever its dtype.
                yield from (array.shape, "", array.tolist())
        else:
            yield kind
            yield from self._settings(value)

    def _settings(self, value: object) -> Iterator[object]:
        module = type(value).__module__
        package = module.partition(".")[0]
        if dataclasses.is_dataclass(value):
            # Defaults are left out, so that a release may add a field.
            for field in dataclasses.fields(value):
                given, default = getattr(value, field.name, None), field.default
                is_default = type(given) is type(default) and given == default
                if field.init and not is_default:
                    yield field.name, given
        elif package == "scipy" and hasattr(value, "kwds"):  # A frozen distribution.
            yield [getattr(value, name) for name in ("args", "kwds")]
            yield vars(value)["dist"].name
        elif hasattr(value, "get_config") and not hasattr(value, "weights"):  # Keras.
            yield {k: v for k, v in value.get_config().items() if k != "name"}
        elif hasattr(value, "__wrapped__"):
            yield value.__wrapped__
        elif isinstance(value, range | slice | np.ufunc | types.BuiltinFunctionType):
            yield repr(value).partition(" at 0x")[0]
        elif (
            (package in _OPEN_LIBRARIES or _is_users(module))
            and hasattr(value, "__dict__")
            and not hasattr(value, "type_signature")  # A computation's graph varies.
        ):
            yield vars(value)
        else:
            self.complete = False


def _function_parts(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Its variable is not set yet.
            yield cell.cell_contents
    if not _is_users(function.__module__):
        yield function.__qualname__
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    used = function.__globals__.keys() & _names_in(function.__code__)
    yield {name: function.__globals__[name] for name in used}


def _names_in(code: types.CodeType) -> set[str]:
    inner = [part for part in code.co_consts if isinstance(part, types.CodeType)]
    return set(code.co_names).union(*map(_names_in, inner))


def _is_definition(name: str, member: object) -> bool:
    """Tell a class's methods and constants from what Python keeps beside them."""
    constant = isinstance(member, int | float | str | tuple) and name[:2] != "__"
    return constant or isinstance(member, types.FunctionType)


def _is_users(module: str | None) -> bool:
    """Tell code that changes as its user edits it from that of a library."""
    package = (module or "").partition(".")[0]
    if package == "tff_secagg" or package in sys.stdlib_module_names - {"__main__"}:
        return False
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "__main__" or not re.search("(site|dist)-packages", path)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
