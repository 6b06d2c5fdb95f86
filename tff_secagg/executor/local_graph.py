"""A TensorFlow computation, and what the plan needs to know about it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import op_def_registry

from tff_secagg.bridge.mark_types import Mark, SecretNormals, Tag, read_marks
from tff_secagg.executor import protos, secret_draws

# Stateful by TensorFlow's definition, yet they give the same result in every run.
_REPEATABLE_OPS = {
    *("Assert", "StatefulPartitionedCall", "If", "While", "Case"),
    *("VarHandleOp", "VarIsInitializedOp", "AssignVariableOp", "ReadVariableOp"),
    *("ResourceGather", "HashTableV2", "LookupTableImportV2", "LookupTableFindV2"),
}


class Port(NamedTuple):
    """A tensor through which a value enters or leaves a graph."""

    tensor: str
    dtype: int  # A `DataType`. Sequences are variants.


@dataclass(frozen=True, eq=False, repr=False)
class LocalGraph:
    """One ``tff.tensorflow.computation``.

    Attributes:
        digest: Identifies the graph by its content.
        initializers: Ops that run first, each as a run of its own.
        session_token: The placeholder for a string that differs in each run.
    """

    graph_def: GraphDef
    digest: bytes
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    initializers: tuple[str, ...]
    session_token: str

    def nodes(self) -> dict[str, NodeDef]:
        return {node.name: node for node in self.graph_def.node}

    def input_needs(self) -> list[frozenset[int]]:
        """Return, for each output, the positions of the inputs that it depends on."""
        nodes = self.nodes()
        # For each node, a mask in which bit k says that input k reaches the node.
        reach = protos.reached_by(nodes, [port.tensor for port in self.inputs])
        for_all = 0  # Every output waits for the initialisers.
        for initializer in self.initializers:
            for_all |= reach[protos.node_of(initializer)]
        masks = [for_all | reach[protos.node_of(port.tensor)] for port in self.outputs]
        positions = range(len(self.inputs))
        sets = {m: frozenset(at for at in positions if m >> at & 1) for m in set(masks)}
        return [sets[mask] for mask in masks]

    def keep_draws_secret(self) -> None:
        """Swap in the cryptographic samplers, before anything else reads the graph."""
        secret_draws.swap(self.graph_def, every_normal=SecretNormals() in self.marks())

    def marks(self) -> frozenset[Mark]:
        strings = (
            text
            for node in protos.all_nodes(self.graph_def)
            if node.op == "Const"
            for text in node.attr["value"].tensor.string_val
        )
        return frozenset(read_marks(strings))

    def output_tags(self) -> list[Tag | None]:
        """Return the tag of each output that is a tagged tensor, unchanged."""
        nodes, tags = self.nodes(), []
        for port in self.outputs:
            name = protos.node_of(port.tensor)
            while nodes[name].op == "Identity" and Tag.of_node(name) is None:
                name = protos.node_of(nodes[name].input[0])
            tags.append(Tag.of_node(name))
        return tags

    @cached_property
    def ops(self) -> frozenset[str]:
        """The kinds of op in the graph and in its functions."""
        return frozenset(node.op for node in protos.all_nodes(self.graph_def))

    @property
    def returns_dataset(self) -> bool:
        return any(port.dtype == protos.VARIANT for port in self.outputs)

    @cached_property
    def reads_token(self) -> bool:
        targets = [*self.initializers, *(port.tensor for port in self.outputs)]
        return protos.node_of(self.session_token) in protos.ancestors(
            self.nodes(), targets
        )

    @cached_property
    def is_repeatable(self) -> bool:
        """Whether equal inputs are sure to give equal outputs."""
        definitions = map(op_def_registry.get, self.ops - _REPEATABLE_OPS)
        return not self.reads_token and not any(
            definition is not None and definition.is_stateful
            for definition in definitions
        )
