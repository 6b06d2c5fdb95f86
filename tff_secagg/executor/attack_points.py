"""Splits a client's graphs at their attack points, so that an attacker can step in.

An attack point is a tagged tensor, such as an update that has passed its clipping. A
graph with attack points becomes three calls: the graph up to them, a `Tamper` that may
replace them, and the graph from there on. Honest clients keep the whole graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tff_secagg.bridge.mark_types import Tag
from tff_secagg.executor import protos
from tff_secagg.executor.local_graph import LocalGraph, Port
from tff_secagg.plan.nodes import Call, Slot, TensorSpec
from tff_secagg.plan.operations import Tamper

_ATTACK_POINTS = {Tag.UPDATE, Tag.SCALE, Tag.NORM, Tag.WEIGHT, Tag.VOTE, Tag.HONEST}


def tagged_nodes(call: Call) -> dict[str, Tag]:
    """Return the tagged nodes that a call runs, in the order of their making."""
    graph = call.operation
    if not isinstance(graph, LocalGraph):
        return {}
    nodes = graph.nodes()
    live = protos.ancestors(nodes, [graph.outputs[at].tensor for at in call.outputs])
    tags = ((name, Tag.of_node(name)) for name in nodes if name in live)
    return {name: tag for name, tag in tags if tag in _ATTACK_POINTS}


def with_attack_points(calls: Sequence[Call]) -> list[Call]:
    """Return an attacker's version of a client's calls."""
    ids = itertools.count(-1, -1)  # A plan's own slots count upwards.
    return [part for call in calls for part in _split(call, ids)]


def _split(call: Call, ids: Iterator[int]) -> list[Call]:
    tags, graph = tagged_nodes(call), call.operation
    if not tags:
        return [call]
    assert isinstance(graph, LocalGraph)
    rest = protos.copy_of(graph.graph_def)
    ports = []
    for node in rest.node:
        if node.name in tags:
            dtype = node.attr["T"].type
            node.CopyFrom(
                protos.make_node(node.name, "Placeholder", dtype={"type": dtype})
            )
            ports.append(Port(f"{node.name}:0", dtype))
    specs = [
        TensorSpec(np.dtype(tf.as_dtype(p.dtype).as_numpy_dtype), None) for p in ports
    ]
    honest, changed = (
        {at: Slot(next(ids), call.place, spec) for at, spec in enumerate(specs)}
        for _ in range(2)
    )
    later = {len(graph.inputs) + at: slot for at, slot in changed.items()}
    return [
        replace(call, operation=replace(graph, outputs=tuple(ports)), outputs=honest),
        Call(Tamper(tuple(tags.values())), call.place, honest, changed, {}),
        replace(
            call,
            operation=replace(graph, graph_def=rest, inputs=(*graph.inputs, *ports)),
            inputs={**call.inputs, **later},
        ),
    ]
