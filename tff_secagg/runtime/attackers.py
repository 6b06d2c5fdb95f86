"""Applies an `Attack` to the tensors of a client's turn.

A real attacker skips its own clipping and range checks. So our aggregators tag the
tensors that have passed those checks, and `tamper` replaces them at these attack points
(`executor/attack_points.py`). A computation with no tagged update, such as a bare
secure sum, is attacked in its raw integers instead, by `tamper_integers`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tff_secagg.bridge.mark_types import Tag
from tff_secagg.errors import InputError
from tff_secagg.executor import attack_points
from tff_secagg.executor.runner import Runner
from tff_secagg.executor.tensors import Array, as_array
from tff_secagg.network.attack import Attack
from tff_secagg.plan.nodes import Call, Place, Plan, Slot, TensorSpec
from tff_secagg.plan.stages import Stage

_VOTES = {"below": 1, "above": -1}


def raw_targets(plan: Plan, stages: Sequence[Stage], attack: Attack) -> set[Slot]:
    """Return the secure sums' inputs that attackers change as raw integers.

    There are none if an aggregator of ours has tagged an update. Its other sums, such
    as metrics and votes, are never changed in this way.

    Raises:
        InputError: The attack asks for something that this computation lacks.
    """
    tags, ours = set[Tag](), set[Slot]()
    for call in plan.nodes:
        if isinstance(call, Call):
            own = attack_points.tagged_nodes(call).values()
            tags.update(own)
            if any(slot.tag for slot in call.writes) or Tag.VOTE in own:
                ours.update(call.writes)
    raw = set[Slot]()
    if Tag.UPDATE not in tags:
        terms = [secure for stage in stages for secure in stage.secure]
        raw = {one.term.value for one in terms if not one.declared.votes} - ours
        _check_nothing_larger_is_plain(stages, raw)
    if raw or Tag.UPDATE in tags:
        if attack.weight is not None and Tag.WEIGHT not in tags:
            raise _lacking("weight needs a weighted mean")
        if attack.vote is not None and Tag.VOTE not in tags:
            raise _lacking("vote needs a Quantile")
        if attack.within_bound and not raw and Tag.NORM not in tags:
            raise _lacking("within_bound needs clipping")
    return raw


def _lacking(need: str) -> InputError:
    return InputError(
        f"Attack's {need} from tff_secagg, and this computation has none."
    )


def _check_nothing_larger_is_plain(stages: Sequence[Stage], raw: set[Slot]) -> None:
    """Refuse an attack that would miss the update and seem to have been withstood."""

    def size(slot: Slot) -> float:
        if isinstance(slot.spec, TensorSpec) and slot.spec.known_shape is not None:
            return math.prod(slot.spec.known_shape)
        return math.inf

    largest = max(map(size, raw), default=0)
    for name, slot in (pair for stage in stages for pair in stage.sent_plain):
        if slot.place is Place.CLIENTS and size(slot) > largest:
            raise InputError(
                f"An Attack reaches only what is summed securely, and `{name}` is "
                "aggregated in the clear. For a mean with no defence, use "
                "secure_mean(). Evaluate in another simulation."
            )


def tamper(
    attack: Attack, client: Runner, tags: Sequence[Tag], values: list[tf.Tensor]
) -> list[tf.Tensor]:
    """Return what an attacker puts in the place of one graph's tagged tensors."""
    honest = {
        tag: [v for t, v in zip(tags, values, strict=True) if t is tag] for tag in Tag
    }
    scale = float(next(iter(honest[Tag.SCALE]), 1))
    norm = next(map(float, honest[Tag.NORM]), None)
    claims: dict[Tag, float | None] = {
        Tag.WEIGHT: attack.weight,
        Tag.VOTE: _VOTES.get(attack.vote or ""),
        Tag.HONEST: 0.0,
    }
    arrays = [_scaled(tensor, scale) for tensor in honest[Tag.UPDATE]]
    if arrays:
        arrays = attack._changed(arrays, norm, *_occasion(client))
        claims[Tag.SCALE] = 1.0  # The changed update must not be scaled again.
    update = iter(arrays)
    changed = []
    for tag, value in zip(tags, values, strict=True):
        if tag is Tag.UPDATE:
            largest = float(value.dtype.max)
            value = tf.cast(np.clip(next(update), -largest, largest), value.dtype)
        elif (claim := claims.get(tag)) is not None:
            value = tf.constant(claim, value.dtype)
        changed.append(value)
    return changed


def _scaled(tensor: tf.Tensor, scale: float) -> NDArray[np.float64]:
    if not scale:  # A zeroed update may hold NaN, which a product with zero would keep.
        return np.zeros(tensor.shape)
    return as_array(tensor).astype(np.float64) * scale


def tamper_integers(
    attack: Attack, client: Runner, arrays: list[Array], largest: Sequence[int]
) -> list[Array]:
    """Return what an attacker uploads in the place of integers that are not ours."""
    floats = [array.astype(np.float64) for array in arrays]
    changed = attack._changed([one.copy() for one in floats], None, *_occasion(client))
    results: list[Array] = []
    for array, before, after, most in zip(
        arrays, floats, changed, largest, strict=True
    ):
        ends = -(2**62), 2**62
        if attack.within_bound:
            ends = 0, min(most, 2**62)
        whole = np.rint(np.clip(after, *ends)).astype(np.int64)
        # A float64 cannot hold every int64, so keep those that were not changed.
        results.append(np.where(after == before, array.astype(np.int64), whole))
    return results


def _occasion(client: Runner) -> tuple[int, ...]:
    """Return the numbers that seed an attacker's noise in this turn."""
    return client.call, client.stage, client.draw_key or 0
