"""Guesses which input an output is a changed form of.

A secure sum sees nameless integers. Following them back to the update that they encode
gives traffic tables and audits a name, and the size of the same values in the clear.
It also lets a verifying protocol recognise the update of another library's aggregator.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from tff_secagg.frontend import types
from tff_secagg.plan.nodes import DType, Place, Slot, Spec, TensorSpec


def sources(
    outputs: Sequence[Spec], inputs: Sequence[Slot], needs: Sequence[frozenset[int]]
) -> list[Slot | None]:
    """Pair each output with an input of its shape that it depends on, in order."""
    taken = Counter[int]()  # By slot id.
    paired: list[Slot | None] = []
    candidates = {needed: _by_shape(inputs, needed) for needed in set(needs)}
    for spec, needed in zip(outputs, needs, strict=True):
        alike = candidates[needed][_shape(spec)]
        source = min(alike, key=lambda slot: taken[slot.id], default=None)
        if source is not None:
            taken[source.id] += 1
        paired.append(source)
    return paired


def _by_shape(
    inputs: Sequence[Slot], needed: frozenset[int]
) -> defaultdict[object, list[Slot]]:
    """Group the inputs that are needed. If clients hold any, only theirs count."""
    read = [inputs[at] for at in sorted(needed)]
    grouped = defaultdict[object, list[Slot]](list)
    for slot in [slot for slot in read if slot.place is Place.CLIENTS] or read:
        grouped[_shape(slot.spec)].append(slot)
    return grouped


def name(path: types.Path, source: Slot | None) -> str:
    """Prefer a field's own name, unless the field is only an index into a list."""
    own = types.name_in(path)
    if source is None or not source.name:
        return own
    listed = bool(path) and isinstance(path[-1], int) and _shape(source.spec) != ()
    if own and not listed:
        return own
    return source.name


def floats(source: Slot | None) -> DType | None:
    """Return the dtype of the earliest floats that ``source`` goes back to."""
    if source is None or not isinstance(source.spec, TensorSpec):
        return None
    if source.encodes is None and source.spec.dtype.kind in "fV":  # "V" is bfloat16.
        return source.spec.dtype
    return source.encodes


def _shape(spec: Spec) -> object:
    return spec.shape if isinstance(spec, TensorSpec) else spec.leaves
