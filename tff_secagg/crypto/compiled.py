"""Chooses between a compiled kernel and the NumPy code that does the same.

NumPy makes a pass through memory for each operation, where a loop that numba has
compiled makes one for all of them. But loading numba takes half a second, which short
vectors would need hundreds of rounds to repay. So kernels serve long vectors only.
The exception is the products in a proof, which NumPy needs hundreds of passes for.

The choice depends on nothing but the arrays at hand, so a call runs the same code
whatever the process has done before. Both ways give the same bits.
"""

from __future__ import annotations

import functools
from types import ModuleType

import numpy as np

from tff_secagg.crypto.arrays import Array as Array

_VALUES_BEFORE_LOADING = 1 << 14  # A vector of this length repays loading numba.
_LONG = 1 << 12  # A shorter piece of such a vector gains nothing from a kernel.
# Kernels take flat vectors, without gaps, of the machine's own integers.
_STRIDES = {np.dtype(f"{kind}{n}"): (n,) for kind in "iu" for n in (1, 2, 4, 8)}


@functools.cache
def kernels() -> ModuleType | None:
    """Return ``crypto.kernels``, or None if the user has turned numba off."""
    import numba

    from tff_secagg.crypto import kernels

    return None if numba.config.DISABLE_JIT else kernels  # type: ignore[attr-defined]


def kernels_for(*vectors: Array, part_of: int = 0) -> ModuleType | None:
    """Return the kernels if they suit these vectors, and otherwise None.

    Args:
        *vectors: The operands. The length of the first one counts.
        part_of: If they are a piece of a longer vector, that vector's length.
    """
    size = vectors[0].size
    if size < _LONG or max(size, part_of) < _VALUES_BEFORE_LOADING:
        return None
    for vector in vectors:
        if vector.strides != _STRIDES.get(vector.dtype):
            return None
    return kernels()
