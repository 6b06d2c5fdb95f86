"""Between TFF's secure-sum intrinsics and the segments that protocols add up.

Each tensor of a stage's secure sums becomes a `Segment`, with its range and its role in
a norm bound. Under a protocol that verifies, `check_provable` first refuses a
computation whose proofs would hold and yet bind nobody.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tff_secagg.bridge.mark_types import Tag
from tff_secagg.errors import InputError
from tff_secagg.executor.program import Values
from tff_secagg.executor.tensors import Array, as_array, as_tensor
from tff_secagg.plan.nodes import Intrinsic
from tff_secagg.plan.stages import SecureTerm, Stage
from tff_secagg.protocols.segment import Role, Segment

_ROLES: dict[Tag | None, Role] = {Tag.BOUNDED: Role.UPDATE, Tag.BOUNDED_BY: Role.WEIGHT}
_BOUND_NAMES = {
    Intrinsic.SECURE_SUM: "max_input",
    Intrinsic.SECURE_SUM_BITWIDTH: "bitwidth",
    Intrinsic.SECURE_MODULAR_SUM: "modulus",
}


def _bound_of(secure: SecureTerm, server: Values) -> int:
    """Return the modulus of a modular sum, or else the largest input allowed."""
    term = secure.term
    assert term.bound is not None
    subject = f"The {_BOUND_NAMES[secure.intrinsic]} of `{term.name}`"
    given = as_array(server[term.bound.id])
    if given.size != 1:
        raise InputError(f"{subject} must be one integer, but has shape {given.shape}.")
    bound, dtype = int(given.item()), term.result.tensor.dtype
    largest = int(np.iinfo(dtype.name).max)
    if secure.intrinsic is Intrinsic.SECURE_MODULAR_SUM:
        if not 1 <= bound <= largest + 1:
            raise InputError(
                f"{subject} is {bound}, but must be positive, and small enough for "
                f"{dtype} to hold every remainder."
            )
        return bound
    if bound < 0:
        raise InputError(f"{subject} is {bound}, but cannot be negative.")
    if secure.intrinsic is Intrinsic.SECURE_SUM_BITWIDTH:
        bound = 2 ** min(bound, 64) - 1
    return min(bound, largest)


def segments(
    stage: Stage, server: Values, shapes: Sequence[tuple[int, ...]]
) -> list[Segment]:
    """Return a segment for each tensor of a stage's secure sums."""
    # A proof binds a weight together with an update. So only the graphs that make a
    # norm-bounded update give their outputs a role in the proof.
    bounded = {slot.maker for slot in stage.summed if slot.tag is Tag.BOUNDED}
    found = []
    for secure, shape in zip(stage.secure, shapes, strict=True):
        value = secure.term.value
        max_input, modulus = None, None
        if secure.intrinsic is Intrinsic.SECURE_MODULAR_SUM:
            modulus = _bound_of(secure, server)
        else:
            max_input = _bound_of(secure, server)
        in_the_clear = value.tensor.dtype if value.encodes is None else value.encodes
        clear_bytes: float = in_the_clear.itemsize
        if secure.declared.clear_bytes:
            clear_bytes = secure.declared.clear_bytes / math.prod(shape)
        found.append(
            Segment(
                secure.term.name,
                shape,
                max_input=max_input,
                modulus=modulus,
                hide_carries=secure.hide_carries,
                clear_bytes=clear_bytes,
                role=_ROLES.get(value.tag) if value.maker in bounded else None,
            )
        )
    return found


def check_provable(stages: Sequence[Stage]) -> None:
    """Refuse norm bounds that a protocol would mix up, prove in pieces or miss."""
    if any(secure.declared.norm_bounded for stage in stages for secure in stage.secure):
        raise InputError(
            "This computation's norm bound cannot be proven, since its graphs were "
            "merged. Run it as it was defined, not compiled to another form."
        )
    for stage in stages:
        _check_updates_are_bound(stage)
        bounded = [s.term for s in stage.secure if s.term.value.tag is Tag.BOUNDED]
        makers = {term.value.maker for term in bounded}
        names = ", ".join(term.name for term in bounded)
        if len(makers) > 1:
            raise InputError(
                f"One upload can prove only one norm bound, but {names} come from "
                f"{len(makers)} aggregators. Aggregate them as one structure."
            )
        elsewhere = (
            slot for other in stages if other is not stage for slot in other.summed
        )
        if any(slot.tag in _ROLES and slot.maker in makers for slot in elsewhere):
            raise InputError(
                f"The norm of {names} cannot be proven, since a part of that update or "
                "its weight is needed a stage earlier than the rest."
            )


def _check_updates_are_bound(stage: Stage) -> None:
    """Refuse floats whose proof would hold, and yet let a cheater send any update."""
    # Around a norm-bounded sum, a further clipping needs no proof of its own.
    proven = [s for s in stage.secure if s.term.value.tag is Tag.BOUNDED]
    enclosing = any(secure.declared.needs_norm for secure in proven)
    unbound = []
    for secure in stage.secure:
        value = secure.term.value
        # The protocol itself refuses a modular sum, with a better reason.
        if value.tag is not None or secure.hide_carries:
            continue
        if secure.declared.needs_norm and not enclosing:
            unbound.append(secure.term)
        # Another library's aggregator declares nothing. Its update is a tensor of
        # integers that were made from floats.
        is_vector = value.tensor.known_shape != ()
        if is_vector and value.encodes and not secure.declared.range_binds:
            unbound.append(secure.term)
    if unbound:
        raise InputError(
            f"`{unbound[0].name}` has no proven norm, so a client that cheats would "
            "pass with an update of any length. Aggregate it with verified_mean or "
            "private_mean. To bound each element instead, use fixed_point_sum(bound), "
            "with no clipping or weights."
        )


def result(
    secure: SecureTerm, total: Array, contributors: int, min_clients: int
) -> tf.Tensor:
    """Return the tensor that the server gets for a released total.

    Two sums of ones stand for numbers that the server knows, and get those in the place
    of their totals: ``min_clients``, and the number of contributors.
    """
    spec = secure.term.result.tensor
    if secure.term.value.tag is Tag.MINIMUM:
        return as_tensor(min(min_clients, contributors), spec)
    if secure.term.value.tag is Tag.ONE:
        # Each client adds an offset to make its integers positive. The decoder takes
        # off this many offsets, so a cheater must have no say in the count.
        return as_tensor(contributors, spec)
    if total.size and int(total.max()) > np.iinfo(spec.dtype.name).max:
        raise InputError(
            f"The secure sum of `{secure.term.name}` does not fit its dtype, "
            f"{spec.dtype}. Use a wider dtype or smaller values."
        )
    return as_tensor(total, spec)
