"""Decides when the compiled kernels are worth the half second that they take to load.

A kernel and its NumPy twin give the same bits, so the choice never shows in a result.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from types import ModuleType

# NumPy's stubs allow no arithmetic on arrays whose type is chosen at run time.
Array = NDArray[Any]

_LONG = 1 << 12  # A shorter vector gains nothing.
_WORTH_LOADING = 1 << 16  # Shorter ones would take hundreds of rounds to repay it.
_VALUES_BEFORE_LOADING = 1 << 24  # A few uploads of a million values.
# Kernels take flat vectors, without gaps, of the machine's own integers.
_STRIDES = {np.dtype(f"{kind}{n}"): (n,) for kind in "iu" for n in (1, 2, 4, 8)}
_values_seen = 0


@functools.cache
def kernels() -> ModuleType | None:
    """Returns ``crypto.kernels``, or None if the user has turned numba off."""
    import numba

    from tff_secagg.crypto import kernels

    return None if numba.config.DISABLE_JIT else kernels  # type: ignore[attr-defined]


def kernels_for(*vectors: Array) -> ModuleType | None:
    """Returns the kernels if these vectors suit them, and enough such have come by."""
    global _values_seen
    if (size := vectors[0].size) < _LONG:
        return None
    for vector in vectors:
        if vector.strides != _STRIDES.get(vector.dtype):
            return None
    _values_seen += size * (size >= _WORTH_LOADING)
    return kernels() if _values_seen >= _VALUES_BEFORE_LOADING else None
