"""Keeps a run in its folder: opens or resumes it, and stores each round."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from tff_secagg.errors import InputError
from tff_secagg.experiments.callbacks import FinishedRound
from tff_secagg.experiments.privacy import round_cost
from tff_secagg.experiments.privacy.guard import PrivacyGuard
from tff_secagg.experiments.privacy.statement import as_json
from tff_secagg.experiments.process import State
from tff_secagg.experiments.store import ledger_file
from tff_secagg.experiments.store.checkpoints import Checkpoint
from tff_secagg.experiments.store.folder import RunFolder
from tff_secagg.experiments.store.journal import Record
from tff_secagg.experiments.store.manifest import Manifest
from tff_secagg.experiments.store.shelf import Shelf
from tff_secagg.experiments.store.state_arrays import from_arrays, to_arrays
from tff_secagg.experiments.store.upgrades import (
    ONLY_STATED_NOISE,
    with_named_ring_state,
)

_EARLIER_ROUNDS = "the sums of the rounds before the run was opened again"


class Storage:
    """The callback that writes to a folder, which its caller has locked."""

    def __init__(
        self,
        folder: RunFolder,
        guard: PrivacyGuard,
        shelf: Shelf,
        checkpoint_every: int,
    ) -> None:
        self._folder, self._guard, self._shelf = folder, guard, shelf
        self._checkpoint_every = checkpoint_every
        self._ledger_path = folder.path / ledger_file.LEDGER
        self._records: list[Record] = []
        self._saved_rounds = 0
        self._has_secret_folder = False
        # What the files were last brought into line with.
        self._written_ledger: object = None
        self._written_columns = (False, False)

    def open(
        self,
        state: State,
        rounds: int,
        settings: Mapping[str, object],
        notes: Mapping[str, object],
        *,
        overwrite: bool,
    ) -> tuple[State, list[Record]]:
        """Ready the folder, and return the state and the rounds to go on from."""
        folder, guard = self._folder, self._guard
        start = Checkpoint(to_arrays(state), [])
        if overwrite:
            folder.clear()
        saved = None
        if stored := folder.manifest():
            saved = folder.latest_checkpoint()
            self._take_up_ledger(stored, saved)
        noise = None
        if guard.counting:
            noise = guard.cost.setting(guard.ledger.rounds)
        settings = {**settings, round_cost.SETTING: noise}
        if stored:
            stored.check_settings(settings, whole=True)
        if saved:
            arrays = with_named_ring_state(saved.arrays, start.arrays)
            start, state = saved, from_arrays(arrays, state)
            folder.load_shelf(saved, self._shelf)
        if len(start.records) > rounds:
            raise InputError(
                f"{folder.path} has already run {len(start.records)} rounds, which is "
                f"more than the {rounds} asked for."
            )
        if len(start.records) < rounds:
            folder.discard_model()
        if guard.cost.separation is not None:
            guard.buffers.resume(start)

        self._records, self._saved_rounds = list(start.records), len(start.records)
        self._has_secret_folder = self._has_secrets() or bool(stored and stored.private)
        notes = {**notes, "rounds": rounds}
        folder.begin(settings, notes, start, private=self._has_secret_folder)
        self._write_ledger()
        if saved is None:
            folder.save_checkpoint(start.arrays, self._shelf)
        self._write_history()
        guard.on_change = self._follow_guard
        return state, list(start.records)

    def after_round(self, finished: FinishedRound) -> None:
        self._records.append(finished.record)
        self._folder.add_round(finished.record, finished.row)
        if len(self._records) % self._checkpoint_every == 0:
            self.save(finished.state)

    def save(self, state: State) -> None:
        """Save a checkpoint, unless there is one of these rounds."""
        if self._saved_rounds < len(self._records):
            self._folder.save_checkpoint(
                to_arrays(state), self._shelf, self._guard.buffers.names
            )
            self._saved_rounds = len(self._records)

    def _take_up_ledger(self, stored: Manifest, saved: Checkpoint | None) -> None:
        guard = self._guard
        history = saved.history if saved else []
        aborted = int(sum(row["aborted"] for row in history))
        planned = saved is not None and stored.settings.get(round_cost.SETTING)
        counted = planned or any("epsilon" in row for row in history)
        ledger = guard.settled
        if counted or self._ledger_path.exists():
            ledger = ledger_file.read_ledger(
                self._ledger_path, ledger, guard.cost.costs, aborted
            ).with_uncovered(ledger.uncovered)
        elif stored.notes.get(ONLY_STATED_NOISE) and not guard.cost.is_stated:
            guard.counting = False
        elif any(row.get("total_bytes") for row in history):
            ledger = ledger.with_uncovered([_EARLIER_ROUNDS])
        guard.settled = dataclasses.replace(ledger, steps=len(history) - aborted)

    def _has_secrets(self) -> bool:
        return self._guard.is_private or self._guard.has_secret_state

    def _follow_guard(self) -> None:
        """Bring the files into line with a new entry, before its call runs."""
        if self._has_secrets() and not self._has_secret_folder:
            self._folder.make_private()
            self._has_secret_folder = True
        self._write_ledger()
        if self._columns() != self._written_columns:
            self._write_history()

    def _write_ledger(self) -> None:
        statement, ledger = self._guard.statement(), self._guard.ledger
        if statement is None:
            if self._written_ledger is not None:  # Its only call released nothing.
                self._ledger_path.unlink()
                self._written_ledger = None
            return
        content = statement, ledger.rounds, ledger.other_calls
        if content != self._written_ledger:
            ledger_file.write_ledger(self._ledger_path, ledger, as_json(statement))
            self._written_ledger = content

    def _columns(self) -> tuple[bool, bool]:
        """Return all that decides how a row is published."""
        private = self._guard.is_private
        return private, private and bool(self._guard.ledger.uncovered)

    def _write_history(self) -> None:
        rows = [self._guard.published(record.metrics) for record in self._records]
        self._folder.write_history(rows)
        self._written_columns = self._columns()
