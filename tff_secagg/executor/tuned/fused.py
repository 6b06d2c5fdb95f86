"""Runs a chain of graphs as a single call into TensorFlow.

A client's turn is often a dozen small graphs: train, clip, weight, encode. Each call
from Python has a fixed cost, and TensorFlow cannot optimise across calls. So each graph
becomes a function, and one outer function calls them all, passing results along.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tff_secagg.executor import draws, protos
from tff_secagg.executor.local_graph import LocalGraph
from tff_secagg.executor.pipelines.maps import MapChain
from tff_secagg.executor.tensors import Value
from tff_secagg.executor.tuned import functions
from tff_secagg.executor.tuned.direct import PooledFunction
from tff_secagg.executor.tuned.inline import InlineFunction
from tff_secagg.plan.nodes import Call, SequenceSpec, Slot, TensorSpec

_numbers = itertools.count()


class Form(NamedTuple):
    """What a function is compiled for.

    Attributes:
        inline: It runs on the caller's thread, and returns arrays.
        sliced: It takes each dataset as the parts of its `SlicedBatches`.
        maps: Those of its one dataset.
    """

    inline: bool = False
    sliced: bool = False
    maps: MapChain | None = None


class FusedGraphs:
    """The graphs of ``calls``, joined. Takes ``inputs`` and returns ``outputs``.

    With seeded ops, one object serves one thread at a time, as it has one set of
    counters.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        inputs: Sequence[Slot],
        outputs: Sequence[Slot],
        form: Form,
    ) -> None:
        library = _join(f"tff_secagg_{next(_numbers)}", calls, inputs, outputs, form)
        kind = InlineFunction if form.inline else PooledFunction
        self._function = kind(library)
        self._reads_token = any(graph_of(call).reads_token for call in calls)

    def __call__(self, inputs: Sequence[Value], draw: int) -> Sequence[Value]:
        token = os.urandom(16).hex().encode() if self._reads_token else b""
        return self._function([*inputs, token, np.int64(draw)])


def graph_of(call: Call) -> LocalGraph:
    assert isinstance(call.operation, LocalGraph)
    return call.operation


def _join(
    name: str,
    calls: Sequence[Call],
    inputs: Sequence[Slot],
    outputs: Sequence[Slot],
    form: Form,
) -> list[FunctionDef]:
    """Return a function for each graph, and last the one that calls them in turn."""
    library: list[FunctionDef] = []
    nodes: list[NodeDef] = []
    # For each slot, the reference by which the outer function reads it.
    sources = {slot: f"slot_{slot.id}" for slot in inputs}
    sliced = {s for s in inputs if form.sliced and isinstance(s.spec, SequenceSpec)}
    sources.update({slot: f"packed_{slot.id}:optional:0" for slot in sliced})
    dtypes: dict[Slot, int] = {}
    for number, call in enumerate(calls):
        graph, node, own_name = graph_of(call), f"call_{number}", f"{name}_{number}"
        if draws.is_seeded(graph):
            graph = draws.counted(graph, own_name)
        own = functions.to_functions(
            graph,
            list(call.inputs),
            list(call.outputs),
            own_name,
            form.sliced,
            form.maps,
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
    parameters, shapes = dict[str, int](), {}
    for slot in inputs:
        if isinstance(slot.spec, TensorSpec):
            shapes[len(parameters)] = tf.TensorShape(slot.spec.shape).as_proto()
        if slot not in sliced:
            parameters[sources[slot]] = dtypes[slot]
            continue
        types = [protos.INT64, protos.INT64, *_part_types(slot, form)]
        parts = [f"slot_{slot.id}_{at}" for at in range(len(types))]
        parameters.update(zip(parts, types, strict=True))
        packed = protos.type_list(types)
        nodes.append(
            protos.make_node(
                f"packed_{slot.id}", "OptionalFromValue", parts, Toutput_types=packed
            )
        )
    parameters.update({functions.TOKEN: protos.STRING, functions.DRAW: protos.INT64})
    results = [(sources[slot], dtypes[slot]) for slot in outputs]
    # TensorFlow inlines a call that has state only if something waits for it.
    effects = [f"call_{number}" for number in range(len(calls))]
    joined = protos.make_function(name, parameters, nodes, results, effects)
    # Declare the inputs' shapes, so that TensorFlow's optimiser can use them.
    for at, shape in shapes.items():
        joined.arg_attr[at].attr["_output_shapes"].list.shape.append(shape)
    return [*library, joined]


def _part_types(slot: Slot, form: Form) -> list[int]:
    """Return the dtypes of a sliced dataset's whole tensors, and of its constants."""
    if form.maps:
        return [arg.type for arg in form.maps.library("any")[0].signature.input_arg]
    assert isinstance(slot.spec, SequenceSpec)
    leaves = [slot.spec.leaves[at] for at in slot.spec.known_order]
    return [tf.as_dtype(leaf.dtype).as_datatype_enum for leaf in leaves]
