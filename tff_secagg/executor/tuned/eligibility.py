"""Says which graphs the tuned path can take without changing their results.

That path turns a graph into a function, and gives each call its own anonymous variables
and tables. A few kinds of graph would not survive one change or the other, and take the
reference path instead. docs/architecture.md lists the same conditions.
"""

from __future__ import annotations

import functools

from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import op_def_registry

from tff_secagg.executor import initializers, protos
from tff_secagg.executor.local_graph import LocalGraph
from tff_secagg.executor.tuned import resources


def obstacle(graph: LocalGraph) -> str | None:
    """Return why a graph must take the reference path, or None if it need not."""
    definitions = filter(None, map(op_def_registry.get, graph.ops))
    if any(output.is_ref for op in definitions for output in op.output_arg):
        return "a function cannot hold a reference variable"
    if graph.ops & {"Switch", "Enter"}:
        return "a function cannot be relied on to run v1 control flow"

    # The nodes that make a variable or a table.
    makers = [node for node in graph.graph_def.node if resources.is_named(node)]
    names = {node.attr["shared_name"].s or node.name.encode() for node in makers}
    if any(map(resources.is_named, protos.library_nodes(graph.graph_def))):
        return "a resource made inside a function would outlive the run"
    if any(node.op not in resources.ANONYMOUS_OPS or node.input for node in makers):
        return "a resource has no anonymous twin"
    if len(names) < len(makers):
        return "two nodes name one resource, which would become two"
    if makers and graph.returns_dataset:
        return "a dataset that holds an anonymous resource cannot be serialised"

    nodes = graph.nodes()
    filled = initializers.initializers_by_resource(nodes, graph.initializers)
    targets = [*graph.initializers, *(port.tensor for port in graph.outputs)]
    unfilled = protos.ancestors(nodes, targets) - filled.keys()
    if any(node.op == "VarHandleOp" and node.name in unfilled for node in makers):
        return "an anonymous variable that nothing initialises reads as empty"
    return None


def only_reduces(graph: LocalGraph) -> bool:
    """Tell whether all that a graph does with datasets is to reduce those it is given.

    They can then be given as slices of tensors, which no other op would understand.
    """
    others = graph.ops - {"ReduceDataset"}
    return not graph.returns_dataset and not any(
        "Dataset" in op or "Iterator" in op for op in others
    )


def reduces_once(graph: LocalGraph) -> bool:
    """Tell whether a run of a graph makes at most one pass over any dataset.

    A shuffle gives each pass another order, and slices have only the first.
    """
    if "ReduceDataset" not in graph.ops:
        return True
    library = {f.signature.name: f for f in graph.graph_def.library.function}

    def passes(node: NodeDef) -> int:
        names = [node.op, *(f.name for f in protos.function_references(node))]
        inner = sum(passes_in(name) for name in names if name in library)
        is_call = node.op in library or node.op.endswith("PartitionedCall")
        # Any other op may be a loop.
        return int(node.op == "ReduceDataset") + (inner if is_call else 2 * inner)

    @functools.cache
    def passes_in(function: str) -> int:
        return sum(map(passes, library[function].node_def))

    nodes = graph.nodes()
    runs = [[initializer] for initializer in graph.initializers]
    runs.append([port.tensor for port in graph.outputs])
    names = [name for run in runs for name in protos.ancestors(nodes, run)]
    return sum(passes(nodes[name]) for name in names) <= 1
