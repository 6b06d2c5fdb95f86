"""Decides how many threads run the clients of a stage.

TensorFlow and the protocols release Python's global interpreter lock while they
compute, so clients with much to compute run faster on several threads. A light client
is mostly Python, and threads then only fight for that lock.

The choice is made from the stage's plan and the sizes in this call, never from earlier
calls or from a clock, so the same call always runs the same way. It never changes a
result. Work of unknown length counts as heavy, since one thread for heavy clients loses
far more than several threads for light ones.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

from tff_secagg.errors import InputError
from tff_secagg.executor import building
from tff_secagg.executor.local_graph import LocalGraph
from tff_secagg.plan import operations
from tff_secagg.plan.nodes import Call, SequenceSpec, Slot
from tff_secagg.plan.stages import Stage
from tff_secagg.protocols import Plaintext
from tff_secagg.runtime.settings import Settings
from tff_secagg.runtime.turn import StageInputs

# A client that takes in and gives out this many values needs about 2 ms of CPU.
_HEAVY_VALUES = 1 << 17
# Ops whose work does not follow from the size of a graph's inputs and outputs.
_LOOP_OPS = {"While", "StatelessWhile", "Enter", "ReduceDataset", "MakeIterator"}


def thread_count(
    settings: Settings, stage: Stage, inputs: StageInputs, clients: Sequence[int]
) -> int:
    """Return how many threads of this process should share ``clients``."""
    # The lock is held if a lazy sequence made this call. Other threads would wait for
    # it, while this one waits for them.
    if settings.in_order or building.is_held() or not clients:
        return 1
    protocol = settings.protocol
    proves = protocol.checks_uploads and not isinstance(protocol, Plaintext)
    if (proves and stage.secure) or _is_heavy(stage, inputs, clients[0]):
        return _cores()
    return 1


def _is_heavy(stage: Stage, inputs: StageInputs, client: int) -> bool:
    if any(map(_may_run_long, stage.client_calls)):
        return True
    plain = [slot for _, slot in stage.sent_plain]
    values: float = _declared([*stage.restored, *stage.summed, *plain, *stage.kept])
    for slot in stage.broadcast:
        values += inputs.server[slot.id].shape.num_elements()
    for call in stage.client_calls:
        if isinstance(call.operation, operations.ClientArgument):
            values += _loaded(call.operation.index, call.writes, inputs, client)
    return values >= _HEAVY_VALUES


@building.alone()
def _may_run_long(call: Call) -> bool:
    """Tell whether a call loops or handles a dataset, as all training does."""
    if any(isinstance(slot.spec, SequenceSpec) for slot in (*call.reads, *call.writes)):
        return True
    if isinstance(call.operation, LocalGraph):
        return not _LOOP_OPS.isdisjoint(call.operation.ops)
    return isinstance(call.operation, operations.Xla)  # We cannot look inside it.


def _loaded(
    argument: int, slots: Sequence[Slot], inputs: StageInputs, client: int
) -> float:
    """Count the values in a client's argument, looking at it if its type cannot say."""
    if all(slot.tensor.known_shape is not None for slot in slots):
        return _declared(slots)
    members = inputs.arguments[argument]
    if members.is_lazy:  # Looking would run the user's code a second time.
        return math.inf
    try:
        return sum(array.size for array in members.arrays(client))
    except InputError:  # The client's turn reports it, unless the client drops out.
        return 0


def _declared(slots: Sequence[Slot]) -> int:
    """Count the values in tensors by their types. An open size counts as 0."""
    tensors = (s.spec for s in slots if not isinstance(s.spec, SequenceSpec))
    return sum(math.prod(tensor.smallest_shape) for tensor in tensors)


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # It heeds the limits of a job or container.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
