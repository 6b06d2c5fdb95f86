"""Random draws for differential privacy, each keyed afresh by the operating system."""

from __future__ import annotations

import functools
import math

import numpy as np
import randomgen
import scipy.special
from numpy.typing import NDArray

from tff_secagg.crypto.compiled import kernels_for
from tff_secagg.crypto.prg import Prg, new_seed

_BODY = 4.0  # Gaussian draws beyond this are made again by `_tail`.
_STRIDE = 4.0  # And an exponential draw goes no further than this in one step.
_GUIDE_BITS = 16  # So many of a word's top bits say where its search begins.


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


def poisson(count: int, rate: float) -> NDArray[np.int64]:
    """Return Poisson draws.

    Many at one rate are looked up in a table of the distribution function, which is
    several times as fast as NumPy's rejection sampler. It has the precision of
    float64, and leaves out tails with a mass of under 2⁻⁶⁴.
    """
    draws = np.empty(count, np.int64)
    kernels = kernels_for(draws)
    if kernels is None or rate <= 0 or count < _reach(rate):
        return generator().poisson(rate, count)
    least, thresholds, guide = _poisson_table(rate)
    kernels.look_up(_words(count), thresholds, guide, 64 - _GUIDE_BITS, least, draws)
    return draws


def _reach(rate: float) -> int:
    """Return a distance from the mean beyond which there is a mass of under 2⁻⁷⁰."""
    return math.ceil(10 * math.sqrt(rate)) + 40


@functools.lru_cache(maxsize=2)
def _poisson_table(rate: float) -> tuple[int, NDArray[np.uint64], NDArray[np.uint32]]:
    """Return the least draw, the greatest word that gives each draw, and a guide."""
    least, most = max(int(rate) - _reach(rate), 0), int(rate) + _reach(rate)
    # Neighbours' ratios keep all their digits, where the usual formula cancels.
    values = np.arange(least + 1, most + 1)
    logs = np.cumsum(np.r_[0, -np.log1p((values - rate) / rate)])
    masses = scipy.special.softmax(logs) * 2.0**64
    # Each half is added up from its own tail, which would otherwise be rounded away.
    middle = int(rate) - least
    up_to = np.cumsum(masses[:middle]).astype(np.uint64)
    above = np.cumsum(np.r_[0, masses[:middle:-1]])[::-1].astype(np.uint64)
    thresholds = np.concatenate([up_to, ~above])
    starts = np.arange(2**_GUIDE_BITS, dtype=np.uint64) << np.uint64(64 - _GUIDE_BITS)
    return least, thresholds, np.searchsorted(thresholds, starts).astype(np.uint32)


def generator() -> np.random.Generator:
    """Return NumPy's samplers over a fresh AES-128 stream."""
    key = int.from_bytes(new_seed()[:16], "little")
    return np.random.Generator(randomgen.AESCounter(key=key))
