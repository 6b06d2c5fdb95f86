"""Makes random ops with a fixed seed differ between clients, yet repeat between runs.

Left alone, such an op gives every client the same draw in a new session, so that all
would get the same dropout mask. In a shared session it deals its draws out in whatever
order the threads arrive, so that no experiment could be repeated.

Here each run of a graph gets a *draw number* from `Runner.draw`, which depends only on
the call and the client. There are two ways to feed it to the graph:

- `reseeded` mixes it into each op's seed. That suits any graph, but the seeds are
  constants, so every run needs a new session.
- `counted` replaces each seeded op by its stateless twin, whose seed is a counter that
  starts at the draw number. One compiled function then serves every client.

These draws are for repeatable experiments. Privacy noise is in `secret_draws.py`.
"""

from __future__ import annotations

from dataclasses import replace

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tff_secagg.executor import building, protos
from tff_secagg.executor.local_graph import LocalGraph

DRAW_NUMBER = "tff_secagg_draws/number"  # The placeholder that `counted` adds.
_RESET = "tff_secagg_draws/reset"
_COUNTER = "tff_secagg_draws/counter"
_STATELESS_OPS = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
}
_INT64 = {"type": protos.INT64}


def is_seeded(graph: LocalGraph) -> bool:
    """Tell whether any random op in a graph has a fixed seed."""
    return any(map(_has_seed, protos.all_nodes(graph.graph_def)))


def _has_seed(node: NodeDef) -> bool:
    return "seed2" in node.attr and bool(node.attr["seed"].i or node.attr["seed2"].i)


@building.alone()
def reseeded(graph: LocalGraph, draw: int) -> LocalGraph:
    """Return a copy in which every fixed seed is shifted. Draw 0 shifts nothing."""
    graph_def = protos.copy_of(graph.graph_def)
    for node in filter(_has_seed, protos.all_nodes(graph_def)):
        node.attr["seed2"].i ^= draw
    return replace(graph, graph_def=graph_def)


def can_be_counted(graph: LocalGraph) -> bool:
    """Tell whether every seeded op has a stateless twin that can reach a counter."""
    graph_def = graph.graph_def
    seeded_ops = {node.op for node in protos.all_nodes(graph_def) if _has_seed(node)}
    # A returned dataset takes its functions away from the counters, and XLA cannot
    # look a variable up by its name.
    out_of_reach = graph.returns_dataset or any(
        "_XlaMustCompile" in function.attr and function.attr["_XlaMustCompile"].b
        for function in graph_def.library.function
    )
    return (
        seeded_ops <= _STATELESS_OPS.keys()
        and "Switch" not in graph.ops  # A counter would sit outside a v1 loop's frame.
        and not (out_of_reach and any(map(_has_seed, protos.library_nodes(graph_def))))
    )


def counted(graph: LocalGraph, prefix: str) -> LocalGraph:
    """Return a copy whose seeded ops are stateless, each seeded by a counter.

    The counters are variables named after ``prefix``, so that ops in nested functions
    find them. A new first initialiser sets them to ``DRAW_NUMBER``.
    """
    graph_def = protos.copy_of(graph.graph_def)
    bodies = [(graph_def.node, False)]
    bodies += [(function.node_def, True) for function in graph_def.library.function]
    counters: list[str] = []
    for body, in_function in bodies:
        for node in list(filter(_has_seed, body)):
            counters.append(f"{_COUNTER}/{prefix}/{len(counters)}")
            body.extend(_make_stateless(node, counters[-1], in_function))
    resets = []
    for at, counter in enumerate(counters):
        handle = _counter_handle(f"{_RESET}_{at}/handle", counter)
        inputs = [handle.name, DRAW_NUMBER]
        reset = protos.make_node(
            f"{_RESET}_{at}", "AssignVariableOp", inputs, dtype=_INT64
        )
        graph_def.node.extend([handle, reset])
        resets.append(f"^{reset.name}")
    graph_def.node.append(protos.make_node(DRAW_NUMBER, "Placeholder", dtype=_INT64))
    graph_def.node.append(protos.make_node(_RESET, "NoOp", resets))
    return replace(
        graph, graph_def=graph_def, initializers=(_RESET, *graph.initializers)
    )


def is_counter(node: NodeDef) -> bool:
    """Tell whether a node is the handle of a variable that `counted` added."""
    if node.op != "VarHandleOp":
        return False
    name: bytes = node.attr["shared_name"].s
    return name.startswith(_COUNTER.encode())


def _make_stateless(node: NodeDef, counter: str, in_function: bool) -> list[NodeDef]:
    """Change ``node`` in place, and return the nodes that make its seed."""

    def output(source: NodeDef, name: str = "output") -> str:
        return f"{source.name}:{name}:0" if in_function else str(source.name)

    handle = _counter_handle(f"{node.name}/counter", counter)
    controls = [source for source in node.input if source.startswith("^")]
    count = protos.make_node(
        f"{node.name}/count",
        "ResourceCountUpTo",
        [output(handle, "resource"), *controls],
        T=_INT64,
        limit={"i": 2**63 - 1},
    )
    own_seed = hash((node.attr["seed"].i, node.attr["seed2"].i))  # Stable for integers.
    own = protos.constant(f"{node.name}/own_seed", own_seed, tf.int64)
    parts = [output(own), output(count)]
    seed = protos.make_node(f"{node.name}/seed", "Pack", parts, T=_INT64, N={"i": 2})
    node.op = _STATELESS_OPS[node.op]
    node.input.insert(1, output(seed))
    del node.attr["seed"], node.attr["seed2"]
    node.attr["Tseed"].type = protos.INT64
    if "Tout" in node.attr:
        node.attr["dtype"].type = node.attr["Tout"].type
        del node.attr["Tout"]
    return [handle, count, own, seed]


def _counter_handle(name: str, counter: str) -> NodeDef:
    return protos.make_node(
        name,
        "VarHandleOp",
        dtype=_INT64,
        shape={"shape": {}},
        shared_name={"s": counter.encode()},
    )
