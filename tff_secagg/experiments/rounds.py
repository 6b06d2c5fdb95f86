"""Runs one round of a process, and describes it as a record."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator

import tensorflow_federated as tff
from tqdm import tqdm

from tff_secagg.bridge.process_wide import keras_back_to_eager
from tff_secagg.errors import RoundAborted
from tff_secagg.experiments.client_memory import ClientMemory, without_client_states
from tff_secagg.experiments.cohorts import CohortSource
from tff_secagg.experiments.privacy.guard import BudgetSpent, PrivacyGuard
from tff_secagg.experiments.process import (
    Evaluate,
    Process,
    State,
    split_output,
    weights_of,
)
from tff_secagg.experiments.rows import (
    condition_columns,
    metric_columns,
    record_of,
    traffic_columns,
)
from tff_secagg.experiments.store.journal import Record, Row
from tff_secagg.network import Report
from tff_secagg.runtime.round_context import (
    ObservedCall,
    Roster,
    RoundContext,
    in_round,
)


class CannotGoOn(Exception):
    """No further round is possible, for the reason that the message gives."""


class LeakRecorder:
    """The observer that notes what clients send outside a secure sum.

    Attributes:
        in_this_round: Each such aggregation or select.
        on_leaks: Gets those of a call, before it runs.
    """

    def __init__(self) -> None:
        self.in_this_round: list[str] = []
        self.on_leaks: Callable[[list[str]], None] = lambda leaks: None

    def adapt(self, computation: tff.Computation) -> tff.Computation:
        return computation

    @contextlib.contextmanager
    def observe(self, call: ObservedCall) -> Iterator[None]:
        if leaks := [str(leak) for leak in call.audit.leaks if leak.stage is not None]:
            self.in_this_round += leaks
            self.on_leaks(leaks)
        yield

    def observe_stray(self, call: ObservedCall) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


@dataclasses.dataclass(frozen=True)
class Rounds:
    """What stays the same from round to round.

    Attributes:
        context: The run's simulation, settings and observers. Each round gets a copy.
        memory: The clients' own states, if they have any.
    """

    process: Process
    cohort: CohortSource
    evaluate: Evaluate | None
    context: RoundContext
    guard: PrivacyGuard
    leaks: LeakRecorder
    memory: ClientMemory | None

    def run(
        self, state: State, number: int, *, evaluating: bool
    ) -> tuple[State, Record]:
        """Return the state after round ``number``, from 1, and its record."""
        self.leaks.in_this_round.clear()
        start = time.perf_counter()
        context = dataclasses.replace(
            self.context, number=number - 1, reports=[], calls=Counter()
        )
        with in_round(dataclasses.replace(context, reports=[])):
            data, roster = self.cohort(number, self.guard.ledger.steps)
        context = dataclasses.replace(context, roster=roster)
        state, trained = self._train(state, data, context)
        seconds = time.perf_counter() - start

        row: Row = {"round": number}
        if evaluating:
            row |= self._scores(state, context)
        row |= trained
        if self.leaks.in_this_round:
            row["in_the_clear"] = len(self.leaks.in_this_round)
        if self.guard.is_private:
            row["epsilon"] = self.guard.ledger.covered_epsilon
        row["time_seconds"] = round(seconds, 4)
        if roster is None:
            return state, record_of(row, context.reports, None)
        if roster.draws_by_id:  # ε rests on nobody knowing the cohorts.
            return state, Record(row)
        return state, record_of(row, context.reports, roster.ids)

    def _train(
        self, state: State, data: object, context: RoundContext
    ) -> tuple[State, Row]:
        try:
            with in_round(context), self.guard.training():
                state, metrics = self._next(state, data, context.roster)
                if self.guard.cost.separation is not None:
                    self.guard.buffers.end_round(state, metrics)
        except RoundAborted as error:
            number = context.number + 1
            tqdm.write(f"Round {number} aborted and was skipped: {error}", sys.stderr)
            if error.report is not None:
                context.reports.append(error.report)
            return state, self._own_columns(context.reports, aborted=True)
        own = self._own_columns(context.reports, aborted=False)
        return state, metric_columns(metrics, taken=own) | own

    def _next(
        self, state: State, data: object, roster: Roster | None
    ) -> tuple[State, object]:
        """Call the process, and return its new state and its metrics."""
        if self.memory is None:
            return split_output(self.process, self.process.next(state, data))
        assert roster is not None
        next_round: Callable[..., State] = self.process.next
        output = next_round(state, data, self.memory.of_cohort(roster.ids))
        output, client_states = without_client_states(output)
        self.memory.update(roster.ids, client_states)
        return split_output(self.process, output)

    def _scores(self, state: State, training: RoundContext) -> Row:
        if self.evaluate is None:
            return {}
        keras_back_to_eager()
        settings = training.settings.for_other_clients()
        context = dataclasses.replace(
            training, settings=settings, roster=None, reports=[]
        )
        try:
            with in_round(context), self.guard.evaluating():
                shown = self.guard.buffers.removed_from(state)
                scores = self.evaluate(weights_of(self.process, shown))
        except BudgetSpent as error:
            number = context.number + 1
            tqdm.write(f"Round {number} was not evaluated. {error}", sys.stderr)
            return {}
        return metric_columns(scores, "test_")

    def _own_columns(self, reports: list[Report], *, aborted: bool) -> Row:
        contributors = 0
        if reports and not aborted:
            contributors = min(len(report.contributors) for report in reports)
        return {
            "contributors": contributors,
            "aborted": int(aborted),
            **condition_columns(reports, self.context.settings),
            **traffic_columns(reports),
        }
