"""Small helpers for reading and writing TensorFlow's graph protos.

A `GraphDef` has a list of nodes, and a library of functions with nodes of their own. A
node names each input by a *reference*, which is spelled in one of three ways:

- ``a`` or ``a:1`` is an output of the node ``a``, at the top of a graph.
- ``a:output:0`` is the same inside a function, where the op's name for it is needed.
- ``^a`` is a control input: it carries no value, and only makes the node wait.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue, NameAttrList
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

INT64, STRING, BOOL = (
    dtype.as_datatype_enum for dtype in (tf.int64, tf.string, tf.bool)
)
VARIANT, RESOURCE = tf.variant.as_datatype_enum, tf.resource.as_datatype_enum

Attribute: TypeAlias = Mapping[str, object]  # The fields of an `AttrValue`.


def node_of(reference: str) -> str:
    """Return the node that an input such as ``^a`` or ``a:1`` refers to."""
    return reference.removeprefix("^").partition(":")[0]


def behind_identities(nodes: Mapping[str, NodeDef], reference: str) -> str:
    """Return the node that made a tensor, which ``Identity`` nodes only pass on."""
    name = node_of(reference)
    while nodes[name].op == "Identity":
        name = node_of(nodes[name].input[0])
    return name


def ancestors(nodes: Mapping[str, NodeDef], references: Iterable[str]) -> set[str]:
    """Return the names of the nodes that must run for ``references``."""
    found: set[str] = set()
    pending = [node_of(reference) for reference in references]
    while pending:
        name = pending.pop()
        if name not in found:
            found.add(name)
            pending += map(node_of, nodes[name].input)
    return found


def reached_by(nodes: Mapping[str, NodeDef], starts: Sequence[str]) -> dict[str, int]:
    """Give each node a number whose k-th bit says if it depends on ``starts[k]``."""
    readers = defaultdict[str, list[str]](list)
    for name, node in nodes.items():
        for source in node.input:
            readers[node_of(source)].append(name)
    reach = dict.fromkeys(nodes, 0)
    for at, start in enumerate(starts):
        reach[node_of(start)] |= 1 << at
    # Nodes usually come after their inputs, so the second pass finds no change.
    changed = True
    while changed:
        changed = False
        for name in nodes:
            for reader in readers[name]:
                if reach[name] & ~reach[reader]:
                    reach[reader] |= reach[name]
                    changed = True
    return reach


def library_nodes(graph_def: GraphDef) -> Iterator[NodeDef]:
    """Yield the nodes of all of a graph's functions."""
    for function in graph_def.library.function:
        yield from function.node_def


def all_nodes(graph_def: GraphDef) -> list[NodeDef]:
    return [*graph_def.node, *library_nodes(graph_def)]


def copy_of(graph_def: GraphDef) -> GraphDef:
    copy = GraphDef()
    copy.CopyFrom(graph_def)
    return copy


def function_references(node: NodeDef) -> Iterator[NameAttrList]:
    """Yield the attributes of a node that name a function."""
    for key in sorted(node.attr):  # Protobuf's own order differs from map to map.
        attr = node.attr[key]
        if attr.HasField("func"):
            yield attr.func
        elif attr.HasField("list"):
            yield from attr.list.func


def make_node(
    name: str, op: str, inputs: Iterable[str] = (), **attrs: Attribute
) -> NodeDef:
    values = {key: AttrValue(**attr) for key, attr in attrs.items()}
    return NodeDef(name=name, op=op, input=inputs, attr=values)


def type_list(dtypes: Iterable[int]) -> Attribute:
    return {"list": {"type": list(dtypes)}}


def constant(name: str, value: object, dtype: tf.DType) -> NodeDef:
    tensor = tf.make_tensor_proto(value, dtype)
    return make_node(
        name, "Const", dtype={"type": tensor.dtype}, value={"tensor": tensor}
    )


def call_node(name: str, function: FunctionDef, inputs: Iterable[str]) -> NodeDef:
    """Make a node that calls a function."""
    signature = function.signature
    return make_node(
        name,
        "StatefulPartitionedCall",
        inputs,
        f={"func": {"name": signature.name}},
        Tin=type_list(arg.type for arg in signature.input_arg),
        Tout=type_list(arg.type for arg in signature.output_arg),
    )


def make_function(
    name: str,
    parameters: Mapping[str, int],
    nodes: Iterable[NodeDef],
    results: Sequence[tuple[str, int]],
    effects: Sequence[str] = (),
) -> FunctionDef:
    """Make a function. Nodes named in ``effects`` run even if no result needs them."""
    return FunctionDef(
        signature={
            "name": name,
            "is_stateful": True,
            "input_arg": [{"name": key, "type": t} for key, t in parameters.items()],
            "output_arg": [
                {"name": f"result_{at}", "type": t} for at, (_, t) in enumerate(results)
            ],
            "control_output": effects,
        },
        node_def=nodes,
        ret={f"result_{at}": source for at, (source, _) in enumerate(results)},
        control_ret={effect: effect for effect in effects},
    )


def with_callees(
    entry: FunctionDef, library: Mapping[str, FunctionDef]
) -> dict[str, FunctionDef]:
    """Return ``entry`` and copies of all that it calls, by name.

    A process has a single namespace, so the copies are numbered after ``entry``.
    """
    functions, own_names = {entry.signature.name: entry}, dict[str, str]()
    pending = [entry]

    def adopt(name: str) -> str:
        if name not in own_names:
            own_name = own_names[name] = f"{entry.signature.name}_{len(functions)}"
            copy = functions[own_name] = FunctionDef()
            copy.CopyFrom(library[name])
            copy.signature.name = own_name
            pending.append(copy)
        return own_names[name]

    while pending:
        for node in pending.pop().node_def:
            if node.op in library:
                node.op = adopt(node.op)
            for reference in function_references(node):
                if reference.name in library:
                    reference.name = adopt(reference.name)
    return functions
