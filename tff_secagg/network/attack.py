"""Clients that cheat: who they are, and what they send in place of their update."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from tff_secagg.errors import InputError
from tff_secagg.network.by_client import Floats, as_id, uniform_by_id
from tff_secagg.protocols.parties import Cheat
from tff_secagg.support import checks, limits

# Inside the bound by enough for a float16 tensor's rounding.
_JUST_INSIDE = 1 - 2**-10
_FORGERIES = {None: Cheat.VALUES, "shares": Cheat.SHARES, "proof": Cheat.PROOF}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attack:
    """Make some clients cheat, after their clipping and range checks.

    An attacker works as the others do, and then changes its clipped update: first by
    ``update``, then by ``scale``, ``noise`` and ``within_bound``. Its metrics and
    counts stay honest. In a computation without an aggregator of ours, it changes the
    integers of each secure sum instead; an update that is aggregated in the clear is
    refused. Give it to `simulate`.

    Args:
        clients: The attackers' positions. In `run_experiment` and ``run.cohort`` they
            are client ids.
        fraction: Instead of ``clients``: this share of the clients, rounded, and the
            same ones in every round. In `run_experiment` it is a share of all clients.
        scale: What the update is multiplied by. −1 flips its sign.
        update: A function from the list of the update's float64 arrays to another list
            with the same shapes.
        within_bound: Stretch or shrink the outcome to just under the clipping norm.
        seed: Fixes who attacks, given ``fraction``, and the noise.
        noise: The standard deviation of Gaussian noise added to each element.
        weight: The weight to claim. One above ``max_weight`` is claimed as it is.
        vote: Tell every `Quantile` that the norm is ``"above"`` or ``"below"`` it.
        forge: Send ``"shares"`` that do not fit together, or a false ``"proof"``.

    Raises:
        InputError: Both or neither of ``clients`` and ``fraction`` are given, or a
            setting is out of range.

    Example:
        >>> import numpy as np, tff_secagg as sa
        >>> process = sa.secure_mean(clip=1.0).create(np.float32, np.float32)
        >>> with sa.simulate(attack=sa.Attack(clients=[0], scale=-10)):
        ...     output = process.next(process.initialize(), [0.5] * 4, [1] * 4)
        >>> print(output.result)
        -0.875
    """

    clients: Iterable[Hashable] | None = None
    fraction: float | None = None
    scale: float = 1.0
    update: Callable[[list[Floats]], Sequence[ArrayLike]] | None = None
    within_bound: bool = False
    seed: int = 0
    noise: float = 0.0
    weight: float | None = None
    vote: Literal["above", "below"] | None = None
    forge: Literal["shares", "proof"] | None = None

    def __post_init__(self) -> None:
        if (self.clients is None) == (self.fraction is None):
            raise InputError("Give Attack either clients or fraction.")
        if self.fraction is not None:
            checks.store(self, fraction=checks.fraction("fraction", self.fraction))
        elif isinstance(self.clients, Iterable) and not isinstance(self.clients, str):
            named = checks.at_most("clients", self.clients, limits.CLIENTS)
            checks.store(self, clients=tuple(map(as_id, named)))
        else:
            raise InputError(f"clients must be a list, not {self.clients!r}.")
        if self.update is not None and not callable(self.update):
            raise InputError(f"update must be a function, not {self.update!r}.")
        if self.weight is not None:
            checks.store(self, weight=checks.within("weight", self.weight, 0))
        if self.vote not in (None, "above", "below"):
            raise InputError(f"vote must be 'above' or 'below', not {self.vote!r}.")
        if self.forge not in tuple(_FORGERIES):
            raise InputError(f"forge must be 'shares' or 'proof', not {self.forge!r}.")
        checks.store(
            self,
            scale=checks.within("scale", self.scale, -math.inf),
            within_bound=checks.flag("within_bound", self.within_bound),
            seed=checks.whole_number("seed", self.seed, 0),
            noise=checks.within("noise", self.noise, 0),
        )

    @property
    def _cheat(self) -> Cheat:
        """How an attacker treats the protocol."""
        return _FORGERIES[self.forge]

    def _attackers(self, population: Sequence[Hashable]) -> frozenset[Hashable]:
        """Return who attacks among all the clients that there are."""
        if self.clients is None:
            count = round((self.fraction or 0) * len(population))
            order = self._generator("attackers").permutation(len(population))
            return frozenset(population[at] for at in order[:count].tolist())
        known = frozenset(population)
        if unknown := [client for client in self.clients if client not in known]:
            raise InputError(
                f"Attack names the client {unknown[0]!r}, who is not among the "
                f"{len(population)} clients, such as {list(population[:2])}."
            )
        return frozenset(self.clients)

    def _attackers_among(self, ids: Sequence[Hashable]) -> frozenset[Hashable]:
        """Return who attacks among some clients, of a population that is not known."""
        if self.clients is not None:
            named = frozenset(self.clients)
            if named and ids and set(map(type, named)).isdisjoint(map(type, ids)):
                raise InputError(
                    f"Attack names the client {next(iter(self.clients))!r}, but this "
                    f"cohort's ids are of another type, such as {ids[0]!r}."
                )
            return named
        chances = uniform_by_id(f"attack/{self.seed}", ids)[:, 0]
        return frozenset(itertools.compress(ids, chances < (self.fraction or 0)))

    def _changed(
        self, arrays: list[Floats], norm: float | None, *occasion: int
    ) -> list[Floats]:
        """Return an attacker's update.

        Args:
            arrays: Its honest update, which this may write to.
            norm: The clipping norm, for ``within_bound``.
            *occasion: What makes this draw of noise differ from the others.
        """
        if self.update is not None:
            arrays = _checked(self.update(list(arrays)), arrays)
        arrays = [array * self.scale for array in arrays]
        if self.noise:
            normal = self._generator("noise", *occasion).normal
            arrays = [array + normal(0, self.noise, array.shape) for array in arrays]
        if self.within_bound and norm is not None:
            length = math.hypot(*(float(np.linalg.norm(a.ravel())) for a in arrays))
            factor = _JUST_INSIDE * norm / length if length else 0
            arrays = [array * factor for array in arrays]
        return arrays

    def _generator(self, *purpose: object) -> np.random.Generator:
        """Return a stream that no other use of the same seed shares."""
        digest = hashlib.sha256(repr(("attack", self.seed, *purpose)).encode()).digest()
        return np.random.default_rng(int.from_bytes(digest, "big"))


def _checked(returned: Sequence[ArrayLike], honest: list[Floats]) -> list[Floats]:
    shapes = [array.shape for array in honest]
    arrays = None
    if isinstance(returned, list | tuple):
        arrays = [np.asarray(one, np.float64) for one in returned]
    if arrays is None or [array.shape for array in arrays] != shapes:
        raise InputError(f"Attack's update must return a list of shapes {shapes}.")
    if not all(np.isfinite(array).all() for array in arrays):
        raise InputError(
            "Attack's update returned NaN or infinity, which a secure sum cannot carry."
        )
    return arrays
