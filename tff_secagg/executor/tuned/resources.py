"""Gives every run of a graph its own variables and tables.

A named resource outlives the run, and would carry one client's data to the next. An
anonymous one is made anew by each run and freed with its last reference. So the
tuned path swaps each op that makes a named resource for its anonymous twin.
"""

from __future__ import annotations

from tensorflow.core.framework.node_def_pb2 import NodeDef

from tff_secagg.executor import draws

_ANONYMOUS_NAME = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # Reserved by TensorFlow.
ANONYMOUS_OPS = {
    "VarHandleOp": "VarHandleOp",
    "HashTableV2": "AnonymousHashTable",
    "MutableHashTableV2": "AnonymousMutableHashTable",
    "MutableHashTableOfTensorsV2": "AnonymousMutableHashTableOfTensors",
}


def is_named(node: NodeDef) -> bool:
    """Tell whether a node makes a resource that would outlive the run."""
    return "shared_name" in node.attr and not draws.is_counter(node)


def make_anonymous(node: NodeDef) -> None:
    node.op = ANONYMOUS_OPS[node.op]
    if node.op == "VarHandleOp":
        node.attr["shared_name"].s = _ANONYMOUS_NAME
    else:
        for attr in ("shared_name", "container", "use_node_name_sharing"):
            node.attr.pop(attr, None)
