"""Makes a variable or table that is built from another wait for that one's initialiser.

TFF groups all initialisers under one op, in no order, so ``tf.Variable(a * 2)`` races
with the initialiser of ``a``. Here each op that uses a resource during initialisation
gets a control input from the ops that fill that resource.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tff_secagg.executor import protos

_SCOPE = "tff_secagg_ordered"


def in_order(graph_def: GraphDef, grouped: str) -> str:
    """Return an op that does what ``grouped`` does without races, adding it if need be.

    Nodes that must wait are copied. An output may share them, and would otherwise run
    the initialisers a second time.
    """
    nodes = {node.name: node for node in graph_def.node}
    running = sorted(protos.ancestors(nodes, [grouped]))
    waits = _missing_waits(nodes, running, initializers_by_resource(nodes, [grouped]))
    if not waits:
        return grouped
    readers = defaultdict[str, list[str]](list)
    for name in running:
        for source in nodes[name].input:
            readers[protos.node_of(source)].append(name)
    # Copy the nodes that must wait, and everything downstream of them.
    copied, pending = set[str](), list(waits)
    while pending:
        if (name := pending.pop()) not in copied:
            copied.add(name)
            pending += readers[name]

    def moved(reference: str) -> str:
        name = protos.node_of(reference)
        if name not in copied:
            return reference
        return reference.replace(name, f"{_SCOPE}/{name}", 1)

    for name in sorted(copied):
        copy = graph_def.node.add()
        copy.CopyFrom(nodes[name])
        copy.name = moved(name)
        copy.input[:] = map(moved, [*nodes[name].input, *waits.get(name, ())])
    return moved(grouped)


def _missing_waits(
    nodes: Mapping[str, NodeDef], running: list[str], filled: Mapping[str, list[str]]
) -> dict[str, list[str]]:
    """Map each user of a resource to the control inputs that it lacks."""
    waits = defaultdict[str, list[str]](list)
    for user in running:
        tensors = (source for source in nodes[user].input if source[0] != "^")
        sources = {protos.behind_identities(nodes, tensor) for tensor in tensors}
        for resource in sorted(sources & filled.keys()):
            own = filled[resource]
            if user not in own and user not in protos.ancestors(nodes, own):
                waits[user] += [f"^{name}" for name in own]
    return waits


def initializers_by_resource(
    nodes: Mapping[str, NodeDef], grouped: Iterable[str]
) -> dict[str, list[str]]:
    """Map the node that makes each variable or table to the ops that fill it."""
    found = defaultdict[str, list[str]](list)
    for name in sorted(set(_ungrouped(nodes, grouped))):
        if nodes[name].input:
            target = protos.behind_identities(nodes, nodes[name].input[0])
            if "shared_name" in nodes[target].attr:
                found[target].append(name)
    return dict(found)


def _ungrouped(
    nodes: Mapping[str, NodeDef], references: Iterable[str]
) -> Iterator[str]:
    """Yield the ops that do the work behind any ``NoOp`` that only groups them."""
    for name in map(protos.node_of, references):
        if nodes[name].op == "NoOp":
            yield from _ungrouped(nodes, nodes[name].input)
        else:
            yield name
