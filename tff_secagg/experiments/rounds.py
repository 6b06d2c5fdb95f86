"""Runs one round of a process, and describes it as a row of the history."""

from __future__ import annotations

import dataclasses
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol

import tensorflow_federated as tff
from tqdm import tqdm

from tff_secagg.bridge.process_wide import keras_back_to_eager
from tff_secagg.errors import RoundAborted
from tff_secagg.experiments.accountant import Accountant
from tff_secagg.experiments.cohorts import CohortSource
from tff_secagg.experiments.rows import (
    condition_columns,
    metric_columns,
    record_of,
    traffic_columns,
)
from tff_secagg.experiments.store.folder import RunFolder
from tff_secagg.experiments.store.journal import Record, Row
from tff_secagg.network import Report
from tff_secagg.plan.audit import Audit
from tff_secagg.runtime.simulation import (
    LeakWarning,
    Simulation,
    attended_by,
    observed_by,
    undisturbed,
)

# Each process chooses the type of its own state, weights and output.
State = Any
Evaluate = Callable[[State], object]
_COUNTS_OF_VALUES = ("client_count", "effective_clients")
_TELLING_ROUNDS = 10


class Process(Protocol):
    """Anything that can be run round by round, as TFF's templates can."""

    def initialize(self) -> State: ...

    def next(self, state: State, data: State, /) -> State: ...


def weights_of(process: Process, state: State) -> State:
    """Return a learning process's model weights, or any other's whole state."""
    get_weights = getattr(process, "get_model_weights", None)
    return state if get_weights is None else get_weights(state)


@dataclasses.dataclass
class Rounds:
    """What stays the same from round to round."""

    process: Process
    cohort: CohortSource
    simulation: Simulation
    evaluate: Evaluate | None
    accountant: Accountant
    secret_cohorts: bool  # ε rests on nobody knowing them, so they are not recorded.
    folder: RunFolder | None
    _plain: list[str] = dataclasses.field(default_factory=list)  # In this round.
    _warned: bool = False
    _held_back: int = 0  # Rounds in a row in which no update went through whole.

    def run(
        self, state: State, number: int, *, evaluating: bool
    ) -> tuple[State, Record]:
        """Return the state after round ``number``, from 1, and its record."""
        self._plain.clear()
        with observed_by(self.simulation, self._note_leaks):
            return self._run(state, number, evaluating)

    def _note_leaks(self, call: Audit) -> None:
        if leaks := [str(leak) for leak in call.leaks if leak.stage is not None]:
            self._plain += leaks
            if self.folder is not None:
                self.folder.note_in_the_clear(leaks)

    def _run(self, state: State, number: int, evaluating: bool) -> tuple[State, Record]:
        start = time.perf_counter()
        self.simulation.set_round(number - 1)
        data, roster = self.cohort(number, self.accountant.steps)
        with attended_by(self.simulation, roster) if roster else nullcontext():
            state, trained, reports = self._train(state, data, number)
        seconds = time.perf_counter() - start
        row: Row = {"round": number}
        if evaluating and self.evaluate is not None:
            keras_back_to_eager()
            # Held-out clients are not the run's attackers, and take none of its time.
            with undisturbed(self.simulation):
                scores = self.evaluate(weights_of(self.process, state))
            row |= metric_columns(scores, "test_")
        row |= trained
        if self._plain:
            row["in_the_clear"] = len(self._plain)
        self._warn_of_few(number, trained)
        self._warn_of_stalling(number, trained)
        if (epsilon := self.accountant.epsilon()) is not None:
            row["epsilon"] = epsilon
        row["time_seconds"] = round(seconds, 4)
        if self.secret_cohorts:
            return state, Record(row)
        return state, record_of(row, reports, roster.ids if roster else None)

    def _warn_of_stalling(self, number: int, row: Row) -> None:
        if row["aborted"]:
            return
        held = row.get("clipped_count", 0) + row.get("zeroed_count", 0)
        everyone = 0 < row["contributors"] <= held
        self._held_back = self._held_back + 1 if everyone else 0
        if self._held_back == _TELLING_ROUNDS:
            warnings.warn(
                f"Every update was clipped or zeroed in {_TELLING_ROUNDS} rounds, up "
                f"to round {number}. If that is not meant, scale the model's inputs "
                "and targets to about 1, or raise clip and zero.",
                stacklevel=5,
            )

    def _warn_of_few(self, number: int, row: Row) -> None:
        """Say once that ``min_clients`` was met only by clients who sent nothing."""
        counts = [row[name] for name in _COUNTS_OF_VALUES if name in row]
        useful = min([row["contributors"] - row.get("zeroed_count", 0), *counts])
        fewest = self.simulation.settings.min_clients
        released = useful > 0 and not row.get("withheld")
        if released and useful < fewest <= row["contributors"] and not self._warned:
            self._warned = True
            warnings.warn(
                f"The result of round {number} holds the values of only {useful:g} "
                "clients, since the others were zeroed or had no weight. Those count "
                f"towards min_clients={fewest}, but hide nobody.",
                LeakWarning,
                stacklevel=5,
            )

    def _train(
        self, state: State, data: object, number: int
    ) -> tuple[State, Row, list[Report]]:
        earlier = len(self.simulation.rounds)
        try:
            with self.accountant.round(self.simulation):
                output = self.process.next(state, data)
        except RoundAborted as error:
            tqdm.write(f"Round {number} aborted and was skipped: {error}", sys.stderr)
            reports = [*self.simulation.rounds[earlier:], *filter(None, [error.report])]
            return state, self._own_columns(reports, aborted=True), reports
        state, metrics = self._split(output)
        reports = self.simulation.rounds[earlier:]
        own = self._own_columns(reports, aborted=False)
        return state, metric_columns(metrics, taken=own) | own, reports

    def _own_columns(self, reports: list[Report], *, aborted: bool) -> Row:
        counted = [] if aborted else [len(report.contributors) for report in reports]
        return {
            "contributors": min(counted, default=0),
            "aborted": int(aborted),
            **condition_columns(reports, self.simulation.settings),
            **traffic_columns(reports),
        }

    def _split(self, output: State) -> tuple[State, object]:
        """Tell the new state from the metrics, in each of TFF's templates."""
        if isinstance(output, tff.templates.MeasuredProcessOutput):
            return output.state, {
                "aggregation": output.measurements,
                "result": output.result,
            }
        if isinstance(self.process, tff.templates.IterativeProcess):
            template: tff.templates.IterativeProcess = self.process
            result_type = template.next.type_signature.result
            if template.state_type.is_assignable_from(result_type):
                return output, ()
        state, *rest = output.values() if isinstance(output, dict) else output
        return state, rest[0] if len(rest) == 1 else rest
