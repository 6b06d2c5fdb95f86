"""The compiled kernel that runs a `FusedEncoding`. Importing this loads numba.

Compiling takes seconds, so there is one kernel for every chain of ops: a small
interpreter. `run` translates the ops into instructions, and `_apply` runs them all on
one tile of the tensor before it moves to the next. Each instruction is a simple loop
over the tile, which the compiler vectorises.

The result must be TensorFlow's, bit for bit. Where that depends on the processor or the
library, as it does for NaN and for casts that overflow, the kernel gives up.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tff_secagg.crypto.compiled import Array
from tff_secagg.crypto.kernels import kernel
from tff_secagg.executor.protos import INT64
from tff_secagg.executor.tuned.encoding_ops import EncodingOp
from tff_secagg.plan.nodes import DType

_MULTIPLY, _ADD, _CLIP, _ROUND, _TRUNCATE, _BITS, _ADD_INTEGER, _CLIP_INTEGER = range(8)
_TILE = 1024  # Values that stay in the first-level cache together.


class _Instruction(NamedTuple):
    """What to do to each value, with a factor, a term, or a lower and upper limit."""

    code: int
    first: float = 0
    second: float = 0


def run(
    ops: tuple[EncodingOp, ...], scalars: Sequence[Array], source: Array, result: Array
) -> bool:
    """Fill ``result``, or return False where TensorFlow's own rules must decide."""
    tables = _tables(ops, tuple([(one.tobytes(), one.dtype) for one in scalars]))
    if tables is None:
        return False
    return bool(_apply(*tables, float(np.finfo(source.dtype).tiny), source, result))


@functools.lru_cache(64)  # The scalars are mostly the server's, and the same for all.
def _tables(
    ops: tuple[EncodingOp, ...], scalars: tuple[tuple[bytes, DType], ...]
) -> tuple[Array, Array, Array] | None:
    """Return each instruction's code and operands, or None if there is no kernel."""
    remaining = (np.frombuffer(*scalar).item() for scalar in scalars)
    # Operands go in two tables, since a float64 cannot hold every int64.
    codes, floats, integers = [], [], []
    for op in ops:
        operands = list(itertools.islice(remaining, op.scalars))
        if op.name == "Cast" and op.gives != INT64:
            continue  # A tile holds float64 from the start.
        if (instruction := _instruction(op, operands)) is None:
            return None
        codes.append(instruction.code)
        if op.takes == INT64:
            floats.append((0.0, 0.0))
            integers.append((instruction.first, instruction.second))
        else:
            floats.append((instruction.first, instruction.second))
            integers.append((0, 0))
    return np.array(codes), np.array(floats, np.float64), np.array(integers, np.int64)


def _instruction(op: EncodingOp, scalars: list[float]) -> _Instruction | None:
    """Translate an op, or return None if its scalars make it a special case."""
    lowest: float
    highest: float
    if op.takes == INT64:
        add, clip, lowest, highest = _ADD_INTEGER, _CLIP_INTEGER, -(2**63), 2**63 - 1
    else:
        add, clip, lowest, highest = _ADD, _CLIP, -math.inf, math.inf
        tiny = float(np.finfo(tf.as_dtype(op.takes).name).tiny)
        if any(not math.isfinite(x) or 0 < abs(x) < tiny for x in scalars):
            return None
    match op.name, scalars:
        case (("Mul" | "MulNoNan"), [factor]) if factor:
            return _Instruction(_MULTIPLY, factor)
        case "AddV2", [term]:
            return _Instruction(add, term)
        case "Sub", [term] if term != lowest:  # The lowest int64 has no negative.
            return _Instruction(add, -term)
        case "ClipByValue", [low, high] if low <= high:
            return _Instruction(clip, low, high)
        case "Minimum", [high]:
            return _Instruction(clip, lowest, high)
        case "Maximum", [low]:
            return _Instruction(clip, low, highest)
        case (("Round" | "Rint"), _):
            return _Instruction(_ROUND)
        case "Cast", _:
            return _Instruction(_TRUNCATE)
        case "Bitcast", _:
            return _Instruction(_BITS)
    return None


@kernel
def _apply(
    codes: Array,
    floats: Array,
    integers: Array,
    tiny: float,
    source: Array,
    result: Array,
) -> bool:
    """Floats are worked on in ``tile``, and integers, once cast, in ``result``."""
    room = np.empty(_TILE, np.float64)
    for start in range(0, len(source), _TILE):
        given, out = source[start : start + _TILE], result[start : start + _TILE]
        tile = room[: len(given)]
        special = 0  # Counted, as leaving a loop early would stop its vectorisation.
        for i in range(len(tile)):
            value = np.float64(given[i])
            special += not abs(value) < np.inf
            # TensorFlow reads a subnormal float as zero.
            tile[i] = value if abs(value) >= tiny else value * 0.0
        for k in range(len(codes)):
            code, a, b = codes[k], floats[k, 0], floats[k, 1]
            m, n = integers[k, 0], integers[k, 1]
            if code == _MULTIPLY:
                for i in range(len(tile)):
                    tile[i] *= a
            elif code == _ADD:
                for i in range(len(tile)):
                    tile[i] += a
            elif code == _CLIP:
                for i in range(len(tile)):
                    x = tile[i]
                    x = b if x > b else x
                    tile[i] = a if x < a else x
            elif code == _ROUND:
                for i in range(len(tile)):
                    tile[i] = np.rint(tile[i])
            elif code == _TRUNCATE:
                for i in range(len(tile)):
                    special += not abs(tile[i]) < 2.0**63
                if not special:
                    for i in range(len(tile)):
                        out[i] = np.int64(tile[i])
            elif code == _BITS:
                bits = tile.view(np.int64)
                for i in range(len(tile)):
                    # The bits of a zero show its sign, on which libraries disagree.
                    special += not abs(tile[i]) >= tiny
                    out[i] = bits[i]
            elif code == _ADD_INTEGER:
                for i in range(len(out)):
                    out[i] += m
            else:
                for i in range(len(out)):
                    out[i] = max(min(out[i], n), m)
        if special:
            return False
    return True
