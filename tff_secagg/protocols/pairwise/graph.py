"""How many neighbours each client needs, and how many of them can unmask it.

The sparse graph is that of Bell et al. (2020): clients stand on a ring in random
order, and each has half its neighbours on either side. A client's cost grows with its
neighbours, so the search takes the fewest for which three failures are unlikely:

- a client has ``threshold`` corrupt neighbours, who could unmask it;
- corrupt and dropped clients cut the ring in two, which would reveal each piece's sum;
- a client has fewer than ``threshold`` live neighbours, which aborts the round.

Below, ``n`` is the size of the cohort and ``k`` the number of neighbours.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
import random
from collections.abc import Collection, Sequence

import numpy as np

from tff_secagg.errors import InputError

_PRIVACY_FAILURE = 2.0**-41  # For each of the two ways in which privacy can fail.
_ABORT = 2.0**-20
_SMALLEST_SPARSE_COHORT = 50


@dataclasses.dataclass(frozen=True)
class Neighbourhood:
    """Each client has ``neighbours`` peers, and ``threshold`` shares unmask it.

    ``max_dropouts`` is how many clients a sparse graph was sized to lose, and
    ``own_share`` says whether a client's share of its own secrets counts.
    """

    neighbours: int
    threshold: int
    max_dropouts: int | None = None
    own_share: bool = True


def part_of(fraction: float, clients: int) -> float:
    """Multiply without the float error that would make 0.29 of 100 less than 29."""
    return round(fraction * clients, 6)


@functools.lru_cache(maxsize=256)
def size_graph(n: int, corrupt: float, dropout: float, lying: bool) -> Neighbourhood:
    """Return the smallest graph that is private and finishes for ``n`` clients."""
    corrupted, dropped = part_of(corrupt, n), math.floor(part_of(dropout, n))
    if n >= _SMALLEST_SPARSE_COHORT:
        sparse = _size_sparse(n, math.floor(corrupted), dropped, lying)
        if sparse:
            return sparse
    if n < 2:
        return Neighbourhood(0, 1)
    # The threshold must exceed the shares that the server can get for both secrets. A
    # liar asks half of the honest clients for one secret, and half for the other.
    within_reach = (n + corrupted) / 2 if lying else corrupted
    least = max(math.ceil(within_reach) + 1, 2)
    while lying and least < n and _can_isolate(n, math.floor(corrupted), least):
        least += 1
    if least > n - dropped:
        raise InputError(
            f"With corrupt={corrupt}, Pairwise needs {least} of {n} clients to finish, "
            f"but dropout={dropout} leaves {n - dropped}. Lower one of the fractions "
            "or invite more clients."
        )
    return Neighbourhood(n - 1, max(least, min(n // 2 + 1, n - dropped)))


def _can_isolate(n: int, corrupt: int, threshold: int) -> bool:
    """Return whether lies about dropouts can strip all of one client's masks.

    On a complete graph, the server lets it mask with as few peers as it accepts. It
    then collects their mask keys by calling different ones dropped to each client.
    """
    honest_peers, shares_of_each = threshold - 1 - corrupt, threshold - corrupt
    return honest_peers * shares_of_each <= (n - corrupt) * (n - threshold)


def _size_sparse(
    n: int, corrupt: int, dropped: int, lying: bool
) -> Neighbourhood | None:
    """Return the smallest ring that will do, if it beats the complete graph."""
    from scipy.stats import hypergeom  # Slow to import, and small cohorts need none.

    def is_out_of_reach(count: int) -> bool:
        """Return whether more corrupt neighbours than this are unlikely for all."""
        return bool(n * hypergeom.sf(count, n, corrupt, k) < _PRIVACY_FAILURE)

    def may_be_all_left(count: int) -> bool:
        """Return whether some client may have no more live neighbours than this."""
        return bool(n * hypergeom.cdf(count, n, n - dropped, k) >= _ABORT)

    k = 2
    while k < n - 1 and not _is_hard_to_cut(n, corrupt + dropped, k):
        k += 2
    while k < n - 1:
        worst = bisect.bisect_left(range(k), True, key=is_out_of_reach)
        within_reach = (k + worst) // 2 if lying else worst
        threshold = max(within_reach + 1, 2)
        alive = bisect.bisect_left(range(k), True, key=may_be_all_left)
        shortfall = threshold - alive
        if shortfall <= 0:
            # The threshold for a lying server assumes k shares, without the owner's.
            return Neighbourhood(k, threshold, dropped, own_share=not lying)
        # One more neighbour makes up for at most one missing share.
        k += shortfall + shortfall % 2
    return None


def _is_hard_to_cut(n: int, bad: int, k: int) -> bool:
    """Return whether two runs of k/2 corrupt or dropped clients are unlikely enough."""
    if bad < k:
        return True
    log_chance = _log_choose(bad, k) - _log_choose(n, k)
    return n * (n - k - 1) / 2 * math.exp(log_chance) < _PRIVACY_FAILURE


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


class ClientRing:
    """A ring of clients in an order that nobody can predict."""

    def __init__(self, clients: Sequence[int], neighbours: int) -> None:
        self._ring = random.SystemRandom().sample(clients, len(clients))
        self._places = {client: place for place, client in enumerate(self._ring)}
        self._reach = neighbours // 2
        self._complete = neighbours >= len(clients) - 1

    def around(self, client: int) -> list[int]:
        """Return a client and its neighbours, in ascending order."""
        if self._complete:
            return sorted(self._ring)
        place, ring = self._places[client], self._ring
        steps = range(-self._reach, self._reach + 1)
        return sorted(ring[(place + step) % len(ring)] for step in steps)

    def connects(self, clients: Collection[int]) -> bool:
        """Return whether these clients form one piece, as a ring with one gap does."""
        if self._complete or not clients:
            return True
        places = sorted(self._places[client] for client in clients)
        gaps = np.diff(places, append=places[0] + len(self._ring))
        return bool(np.count_nonzero(gaps > self._reach) < 2)
