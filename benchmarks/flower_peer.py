"""Times Flower's SecAgg+ in one process. ``benchmarks.pairwise`` runs it.

Flower's own ``SecAggPlusWorkflow`` and ``secaggplus_mod`` talk through an in-memory
``Grid``: no server, no Ray, no sockets. Left out of the times are making inputs,
copying messages, and Flower's weighting and quantising, which ``secure_sum`` does not
do either.
"""

from __future__ import annotations

import os

# Before Flower is imported, so that it contacts nobody.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"

import copy
import importlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn
from unittest import mock

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import (
    RECORD_KEY_CONFIGS,
    Key,
    Stage,
)
from flwr.common.serde import message_to_proto
from flwr.compat.common import recorddict_compat as compat
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.compat.legacy_context import LegacyContext
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD
from flwr.server.workflow.constant import Key as WorkflowKey
from flwr.serverapp.grid import Grid
from flwr.supercore.task_identity import TaskIdentity
from numpy.typing import NDArray

from benchmarks.pairwise_case import Case, serve

Array = NDArray[Any]
Update = Callable[[int], tuple[list[Array], int]]  # client index -> arrays, weight

RUN_ID = 1
SERVER_ID = 1
FIRST_NODE_ID = 100
MAX_WEIGHT = 1000  # Flower's default; clients use it, which gives the best precision.

QUANTISERS = {
    "flwr.client.mod.secure_aggregation.secaggplus_mod": (
        "quantize",
        "parameters_multiply",
    ),
    "flwr.server.workflow.secure_aggregation.secaggplus_workflow": ("dequantize",),
}


class Clock:
    """Accumulates CPU seconds under labels."""

    def __init__(self) -> None:
        self.cpu: dict[str, float] = defaultdict(float)

    @contextmanager
    def measure(self, label: str) -> Iterator[None]:
        """Add the time spent in the block to ``label``."""
        cpu = time.process_time()
        try:
            yield
        finally:
            self.cpu[label] += time.process_time() - cpu


@contextmanager
def time_quantisers(clock: Clock) -> Iterator[None]:
    """Put timers around Flower's quantising, without changing what it does."""
    with ExitStack() as stack:
        for module_name, names in QUANTISERS.items():
            module = importlib.import_module(module_name)
            for name in names:
                timed = clock.measure("quantise")(getattr(module, name))
                stack.enter_context(mock.patch.object(module, name, timed))
        yield


@dataclass
class Round:
    """What one round produced. ``result`` is None if Flower halted."""

    result: list[Array] | None = None
    clock: Clock = field(default_factory=Clock)
    upload: dict[int, int] = field(default_factory=lambda: defaultdict(int))


class MemoryGrid(Grid):
    """Delivers each message by calling ``secaggplus_mod`` directly."""

    def __init__(
        self,
        clients: int,
        update: Update,
        dropped: Collection[int],
        outcome: Round,
    ) -> None:
        self._update = update
        self._dropped = dropped
        self._outcome = outcome
        self._contexts = {
            node: Context(RUN_ID, node, {}, RecordDict(), {})
            for node in range(FIRST_NODE_ID, FIRST_NODE_ID + clients)
        }

    def get_node_ids(self) -> list[int]:
        """Return every client's node ID."""
        return list(self._contexts)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Run each addressed client in turn; dropped ones do not answer."""
        with self._outcome.clock.measure("grid"):
            replies = [self._deliver(message) for message in messages]
        return [reply for reply in replies if reply is not None]

    def _deliver(self, message: Message) -> Message | None:
        node = message.metadata.dst_node_id
        index = node - FIRST_NODE_ID
        stage = message.content.config_records[RECORD_KEY_CONFIGS][Key.STAGE]
        if stage == Stage.COLLECT_MASKED_VECTORS and index in self._dropped:
            return None
        message = copy.deepcopy(message)  # The mod edits content that is shared.
        trained = RecordDict()
        if stage == Stage.COLLECT_MASKED_VECTORS:
            arrays, weight = self._update(index)
            fit = FitRes(
                Status(Code.OK, ""), ndarrays_to_parameters(arrays), weight, {}
            )
            trained = compat.fitres_to_recorddict(fit, keep_input=False)
        with self._outcome.clock.measure("client"):
            reply = secaggplus_mod(
                message,
                self._contexts[node],
                lambda msg, _: Message(trained, reply_to=msg),
            )
        self._outcome.upload[index] += message_to_proto(reply).ByteSize()
        return reply

    def _unused(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("SecAggPlusWorkflow does not call this.")

    set_run = create_message = push_messages = pull_messages = _unused

    @property
    def run(self) -> NoReturn:
        """Not used by the workflow."""
        self._unused()


def run_round(
    workflow: SecAggPlusWorkflow,
    clients: int,
    update: Update,
    dropped: Collection[int] = (),
) -> Round:
    """Run one round of ``workflow`` with FedAvg over all clients."""
    TaskIdentity.run_id, TaskIdentity.node_id = RUN_ID, SERVER_ID
    TaskIdentity.task_id = 1
    outcome = Round()
    grid = MemoryGrid(clients, update, dropped, outcome)
    context = LegacyContext(
        Context(RUN_ID, SERVER_ID, {}, RecordDict(), {}),
        strategy=FedAvg(
            min_fit_clients=clients,
            min_available_clients=clients,
            fit_metrics_aggregation_fn=lambda _: {},
        ),
    )
    for node in grid.get_node_ids():
        context.client_manager.register(GridClientProxy(node, grid, RUN_ID))
    state = context.state
    state[MAIN_CONFIGS_RECORD] = ConfigRecord({WorkflowKey.CURRENT_ROUND: 1})
    # No model is broadcast: only aggregation is timed.
    initial = compat.parameters_to_arrayrecord(ndarrays_to_parameters([]), True)
    state[MAIN_PARAMS_RECORD] = initial
    with time_quantisers(outcome.clock), outcome.clock.measure("all"):
        workflow(grid, context)
    final = state.array_records[MAIN_PARAMS_RECORD]
    if final is not initial:
        outcome.result = final.to_numpy_ndarrays()
    return outcome


def measure(case: Case) -> dict[str, float]:
    """Run one round, check its result and return its cost."""
    # Flower counts a client among its own neighbours.
    workflow = SecAggPlusWorkflow(
        case.neighbours + 1, case.threshold, max_weight=float(MAX_WEIGHT)
    )
    outcome = run_round(
        workflow,
        case.clients,
        lambda index: ([case.vector(index)], MAX_WEIGHT),
        case.dropped,
    )
    if outcome.result is None:
        raise SystemExit("Flower halted the round.")
    case.check_mean(outcome.result[0])
    cpu = outcome.clock.cpu
    return {
        "cpu": cpu["client"] + cpu["all"] - cpu["grid"] - cpu["quantise"],
        "upload": max(outcome.upload.values()),
    }


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.WARNING)
    serve(measure)
