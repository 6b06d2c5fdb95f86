"""Reads a query's graph for reasons to doubt the cost that it reports."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf
import tensorflow_privacy as tfp
from tensorflow.python.framework.ops import SymbolicTensor

from tff_secagg.bridge.noise_additions import noise_additions
from tff_secagg.errors import InputError


def check(query: tfp.SumAggregationDPQuery, total: object, state: object) -> None:
    """Raise `InputError` unless the noise is sound, and costs the same in any round."""

    def trace() -> None:
        own_total, old = tf.nest.map_structure(tf.identity, (total, state))
        result, new, event = query.get_noised_result(own_total, old)
        _check_samplers(_ancestors(tf.nest.flatten(result)))
        pairs = zip(tf.nest.flatten(old), tf.nest.flatten(new), strict=True)
        moving = [before for before, after in pairs if before is not after]
        sources = {tensor.op for tensor in (*moving, *tf.nest.flatten(own_total))}
        if sources & _ancestors(tf.nest.flatten(event)) and not _is_stock(query):
            raise InputError(
                "This query's cost depends on its sum or on state that moves, so it "
                "can change from round to round. Compose each round's event with "
                "dp_accounting instead."
            )

    tf.function(trace, autograph=False).get_concrete_function()


def _ancestors(leaves: Iterable[object]) -> set[tf.Operation]:
    found = set()
    waiting = [leaf.op for leaf in leaves if isinstance(leaf, SymbolicTensor)]
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return found


def _check_samplers(behind_result: set[tf.Operation]) -> None:
    """Refuse draws that the runtime cannot swap, and noise that is never drawn."""
    graph = tf.compat.v1.get_default_graph().as_graph_def()
    called = {node.op for f in graph.library.function for node in f.node_def}
    every = called | {node.op for node in graph.node}
    draws = {op for op in every if "Random" in op or "Normal" in op or "nomial" in op}
    if weak := sorted(draws - {"RandomStandardNormal"}):
        raise InputError(
            f"This query draws its noise with {', '.join(weak)}, whose flaws no ε "
            "allows for. Draw it with tf.random.normal, which gets a cryptographic "
            "sampler."
        )
    if "RandomStandardNormal" not in called | {op.type for op in behind_result}:
        raise InputError(
            "This query's get_noised_result draws no noise for its result with "
            "tf.random.normal. A draw from NumPy would be the same in every round."
        )
    for body in graph.node, *(function.node_def for function in graph.library.function):
        if not all(noise_additions(body).values()):
            raise InputError(
                "This query does more to its noise than scale it and add it to the "
                "sum, so the result cannot be rounded, and its last bits could tell "
                "the true sum. Write total + tf.random.normal(shape, stddev=sigma)."
            )


def _is_stock(part: object) -> bool:
    """Tell whether ``tensorflow_privacy`` wrote a query, and all the queries in it.

    In those, the norm and the noise only ever move together, so the cost is constant.
    """
    if not isinstance(part, tfp.DPQuery):
        return True
    own = type(part).get_noised_result.__module__.startswith("tensorflow_privacy.")
    return own and all(map(_is_stock, tf.nest.flatten(list(vars(part).values()))))
