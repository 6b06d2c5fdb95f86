"""TFF's operators on sequences, and its selects, as steps of a program.

Each function here takes an operation of the plan, and returns the `Action` that runs
it. An action gets the call's inputs as one flat list, in the order that the operation's
docstring gives. The loop over the elements is in Python, so that the function applied
to each can be any TFF computation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from tff_secagg.executor import datasets
from tff_secagg.executor.runner import Runner, number_for
from tff_secagg.plan import operations

# A step of a program: from its inputs, and the party that runs it, to its outputs.
Action: TypeAlias = Callable[[list[tf.Tensor], Runner], Sequence[tf.Tensor]]


def sequence_map(operation: operations.SequenceMap, function: Action) -> Action:
    def run(values: list[tf.Tensor], runner: Runner) -> list[tf.Tensor]:
        sequence, *captures = values
        elements = datasets.elements(sequence, operation.source)
        rows = [function([*element, *captures], runner) for element in elements]
        return [datasets.from_elements(rows, operation.result)]

    return run


def sequence_reduce(operation: operations.SequenceReduce, function: Action) -> Action:
    first_capture = 1 + len(operation.routine.results)

    def run(values: list[tf.Tensor], runner: Runner) -> list[tf.Tensor]:
        state, captures = values[1:first_capture], values[first_capture:]
        for element in datasets.elements(values[0], operation.source):
            state = list(function([*state, *element, *captures], runner))
        return state

    return run


def sequence_sum(operation: operations.SequenceSum) -> Action:
    leaves = operation.source.leaves

    def run(values: list[tf.Tensor], runner: Runner) -> list[tf.Tensor]:
        elements = datasets.elements(values[0], operation.source)
        totals = next(elements, [])
        for element in elements:
            # Unlike `+`, AddN refuses shapes that differ, rather than broadcast them.
            pairs = zip(element, totals, strict=True)
            totals = [tf.raw_ops.AddN(inputs=list(pair)) for pair in pairs]
        return totals or [tf.zeros(leaf.smallest_shape, leaf.dtype) for leaf in leaves]

    return run


def select(operation: operations.Slices, function: Action) -> Action:
    """A client fetches a slice for each of its keys; ``function`` is ``select_fn``."""
    first_capture = len(operation.routine.parameters)

    def run(values: list[tf.Tensor], client: Runner) -> list[tf.Tensor]:
        max_key = int(values.pop()) if operation.secure else None
        table, captures = values[1:first_capture], values[first_capture:]

        def make_slice(key: int) -> list[tf.Tensor]:
            # A seeded draw follows the key, whichever client asks for it first.
            call = number_for(client.call, key)
            server = Runner(call, None, client.stage)
            return list(function([*table, tf.constant(key), *captures], server))

        rows = client.select(operation, values[0], max_key, make_slice)
        return [datasets.from_elements(rows, operation.result)]

    return run
