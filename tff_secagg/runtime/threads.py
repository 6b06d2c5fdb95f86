"""Decides how many threads run the clients of a stage.

TensorFlow and the protocols release Python's global interpreter lock while they
compute, so clients with much to compute run faster on several threads. A light client
is mostly Python, and threads then only fight for that lock.

The choice is made from the stage's plan and the sizes in this call, never from earlier
calls or from a clock, so the same call always runs the same way. It never changes a
result. Work of unknown length counts as heavy, since one thread for heavy clients loses
far more than several threads for light ones.

Work is estimated in *values*: one for each number that a client takes in or gives out,
and more for the data that it trains on.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from tff_secagg.errors import InputError
from tff_secagg.executor import building
from tff_secagg.executor.local_graph import LocalGraph
from tff_secagg.executor.pipelines.batches import SlicedBatches, Unsliced
from tff_secagg.executor.tuned.eligibility import only_reduces
from tff_secagg.frontend.arguments import ClientValues
from tff_secagg.plan import operations
from tff_secagg.plan.nodes import Call, SequenceSpec, Slot, TensorSpec
from tff_secagg.plan.stages import Stage
from tff_secagg.protocols import Plaintext
from tff_secagg.runtime.settings import Settings
from tff_secagg.runtime.turn import StageInputs

# From here on threads pay. Such a client needs about half a millisecond of CPU.
_HEAVY_VALUES = 1 << 14
# What a training step, and each number in its batch, count as. With a tiny model,
# threads break even at four batches.
_VALUES_FOR_A_BATCH, _VALUES_FOR_A_FEATURE = 1 << 12, 1
# Ops whose work does not follow from the size of a graph's inputs and outputs.
_LOOP_OPS = {"While", "StatelessWhile", "Enter"}


_callers = threading.local()


def threads_of_caller(count: int) -> ThreadPoolExecutor:
    """Return a pool that has room for ``count`` tasks, and serves this thread alone.

    It outlives the call, since TensorFlow's kernels keep caches for each thread.
    """
    if getattr(_callers, "count", 0) < count:
        _callers.count, _callers.pool = count, ThreadPoolExecutor(count, "tff_secagg")
    pool: ThreadPoolExecutor = _callers.pool
    return pool


def fills_the_cores(clients: int) -> bool:
    """Tell whether a cohort is better served by one core each than by shared cores.

    Splitting an op can change its last bits, so this must not depend on the protocol,
    on hooks or on a cluster, as the number of threads does.
    """
    return 2 * clients >= _cores()


def thread_count(
    settings: Settings, stage: Stage, inputs: StageInputs, clients: Sequence[int]
) -> int:
    """Return how many threads of this process should share ``clients``."""
    # The lock is held if a lazy sequence made this call. Other threads would wait for
    # it, while this one waits for them.
    if settings.in_order or building.is_held() or not clients:
        return 1
    if codes := [one.code for one in inputs.arguments.values() if one.code]:
        return _cores() if all(code.concurrent for code in codes) else 1
    protocol = settings.protocol
    proves = protocol.checks_uploads and not isinstance(protocol, Plaintext)
    # The reference path starts a session for each graph, which is never light.
    if (proves and stage.secure) or not settings.optimize:
        return _cores()
    if any(map(_may_run_long, stage.client_calls)):
        return _cores()
    # Looking at every client's data would cost more than the choice can gain.
    if any(_is_heavy(stage, inputs, client) for client in {clients[0], clients[-1]}):
        return _cores()
    return 1


@building.alone()
def _may_run_long(call: Call) -> bool:
    """Tell whether the sizes of a call's inputs say too little about its work."""
    operation = call.operation
    if isinstance(operation, LocalGraph):
        return not (_LOOP_OPS.isdisjoint(operation.ops) and only_reduces(operation))
    return not isinstance(operation, operations.Literal | operations.ClientArgument)


def _is_heavy(stage: Stage, inputs: StageInputs, client: int) -> bool:
    plain = [slot for _, slot in stage.sent_plain]
    work = _declared([*stage.restored, *stage.summed, *plain, *stage.kept])
    work += sum(_actual(inputs.server[slot.id]) for slot in stage.broadcast)
    for call in stage.client_calls:
        load = call.operation
        if isinstance(load, operations.ClientArgument) and work < _HEAVY_VALUES:
            work += _loaded(inputs.arguments[load.index], call.writes, client)
    return work >= _HEAVY_VALUES


def _loaded(argument: ClientValues, slots: Sequence[Slot], client: int) -> float:
    """Estimate the work for an argument, looking at it if its type cannot say."""
    specs = [slot.spec for slot in slots]
    if all(isinstance(s, TensorSpec) and s.known_shape is not None for s in specs):
        return _declared(slots)
    if argument.is_lazy:  # Looking would run the user's code a second time.
        return math.inf
    try:
        return sum(map(_actual, argument.load(client, as_slices=True)))
    except InputError:  # The client's own turn reports it.
        return 0


def _declared(slots: Sequence[Slot]) -> float:
    """Estimate the work for values from their types. An open size counts as 0."""
    if any(isinstance(slot.spec, SequenceSpec) for slot in slots):
        return math.inf
    return sum(math.prod(slot.tensor.smallest_shape) for slot in slots)


def _actual(value: tf.Tensor | SlicedBatches | Unsliced) -> float:
    """Estimate the work for a tensor or a dataset that is at hand."""
    if isinstance(value, SlicedBatches):
        starts, ends = value.bounds.T
        rows = int((ends - starts).sum())
        features = rows * sum(math.prod(np.shape(one)[1:]) for one in value.whole)
        return len(starts) * _VALUES_FOR_A_BATCH + features * _VALUES_FOR_A_FEATURE
    if isinstance(value, Unsliced) or value.dtype == tf.variant:
        return math.inf  # Any other dataset may be of any length.
    return int(value.shape.num_elements())


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # It heeds the limits of a job or container.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
