"""Runs a chain of graphs as a single call into TensorFlow.

A client's turn is often a dozen small graphs: train, clip, weight, encode. Each call
from Python has a fixed cost, and TensorFlow cannot optimise across calls. So each graph
becomes a function, and one outer function calls them all, passing results along.

The functions are registered with TensorFlow under names that are unique in the process,
and removed again when their `FusedGraphs` is freed.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.eager import context
from tensorflow.python.framework.constant_op import convert_to_eager_tensor

from tff_secagg.executor import building, draws, protos
from tff_secagg.executor.local_graph import LocalGraph
from tff_secagg.executor.tuned import direct, functions
from tff_secagg.plan.nodes import Call, Slot, TensorSpec

_numbers = itertools.count()
_PATIENCE_SECONDS = 60


class FusedGraphs:
    """The graphs of ``calls``, joined. Takes ``inputs`` and returns ``outputs``.

    With ``sliced``, its datasets are `SlicedBatches.packed`. With seeded ops, one
    object serves one thread at a time, as it has one set of counters.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        inputs: Sequence[Slot],
        outputs: Sequence[Slot],
        sliced: bool,
    ) -> None:
        self._name = f"tff_secagg_{next(_numbers)}"
        self._output_count = len(outputs)
        self._first, self._has_run = threading.Lock(), False
        library = _join(self._name, calls, inputs, outputs, sliced)
        for function in library:
            context.context().add_function_def(function)
        names = [function.signature.name for function in library]
        weakref.finalize(self, _unregister, names).atexit = False
        self._reads_token = any(graph_of(call).reads_token for call in calls)
        with tf.device(direct.CPU):  # For graphs that read no token, or draw nothing.
            self._defaults = tf.constant(""), tf.constant(0, tf.int64)

    def __call__(self, inputs: Sequence[tf.Tensor], draw: int) -> Sequence[tf.Tensor]:
        eager = context.context()
        token, number = self._defaults
        if self._reads_token:
            token = convert_to_eager_tensor(os.urandom(16).hex(), eager)
        if draw:  # TensorFlow would keep the tensor of a Python integer for ever.
            number = convert_to_eager_tensor(np.array(draw, np.int64), eager)
        arguments = [*inputs, token, number]
        if self._has_run:
            return direct.call(self._name, arguments, self._output_count)
        return self._first_call(arguments)

    def _first_call(self, arguments: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Let one thread go first, as TensorFlow compiles a function in its first call.

        Each thread that came meanwhile would compile it too: seconds, for a deep model.
        """
        if self._first.acquire(blocking=False):
            try:
                return direct.call(self._name, arguments, self._output_count)
            finally:
                self._has_run = True
                self._first.release()
        # Waiting only saves work. It has a limit, in case the first call waits for us.
        if not building.is_held() and self._first.acquire(timeout=_PATIENCE_SECONDS):
            self._first.release()
        return direct.call(self._name, arguments, self._output_count)


def graph_of(call: Call) -> LocalGraph:
    assert isinstance(call.operation, LocalGraph)
    return call.operation


def _unregister(names: list[str]) -> None:
    for name in names:
        context.remove_function(name)


def _join(
    name: str,
    calls: Sequence[Call],
    inputs: Sequence[Slot],
    outputs: Sequence[Slot],
    sliced: bool,
) -> list[FunctionDef]:
    """Return a function for each graph, and last the one that calls them in turn."""
    library: list[FunctionDef] = []
    nodes: list[NodeDef] = []
    # For each slot, the reference by which the outer function reads it.
    sources = {slot: f"slot_{slot.id}" for slot in inputs}
    dtypes: dict[Slot, int] = {}
    for number, call in enumerate(calls):
        graph, node, own_name = graph_of(call), f"call_{number}", f"{name}_{number}"
        if draws.is_seeded(graph):
            graph = draws.counted(graph, own_name)
        own = functions.to_functions(
            graph, list(call.inputs), list(call.outputs), own_name, sliced
        )
        # TFF promises each graph a session token of its own.
        suffix = protos.constant(f"{node}/suffix", f"-{number}", tf.string)
        parts = [functions.TOKEN, f"{suffix.name}:output:0"]
        token = protos.make_node(
            f"{node}/token", "Add", parts, T={"type": protos.STRING}
        )
        arguments = [sources[slot] for slot in call.reads]
        arguments += [f"{token.name}:z:0", functions.DRAW]
        library += own
        nodes += [suffix, token, protos.call_node(node, own[0], arguments)]
        sources.update({s: f"{node}:output:{at}" for at, s in enumerate(call.writes)})
        dtypes.update({s: graph.inputs[at].dtype for at, s in call.inputs.items()})
        dtypes.update({s: graph.outputs[at].dtype for at, s in call.outputs.items()})
    parameters = {sources[slot]: dtypes[slot] for slot in inputs}
    parameters.update({functions.TOKEN: protos.STRING, functions.DRAW: protos.INT64})
    results = [(sources[slot], dtypes[slot]) for slot in outputs]
    joined = protos.make_function(name, parameters, nodes, results)
    # Declare the inputs' shapes, so that TensorFlow's optimiser can use them.
    for at, slot in enumerate(inputs):
        if isinstance(slot.spec, TensorSpec):
            declared = joined.arg_attr[at].attr["_output_shapes"].list.shape
            declared.append(tf.TensorShape(slot.spec.shape).as_proto())
    return [*library, joined]
