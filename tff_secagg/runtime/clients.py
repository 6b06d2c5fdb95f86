"""Runs clients through a stage: each takes its turn, and is forgotten.

Keeping every client's update until the end would make memory grow with the cohort. So
the clients are streamed. Each thread has a group of them, and the network's
`ClientGroup` for that group, which adds each secure upload to partial sums as it
arrives. Small clients do their work one after another, and then upload together. All
that remains of a client afterwards is what a later stage or the result needs.

Secure sums are of integers, so their order does not matter. Aggregations in the clear
may depend on it, and must take clients in the cohort's order, as TFF's do. A thread
that is ahead therefore leaves its plain values in a short queue until they are due.

`ClientStage` is what is compiled once for a stage, and `_Run` is one use of it.
"""

from __future__ import annotations

import concurrent.futures
import itertools
import math
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tff_secagg.bridge import process_wide
from tff_secagg.executor import building, tensors
from tff_secagg.executor.attack_points import with_attack_points
from tff_secagg.executor.program import Program
from tff_secagg.executor.runner import Runner
from tff_secagg.executor.tuned.fused_encoding import with_fused_encoding
from tff_secagg.executor.tuned.stacked import NotStackable, StackedGraphs
from tff_secagg.network import ClientGroup, GroupResult, Report
from tff_secagg.plan.nodes import Call, TensorSpec
from tff_secagg.plan.stages import Stage
from tff_secagg.runtime import plain, vectorised_clients
from tff_secagg.runtime.threads import threads_of_caller
from tff_secagg.runtime.turn import (
    Shape,
    SharedStageData,
    StageInputs,
    Turn,
    Upload,
    Vanished,
)

Kept: TypeAlias = dict[int, list[tf.Tensor]]  # By client, in the order of `Stage.kept`.

# How many turns a thread may run ahead of the slowest. It bounds the queue in memory.
_LOOKAHEAD = 4
_MOST_TOGETHER = 32  # More would gain little.


class _PlainUpload(NamedTuple):
    """What a client sent in the clear, in the order of `Stage.sent_plain`."""

    client: Runner
    values: list[tensors.Value]


@dataclass
class Outcome:
    """All that the server keeps of the clients that one process ran.

    Attributes:
        plain: The partial result of each plain aggregation.
        partials: The servers' partial sums, for each group.
        plain_sizes: The values and bytes of each tensor that a client sent in the
            clear.
        paths: For each way of running, the number of clients that took it.
        nested_reports: Those of the computations that lazy sequences called.
    """

    plain: list[plain.State]
    partials: list[GroupResult] = field(default_factory=list)
    plain_sizes: list[tuple[int, int]] = field(default_factory=list)
    paths: Counter[str] = field(default_factory=Counter)
    nested_reports: list[Report] = field(default_factory=list)


class ClientStage:
    """The clients' side of a stage, compiled once for any cohort."""

    def __init__(self, stage: Stage, optimize: bool) -> None:
        self.stage = stage
        self.aggregators = [plain.aggregator(node, optimize) for node in stage.plain]
        plain_slots = (slot for _, slot in stage.sent_plain)
        self._wanted = [*stage.summed, *plain_slots, *stage.kept]
        self._optimize = optimize
        self._attackers_program: Program | None = None
        self.program = Program(self._tuned_calls(), self._wanted, optimize)

    def _tuned_calls(self) -> Sequence[Call]:
        """Return an honest client's calls, with fused encoding where that applies."""
        stage, calls = self.stage, self.stage.client_calls
        if not self._optimize:
            return calls
        read = {slot for call in calls for slot in call.reads}
        read.update(stage.kept, (slot for _, slot in stage.sent_plain))
        return with_fused_encoding(calls, set(stage.summed) - read)

    def attackers_program(self) -> Program:
        """Return the clients' program with attack points. Few runs need it."""
        if self._attackers_program is None:
            with building.alone():
                calls = with_attack_points(self.stage.client_calls)
                self._attackers_program = Program(calls, self._wanted, self._optimize)
        return self._attackers_program

    def choose_path(self, inputs: StageInputs) -> tuple[StackedGraphs | None, int]:
        """Return any graphs for vectorised clients, and how many upload at once."""
        if not (self._optimize and self.stage.summed) or inputs.watched:
            return None, 1
        if inputs.vectorised and (graphs := self.stacked()):
            return graphs, vectorised_clients.group_size(graphs.size)
        values = 0
        for spec in (slot.spec for slot in self._wanted):
            if not isinstance(spec, TensorSpec) or spec.known_shape is None:
                return None, 1
            values += math.prod(spec.known_shape)
        return None, min(vectorised_clients.group_size(values), _MOST_TOGETHER)

    def stacked(self) -> StackedGraphs | None:
        """Return the graphs for vectorised clients, if this stage allows them."""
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
        return [tensors.as_array(one).shape for one in turn.read(self.stage.summed)]

    def run(
        self,
        inputs: StageInputs,
        clients: Sequence[int],
        groups: Sequence[ClientGroup],
        restored: Kept,
    ) -> tuple[Outcome, Kept]:
        """Give each client its turn, with a thread for each group.

        Args:
            inputs: What all the clients are given.
            clients: Their positions in the cohort.
            groups: Where they upload: one for each of the parts that `deal` made.
            restored: What they kept from the stage before.

        Returns:
            What the server gets, and what the clients keep.
        """
        process_wide.keep_freed_blocks()
        run = _Run(self, inputs, restored, clients, len(groups))
        if len(groups) == 1:
            run.work(0, groups[0])
        else:
            pool, futures = threads_of_caller(len(groups)), []
            try:
                for thread, group in enumerate(groups):
                    futures.append(pool.submit(run.work, thread, group))
                for future in futures:
                    future.result()
            finally:
                run.stop()  # After an error or Ctrl-C, the other threads end too.
                concurrent.futures.wait(futures)
        run.outcome.partials = [group.finish() for group in groups]
        for _, reports in sorted(run.stage_data.nested_reports.items()):
            run.outcome.nested_reports += reports
        return run.outcome, run.kept


