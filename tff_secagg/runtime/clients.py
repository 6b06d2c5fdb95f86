"""Runs clients through a stage: each takes its turn, and is forgotten."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import tensorflow as tf

from tff_secagg.executor import building, tensors
from tff_secagg.executor.attack_points import with_attack_points
from tff_secagg.executor.program import Program
from tff_secagg.executor.runner import Runner
from tff_secagg.executor.tuned.fused_encoding import with_fused_encoding
from tff_secagg.executor.tuned.stacked import NotStackable, StackedGraphs
from tff_secagg.network import Batch, Partial, Report
from tff_secagg.plan.nodes import Call
from tff_secagg.plan.stages import Stage
from tff_secagg.runtime import plain, vectorised_clients
from tff_secagg.runtime.turn import Shape, SharedStageData, StageInputs, Turn, Vanished

Kept: TypeAlias = dict[int, list[tf.Tensor]]  # By client, in the order of `Stage.kept`.
_Sent: TypeAlias = tuple[Runner, list[tf.Tensor]]  # Who sent what in the clear.

# How far a thread may run ahead of the slowest, which bounds the uploads in memory.
_LOOKAHEAD = 4


@dataclass
class Outcome:
    """All that the server keeps of a group of clients.

    Attributes:
        plain: The partial result of each plain aggregation.
        partials: The servers' partial sums.
        plain_sizes: The values and bytes of each tensor that a client sent in the
            clear.
        nested_reports: Those of the computations that lazy sequences called.
    """

    plain: list[plain.State]
    partials: list[Partial] = field(default_factory=list)
    plain_sizes: list[tuple[int, int]] = field(default_factory=list)
    nested_reports: list[Report] = field(default_factory=list)


class ClientStage:
    """The clients' side of a stage, compiled once for any cohort."""

    def __init__(self, stage: Stage, optimize: bool) -> None:
        self.stage = stage
        self.aggregators = [plain.aggregator(node, optimize) for node in stage.plain]
        self.seconds_per_client: float | None = None  # Of CPU, when it last ran.
        plain_slots = (slot for _, slot in stage.sent_plain)
        self._wanted, self._optimize = (
            [*stage.summed, *plain_slots, *stage.kept],
            optimize,
        )
        self._attackers_program: Program | None = None
        self.program = Program(self._tuned_calls(), self._wanted, optimize)

    def _tuned_calls(self) -> Sequence[Call]:
        stage, calls = self.stage, self.stage.client_calls
        if not self._optimize:
            return calls
        read = {slot for call in calls for slot in call.reads}
        read.update(stage.kept, (slot for _, slot in stage.sent_plain))
        return with_fused_encoding(calls, set(stage.summed) - read)

    def attackers_program(self) -> Program:
        if self._attackers_program is None:
            with building.alone():
                calls = with_attack_points(self.stage.client_calls)
                self._attackers_program = Program(calls, self._wanted, self._optimize)
        return self._attackers_program

    def stacked(self) -> StackedGraphs | None:
        """Return the work of many clients at once, if this stage allows that."""
        stage = self.stage
        if self._optimize and not (stage.plain or stage.kept or stage.restored):
            with building.alone():
                return self._stacked
        return None

    @cached_property
    def _stacked(self) -> StackedGraphs | None:
        try:
            return StackedGraphs(self.stage.client_calls, self.stage.summed)
        except NotStackable:
            return None

    def probe(self, inputs: StageInputs, client: int, restored: Kept) -> list[Shape]:
        """Run a client once, sending nothing, to see the shapes that it will upload."""
        stage_data = SharedStageData(self.stage, inputs)
        turn = Turn.begin(stage_data, client, None, restored.get(client, ()))
        turn.work(self.program)
        return [tuple(tensor.shape) for tensor in turn.read(self.stage.summed)]

    def run(
        self,
        inputs: StageInputs,
        clients: Sequence[int],
        batches: Sequence[Batch],
        restored: Kept,
    ) -> tuple[Outcome, Kept]:
        """Run ``clients`` on one thread per batch, dealt out as by ``deal``."""
        run = _Run(self, inputs, restored)
        if len(batches) == 1:
            run.work(clients, batches[0], 0, 1)
        else:
            with ThreadPoolExecutor(len(batches), "tff_secagg") as pool:
                try:
                    for lane in [
                        pool.submit(run.work, clients, batch, at, len(batches))
                        for at, batch in enumerate(batches)
                    ]:
                        lane.result()
                finally:
                    run.stop()
        run.outcome.partials = [batch.finish() for batch in batches]
        for _, reports in sorted(run.stage_data.nested_reports.items()):
            run.outcome.nested_reports += reports
        return run.outcome, run.kept


