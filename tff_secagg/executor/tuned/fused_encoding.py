"""Takes the last elementwise ops before a large secure sum out of their graph.

Turning floats into integers takes some eight ops, and TensorFlow makes a pass over
memory for each. One compiled kernel does them all on a tile that stays in the cache.
"""

from __future__ import annotations

import importlib
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.eager import context, execute

from tff_secagg.crypto.compiled import kernels_for
from tff_secagg.executor import building, protos
from tff_secagg.executor.local_graph import LocalGraph, Port
from tff_secagg.executor.tensors import as_array
from tff_secagg.plan.nodes import Call, Slot, TensorSpec

FEWEST_VALUES = 1 << 16
_FLOAT, _DOUBLE = tf.float32.as_datatype_enum, tf.float64.as_datatype_enum
_ON_DOUBLES = ("Mul", "MulNoNan", "AddV2", "Sub", "Round", "Rint")
_LIMITING = ("ClipByValue", "Minimum", "Maximum")
# By name, input dtype and output dtype. Each is exact, or rounded by IEEE 754's rule.
_KNOWN = {
    ("Cast", _FLOAT, _DOUBLE),
    ("Cast", _DOUBLE, protos.INT64),
    ("Bitcast", _DOUBLE, protos.INT64),
    *((name, _DOUBLE, _DOUBLE) for name in _ON_DOUBLES),
    *((name, protos.INT64, protos.INT64) for name in ("AddV2", "Sub")),
    *((name, t, t) for name in _LIMITING for t in (_FLOAT, _DOUBLE, protos.INT64)),
}


class Link(NamedTuple):
    """An op whose first input is the tensor, and whose others are scalars."""

    op: str
    takes: int
    gives: int
    scalars: int

    def in_tensorflow(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        attrs = {
            "Cast": ("SrcT", self.takes, "DstT", self.gives, "Truncate", False),
            "Bitcast": ("T", self.takes, "type", self.gives),
        }.get(self.op, ("T", self.takes))
        return execute.execute(self.op, 1, inputs, attrs, context.context())[0]


@dataclass(frozen=True)
class Tail:
    """Inputs: a tensor of floats, then each link's scalars. The output is int64."""

    links: tuple[Link, ...]

    def __call__(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        """Return the integers, as a NumPy array if the kernel made them."""
        tensor, *scalars = values
        remaining = iter(scalars)
        operands = [
            list(itertools.islice(remaining, one.scalars)) for one in self.links
        ]
        source = as_array(tensor)
        result = np.empty(source.size, np.int64)
        if kernels_for(result):
            kernel = importlib.import_module(
                "tff_secagg.executor.tuned.encoding_kernel"
            )
            numbers = [[as_array(one).item() for one in own] for own in operands]
            if kernel.run(self.links, numbers, source.reshape(-1), result):
                return result.reshape(source.shape)
        for link, own in zip(self.links, operands, strict=True):
            tensor = link.in_tensorflow([tensor, *own])
        return tensor


@building.alone()
def with_fused_encoding(
    calls: Sequence[Call], only_summed: Collection[Slot]
) -> list[Call]:
    """Return the same work, with a `Tail` last for each large slot that has one."""
    ids = itertools.count(-1, -1)  # A plan's own slots count upwards.
    graphs, tails = [], list[Call]()
    for call in calls:
        for at, slot in call.outputs.items():
            if slot in only_summed and _is_large(slot):
                call = _cut(call, at, ids, tails)
        graphs.append(call)
    return graphs + tails


def _is_large(slot: Slot) -> bool:
    shape = slot.tensor.known_shape
    return shape is not None and math.prod(shape) >= FEWEST_VALUES


def _cut(call: Call, at: int, ids: Iterator[int], tails: list[Call]) -> Call:
    """Make a call give the inputs of an output's tail in place of that output."""
    graph = call.operation
    if not isinstance(graph, LocalGraph):
        return call
    links, ports = _chain(graph.nodes(), _shapes(graph), graph.outputs[at].tensor)
    if (
        len(links) < 3
        or links[-1].gives != protos.INT64
        or ports[0].dtype == protos.INT64
    ):
        return call
    slots = [
        Slot(
            next(ids),
            call.place,
            TensorSpec(np.dtype(tf.as_dtype(port.dtype).name), None),
        )
        for port in ports
    ]
    tail = Tail(tuple(links))
    tails.append(
        Call(tail, call.place, dict(enumerate(slots)), {0: call.outputs[at]}, {})
    )
    outputs = {key: slot for key, slot in call.outputs.items() if key != at}
    outputs.update(enumerate(slots, start=len(graph.outputs)))
    longer = replace(graph, outputs=(*graph.outputs, *ports))
    return replace(call, operation=longer, outputs=outputs)


def _shapes(graph: LocalGraph) -> dict[str, tf.TensorShape]:
    with tf.Graph().as_default() as imported:
        tf.graph_util.import_graph_def(protos.copy_of(graph.graph_def), name="")
    return {t.name: t.shape for op in imported.get_operations() for t in op.outputs}


def _chain(
    nodes: Mapping[str, NodeDef], shapes: Mapping[str, tf.TensorShape], tensor: str
) -> tuple[list[Link], list[Port]]:
    """Walk back from a tensor. Return the links in order, and their inputs."""

    def full(reference: str) -> str:
        return reference if ":" in reference else f"{reference}:0"

    links, scalars = list[Link](), list[Port]()
    while True:
        node = nodes[protos.node_of(tensor)]
        if any(source.startswith("^") for source in node.input):
            break  # The op that it waits for, such as an assertion, must still run.
        if node.op == "Identity":
            tensor = node.input[0]
            continue
        if not node.input or (link := _link(node)) is None:
            break
        if any(shapes[full(source)].rank != 0 for source in node.input[1:]):
            break
        links.insert(0, link)
        scalars[:0] = [Port(full(source), link.takes) for source in node.input[1:]]
        tensor = node.input[0]
    return links, [Port(full(tensor), links[0].takes if links else 0), *scalars]


def _link(node: NodeDef) -> Link | None:
    keys = {"Cast": ("SrcT", "DstT"), "Bitcast": ("T", "type")}.get(node.op, ("T", "T"))
    if not all(key in node.attr for key in keys):
        return None
    takes, gives = (node.attr[key].type for key in keys)
    known = (node.op, takes, gives) in _KNOWN
    return Link(node.op, takes, gives, len(node.input) - 1) if known else None
