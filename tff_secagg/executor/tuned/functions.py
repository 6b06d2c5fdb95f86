"""Converts a graph to a TensorFlow function that initialises itself on every call.

TFF's graphs are made for a session: it runs the initialisers, and then, in a separate
run, the outputs. A function has only one run. TensorFlow's own converter would leave
the initialisers out, and the variables would then keep one client's values for the
next.

So `_Converter` writes the function's proto itself. It copies the nodes of each of the
session's runs into a scope of their own, and orders the scopes with control inputs.
Placeholders become parameters, and variables and tables become anonymous. The functions
that the graph calls are copied too, under new names, and their loops are rewritten.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.python.framework import op_def_registry

from tff_secagg.executor import arithmetic, draws, protos
from tff_secagg.executor.local_graph import LocalGraph
from tff_secagg.executor.pipelines.maps import MapChain
from tff_secagg.executor.tuned import loops, resources

# Every function's last two parameters: TFF's session token, and the draw number.
TOKEN, DRAW = "session_token", "draw"


def to_functions(
    graph: LocalGraph,
    inputs: Sequence[int],
    outputs: Sequence[int],
    name: str,
    sliced: bool,
    maps: MapChain | None,
) -> list[FunctionDef]:
    """Return the function ``name`` and then all that it calls, named after it.

    It takes ``inputs``, a session token and a draw number, and returns ``outputs``.
    With ``sliced``, it takes each dataset as an optional that holds the parts of its
    `SlicedBatches`, and applies ``maps`` to each batch.
    """
    library = {f.signature.name: f for f in graph.graph_def.library.function}
    entry = _Converter(graph, inputs, library).function(name, outputs)
    functions = protos.with_callees(entry, library)
    loops.lower_reductions(functions, sliced, maps)
    for function in functions.values():
        arithmetic.configure_calls(function.node_def)
        for node in function.node_def:
            node.device = ""
            # Taken apart into Switch and Merge, a loop loses its declared shapes, and
            # TensorFlow's optimiser can then fold a growing size into a constant.
            node.attr.pop("_lower_using_switch_merge", None)
    return list(functions.values())


class _Converter:
    """Joins the runs that a session would make: each initialiser, then the outputs.

    The function holds a copy of each run's nodes, and the runs share only resources.
    Whatever has state waits for the run before its own.
    """

    def __init__(
        self,
        graph: LocalGraph,
        inputs: Sequence[int],
        library: Mapping[str, FunctionDef],
    ) -> None:
        self._graph = graph
        self._library = library
        self._nodes = graph.nodes()
        ports = {f"input_{at}": graph.inputs[at] for at in inputs}
        self._parameters = {name: port.dtype for name, port in ports.items()}
        self._parameters.update({TOKEN: protos.STRING, DRAW: protos.INT64})
        # By the name of each placeholder, the parameter that takes its place.
        self._fed = {protos.node_of(port.tensor): name for name, port in ports.items()}
        self._fed[protos.node_of(graph.session_token)] = TOKEN
        self._fed[draws.DRAW_NUMBER] = DRAW
        self._handles: dict[str, NodeDef] = {}

    def function(self, name: str, outputs: Sequence[int]) -> FunctionDef:
        ports = [self._graph.outputs[at] for at in outputs]
        nodes, after = [], list[str]()
        for number, initializer in enumerate(self._graph.initializers):
            scope = f"init_{number}"
            nodes += self._run(scope, [initializer], after)
            done = [*after, self._source(scope, f"^{initializer}")]
            nodes.append(protos.make_node(f"{scope}_done", "NoOp", done))
            after = [f"^{scope}_done"]
        nodes += self._run("main", [port.tensor for port in ports], after)
        nodes += self._handles.values()
        results = [(self._source("main", port.tensor), port.dtype) for port in ports]
        effects = [protos.node_of(last) for last in after]
        return protos.make_function(name, self._parameters, nodes, results, effects)

    def _run(self, scope: str, targets: list[str], after: list[str]) -> list[NodeDef]:
        """Copy what ``targets`` need. Stateful nodes wait for ``after``."""
        copies = []
        for name in sorted(protos.ancestors(self._nodes, targets)):
            node, own_name = self._nodes[name], f"{scope}/{name}"
            if name in self._fed:
                copy = self._parameter(node, own_name)
            elif resources.is_named(node):
                inputs, dtype = [self._handle(node), *after], {"type": protos.RESOURCE}
                copy = protos.make_node(own_name, "Identity", inputs, T=dtype)
            else:
                copy = _renamed(node, own_name)
                copy.input[:] = [self._source(scope, source) for source in node.input]
                if self._signature(node).is_stateful:
                    copy.input.extend(after)
            copies.append(copy)
        return copies

    def _parameter(self, placeholder: NodeDef, name: str) -> NodeDef:
        """Stand in for a placeholder, with the shape that it declares."""
        parameter = self._fed[placeholder.name]
        dtype = {"type": self._parameters[parameter]}
        if "shape" not in placeholder.attr or dtype["type"] == protos.VARIANT:
            return protos.make_node(name, "Identity", [parameter], T=dtype)
        shape = {"shape": placeholder.attr["shape"].shape}
        return protos.make_node(name, "EnsureShape", [parameter], T=dtype, shape=shape)

    def _handle(self, node: NodeDef) -> str:
        """Return a reference to the one anonymous resource that all runs share."""
        if node.name not in self._handles:
            self._handles[node.name] = _renamed(node, f"shared/{node.name}")
            resources.make_anonymous(self._handles[node.name])
        return f"shared/{node.name}:{self._signature(node).output_arg[0].name}:0"

    def _source(self, scope: str, reference: str) -> str:
        """Spell an input as functions do, by the name of the op's output."""
        node = self._nodes[protos.node_of(reference)]
        if reference.startswith("^"):
            return f"^{scope}/{node.name}"
        if node.name in self._fed or resources.is_named(node):
            return f"{scope}/{node.name}:output:0"
        index = int(reference.partition(":")[2] or 0)
        for output in self._signature(node).output_arg:
            count = _output_count(node, output)
            if index < count:
                break
            index -= count
        return f"{scope}/{node.name}:{output.name}:{index}"

    def _signature(self, node: NodeDef) -> OpDef:
        if node.op in self._library:
            return self._library[node.op].signature
        return op_def_registry.get(node.op)


def _output_count(node: NodeDef, output: OpDef.ArgDef) -> int:
    """Count the tensors in one of an op's named outputs, which may be a list."""
    if output.number_attr:
        return int(node.attr[output.number_attr].i)
    if output.type_list_attr:
        return len(node.attr[output.type_list_attr].list.type)
    return 1


def _renamed(node: NodeDef, name: str) -> NodeDef:
    copy = NodeDef()
    copy.CopyFrom(node)
    copy.name = name
    copy.attr.pop("_class", None)  # It names other nodes, to share their device.
    return copy