def deal(clients: Sequence[int], threads: int) -> list[Sequence[int]]:
    """Split clients among threads in turn, so that they finish roughly in order."""
    count = max(1, min(threads, len(clients)))
    return [clients[at::count] for at in range(count)]


class _Run:
    """One pass over some clients, by one or more threads.

    Plain aggregations take the clients in order, as TFF's do, so what a thread sends
    early waits until those before it have been folded in.
    """

    def __init__(
        self, compiled: ClientStage, inputs: StageInputs, restored: Kept
    ) -> None:
        self._compiled, self._restored = compiled, restored
        self._stage = compiled.stage
        self.stage_data = SharedStageData(compiled.stage, inputs)
        self.outcome = Outcome([None] * len(compiled.aggregators))
        self.kept: Kept = {}
        self._progress = threading.Condition()
        self._next = 0
        self._waiting: dict[int, _Sent | None] = {}
        self._stopped = False

    def stop(self) -> None:
        with self._progress:
            self._stopped = True
            self._progress.notify_all()

    def work(self, clients: Sequence[int], batch: Batch, first: int, step: int) -> None:
        """Run every ``step``-th client from the ``first`` on."""
        try:
            graphs = (
                self._compiled.stacked() if self.stage_data.inputs.vectorised else None
            )
            own, size = (
                range(first, len(clients), step),
                vectorised_clients.group_size(graphs) if graphs else 1,
            )
            for start in range(0, len(own), size):
                if self._stopped:
                    return
                indices = own[start : start + size]
                group = [clients[index] for index in indices]
                if graphs and vectorised_clients.take_turns(
                    graphs, self.stage_data, group, batch
                ):
                    continue
                for index in indices:
                    sent = self._take_turn(clients[index], batch)
                    if self._stage.plain:
                        self._fold(index, sent, _LOOKAHEAD * step)
        except BaseException:
            self.stop()
            raise

    def _take_turn(self, client: int, batch: Batch) -> _Sent | None:
        """Return what the client sent in the clear, or None if it does not count."""
        if not batch.present(client):
            return None
        turn = Turn.begin(
            self.stage_data, client, batch, self._restored.get(client, ())
        )
        compiled, attacks = self._compiled, client in self.stage_data.inputs.attackers
        try:
            turn.download()
            turn.work(compiled.attackers_program() if attacks else compiled.program)
            sent = turn.upload()
        except Vanished:
            return None
        if sent is None:
            return None
        if sent and not self.outcome.plain_sizes:
            self.outcome.plain_sizes = tensors.sizes(sent)
        if self._stage.kept:
            self.kept[client] = turn.read(self._stage.kept)
        turn.values.clear()
        return turn, sent

    def _fold(self, index: int, sent: _Sent | None, ahead: int) -> None:
        with self._progress:
            self._waiting[index] = sent
            while self._next in self._waiting:
                if (due := self._waiting.pop(self._next)) is not None:
                    self._add(*due)
                self._next += 1
            self._progress.notify_all()
            self._progress.wait_for(lambda: self._stopped or index < self._next + ahead)

    def _add(self, client: Runner, sent: list[tf.Tensor]) -> None:
        states, start = self.outcome.plain, 0
        server = self.stage_data.inputs.server
        for at, aggregator in enumerate(self._compiled.aggregators):
            end = start + len(self._stage.plain[at].sent)
            states[at] = aggregator.add(states[at], sent[start:end], server, client)
            start = end
