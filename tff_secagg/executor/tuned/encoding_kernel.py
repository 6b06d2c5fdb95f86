"""The compiled twin of a `Tail`. Importing this loads numba."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from tff_secagg.crypto.compiled import Array
from tff_secagg.crypto.kernels import kernel

if TYPE_CHECKING:
    from tff_secagg.executor.tuned.fused_encoding import Link

_MULTIPLY, _ADD, _CLIP, _ROUND, _TRUNCATE, _BITS, _ADD_WHOLE, _CLIP_WHOLE = range(8)
_TILE = 1024
_WHOLE = tf.int64.as_datatype_enum


def run(
    links: Sequence[Link], operands: Sequence[list[float]], source: Array, result: Array
) -> bool:
    """Fill ``result``, or return False where TensorFlow's own rules must decide.

    Those are for values that are not finite, and for casts that overflow.
    """
    tiny = float(np.finfo(source.dtype).tiny)
    codes, floats, wholes = [], [], []
    for link, own in zip(links, operands, strict=True):
        whole = link.takes == _WHOLE
        least = float(np.finfo(tf.as_dtype(link.takes).name).tiny) if not whole else 0
        if any(not math.isfinite(x) or 0 < abs(x) < least for x in own):
            return False
        lowest, highest = (-(2**63), 2**63 - 1) if whole else (-math.inf, math.inf)
        add, clip = (_ADD_WHOLE, _CLIP_WHOLE) if whole else (_ADD, _CLIP)
        match link.op, own:
            case "Cast", _ if link.gives != _WHOLE:
                continue  # A tile holds float64 from the start.
            case (("Mul" | "MulNoNan"), [factor]) if factor:
                step = _MULTIPLY, factor, 0.0
            case "AddV2", [term]:
                step = add, term, 0
            case "Sub", [term] if term != lowest:
                step = add, -term, 0
            case "ClipByValue", [low, high] if low <= high:
                step = clip, low, high
            case "Minimum", [high]:
                step = clip, lowest, high
            case "Maximum", [low]:
                step = clip, low, highest
            case (("Round" | "Rint"), _):
                step = _ROUND, 0, 0
            case (("Cast" | "Bitcast"), _):
                step = _TRUNCATE if link.op == "Cast" else _BITS, 0, 0
            case _:
                return False
        codes.append(step[0])
        floats.append((0.0, 0.0) if whole else step[1:])
        wholes.append(step[1:] if whole else (0, 0))
    steps = np.array(codes), np.array(floats, np.float64), np.array(wholes, np.int64)
    return bool(_apply(*steps, tiny, source, result))


@kernel
def _apply(
    codes: Array,
    floats: Array,
    wholes: Array,
    tiny: float,
    source: Array,
    result: Array,
) -> bool:
    room = np.empty(_TILE, np.float64)
    for start in range(0, len(source), _TILE):
        given, out = source[start : start + _TILE], result[start : start + _TILE]
        tile, odd = room[: len(given)], 0
        for i in range(len(tile)):
            value = np.float64(given[i])
            odd += not abs(value) < np.inf
            tile[i] = (
                value if abs(value) >= tiny else value * 0.0
            )  # As TensorFlow does.
        for k in range(len(codes)):
            code, a, b = codes[k], floats[k, 0], floats[k, 1]
            m, n = wholes[k, 0], wholes[k, 1]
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
                    odd += not abs(tile[i]) < 2.0**63
                if not odd:
                    for i in range(len(tile)):
                        out[i] = np.int64(tile[i])
            elif code == _BITS:
                bits = tile.view(np.int64)
                for i in range(len(tile)):
                    # The bits of a zero show its sign, on which libraries disagree.
                    odd += not abs(tile[i]) >= tiny
                    out[i] = bits[i]
            elif code == _ADD_WHOLE:
                for i in range(len(out)):
                    out[i] += m
            else:
                for i in range(len(out)):
                    out[i] = max(min(out[i], n), m)
        if odd:
            return False
    return True
