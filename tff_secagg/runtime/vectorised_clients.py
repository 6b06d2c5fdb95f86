"""Many small clients take their turns at once: each step for all, then the next.

For a small value, starting a client's graphs costs far more than running them. So a
group's values are stacked, with a row for each client, and one vectorised graph serves
them all. Each client still has its own secrets, messages and byte counts.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tff_secagg.executor.tensors import Array, as_array, as_tensor
from tff_secagg.executor.tuned.stacked import StackedGraphs
from tff_secagg.network import ClientGroup
from tff_secagg.plan.operations import ClientArgument
from tff_secagg.runtime.turn import SharedStageData

# A smaller cohort would take many rounds to repay the seconds that stacking takes.
FEWEST_CLIENTS = 500
_VALUES_AT_ONCE = 1 << 17  # Few enough to stay in the processor's cache.
_MOST_AT_ONCE = 1024


def group_size(values: int) -> int:
    """Return how many clients, with so many values each, to handle at once."""
    return max(1, min(_VALUES_AT_ONCE // max(values, 1), _MOST_AT_ONCE))


def take_turns(
    graphs: StackedGraphs,
    stage_data: SharedStageData,
    clients: Sequence[int],
    group: ClientGroup,
) -> bool:
    """Run a group of clients that are all present.

    Returns:
        False if a graph failed. Nothing was sent then, and the clients must take their
        turns one by one, so that the error names one.
    """
    stage, inputs = stage_data.stage, stage_data.inputs
    if not clients:
        return True
    shared = [inputs.server[slot.id] for slot in graphs.shared]
    try:
        stacks = graphs(_loaded(graphs, stage_data, clients), shared)
    except tf.errors.OpError:
        return False
    if stage.broadcast:
        group.broadcast_many(clients, stage_data.encoded)
    group.upload_many(clients, [as_array(stack) for stack in stacks])
    return True


def _loaded(
    graphs: StackedGraphs, stage_data: SharedStageData, clients: Sequence[int]
) -> list[tf.Tensor]:
    """Return each slot of ``graphs.own`` with a row for each client."""
    stacks: list[tf.Tensor] = []
    for call in stage_data.stage.client_calls:
        if isinstance(call.operation, ClientArgument):
            index, specs = call.operation.index, [slot.tensor for slot in call.writes]
            values = stage_data.inputs.arguments[index]
            arrays: list[Array] = [
                np.empty((len(clients), *spec.smallest_shape), spec.dtype)
                for spec in specs
            ]
            for row, client in enumerate(clients):
                with stage_data.reading(client, index):
                    leaves = values.arrays(client)
                    for array, at in zip(arrays, call.outputs, strict=True):
                        array[row] = leaves[at]
            stacks += map(as_tensor, arrays, specs)
    return stacks
