"""Applies an `Attack` to the tensors of a client's turn."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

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
    """Return the secure sums' inputs that attackers change as plain integers.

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
    summed = {slot for stage in stages for slot in stage.summed}
    raw = set() if Tag.UPDATE in tags else summed - ours
    if Tag.UPDATE not in tags:
        _check_nothing_larger_is_plain(stages, raw)
    if raw or Tag.UPDATE in tags:
        for asked, tag, lack in (
            (attack.weight is not None, Tag.WEIGHT, "weight needs a weighted mean"),
            (attack.vote is not None, Tag.VOTE, "vote needs a Quantile"),
            (attack.within_bound and not raw, Tag.NORM, "within_bound needs clipping"),
        ):
            if asked and tag not in tags:
                raise InputError(
                    f"Attack's {lack} from tff_secagg, and this computation has none."
                )
    return raw


def _check_nothing_larger_is_plain(stages: Sequence[Stage], raw: set[Slot]) -> None:
    """Refuse an attack that would miss the update and seem to have been withstood."""

    def size(slot: Slot) -> float:
        shape = slot.spec.known_shape if isinstance(slot.spec, TensorSpec) else None
        return math.inf if shape is None else math.prod(shape)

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
    # A zeroed update may hold NaN, which a product with zero would keep.
    arrays = [
        as_array(one).astype(np.float64) * scale if scale else np.zeros(one.shape)
        for one in honest[Tag.UPDATE]
    ]
    update = iter(attack._changed(arrays, norm, *_occasion(client)) if arrays else ())
    claims = {
        Tag.SCALE: 1.0 if arrays else None,
        Tag.WEIGHT: attack.weight,
        Tag.VOTE: _VOTES.get(attack.vote or ""),
    }
    changed = []
    for tag, value in zip(tags, values, strict=True):
        if tag is Tag.UPDATE:
            largest = float(value.dtype.max)
            value = tf.cast(np.clip(next(update), -largest, largest), value.dtype)
        elif (claim := claims.get(tag)) is not None:
            value = tf.constant(claim, value.dtype)
        changed.append(value)
    return changed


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
        ends = (0, min(most, 2**62)) if attack.within_bound else (-(2**62), 2**62)
        whole = np.rint(np.clip(after, *ends)).astype(np.int64)
        # A float64 cannot hold every int64, so keep those that were not changed.
        results.append(np.where(after == before, array.astype(np.int64), whole))
    return results


def _occasion(client: Runner) -> tuple[int, ...]:
    return client.call, client.stage, client.draw_key or 0
