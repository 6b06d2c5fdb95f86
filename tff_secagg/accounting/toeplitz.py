"""Buffered linear Toeplitz (BLT) noise for DP-FTRL (McMahan, Xu and Zhang 2024).

C is lower-triangular and Toeplitz, with c₀ = 1 and cᵢ = Σⱼ ωⱼθⱼ^(i−1), where θ are the
decays and ω the scales. The rounds' sums x are released as x + C⁻¹z, which tells as
much as Cx + z: one Gaussian mechanism for the whole run.
"""

from __future__ import annotations

import functools
from typing import TypeAlias

import numpy as np
import scipy.optimize
import scipy.signal
import scipy.special
from numpy.typing import NDArray

from tff_secagg.accounting.costs import Correlated
from tff_secagg.errors import InputError
from tff_secagg.support import limits

Buffers: TypeAlias = tuple[tuple[float, ...], tuple[float, ...]]  # Decays and scales.
_Floats: TypeAlias = NDArray[np.float64]

# From Google's federated-compute, for thousands of rounds and separations of hundreds.
PUBLISHED: Buffers = (
    (0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778),
    (
        0.0070314825502323835,
        0.10613806907600574,
        0.1898159060327625,
        0.1966594748073734,
    ),
)


def _coefficients(buffers: Buffers, rounds: int) -> _Floats:
    decays, scales = buffers
    if not (min(*decays, *scales) >= 0 and max(*decays, sum(scales)) <= 1):
        raise InputError(
            "The sensitivity is known only for coefficients that are not negative and "
            f"never grow, which decays {decays} and scales {scales} do not ensure."
        )
    powers = np.asarray(decays) ** np.arange(rounds - 1)[:, None]
    return np.concatenate([[1.0], powers @ np.asarray(scales)])


def _heaviest(buffers: Buffers, rounds: int, separation: int, most: int) -> _Floats:
    """Return Cx for the worst client: it joins as early and as often as it may."""
    if rounds > limits.CORRELATED_ROUNDS:
        raise InputError(
            f"rounds must be at most {limits.CORRELATED_ROUNDS:,} with correlated "
            f"noise, not {rounds:,}."
        )
    # Entry t is the sum of the coefficients t, t − separation, t − 2·separation...
    separation = min(separation, rounds)
    padded = np.pad(_coefficients(buffers, rounds), (0, -rounds % separation))
    totals = padded.reshape(-1, separation).cumsum(axis=0)
    if most < len(totals):  # ...of which only the last `most` count.
        totals[most:] -= totals[:-most].copy()
    return totals.ravel()[:rounds]


def squared_sensitivity(cost: Correlated, rounds: int, lost: int = 0) -> float:
    """Return the largest ‖Cx‖² of one client, in units of the clipping norm.

    A lost round was released, but the run went on from an earlier state. It adds an
    entry to Cx with fresh noise of its own, and no entry can pass the largest here.
    """
    pattern = cost.min_separation, cost.max_participations
    column = _heaviest((cost.decays, cost.scales), max(rounds + lost, 1), *pattern)
    return float(np.sum(column[:rounds] ** 2) + lost * column.max() ** 2)


def prefix_error(buffers: Buffers, rounds: int, separation: int, most: int) -> float:
    """Return the mean variance of the noise in the running sums, at a fixed ε."""
    column = _heaviest(buffers, rounds, separation, most)
    decays, scales = buffers
    # As a power series in the delay, C is the ratio of these two polynomials.
    below = np.poly(decays)
    above = below + sum(
        scale * np.append(0, np.poly(np.delete(decays, at)))
        for at, scale in enumerate(scales)
    )
    running = scipy.signal.lfilter(below, above, np.ones(rounds))
    return float(np.cumsum(running**2).mean() * np.sum(column**2))


@functools.lru_cache
def fitted(rounds: int, separation: int, most: int) -> Buffers:
    """Return three buffers that make `prefix_error` small for this run."""

    def buffers(free: _Floats) -> Buffers:
        scales = scipy.special.softmax(np.append(free[3:], 0))[:-1]
        return tuple(scipy.special.expit(free[:3])), tuple(scales)

    def loss(free: _Floats) -> float:
        return float(np.log(prefix_error(buffers(free), rounds, separation, most)))

    start = [np.log(separation) + 1, np.log(separation) / 2, -1, -2.5, -1.5, -1]
    best = scipy.optimize.minimize(loss, start, method="SLSQP", bounds=[(-12, 9)] * 6)
    # Rounded down, the scales still add up to less than 1, and the numbers are short.
    decays, scales = (np.floor(np.array(part) * 1e4) / 1e4 for part in buffers(best.x))
    return tuple(decays.tolist()), tuple(scales.tolist())
