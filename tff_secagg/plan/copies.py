"""Gives each reader of a shared dataset a copy of its own, as TFF does.

A seeded shuffle gives each new iterator another order. Without copies, what a reader
gets would depend on who read the dataset before it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from tff_secagg.plan import operations
from tff_secagg.plan.nodes import Call, Node, Select, SequenceSpec, Slot

_NodeT = TypeVar("_NodeT", bound=Node)


def with_copies(
    nodes: Sequence[_NodeT], also_read: Collection[Slot], ids: Iterator[int]
) -> tuple[_NodeT | Call, ...]:
    """Put a `Copy` before each call that shares a dataset with another reader.

    Args:
        nodes: Pruned nodes.
        also_read: Slots with a reader outside ``nodes``.
        ids: Unused slot ids.
    """
    readers = Counter([*also_read, *(slot for node in nodes for slot in node.reads)])
    result: list[_NodeT | Call] = []
    for node in nodes:
        if not isinstance(node, Call) or isinstance(node, Select):
            result.append(node)
            continue
        inputs = dict(node.inputs)
        for at, slot in node.inputs.items():
            shared = readers[slot] > 1 or slot.place is not node.place
            if shared and isinstance(slot.spec, SequenceSpec):
                own = inputs[at] = replace(slot, id=next(ids), place=node.place)
                needs = {0: frozenset([0])}
                result.append(
                    Call(operations.Copy(), node.place, {0: slot}, {0: own}, needs)
                )
        result.append(replace(node, inputs=inputs))
    return tuple(result)
