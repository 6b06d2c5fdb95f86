"""The graphs of vectorised clients: one call for many, on tensors with a row for each.

For a client with a thousand values, calling an op costs far more than the op's work. So
`StackedGraphs` traces one client's calls, and ``tf.vectorized_map`` turns that into a
graph over a *stack*: the clients' tensors along a new first axis.
`runtime/vectorised_clients.py` loads the stacks and uploads the results.

Each client must get the very bits that it would get alone. Many kernels do not promise
that: they round differently in vector and scalar instructions, or add in an order that
depends on the shape. So there are three checks, from the cheapest to the last:

1. `_is_candidate` admits only ops that are known to be exact.
2. `_is_exact` checks those that are exact only for some shapes, once shapes are known.
3. `_condition_of_exactness` asserts, at run time, that no value turns up on which the
   instructions differ.

If any of them fails, the clients run one at a time.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

from tff_secagg.executor import arithmetic, building, protos
from tff_secagg.executor.local_graph import LocalGraph
from tff_secagg.executor.tuned import direct
from tff_secagg.plan import operations
from tff_secagg.plan.nodes import Call, Place, Slot, TensorSpec

# Above this, one op is worth its call, and TensorFlow may split a sum among threads.
MOST_VALUES = 1 << 14

# Ops without state that round each element by the rules of IEEE 754, or not at all, so
# that a client's result does not depend on its place in the stack.
_EXACT_OPS = frozenset(
    """Abs Add AddN AddV2 All Any Assert Bitcast BitwiseAnd Cast Ceil ClipByValue
    ConcatV2 Const DivNoNan EnsureShape Equal ExpandDims Fill Floor FloorDiv FloorMod
    Greater GreaterEqual Identity IsFinite IsInf IsNan Less LessEqual LogicalAnd
    LogicalNot LogicalOr Max Maximum Min Minimum Mul MulNoNan Neg NoOp NotEqual OnesLike
    Pack Placeholder Range Rank RealDiv Reshape Rint Round Select SelectV2 Shape Sign
    Size Sqrt SplitV Square Squeeze StatelessIf Sub ZerosLike""".split()  # noqa: SIM905
)
# These are exact only in some uses, which `_is_exact` tells once shapes are known.
_CHECKED_OPS = frozenset(["L2Loss", "Pow", "Sum"])


class NotStackable(Exception):
    """These calls must run one client at a time."""


class StackedGraphs:
    """The clients' calls of one stage, for any number of clients.

    Attributes:
        own: The slots that each client loads, to be given stacked.
        shared: The server's slots that they all read.
        size: The number of values in ``own``, for one client.

    Raises:
        NotStackable: A client's results might differ from those it gets alone.
    """

    @building.alone()
    def __init__(self, calls: Sequence[Call], wanted: Sequence[Slot]) -> None:
        loads = [c for c in calls if isinstance(c.operation, operations.ClientArgument)]
        self.own = [slot for call in loads for slot in call.writes]
        read = dict.fromkeys([*(s for call in calls for s in call.reads), *wanted])
        self.shared = [slot for slot in read if slot.place is Place.SERVER]
        sizes = [_size(slot) for slot in (*read, *self.own)]
        self.size = sum(map(_size, self.own))
        if not self.own or max(*sizes, self.size) > MOST_VALUES:
            raise NotStackable
        work = [
            c for c in calls if not isinstance(c.operation, operations.ClientArgument)
        ]
        if not all(map(_is_candidate, work)):
            raise NotStackable

        def one_client(own: Sequence[tf.Tensor], shared: Sequence[tf.Tensor]) -> object:
            values = dict(zip([*self.own, *self.shared], [*own, *shared], strict=True))
            for call in work:
                values.update(zip(call.writes, _traced(call, values), strict=True))
            return [values[slot] for slot in wanted]

        def all_clients(
            own: Sequence[tf.Tensor], shared: Sequence[tf.Tensor]
        ) -> object:
            stacks = tf.vectorized_map(
                lambda row: one_client(row, shared), own, warn=False
            )
            arithmetic.keep_grouping(tf.compat.v1.get_default_graph().get_operations())
            return stacks

        specs = [
            [
                tf.TensorSpec([None, *s.tensor.smallest_shape], s.tensor.dtype)
                for s in self.own
            ],
            [tf.TensorSpec(s.tensor.shape, s.tensor.dtype) for s in self.shared],
        ]
        traced = tf.function(all_clients, autograph=False)
        try:
            self._function = traced.get_concrete_function(*specs)
        except (TypeError, ValueError) as error:  # TensorFlow cannot vectorise it.
            raise NotStackable from error
        self._name, self._outputs = self._function.name.decode(), len(wanted)

    def __call__(
        self, own: Sequence[tf.Tensor], shared: Sequence[tf.Tensor]
    ) -> Sequence[tf.Tensor]:
        """Return the wanted slots, stacked."""
        inputs = [*own, *shared, *self._function.captured_inputs]
        return direct.call(self._name, inputs, self._outputs)


def _size(slot: Slot) -> int:
    """Count the values in a slot, which must be numbers in a fixed shape."""
    spec = slot.spec
    if not isinstance(spec, TensorSpec) or spec.known_shape is None:
        raise NotStackable
    if spec.dtype.kind not in "biuf":
        raise NotStackable
    return math.prod(spec.known_shape)


def _traced(call: Call, values: Mapping[Slot, tf.Tensor]) -> list[tf.Tensor]:
    """Add one client's part in a call to the graph that is being traced."""
    graph = call.operation
    if isinstance(graph, operations.Literal):
        return [tf.constant(graph.value, call.writes[0].tensor.dtype)]
    assert isinstance(graph, LocalGraph)
    fed = {
        graph.inputs[at].tensor: tf.ensure_shape(values[slot], slot.tensor.shape)
        for at, slot in call.inputs.items()
    }
    outputs = [graph.outputs[at].tensor for at in call.outputs]
    return _imported(graph.graph_def, fed, outputs)


