"""Makes a copy of a traced computation in which some constants have other values."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import tensorflow_federated as tff
from google.protobuf.message import Message
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow_federated.proto.v0.computation_pb2 import Computation, TensorFlow


def with_changed_constants(
    computation: tff.Computation, change: Callable[[NodeDef], None]
) -> tff.Computation:
    """Return a copy, after ``change`` has edited each ``Const`` node in place."""
    proto = Computation()
    proto.CopyFrom(tff.framework.serialize_computation(computation))
    for graph in _graphs(proto):
        graph_def = GraphDef.FromString(graph.graph_def.value)
        functions = graph_def.library.function
        for body in graph_def.node, *(function.node_def for function in functions):
            for node in body:
                if node.op == "Const":
                    change(node)
        graph.graph_def.value = graph_def.SerializeToString(deterministic=True)
    return tff.framework.ConcreteComputation(
        computation_proto=proto,
        context_stack=tff.framework.get_context_stack(),
        annotated_type=computation.type_signature,
    )


def _graphs(proto: Computation) -> Iterator[TensorFlow]:
    pending: list[object] = [proto]
    while pending:
        part = pending.pop()
        if isinstance(part, TensorFlow):
            yield part
        elif isinstance(part, Message):
            for field, value in part.ListFields():
                if field.message_type is not None and field.name != "type":
                    pending += [value] if isinstance(value, Message) else value
