"""One call of a computation, stage by stage.

For each stage, the server runs its own graphs, opens a `Session` of the protocol, and
has the workers run every client's turn. It then merges the workers' partial sums,
releases the totals, and stores them as the values of their slots. Only the clients that
contributed go on to the next stage.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import tensorflow as tf

from tff_secagg.errors import ExecutionError, RoundAborted
from tff_secagg.executor import building, tensors
from tff_secagg.executor.program import Values
from tff_secagg.executor.runner import Runner
from tff_secagg.executor.tensors import encode
from tff_secagg.frontend.arguments import Arguments
from tff_secagg.frontend.results import Leaf
from tff_secagg.network import Report, Session
from tff_secagg.plan import operations
from tff_secagg.plan.nodes import Place, Slot
from tff_secagg.plan.stages import Stage
from tff_secagg.protocols.binding import Broadcast
from tff_secagg.runtime import secure_terms, vectorised_clients
from tff_secagg.runtime.attackers import raw_targets
from tff_secagg.runtime.clients import ClientStage, Outcome
from tff_secagg.runtime.compiled import Compiled
from tff_secagg.runtime.round_context import Roster
from tff_secagg.runtime.settings import Settings
from tff_secagg.runtime.threads import fills_the_cores
from tff_secagg.runtime.turn import Enclosing, StageInputs
from tff_secagg.runtime.workers import StageLost, Workers

_ATTEMPTS = 4


class Invocation:
    """The server's view of one call.

    Attributes:
        remaining: The clients that have finished every stage so far.
    """

    def __init__(
        self,
        compiled: Compiled,
        settings: Settings,
        workers: Workers,
        arguments: Arguments,
        enclosing: Enclosing,
        *,
        call: int,
        roster: Roster,
        needs_everyone: bool,
    ) -> None:
        self._compiled, self._settings, self._workers = compiled, settings, workers
        self._arguments, self._enclosing = arguments, enclosing
        self._roster, self._needs_everyone = roster, needs_everyone
        self._server = Runner(call)
        self._session: Session | None = None  # Of the latest stage.
        ids = (slot.id for slot in compiled.plan.arguments)
        self._values: Values = dict(zip(ids, arguments.server, strict=True))
        if compiled.plan.verifies is not None:
            verifies = tf.constant(settings.protocol.checks_uploads)
            self._values[compiled.plan.verifies.id] = verifies
        self.remaining: Sequence[int] = range(len(roster.ids))
        self._reports: list[Report] = []
        self._nested_reports: list[Report] = []
        self._server_seconds = 0.0

    def run(self) -> list[Leaf]:
        """Return the leaves of the result."""
        try:
            return self._run()
        except RoundAborted as error:
            if error.report is not None:
                error.report = self._with_ids(error.report)
            raise

    def _run(self) -> list[Leaf]:
        if self._settings.protocol.checks_uploads:
            secure_terms.check_provable(self._compiled.stages)
        with building.alone():
            *before, final = self._compiled.server_programs
            client_stages = self._compiled.client_stages
        for number, program in enumerate(before):
            self._serve(program.run)
            try:
                self._run_stage(number, client_stages[number])
            except RoundAborted as error:
                if not number:
                    raise
                raise self._aborted_later(number, error) from None
        self._serve(final.run)
        return [partial(self._leaf, slot) for _, slot in self._compiled.plan.results]

    def reports(self) -> list[Report]:
        """Return those of calls made by lazy sequences, and then any of this call."""
        if not any(stage.hears_from_clients for stage in self._compiled.stages):
            return self._nested_reports
        report = self._with_ids(Report._combine(self._reports))
        timings = {**report.timings, "server": self._server_seconds}
        return [*self._nested_reports, replace(report, timings=timings)]

    def _with_ids(self, report: Report) -> Report:
        if self._roster.draws_by_id:  # ε rests on nobody knowing the cohort.
            return report
        return replace(report, ids=self._roster.ids)

    def _serve(self, run: Callable[[Values, Runner], None]) -> None:
        start = time.perf_counter()
        try:
            run(self._values, self._server)
        except RoundAborted as error:  # An aggregator has withheld its result.
            error.report = Report._combine(self._reports) if self._reports else None
            raise
        self._server_seconds += time.perf_counter() - start

    def _leaf(self, slot: Slot, client: int | None) -> tf.Tensor:
        if slot.place is Place.SERVER or client is None:
            return self._values[slot.id]
        return self._workers.kept[client][self._compiled.stages[-1].kept.index(slot)]

    def _run_stage(self, number: int, client_stage: ClientStage) -> None:
        stage = client_stage.stage
        inputs = self._inputs(number, client_stage)
        session, outcomes = self._collect(client_stage, inputs)
        for outcome in outcomes:
            self._nested_reports += outcome.nested_reports
            for part in outcome.partials:
                session.merge(part)
        totals = session.release()
        report = session.report()

        for secure, total in zip(stage.secure, totals, strict=True):
            self._values[secure.term.result.id] = secure_terms.result(
                secure, total, len(report.contributors), self._settings.min_clients
            )
        for at, aggregator in enumerate(client_stage.aggregators):
            state = None
            for outcome in outcomes:
                state = aggregator.merge(
                    state, outcome.plain[at], inputs.server, self._server
                )
            results = aggregator.finish(state, inputs.server)
            ids = (slot.id for slot in stage.plain[at].writes)
            self._values.update(zip(ids, results, strict=True))
        self._reports.append(_described(report, stage, inputs, outcomes))
        self.remaining = self._reports[-1].contributors

    def _inputs(self, number: int, client_stage: ClientStage) -> StageInputs:
        stage = client_stage.stage
        loads = [call.operation for call in stage.client_calls]
        indices = [
            op.index for op in loads if isinstance(op, operations.ClientArgument)
        ]
        specs = [slot.tensor for slot in stage.summed]
        inputs = StageInputs(
            self._server.call,
            number,
            {
                s.id: self._values[s.id]
                for s in (*stage.broadcast, *stage.server_inputs)
            },
            {index: self._arguments.clients[index] for index in indices},
            self._enclosing,
            self._roster.draw_keys(),
            own_cores=fills_the_cores(len(self._roster.ids)),
        )
        sent = [self._values[slot.id] for slot in stage.broadcast]
        if any(map(tensors.is_dataset, sent)):
            inputs = replace(inputs, checksum=Broadcast(encode(sent)).checksum)
        shapes = [spec.smallest_shape for spec in specs]
        if self.remaining and any(spec.known_shape is None for spec in specs):
            shapes = self._workers.probe(client_stage, inputs, self.remaining[0])
            inputs = replace(inputs, shapes_from=self.remaining[0])
        segments = secure_terms.segments(stage, self._values, shapes)
        attack = self._settings.attack
        vectorised = len(self.remaining) >= vectorised_clients.FEWEST_CLIENTS
        if any(values.code for values in inputs.arguments.values()):
            slots = [slot.id for slot in self._compiled.plan.arguments]
            inputs = replace(inputs, ids=self._roster.ids, server_arguments=slots)
            vectorised = False
        inputs = replace(
            inputs,
            segments=segments,
            watched=self._settings.in_order,
            vectorised=vectorised,
        )
        if attack is None:
            return inputs
        raw = raw_targets(self._compiled.plan, self._compiled.stages, attack)
        attackers = self._roster.attackers(attack) if stage.secure else ()
        return replace(inputs, attack=attack, attackers=attackers, raw_targets=raw)

    def _collect(
        self, client_stage: ClientStage, inputs: StageInputs
    ) -> tuple[Session, list[Outcome]]:
        """Open a session and run the clients in it, again if a worker dies."""
        minimum = self._minimum(inputs.stage, client_stage.stage)
        settings = replace(self._settings, min_clients=minimum)
        earlier = self._session
        for _ in range(_ATTEMPTS):
            session = Session(
                settings,
                inputs.segments,
                self.remaining,
                call=inputs.call,
                stage=inputs.stage,
                ids=self._roster.ids,
                spread=self._workers.spread,
                broadcasts=bool(client_stage.stage.broadcast),
                earlier=earlier,
            )
            self._session = session
            try:
                return session, self._workers.run(
                    client_stage, inputs, session, self.remaining
                )
            except StageLost:
                continue
        raise ExecutionError(
            f"Workers died in each of {_ATTEMPTS} attempts at the same stage, so its "
            "sums were not released. Look in their logs; they may be short of memory."
        )

    def _minimum(self, number: int, stage: Stage) -> int:
        """Return the fewest contributors with which a stage may be released."""
        invited, minimum = len(self.remaining), self._settings.min_clients
        if stage.secure:
            minimum = max(
                minimum, *(secure.declared.min_contributors for secure in stage.secure)
            )
        else:  # There is no secret for a small cohort to give away.
            minimum = min(minimum, invited)
        # Sums over two different sets of clients would expose the difference.
        everyone = self._needs_everyone or (
            number > 0 and bool(stage.secure or stage.plain)
        )
        if everyone:
            return max(minimum, invited)
        return minimum

    def _aborted_later(self, number: int, cause: RoundAborted) -> RoundAborted:
        error = RoundAborted(
            f"Stage {number} could not finish with all {len(self.remaining)} clients "
            "of the stage before, whose sums are out; a sum over fewer would expose "
            f"the others. In this stage: {cause}"
        )
        reports = [*self._reports, *filter(None, [cause.report])]
        error.report = Report._combine(reports)
        error.released_stages, error.may_be_known = number, True
        return error


def _described(
    report: Report, stage: Stage, inputs: StageInputs, outcomes: list[Outcome]
) -> Report:
    """Add what travelled outside the protocol."""
    broadcast = [inputs.server[slot.id] for slot in stage.broadcast]
    rows = [
        (slot.name or "broadcast", "download", *size)
        for slot, size in zip(stage.broadcast, tensors.sizes(broadcast), strict=True)
    ]
    sizes = max((outcome.plain_sizes for outcome in outcomes), key=len)
    rows += [
        (name, "upload", *size)
        for (name, _), size in zip(stage.sent_plain, sizes, strict=False)
    ]
    plain = tuple(
        f"{node.intrinsic.value}({', '.join(name for name, _ in node.sent)})"
        for node in stage.plain
    )
    paths = sum((outcome.paths for outcome in outcomes), Counter[str]())
    return replace(
        report,
        traffic=report.traffic._with_tensors(rows),
        plain_aggregations=plain,
        paths=dict(sorted(paths.items())),
    )
