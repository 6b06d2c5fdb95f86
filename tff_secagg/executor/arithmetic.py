"""Keeps TensorFlow from changing what float arithmetic gives.

TensorFlow applies rules of algebra that floats do not obey, wherever it knows enough
about shapes, constants and buffers. What it knows differs between the reference path
and the tuned one, and so would their answers. These are the rules in question:

- It turns ``(x * a) * b`` into ``x * (a * b)``, which changes last bits.
- Its sum of several tensors starts with whichever one it can overwrite.
- It turns ``x * 0`` into 0, although ``x`` may be NaN.
- It turns ``x ** [2, 2]`` into the square of ``x``, which is not broadcast.

Turning its whole optimiser off would be slow. So `configuration` turns off the one pass
that has the rule about zeros, and `keep_as_written` edits a graph so that the other
rules find nothing to apply to.
"""

from __future__ import annotations

from collections.abc import Iterable, MutableSequence

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

from tff_secagg.executor import protos

_REGROUPED_OPS = ("Add", "AddV2", "AddN", "Mul")
# The optimiser sets these on a node that it has regrouped, and then skips that node.
_ALREADY_REGROUPED = (
    "_grappler_ArithmeticOptimizer_MinimizeBroadcasts",
    "_grappler_ArithmeticOptimizer_AddOpsRewriteStage",
)


def configuration() -> ConfigProto:
    """Return the settings under which both paths run their graphs.

    Constant folding holds the rule about zeros. With it off, another pass still works
    out constant expressions.
    """
    config = ConfigProto(allow_soft_placement=True, device_count={"GPU": 0})
    passes = config.graph_options.rewrite_options
    passes.constant_folding = RewriterConfig.OFF
    # These two serve GPUs, yet take a fifth of the time to compile a deep model.
    passes.layout_optimizer = RewriterConfig.OFF
    passes.memory_optimization = RewriterConfig.NO_MEM_OPT
    return config


def keep_as_written(graph_def: GraphDef) -> None:
    """Edit a graph in place, so that the optimiser leaves its arithmetic alone."""
    _add_in_order(graph_def.node, "")
    _hide_exponents(graph_def.node, "")
    for function in graph_def.library.function:
        # In a function, an input names the output of the op too.
        _add_in_order(function.node_def, ":sum:0")
        _hide_exponents(function.node_def, ":output:0")
    for node in protos.all_nodes(graph_def):
        if node.op in _REGROUPED_OPS:
            for name in _ALREADY_REGROUPED:
                node.attr[name].b = True
    configure_calls(protos.all_nodes(graph_def))


def configure_calls(nodes: Iterable[NodeDef]) -> None:
    """Give function calls our settings: one that is not inlined is optimised apart."""
    config = configuration().SerializeToString()
    for node in nodes:
        if node.op.endswith("PartitionedCall"):
            node.attr["config_proto"].s = config


def keep_grouping(ops: Iterable[tf.Operation]) -> None:
    """Mark the ops of a graph that is being traced, as `keep_as_written` does."""
    for op in ops:
        if op.type in _REGROUPED_OPS:
            for name in _ALREADY_REGROUPED:
                op._set_attr(name, AttrValue(b=True))


def _add_in_order(body: MutableSequence[NodeDef], output: str) -> None:
    """Turn each sum of three or more float tensors into sums of two."""
    for node in list(body):
        if node.op != "AddN" or not tf.as_dtype(node.attr["T"].type).is_floating:
            continue
        count, dtype = node.attr["N"].i, {"type": node.attr["T"].type}
        if count > 2:
            total, *middle = node.input[: count - 1]
            for at, term in enumerate(middle):
                name = f"{node.name}/partial_{at}"
                body.append(
                    protos.make_node(name, "AddN", [total, term], T=dtype, N={"i": 2})
                )
                total = name + output
            node.input[: count - 1] = [total]
            node.attr["N"].i = 2


def _hide_exponents(body: MutableSequence[NodeDef], output: str) -> None:
    """Pass each exponent, unless it is a constant scalar, through an opaque copy."""
    scalars = {
        node.name
        for node in body
        if node.op == "Const" and not node.attr["value"].tensor.tensor_shape.dim
    }
    for node in list(body):
        if node.op == "Pow" and protos.node_of(node.input[1]) not in scalars:
            name, dtype = f"{node.name}/exponent", {"type": node.attr["T"].type}
            body.append(protos.make_node(name, "Snapshot", [node.input[1]], T=dtype))
            node.input[1] = name + output
