"""The oracle: runs a graph alone in a new session. Slow, but right for any graph."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tff_secagg.executor import arithmetic, building, datasets, draws, protos
from tff_secagg.executor.local_graph import LocalGraph


def run_plain(
    graph: LocalGraph,
    inputs: Mapping[int, tf.Tensor],
    outputs: Sequence[int],
    draw: int,
) -> list[tf.Tensor]:
    """Feed ``inputs`` and return ``outputs``, both by position."""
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
        fetches = [
            variants.get(port.tensor, imported.get_tensor_by_name(port.tensor))
            for port in ports
        ]
        fetches = [
            datasets.to_graph(t) if t.dtype == tf.variant else t for t in fetches
        ]
    config = arithmetic.configuration()
    with tf.compat.v1.Session(graph=imported, config=config) as session:
        for initializer in graph.initializers:
            session.run(initializer, feeds)
        results = session.run(fetches, feeds)
    return [
        datasets.parse(result)
        if port.dtype == protos.VARIANT
        else tf.constant(result, tf.as_dtype(port.dtype))
        for result, port in zip(results, ports, strict=True)
    ]
