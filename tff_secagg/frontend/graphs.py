"""Reads a ``tff.tensorflow.computation`` out of its proto."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow_federated.proto.v0.computation_pb2 import TensorFlow

from tff_secagg.bridge import field_order
from tff_secagg.bridge.mark_types import Declaration, Mark, Tag, declaration_in
from tff_secagg.executor import arithmetic, initializers, program_order, protos
from tff_secagg.executor.local_graph import LocalGraph, Port
from tff_secagg.frontend import types
from tff_secagg.plan.nodes import Spec


@dataclass(frozen=True)
class TypedGraph:
    """A graph, with all that each call of it adds to a plan."""

    graph: LocalGraph
    inputs: list[Spec]
    outputs: list[Spec]
    needs: list[frozenset[int]]
    marks: frozenset[Mark]
    tags: list[Tag | None]


def read_graph(proto: TensorFlow, signature: tff.FunctionType) -> TypedGraph:
    graph_def = GraphDef.FromString(proto.graph_def.value)
    inputs = _ports(graph_def, proto.parameter, signature.parameter, _variant_input)
    outputs = _ports(graph_def, proto.result, signature.result, _variant_output)
    grouped = [proto.initialize_op] if proto.initialize_op else []
    program_order.enforce(graph_def, [port.tensor for port, _ in outputs], grouped)
    arithmetic.keep_as_written(graph_def)
    graph = LocalGraph(
        graph_def=graph_def,
        digest=hashlib.sha256(proto.graph_def.value).digest(),
        inputs=tuple(port for port, _ in inputs),
        outputs=tuple(port for port, _ in outputs),
        initializers=tuple(initializers.in_order(graph_def, op) for op in grouped),
        session_token=proto.session_token_tensor_name,
    )
    graph.keep_draws_secret()
    return TypedGraph(
        graph,
        [spec for _, spec in inputs],
        [spec for _, spec in outputs],
        graph.input_needs(),
        _believed_marks(graph),
        graph.output_tags(),
    )


def _believed_marks(graph: LocalGraph) -> frozenset[Mark]:
    """Return a graph's marks, with one declaration that can be relied on."""
    marks = graph.marks()
    declared = declaration_in(marks)
    if Tag.BOUNDED in graph.output_tags():
        # The tags say the same. In a plan, the flag means that they were lost.
        declared = replace(declared, norm_bounded=False)
    claims_privacy = declared.within_sensitivity or declared.costs is not None
    if claims_privacy and not _only_carries(graph):
        # TFF's compilers merge graphs, and the claim would then cover other work too.
        declared = replace(declared, within_sensitivity=False, costs=None)
    others = [mark for mark in marks if not isinstance(mark, Declaration)]
    return frozenset([*others, declared])


def _only_carries(graph: LocalGraph) -> bool:
    """Tell whether a graph does nothing but pass values on under one assertion."""
    nodes = graph.nodes()
    notes = [name for name, node in nodes.items() if node.op == "Assert"]
    return (
        graph.ops <= {"Placeholder", "Const", "Assert", "Identity", "NoOp"}
        and len(notes) == 1
        and all(notes[0] in protos.ancestors(nodes, [p.tensor]) for p in graph.outputs)
    )


def bound_leaves(binding: TensorFlow.Binding) -> Iterator[TensorFlow.Binding]:
    """Yield the tensor and sequence bindings inside a parameter or result binding."""
    if binding.HasField("struct"):
        yield from itertools.chain.from_iterable(
            map(bound_leaves, binding.struct.element)
        )
    elif binding.WhichOneof("binding"):
        yield binding


def _ports(
    graph_def: GraphDef,
    binding: TensorFlow.Binding,
    type_spec: tff.Type | None,
    as_variant: Callable[[GraphDef, str], str],
) -> list[tuple[Port, Spec]]:
    ports: list[tuple[Port, Spec]] = []
    pairs = zip(bound_leaves(binding), types.typed_leaves(type_spec), strict=True)
    for leaf, (_, leaf_type) in pairs:
        if isinstance(leaf_type, tff.TensorType):
            tensor = types.tensor_spec(leaf_type)
            dtype = tf.as_dtype(tensor.dtype).as_datatype_enum
            ports.append((Port(leaf.tensor.tensor_name, dtype), tensor))
            continue
        name = leaf.sequence.variant_tensor_name or as_variant(
            graph_def, leaf.sequence.graph_def_tensor_name
        )
        sequence = types.sequence_spec(leaf_type.element)
        if field_order.depends_on_containers(leaf_type.element):
            sequence = replace(sequence, order=_recorded_order(graph_def, name))
        ports.append((Port(name, protos.VARIANT), sequence))
    return ports


def _recorded_order(graph_def: GraphDef, tensor: str) -> tuple[int, ...] | None:
    (node,) = (node for node in graph_def.node if node.name == protos.node_of(tensor))
    if field_order.ORDER_ATTRIBUTE not in node.attr:
        return None
    return tuple(node.attr[field_order.ORDER_ATTRIBUTE].list.i)


def _variant_input(graph_def: GraphDef, serialized: str) -> str:
    """Let a graph that takes a serialised dataset take the dataset itself."""
    name = protos.node_of(serialized)
    variant = f"{name}/as_variant"
    for node in graph_def.node:
        if node.name == name:
            node.CopyFrom(protos.make_node(name, "DatasetToGraphV2", [variant]))
    dtype = {"type": protos.VARIANT}
    graph_def.node.append(protos.make_node(variant, "Placeholder", dtype=dtype))
    return f"{variant}:0"


def _variant_output(graph_def: GraphDef, serialized: str) -> str:
    """Let a graph that returns a serialised dataset return the dataset itself."""
    variant = f"as_variant_{len(graph_def.node)}"
    graph_def.node.append(protos.make_node(variant, "DatasetFromGraph", [serialized]))
    return f"{variant}:0"