def deal(clients: Sequence[int], threads: int) -> list[Sequence[int]]:
    """Deal clients out to threads like cards, so that they finish roughly in order."""
    count = max(1, min(threads, len(clients)))
    return [clients[at::count] for at in range(count)]


class _Run:
    """One pass over some clients, shared by the threads that run them."""

    def __init__(
        self,
        compiled: ClientStage,
        inputs: StageInputs,
        restored: Kept,
        clients: Sequence[int],
        threads: int,
    ) -> None:
        self._compiled, self._restored = compiled, restored
        self._clients, self._threads = clients, threads
        self._stage = compiled.stage
        self.stage_data = SharedStageData(compiled.stage, inputs)
        self.outcome = Outcome([None] * len(compiled.aggregators))
        self.kept: Kept = {}
        # The queue of plain uploads, by index in `clients`, and the index that is due.
        self._progress = threading.Condition()
        self._due = 0
        self._waiting: dict[int, _PlainUpload | None] = {}
        self._stopped = False

    def stop(self) -> None:
        with self._progress:
            self._stopped = True
            self._progress.notify_all()

    def work(self, thread: int, group: ClientGroup) -> None:
        """Run the clients that `deal` gave to one thread."""
        try:
            with tensors.on_cpu():
                self._work(range(thread, len(self._clients), self._threads), group)
        except BaseException:
            self.stop()
            raise

    def _work(self, indices: range, group: ClientGroup) -> None:
        inputs = self.stage_data.inputs
        graphs, size = self._compiled.choose_path(inputs)
        for start in range(0, len(indices), size):
            if self._stopped:
                return
            some = indices[start : start + size]
            clients = [self._clients[index] for index in some]
            honest, uploads = [], dict[int, _PlainUpload]()
            for client in filter(group.present, clients):
                if client in inputs.attackers:
                    uploads |= self._take_turns([client], group)
                else:
                    honest.append(client)
            if graphs and vectorised_clients.take_turns(
                graphs, self.stage_data, honest, group
            ):
                self._count_paths(["clients vectorised"] * len(honest))
            else:
                uploads |= self._take_turns(honest, group)
            if self._stage.plain:
                pairs = zip(some, map(uploads.get, clients), strict=True)
                self._fold_in_order(dict(pairs), _LOOKAHEAD * size)

    def _take_turns(
        self, clients: Sequence[int], group: ClientGroup
    ) -> dict[int, _PlainUpload]:
        """Return what each client that counts has sent in the clear."""
        worked = [self._work_of(one, group) for one in clients if not self._stopped]
        ready = [upload for upload in worked if upload is not None]
        if len(ready) > 1:
            columns = zip(*(upload.summed for upload in ready), strict=True)
            senders = [upload.turn.client for upload in ready]
            counts = group.upload_many(senders, list(map(np.array, columns)))
        else:
            counts = [group.upload(u.turn.client, u.summed, u.cheat) for u in ready]

        uploads = {}
        for upload in itertools.compress(ready, counts):
            turn = upload.turn
            if upload.plain and not self.outcome.plain_sizes:
                self.outcome.plain_sizes = tensors.sizes(upload.plain)
            if self._stage.kept:
                self.kept[turn.client] = list(map(tensors.to_tensor, upload.kept))
            uploads[turn.client] = _PlainUpload(turn, upload.plain)
        self._count_paths(path for upload in ready for path in upload.turn.paths)
        return uploads

    def _work_of(self, client: int, group: ClientGroup) -> Upload | None:
        """Take a client as far as its secure upload, unless it vanishes before."""
        restored = self._restored.get(client, ())
        turn = Turn.begin(self.stage_data, client, group, restored)
        program = self._compiled.program
        if client in self.stage_data.inputs.attackers:
            program = self._compiled.attackers_program()
        try:
            turn.download()
            turn.work(program)
            return turn.finish()
        except Vanished:
            return None

    def _count_paths(self, paths: Iterable[str]) -> None:
        with self._progress:
            self.outcome.paths.update(paths)

    def _fold_in_order(
        self, uploads: dict[int, _PlainUpload | None], lead: int
    ) -> None:
        """Queue uploads by index, and fold in all that are due.

        Then wait until this thread is no more than ``lead`` turns ahead.
        """
        too_far = max(uploads) - lead * self._threads
        with self._progress:
            self._waiting.update(uploads)
            while self._due in self._waiting:
                if (due := self._waiting.pop(self._due)) is not None:
                    self._fold(due)
                self._due += 1
            self._progress.notify_all()
            self._progress.wait_for(lambda: self._stopped or self._due > too_far)

    def _fold(self, upload: _PlainUpload) -> None:
        """Give each plain aggregation its part of one client's values."""
        states, start = self.outcome.plain, 0
        server = self.stage_data.inputs.server
        for at, aggregator in enumerate(self._compiled.aggregators):
            end = start + len(self._stage.plain[at].sent)
            values = upload.values[start:end]
            states[at] = aggregator.add(states[at], values, server, upload.client)
            start = end