def _is_candidate(call: Call) -> bool:
    """Rule out, without tracing anything, most of what cannot be stacked."""
    graph = call.operation
    if not isinstance(graph, LocalGraph):
        return isinstance(graph, operations.Literal)
    if graph.initializers or graph.reads_token:
        return False
    nodes = graph.nodes()
    live = protos.ancestors(nodes, [graph.outputs[at].tensor for at in call.outputs])
    return {nodes[name].op for name in live} <= _EXACT_OPS | _CHECKED_OPS


def _imported(
    graph_def: GraphDef, fed: Mapping[str, tf.Tensor], outputs: Sequence[str]
) -> list[tf.Tensor]:
    """Add the nodes that ``outputs`` need to the graph being traced, and check them."""
    nodes = {node.name: node for node in graph_def.node}
    live = protos.ancestors(nodes, [*outputs, *fed])
    kept = [node for name, node in nodes.items() if name in live]
    pruned = GraphDef(node=kept, versions=graph_def.versions)
    outer = tf.compat.v1.get_default_graph()
    for node in pruned.node:
        node.device = ""
        node.attr.pop("_class", None)  # It may name a node that was pruned.
        for reference in protos.function_references(node):
            branch = _branch(graph_def, reference.name)
            branch.add_to_graph(outer)
            reference.name = branch.name
    known = len(outer.get_operations())
    results: list[tf.Tensor] = tf.graph_util.import_graph_def(pruned, fed, outputs)
    added = outer.get_operations()[known:]
    if not all(map(_is_exact, added)):
        raise NotStackable
    for op in added:
        if (condition := _condition_of_exactness(op)) is not None:
            holds = tf.reduce_all(condition)
            op._add_control_input(tf.raw_ops.Assert(condition=holds, data=[op.type]))
    return results


def _condition_of_exactness(op: tf.Operation) -> tf.Tensor | None:
    """Return where an op's values give a result that cannot depend on their place.

    A kernel takes most elements in vector instructions and the last few one by one,
    and those two kinds disagree on some values. If such a value turns up, the graph
    fails, and its clients then run one at a time.
    """
    if not (op.inputs and op.inputs[-1].dtype.is_floating):
        return None
    floats = op.inputs[-1]
    if op.type == "Cast" and (target := op.outputs[0].dtype).is_integer:
        # A float that does not fit wraps in one kind, and saturates in the other.
        least, beyond = (
            tf.cast(tf.constant(float(end), tf.float64), floats.dtype)
            for end in (target.min, int(target.max) + 1)
        )
        return tf.math.is_finite(floats) & (floats >= least) & (floats < beyond)
    if op.type in ("Bitcast", "RealDiv", "FloorDiv"):
        # The two kinds disagree on whether max(0, −0) is 0 or −0. Only these ops would
        # show the sign of a zero.
        return abs(floats) > 0
    return None


def _branch(graph_def: GraphDef, name: str) -> tf.types.experimental.ConcreteFunction:
    """Trace a conditional's branch again: only a Python function can be vectorised."""
    (function,) = (f for f in graph_def.library.function if f.signature.name == name)
    if any(any(protos.function_references(node)) for node in function.node_def):
        raise NotStackable
    graph = function_def_to_graph(function)
    inputs, outputs = [t.name for t in graph.inputs], [t.name for t in graph.outputs]

    def branch(*arguments: tf.Tensor) -> list[tf.Tensor]:
        fed = dict(zip(inputs, arguments, strict=True))
        return _imported(graph.as_graph_def(), fed, outputs)

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in graph.inputs]
    return tf.function(branch, autograph=False).get_concrete_function(*specs)


def _is_exact(op: tf.Operation) -> bool:
    """Tell whether an op, with these shapes, gives a row what it gives one client."""
    if op.type not in _CHECKED_OPS:
        return op.type in _EXACT_OPS
    if op.outputs[0].dtype.is_integer:
        return True
    if op.type == "Pow":  # Only as a square, which becomes a product.
        exponent = tf.get_static_value(op.inputs[1])
        return exponent is not None and bool((exponent == 2).all())
    # A sum of a whole tensor adds in the same order as that of one row of a stack.
    whole = op.outputs[0].shape.num_elements() == 1
    size = op.inputs[0].shape.num_elements()
    return whole and size is not None and size <= MOST_VALUES
