"""Reads and changes the constants of a computation that has been traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import tensorflow_federated as tff
from google.protobuf.message import Message
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow_federated.proto.v0.computation_pb2 import (
    Computation,
    Literal,
    TensorFlow,
)


def strings_in(computation: tff.Computation, prefix: bytes) -> list[bytes]:
    """Return the string constants that start with ``prefix``, in their order."""
    strings: list[bytes] = []
    for leaf in _leaves(tff.framework.serialize_computation(computation)):
        if isinstance(leaf, Literal):
            strings += leaf.value.string_list.value
        elif prefix in leaf.graph_def.value:  # Spares parsing a model's large graphs.
            for node in _constants(GraphDef.FromString(leaf.graph_def.value)):
                strings += node.attr["value"].tensor.string_val
    return [string for string in strings if string.startswith(prefix)]


def with_changed_constants(
    computation: tff.Computation, change: Callable[[NodeDef], None]
) -> tff.Computation:
    """Return a copy, after ``change`` has edited each ``Const`` node in place."""
    proto = Computation()
    proto.CopyFrom(tff.framework.serialize_computation(computation))
    for leaf in _leaves(proto):
        if isinstance(leaf, TensorFlow):
            graph_def = GraphDef.FromString(leaf.graph_def.value)
            for node in _constants(graph_def):
                change(node)
            leaf.graph_def.value = graph_def.SerializeToString(deterministic=True)
    return tff.framework.ConcreteComputation(
        computation_proto=proto,
        context_stack=tff.framework.get_context_stack(),
        annotated_type=computation.type_signature,
    )


def _constants(graph_def: GraphDef) -> list[NodeDef]:
    bodies = [graph_def.node, *(f.node_def for f in graph_def.library.function)]
    return [node for body in bodies for node in body if node.op == "Const"]


def _leaves(proto: Computation) -> Iterator[TensorFlow | Literal]:
    """Yield a computation's graphs and literals, in the order of its proto."""
    waiting: list[Message] = [proto]
    while waiting:
        message = waiting.pop()
        if isinstance(message, TensorFlow | Literal):
            yield message
            continue
        children: list[Message] = []
        for field, value in message.ListFields():
            if field.message_type is None or field.name == "type":
                continue
            if isinstance(value, Message):
                children.append(value)
            else:
                children.extend(value)
        waiting.extend(reversed(children))
