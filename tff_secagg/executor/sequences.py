"""TFF's operators on sequences, as steps of a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from tff_secagg.executor import datasets
from tff_secagg.executor.runner import Runner, number_for
from tff_secagg.plan import operations

Action: TypeAlias = Callable[[list[tf.Tensor], Runner], Sequence[tf.Tensor]]


def sequence_map(operation: operations.SequenceMap, function: Action) -> Action:
    def run(values: list[tf.Tensor], runner: Runner) -> list[tf.Tensor]:
        sequence, *captures = values
        elements = datasets.elements(sequence, operation.source)
        rows = [function([*element, *captures], runner) for element in elements]
        return [datasets.from_elements(rows, operation.result)]

    return run


def sequence_reduce(operation: operations.SequenceReduce, function: Action) -> Action:
    split = 1 + len(operation.routine.results)

    def run(values: list[tf.Tensor], runner: Runner) -> list[tf.Tensor]:
        state, captures = values[1:split], values[split:]
        for element in datasets.elements(values[0], operation.source):
            state = list(function([*state, *element, *captures], runner))
        return state

    return run


def sequence_sum(operation: operations.SequenceSum) -> Action:
    leaves = operation.source.leaves

    def run(values: list[tf.Tensor], runner: Runner) -> list[tf.Tensor]:
        totals = None
        for element in datasets.elements(values[0], operation.source):
            # Unlike `+`, AddN refuses shapes that differ, rather than broadcast them.
            totals = [
                tf.raw_ops.AddN(inputs=list(pair))
                for pair in zip(element, *filter(None, [totals]), strict=True)
            ]
        return totals or [tf.zeros(leaf.smallest_shape, leaf.dtype) for leaf in leaves]

    return run


def select(operation: operations.Slices, function: Action) -> Action:
    split = len(operation.routine.parameters)

    def run(values: list[tf.Tensor], client: Runner) -> list[tf.Tensor]:
        max_key = int(values.pop()) if operation.secure else None
        table, captures = values[1:split], values[split:]

        def make_slice(key: int) -> list[tf.Tensor]:
            # A seeded draw follows the key, whichever client asks for it first.
            call = number_for(client.call, key)
            server = Runner(call, None, client.stage)
            return list(function([*table, tf.constant(key), *captures], server))

        rows = client.select(operation, values[0], max_key, make_slice)
        return [datasets.from_elements(rows, operation.result)]

    return run
