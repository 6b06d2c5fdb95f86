"""Runs the last elementwise ops before a large secure sum in one pass over memory.

An aggregator turns floats into integers with some eight ops: cast, scale, clip, round,
offset and so on. TensorFlow reads and writes the whole tensor for each, and for a large
model those passes take most of a client's time.

So `with_fused_encoding` walks back from each large input of a secure sum, for as long
as it meets ops that `encoding_ops.py` knows. It cuts that chain off its graph, which
then returns the chain's inputs, and adds a `FusedEncoding` call in its place. That call
runs the whole chain in a compiled kernel, on one cache-sized tile after another. Where
the kernel cannot promise TensorFlow's bits, the same ops run in TensorFlow after all.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from tff_secagg.crypto.compiled import kernels_for
from tff_secagg.executor import building, protos
from tff_secagg.executor.local_graph import LocalGraph, Port
from tff_secagg.executor.tensors import Value, as_array, to_tensor
from tff_secagg.executor.tuned.encoding_ops import EncodingOp
from tff_secagg.plan.nodes import Call, Slot, TensorSpec

# A smaller tensor, or a shorter chain, does not repay the extra call.
FEWEST_VALUES = 1 << 16
_FEWEST_OPS = 3


@dataclass(frozen=True)
class FusedEncoding:
    """Inputs: a tensor of floats, then each op's scalars. The output is int64."""

    ops: tuple[EncodingOp, ...]

    def __call__(self, values: Sequence[Value]) -> Value:
        """Return the integers, as a NumPy array if the kernel made them."""
        tensor, *scalars = values
        source = as_array(tensor)
        result = np.empty(source.size, np.int64)
        if kernels_for(result):
            from tff_secagg.executor.tuned import encoding_kernel  # Loads numba.

            numbers = list(map(as_array, scalars))
            if encoding_kernel.run(self.ops, numbers, source.reshape(-1), result):
                return result.reshape(source.shape)
        tensor, remaining = to_tensor(tensor), map(to_tensor, scalars)
        for op in self.ops:
            tensor = op.in_tensorflow(
                [tensor, *itertools.islice(remaining, op.scalars)]
            )
        return tensor


@building.alone()
def with_fused_encoding(
    calls: Sequence[Call], only_summed: Collection[Slot]
) -> list[Call]:
    """Return the same work, ending in a `FusedEncoding` for each slot that allows one.

    Args:
        calls: A client's work in one stage.
        only_summed: The slots that nothing but a secure sum reads. No other reader
            could take the NumPy array that the kernel returns.
    """
    new_ids = itertools.count(-1, -1)  # A plan's own slots count upwards.
    shortened, encodings = [], []
    for call in calls:
        for at, slot in call.outputs.items():
            is_candidate = slot in only_summed and _is_large(slot)
            if is_candidate and (parts := _split(call, at, new_ids)):
                call, encoding = parts
                encodings.append(encoding)
        shortened.append(call)
    return shortened + encodings


def _is_large(slot: Slot) -> bool:
    shape = slot.tensor.known_shape
    return shape is not None and math.prod(shape) >= FEWEST_VALUES


def _split(call: Call, at: int, new_ids: Iterator[int]) -> tuple[Call, Call] | None:
    """Split off the encoding of output ``at``. Return the rest of the call, and it."""
    graph = call.operation
    if not isinstance(graph, LocalGraph):
        return None
    ops, source, scalars = _last_ops(graph, graph.outputs[at].tensor)
    if len(ops) < _FEWEST_OPS:
        return None
    if ops[0].takes == protos.INT64 or ops[-1].gives != protos.INT64:
        return None  # The chain does not turn floats into integers.

    ports = [Port(source, ops[0].takes), *scalars]
    specs = [TensorSpec(np.dtype(tf.as_dtype(p.dtype).name), None) for p in ports]
    slots = [Slot(next(new_ids), call.place, spec) for spec in specs]
    encoding = Call(
        FusedEncoding(tuple(ops)),
        call.place,
        inputs=dict(enumerate(slots)),
        outputs={0: call.outputs[at]},
        needs={},
    )
    outputs = {key: slot for key, slot in call.outputs.items() if key != at}
    outputs.update(enumerate(slots, start=len(graph.outputs)))
    with_ports = replace(graph, outputs=(*graph.outputs, *ports))
    return replace(call, operation=with_ports, outputs=outputs), encoding


def _last_ops(
    graph: LocalGraph, tensor: str
) -> tuple[list[EncodingOp], str, list[Port]]:
    """Return the fusible ops that end in ``tensor``, their input, and their scalars."""
    nodes, shapes = graph.nodes(), _shapes(graph)
    ops, scalars = list[EncodingOp](), list[Port]()
    while True:
        node = nodes[protos.node_of(tensor)]
        if any(source.startswith("^") for source in node.input):
            break  # The op that this node waits for, such as an assertion, must run.
        if node.op != "Identity":
            op = EncodingOp.of_node(node)
            operands = [_with_index(source) for source in node.input[1:]]
            if op is None or any(shapes[name].rank != 0 for name in operands):
                break
            ops.insert(0, op)
            scalars = [Port(name, op.takes) for name in operands] + scalars
        tensor = node.input[0]
    return ops, _with_index(tensor), scalars


def _shapes(graph: LocalGraph) -> dict[str, tf.TensorShape]:
    """Return the shape that TensorFlow infers for each tensor, by name."""
    with tf.Graph().as_default() as imported:
        tf.graph_util.import_graph_def(protos.copy_of(graph.graph_def), name="")
    return {t.name: t.shape for op in imported.get_operations() for t in op.outputs}


def _with_index(reference: str) -> str:
    """Spell a node's first output in full: ``a`` as ``a:0``."""
    return reference if ":" in reference else f"{reference}:0"
