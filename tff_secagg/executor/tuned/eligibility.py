"""Says which graphs the tuned path can take without changing their results.

That path turns a graph into a function, and gives each call its own anonymous variables
and tables. A few kinds of graph would not survive one change or the other, and take the
reference path instead. docs/architecture.md lists the same conditions.
"""

from __future__ import annotations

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
