"""The mean whose clipping binds a client that cheats."""

from __future__ import annotations

import dataclasses

from tff_secagg.aggregators.compose import adapters
from tff_secagg.aggregators.compose.adapters import Factory
from tff_secagg.aggregators.compose.calls import described
from tff_secagg.aggregators.compose.chain import Chain
from tff_secagg.aggregators.compose.transform import Transforms, transform_steps
from tff_secagg.aggregators.means.mean import Mean
from tff_secagg.aggregators.norms import quantile
from tff_secagg.aggregators.norms.quantile import Quantile, Tracker
from tff_secagg.aggregators.norms.screen import Screen
from tff_secagg.aggregators.norms.thresholds import OFF, Estimated, NormRule, threshold
from tff_secagg.aggregators.sums.norm_bounded import LevelledSum
from tff_secagg.errors import InputError
from tff_secagg.support import checks

_DEFAULT_MAX_CLIP = 10  # In multiples of the first norm.


@described
def verified_mean(
    *,
    clip: float | Quantile,
    weighted: bool = True,
    max_weight: float | None = None,
    max_clip: float | None = None,
    transform: Transforms = None,
) -> Factory:
    """Return a factory for a clipped mean whose norm bound the servers can check.

    Under `Verified`, each client proves that its update is within the clipping norm and
    its weight within ``max_weight``. Cheaters that claim a share f of the weight then
    move the mean by at most 2f times the norm. Under another protocol the result is the
    same for honest clients, but nothing binds the others.

    Args:
        clip: The L2 clipping norm: a number, or a `Quantile`. Voters who lie can raise
            a quantile once they are more than 1 − ``target`` of the cohort, so prefer
            ``Quantile(0.5)``.
        weighted: Whether the factory takes weights.
        max_weight: Larger weights count as this. A weighted mean needs it, and it
            should be tight: cheaters will claim it, and smaller weights lose precision.
            A step is 3·10⁻⁸ of the norm, times ``max_weight`` over the mean weight.
        max_clip: A quantile's norm never rises above this, whatever the votes. By
            default it is ten times the first norm.
        transform: A `Transform`, or a list of them. The proof bounds what it returns.

    Returns:
        A ``tff.aggregators`` factory for floats. A value that is not finite is left
        out. Its measurements are ``clipping_norm``, ``total_weight``, and counts that
        clients give of themselves: ``client_count``, ``clipped_count``,
        ``zeroed_count`` and, with weights, ``capped_weight_count``,
        ``invalid_weight_count`` and ``small_weight_count`` (weights so small that
        rounding may cost 1% of the norm).

    Raises:
        InputError: A setting is missing or out of range. ``create`` raises it for a
            type that holds integers.

    Example:
        >>> import numpy as np, tff_secagg as sa
        >>> process = sa.verified_mean(clip=1.0, weighted=False).create(np.float32)
        >>> attack = sa.Attack(clients=[0], scale=-100)
        >>> with sa.simulate(sa.Verified(), attack=attack) as run:
        ...     output = process.next(process.initialize(), [0.5, 0.5, 0.5, 0.5])
        >>> round(float(output.result), 6), run.rounds[-1].rejected
        (0.5, (0,))
    """
    if checks.flag("weighted", weighted) == (max_weight is None):
        raise InputError(
            "A weighted verified_mean needs max_weight, the largest weight that a "
            "client may claim, and one with weighted=False takes none."
        )
    if max_weight is not None:
        max_weight = checks.positive("max_weight", max_weight)
    clipping = _with_ceiling(threshold("clip", clip, quantile.CLIPPING), max_clip)
    steps = Chain(
        (Screen.clipping(clipping), *transform_steps(transform), Mean(max_weight)),
        LevelledSum(),
    )
    return adapters.as_factory(steps, weighted=weighted)


def _with_ceiling(clipping: NormRule, max_clip: float | None) -> NormRule:
    if clipping == OFF or isinstance(clipping, Estimated):
        raise InputError("clip must be a finite number or a Quantile.")
    if not isinstance(clipping, Tracker):
        if max_clip is not None:
            raise InputError("max_clip applies only when clip is a Quantile.")
        return clipping
    first = clipping.multiplier * clipping.initial + clipping.increment
    if max_clip is None:
        max_clip = _DEFAULT_MAX_CLIP * first
    most = checks.within("max_clip", max_clip, first)
    ceiling = (most - clipping.increment) / clipping.multiplier
    return dataclasses.replace(clipping, ceiling=ceiling)
