"""Makes reads and writes of a variable or table happen in the order they were written.

A ``tf.function`` does this for its own ops. TFF traces the top of a computation as a
bare graph, though, and so also any ``tf.cond`` or ``tf.while_loop`` there. In a bare
graph only data orders the ops, and TensorFlow inlines calls, after which not even a
call's arguments are sure to be computed before its body runs. So in

    before = variable * 1
    overwrite(variable, before)

the write races with the read. Which of them wins changes as TensorFlow learns what each
op costs. Here each use of a resource gets a control input from the uses before it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tff_secagg.executor import protos

_READING_OPS = {
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"),
    *("VarIsInitializedOp", "LookupTableFindV2", "LookupTableSizeV2"),
    "LookupTableExportV2",
}
# On a call, a conditional or a loop: the positions of the resources that it only reads.
_READ_ONLY = "_read_only_resource_inputs"


def enforce(
    graph_def: GraphDef, outputs: Sequence[str], initializers: Sequence[str]
) -> None:
    """Order the ops that run. One that no output needs still does not run."""
    nodes = {node.name: node for node in graph_def.node}
    # A control input may not cross into a v1 conditional or loop.
    if not any(node.op == "Switch" for node in nodes.values()):
        resources = {name for name, node in nodes.items() if _makes_resource(node)}
        # The initialisers are a run of their own, which must not set off later writes.
        early = protos.ancestors(nodes, initializers)
        _order(nodes, resources, protos.ancestors(nodes, outputs), early)

    for function in graph_def.library.function:
        arguments = function.signature.input_arg
        resources = {arg.name for arg in arguments if arg.type == protos.RESOURCE}
        # Only a function that TensorFlow has ordered itself lists its effects.
        if resources and not function.control_ret:
            nodes = {arg.name: NodeDef() for arg in arguments}
            nodes.update({node.name: node for node in function.node_def})
            running = protos.ancestors(nodes, function.ret.values())
            if last_writes := _order(nodes, resources, running, ()):
                _return_after(function, last_writes)


def _return_after(function: FunctionDef, writes: Sequence[str]) -> None:
    """Make an inlined branch or loop body finish its writes before it is over.

    What follows waits either for its listed effects or for its results.
    """
    function.signature.control_output.extend(writes)
    function.control_ret.update({name: name for name in writes})
    waits = [f"^{name}" for name in writes]
    for result in function.signature.output_arg:
        if result.type != protos.RESOURCE:
            name, dtype = f"tff_secagg_written/{result.name}", {"type": result.type}
            inputs = [function.ret[result.name], *waits]
            function.node_def.append(
                protos.make_node(name, "Identity", inputs, T=dtype)
            )
            function.ret[result.name] = f"{name}:output:0"


def _makes_resource(node: NodeDef) -> bool:
    return node.op == "VarHandleOp" or "HashTable" in node.op


def _order(
    nodes: Mapping[str, NodeDef],
    resources: Collection[str],
    running: Collection[str],
    untouched: Collection[str],
) -> list[str]:
    """Add control inputs between the uses of each resource. Return the last writes.

    A read waits for the last write, and a write for that and for every read since.

    Args:
        nodes: In the order in which they were made, which is the program's.
        resources: The names of the variables and tables.
        running: The nodes that run. The others are passed over.
        untouched: Nodes that others may wait for, but that get no new inputs.
    """
    last_write: dict[str, str] = {}
    reads_since = defaultdict[str, list[str]](list)
    for name, node in nodes.items():
        if name not in running or node.op == "Identity":
            continue
        earlier = set[str]()
        for resource, writes in _uses(node, nodes, resources):
            if resource in last_write:
                earlier.add(last_write[resource])
            if writes:
                earlier.update(reads_since.pop(resource, ()))
                last_write[resource] = name
            else:
                reads_since[resource].append(name)
        if name not in untouched:
            waits = {f"^{other}" for other in earlier - {name}}
            node.input.extend(sorted(waits.difference(node.input)))
    return sorted(set(last_write.values()))


def _uses(
    node: NodeDef, nodes: Mapping[str, NodeDef], resources: Collection[str]
) -> Iterator[tuple[str, bool]]:
    """Yield each resource that a node takes, and whether it may write to it."""
    read_only = node.attr[_READ_ONLY].list.i if _READ_ONLY in node.attr else ()
    for position, source in enumerate(node.input):
        if source.startswith("^"):
            continue
        maker = protos.behind_identities(nodes, source)
        if maker in resources:
            yield maker, node.op not in _READING_OPS and position not in read_only
