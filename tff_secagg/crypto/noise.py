"""Random draws for differential privacy, each keyed afresh by the operating system."""

from __future__ import annotations

import numpy as np
import randomgen
import scipy.special
from numpy.typing import NDArray

from tff_secagg.crypto.prg import Prg, new_seed

_BODY = 4.0  # Gaussian draws beyond this are made again by `_tail`.
_STRIDE = 4.0  # And an exponential draw goes no further than this in one step.


def _words(count: int) -> NDArray[np.uint64]:
    words = np.empty(count, np.uint64)
    if count:
        Prg(new_seed()).fill(words)
    return words


def gaussian(count: int) -> NDArray[np.float64]:
    """Return standard normal draws, whose tails never end.

    Any one draw from a fixed number of bits has a largest value, and NumPy's is near
    12σ. A result beyond such an end would prove that a client had moved the sum.
    """
    random = generator()
    draws = random.standard_normal(count)
    far = np.flatnonzero((draws > _BODY) | (draws < -_BODY))
    if far.size:
        draws[far] = np.copysign(_tail(random, far.size), draws[far])
    return draws


def _tail(random: np.random.Generator, count: int) -> NDArray[np.float64]:
    """Return normal draws above `_BODY`, where −log of the mass left is exponential."""
    depths, going = np.zeros(count), np.arange(count)
    while going.size:  # An exponential has no memory, so a long one can start afresh.
        steps = random.standard_exponential(going.size)
        depths[going] += np.minimum(steps, _STRIDE)
        going = going[steps > _STRIDE]
    return np.asarray(-scipy.special.ndtri_exp(scipy.special.log_ndtr(-_BODY) - depths))


def integers(count: int, limit: int) -> NDArray[np.int64]:
    """Return draws from 0 to ``limit - 1``, uniform to within ``limit / 2**64``."""
    words, divisor = _words(count), np.uint64(limit)
    words -= words // divisor * divisor  # NumPy vectorises division, but not `%`.
    return words.view(np.int64)


def generator() -> np.random.Generator:
    """Return NumPy's samplers over a fresh AES-128 stream."""
    key = int.from_bytes(new_seed()[:16], "little")
    return np.random.Generator(randomgen.AESCounter(key=key))
