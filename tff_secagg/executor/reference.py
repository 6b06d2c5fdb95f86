"""The reference path: runs one graph alone, in a new TensorFlow session.

Nothing is shared between runs and nothing is rewritten for speed, so this is slow, and
right for any graph. The tuned path is tested against it, and falls back on it for the
graphs that it cannot take.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tff_secagg.executor import arithmetic, building, datasets, draws, protos
from tff_secagg.executor.local_graph import LocalGraph, Port
from tff_secagg.executor.tensors import Array


def run_reference(
    graph: LocalGraph,
    inputs: Mapping[int, tf.Tensor],
    outputs: Sequence[int],
    draw: int,
) -> list[tf.Tensor]:
    """Run a graph's initialisers, and then compute some of its outputs.

    Args:
        graph: What to run.
        inputs: The values to feed, by position among the graph's inputs.
        outputs: The positions of the outputs to return.
        draw: The draw number, for a graph that `draws.counted` has changed.
    """
    feeds = {}
    serialized = {}  # A session can neither be fed a dataset nor return one.
    for at, value in inputs.items():
        port = graph.inputs[at]
        if port.dtype == protos.VARIANT:
            serialized[port.tensor] = datasets.serialize(value)
        else:
            feeds[port.tensor] = value.numpy()

    ports = [graph.outputs[at] for at in outputs]
    with building.alone(), tf.Graph().as_default() as imported:
        nodes = set(graph.nodes())
        if protos.node_of(graph.session_token) in nodes:
            feeds[f"{protos.node_of(graph.session_token)}:0"] = os.urandom(16).hex()
        if draws.DRAW_NUMBER in nodes:
            feeds[f"{draws.DRAW_NUMBER}:0"] = draw
        with tf.name_scope("tff_secagg_inputs"):
            fed = {name: tf.compat.v1.placeholder(tf.string) for name in serialized}
            variants = {name: datasets.parse(fed[name]) for name in serialized}
        feeds.update({fed[name].name: data for name, data in serialized.items()})
        tf.graph_util.import_graph_def(
            protos.copy_of(graph.graph_def), variants, name=""
        )
        fetches = []
        for port in ports:
            tensor = variants.get(port.tensor, imported.get_tensor_by_name(port.tensor))
            if tensor.dtype == tf.variant:
                tensor = datasets.to_graph(tensor)
            fetches.append(tensor)
    config = arithmetic.configuration()
    with tf.compat.v1.Session(graph=imported, config=config) as session:
        for initializer in graph.initializers:
            session.run(initializer, feeds)
        results = session.run(fetches, feeds)
    return list(map(_as_tensor, results, ports))


def _as_tensor(fetched: bytes | Array, port: Port) -> tf.Tensor:
    if port.dtype == protos.VARIANT:
        return datasets.parse(bytes(fetched))
    return tf.constant(fetched, tf.as_dtype(port.dtype))
