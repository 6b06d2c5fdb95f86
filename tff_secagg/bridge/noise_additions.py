"""Finds where a graph adds Gaussian noise to a sum.

A ``tensorflow_privacy`` query adds its noise in its own code, as
``total + tf.random.normal(shape, stddev=sigma)``. In floating point the last bits of
that result can tell the true total (Mironov 2012). So the executor replaces the
addition with one that rounds, and a query whose addition cannot be found has no ε.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

NORMAL = "RandomStandardNormal"
_ADDING = {"Add", "AddV2", "Sub"}
_SCALING = {"Mul", "RealDiv"}
_PASSING_ON = {"Identity", "Cast", "Reshape", "EnsureShape"}


class NoiseAddition(NamedTuple):
    """A node that adds a scaled draw, which is its input number ``noise_input``."""

    node: NodeDef
    noise_input: int


def noise_additions(body: Iterable[NodeDef]) -> dict[str, NoiseAddition | None]:
    """Map each normal draw of a graph or function to the one addition that it enters.

    A draw gets None if anything but scaling happens to it on the way.
    """
    nodes = {node.name: node for node in body}
    readers = defaultdict[str, list[tuple[NodeDef, int]]](list)
    for node in nodes.values():
        for position, source in enumerate(node.input):
            if not source.startswith("^"):
                readers[source.partition(":")[0]].append((node, position))
    found = {
        name: _follow(name, nodes, readers)
        for name, node in nodes.items()
        if node.op == NORMAL
    }
    # Two draws that meet in one addition have not been added to the sum yet.
    uses = Counter(one.node.name for one in found.values() if one)
    for name, addition in found.items():
        if addition and uses[addition.node.name] > 1:
            found[name] = None
    return found


def _follow(
    draw: str,
    nodes: Mapping[str, NodeDef],
    readers: Mapping[str, list[tuple[NodeDef, int]]],
) -> NoiseAddition | None:
    name = draw
    while len(readers[name]) == 1:
        ((node, position),) = readers[name]
        if node.op in _ADDING:
            other = nodes.get(node.input[1 - position].partition(":")[0])
            is_constant = other is not None and other.op == "Const"
            # tf.random.normal itself adds the mean, in a node named like its scope.
            if not is_constant and not draw.startswith(f"{node.name}/"):
                return NoiseAddition(node, position)
            if not (is_constant and _is_zero(other)):
                return None
        elif node.op not in _SCALING | _PASSING_ON or (position and node.op != "Mul"):
            return None
        name = node.name
    return None


def _is_zero(constant: NodeDef) -> bool:
    return not tf.make_ndarray(constant.attr["value"].tensor).any()
