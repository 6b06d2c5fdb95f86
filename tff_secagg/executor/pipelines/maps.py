"""The functions of ``Dataset.map``, in a form that clients can share.

tf.data traces a map function anew for each dataset, under a new name. To compile the
training loop once for all clients, we need to see that those functions are the same. So
each is stripped of its name and shapes, and its constants become arguments. Clients
whose maps differ only in a number, such as an angle or a level of noise, then share
their code too.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import cachetools
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef, FunctionDefLibrary
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import op_def_registry

from tff_secagg.executor import arithmetic, building, protos
from tff_secagg.executor.tensors import Value

# Stateful by TensorFlow's definition, but only through the functions that they call.
_HARMLESS_OPS = {"Assert", "StatefulPartitionedCall", "If", "While", "Case"}
_OPAQUE = {protos.VARIANT, protos.RESOURCE}


class NeedsTfData(Exception):
    """Only tf.data can read this dataset. The message says why, as a clause."""


class Map(NamedTuple):
    """A function of an element's components, followed by ``constants``.

    Attributes:
        code: A serialised library: the function, and then all that it calls.
    """

    code: bytes
    constants: Sequence[Value]


class AppliedMap(NamedTuple):
    """A map in a pipeline. It takes single rows if it stands before the batching."""

    map: Map
    by_row: bool


class MapChain(NamedTuple):
    """All that the training loop must know of a dataset's maps when it is compiled.

    Attributes:
        maps: The code of each, and whether it takes single rows.
        components: The number of tensors that the first one takes from a batch.
        order: For each component of the loop's element, the last map's output.
    """

    maps: tuple[tuple[bytes, bool], ...]
    components: int
    order: tuple[int, ...]

    def library(self, name: str) -> list[FunctionDef]:
        """Return the function ``name``, and then all that it calls.

        It takes a batch's components and then every map's constants.
        """
        library, nodes = list[FunctionDef](), list[NodeDef]()
        values = [f"component_{at}" for at in range(self.components)]
        parameters: dict[str, int] = {}
        for at, (code, by_row) in enumerate(self.maps):
            own = _renamed(code, f"{name}_map_{at}")
            dtypes = [arg.type for arg in own[0].signature.input_arg]
            constants = [f"constant_{at}_{n}" for n in range(len(values), len(dtypes))]
            if not at:
                parameters.update(zip(values, dtypes, strict=False))
            parameters.update(zip(constants, dtypes[len(values) :], strict=True))
            node = protos.call_node(f"map_{at}", own[0], [*values, *constants])
            nodes.append(_for_each_row(node, len(values)) if by_row else node)
            outputs = own[0].signature.output_arg
            values = [f"map_{at}:output:{n}" for n in range(len(outputs))]
            library += own
        results = [(values[at], outputs[at].type) for at in self.order]
        effects = [node.name for node in nodes]
        entry = protos.make_function(name, parameters, nodes, results, effects)
        return [entry, *library]


def _renamed(code: bytes, name: str) -> list[FunctionDef]:
    entry, *callees = FunctionDefLibrary.FromString(code).function
    entry.signature.name = name
    library = {function.signature.name: function for function in callees}
    return list(protos.with_callees(entry, library).values())


def _for_each_row(call: NodeDef, components: int) -> NodeDef:
    """Turn a call into one for each row of its first inputs, with stacked results."""
    taken, given = call.attr["Tin"].list.type, call.attr["Tout"].list.type
    return protos.make_node(
        call.name,
        "MapDefun",
        call.input,
        f={"func": call.attr["f"].func},
        Targuments=protos.type_list(taken[:components]),
        Tcaptured=protos.type_list(taken[components:]),
        output_types=protos.type_list(given),
        output_shapes={"list": {"shape": [{"unknown_rank": True}] * len(given)}},
    )


_by_trace = weakref.WeakKeyDictionary[tf.types.experimental.ConcreteFunction, Map]()
_by_content = cachetools.LRUCache[bytes, Map](64)


@building.alone()
def map_of(traced: tf.types.experimental.ConcreteFunction) -> Map:
    """Return the shared form of a function that tf.data has traced."""
    if traced not in _by_trace:
        entry = FunctionDef()
        entry.CopyFrom(traced.function_def)
        entry.signature.name = "map"
        content = entry.SerializeToString(deterministic=True)
        if content not in _by_content:
            callees = traced.graph.as_graph_def().library.function
            _by_content[content] = _shared_form(entry, callees)
        code, constants = _by_content[content]
        _by_trace[traced] = Map(code, [*traced.captured_inputs, *constants])
    return _by_trace[traced]


def _shared_form(entry: FunctionDef, callees: Sequence[FunctionDef]) -> Map:
    library = {function.signature.name: function for function in callees}
    functions = protos.with_callees(entry, library).values()
    for node in (node for function in functions for node in function.node_def):
        definition = op_def_registry.get(node.op)
        if definition and definition.is_stateful and node.op not in _HARMLESS_OPS:
            raise NeedsTfData(f"its map has state, in the op {node.op}")
    signature = entry.signature
    if any(
        arg.type in _OPAQUE for arg in (*signature.input_arg, *signature.output_arg)
    ):
        raise NeedsTfData("its map takes or gives more than plain tensors")

    for function in functions:
        function.ClearField("arg_attr")
        for attr in "_input_shapes", "_tf_data_function":
            function.attr.pop(attr, None)
        for node in function.node_def:
            node.attr.pop("_output_shapes", None)
            node.ClearField("experimental_debug_info")
    constants = _constants_to_arguments(entry)
    graph_def = GraphDef(library={"function": functions})
    arithmetic.keep_as_written(graph_def)
    return Map(graph_def.library.SerializeToString(deterministic=True), constants)


def _constants_to_arguments(function: FunctionDef) -> list[Value]:
    """Change a function in place, and return the values of its new arguments."""
    constants: list[Value] = []
    for node in function.node_def:
        if node.op == "Const":
            name, dtype = f"tff_secagg_{len(constants)}", node.attr["dtype"].type
            constants.append(tf.make_ndarray(node.attr["value"].tensor))
            function.signature.input_arg.add(name=name, type=dtype)
            inputs = [name, *node.input]
            node.CopyFrom(
                protos.make_node(node.name, "Identity", inputs, T={"type": dtype})
            )
    return constants
