"""A run's folder, safe against a kill or a full disk at any moment.

A checkpoint is the one record of progress: on resuming, the journal is cut back to the
rounds that it vouches for, and ``metrics.csv`` is made again from those.
``privacy.json`` alone runs ahead of it.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from tff_secagg.errors import InputError
from tff_secagg.experiments.store.checkpoints import (
    Arrays,
    Checkpoint,
    DamagedCheckpoint,
    read_checkpoint,
    write_checkpoint,
)
from tff_secagg.experiments.store.journal import JOURNAL, Journal, Record, Row, append
from tff_secagg.experiments.store.manifest import (
    Manifest,
    read_json,
    read_manifest,
    write_json,
    write_manifest,
)
from tff_secagg.experiments.store.sweeps import FINISHED
from tff_secagg.experiments.store.tables import METRICS, columns_of, metrics_csv
from tff_secagg.support.atomic import atomic_path, remove_leftovers, write_bytes

if TYPE_CHECKING:
    import tensorflow as tf

TENSORBOARD = "tensorboard"
_MANIFEST = "run.json"
_LEDGER = "privacy.json"
MODEL = "model.keras"
_SECRET = "SECRET.txt"
_SECRET_TEXT = b"""These checkpoints hold the noise of a private aggregator, and with it
the exact sums can be worked out. No epsilon covers them. Do not share them.
"""
_LEDGER_VERSION = 2
_KEPT_CHECKPOINTS = 2


class RunFolder:
    """The files of one run. Write to it only inside ``locked``, after ``begin``."""

    _journal: Journal

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._checkpoints = self.path / "checkpoints"
        self._columns: list[str] = []
        self._history: list[Row] = []

    def check_usable(self, *, resume: bool, overwrite: bool) -> None:
        """Raise now, without writing anything, what ``locked`` would raise later."""
        if (self.path / "lock").exists():
            with self._lock():
                pass
        self._check_wanted(resume, overwrite)

    @contextlib.contextmanager
    def locked(self, *, resume: bool, overwrite: bool) -> Iterator[None]:
        """Keep other runs out. The system frees the lock when a process dies."""
        self.check_usable(resume=resume, overwrite=overwrite)
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock():
            self._check_wanted(resume, overwrite)
            remove_leftovers(self.path)
            remove_leftovers(self._checkpoints)
            yield

    def manifest(self) -> Manifest | None:
        """Return what ``run.json`` holds, or ``None`` if no run has begun here."""
        path = self.path / _MANIFEST
        if not path.exists():
            if self._run_files():
                raise InputError(f"{path} is missing, so the run cannot be resumed.")
            return None
        return read_manifest(path)

    def latest_checkpoint(self) -> Checkpoint | None:
        """Return the newest checkpoint, or ``None`` if the run ended before one."""
        paths = self._checkpoint_paths()
        if not paths:
            if (self.path / METRICS).exists():
                raise InputError(f"{self.path} has lost its checkpoints.")
            return None
        try:
            return read_checkpoint(paths[-1], self.path / JOURNAL)
        except DamagedCheckpoint as error:
            advice = (
                f"Delete that file to resume from {paths[-2].name}."
                if len(paths) > 1
                else "There is no earlier one; start the run again."
            )
            raise InputError(f"Cannot use the checkpoint. {error} {advice}") from None

    def clear(self) -> None:
        """Delete the run's own files, and nothing else."""
        events = (self.path / TENSORBOARD).glob("events.out.tfevents.*")
        for path in *events, *self._run_files():
            path.unlink()

    def begin(
        self,
        settings: Mapping[str, object],
        notes: Mapping[str, object],
        start: Checkpoint,
        *,
        private: bool,
    ) -> None:
        """Record the run, and bring every file into line with ``start``."""
        write_manifest(self.path / _MANIFEST, settings, notes)
        self._checkpoints.mkdir(exist_ok=True)
        self._journal = Journal(self.path / JOURNAL, start.records)
        if not self._checkpoint_paths():
            if private:
                self.write_ledger({})
            self.save_checkpoint(start.arrays)
        self._history = start.history
        self._rewrite_metrics()

    def add_round(self, record: Record) -> None:
        """Add a round to the journal and to ``metrics.csv``."""
        self._journal.add(record)
        self._history.append(record.metrics)
        if set(record.metrics) <= set(self._columns):
            line = metrics_csv(self._columns, [record.metrics], header=False)
            append(self.path / METRICS, line)
        else:
            self._rewrite_metrics()

    def save_checkpoint(self, arrays: Arrays) -> None:
        """Save the state after the rounds so far, and keep only the newest two."""
        name = f"round-{self._journal.rounds:06}.npz"
        write_checkpoint(self._checkpoints / name, arrays, self._journal)
        for path in self._checkpoint_paths()[:-_KEPT_CHECKPOINTS]:
            path.unlink()

    def has_ledger(self) -> bool:
        """Tell whether the run has counted what it spends."""
        return (self.path / _LEDGER).exists()

    def counts_only(self, costs: str) -> bool:
        """Tell whether the ledger names these costs, and no others."""
        if not self.has_ledger():
            return False
        rounds = read_json(self.path / _LEDGER, _LEDGER_VERSION).get("rounds")
        return isinstance(rounds, dict) and list(rounds) == [costs]

    def read_ledger(self, usual: str, aborted: int) -> dict[str, int]:
        """Return how many rounds of each cost may have been released, lost ones too.

        Version 1 holds one count, of rounds of the ``usual`` cost. It left out the
        ``aborted`` rounds, although some party may have been able to finish them.
        """
        path = self.path / _LEDGER
        ledger = read_json(path, _LEDGER_VERSION) if path.exists() else {}
        first = ledger.get("version") == 1
        rounds = (
            {usual: ledger.get("released_rounds")} if first else ledger.get("rounds")
        )
        if not isinstance(rounds, dict) or not all(
            isinstance(count, int) and count >= 0 for count in rounds.values()
        ):
            raise InputError(f"{path} is missing or damaged, so ε cannot be known.")
        return {cost: count + aborted * first for cost, count in rounds.items()}

    def write_ledger(self, rounds: Mapping[str, int]) -> None:
        """Record the rounds of each cost; call it before a release, not after."""
        write_json(self.path / _LEDGER, _LEDGER_VERSION, rounds=rounds)

    def mark_secret(self) -> None:
        """Leave a warning beside checkpoints whose state would undo the noise."""
        if not (self._checkpoints / _SECRET).exists():
            write_bytes(self._checkpoints / _SECRET, _SECRET_TEXT)

    def save_model(self, model: tf.keras.Model) -> None:
        """Save a Keras model."""
        with atomic_path(self.path / MODEL) as partial:
            model.save(str(partial))

    def discard_model(self) -> None:
        """Remove a final model that further rounds would make stale."""
        (self.path / MODEL).unlink(missing_ok=True)

    def _rewrite_metrics(self) -> None:
        self._columns = columns_of(self._history)
        content = metrics_csv(self._columns, self._history, header=True)
        write_bytes(self.path / METRICS, content)

    def _check_wanted(self, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise InputError("Ask for resume or for overwrite, not both.")
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, and a run needs a folder.")
        if self._run_files() and not (resume or overwrite):
            raise InputError(
                f"{self.path} already holds a run. Continue it with `resume=True`, "
                "replace it with `overwrite=True`, or choose another folder."
            )

    def _lock(self) -> contextlib.AbstractContextManager[object]:
        try:
            return filelock.FileLock(self.path / "lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"{self.path} is in use by another run. Wait for it to end, or choose "
                "another folder. If that run was killed on another machine, delete "
                f"{self.path / 'lock'}."
            ) from None

    def _checkpoint_paths(self) -> list[Path]:
        by_round = {
            int(match[1]): path
            for path in self._checkpoints.glob("round-*.npz")
            if (match := re.fullmatch(r"round-(\d+)\.npz", path.name))
        }
        return [by_round[number] for number in sorted(by_round)]

    def _run_files(self) -> list[Path]:
        """List them so that deleting only the first few leaves a resumable run."""
        first = [self.path / name for name in (FINISHED, MODEL, METRICS)]
        records = [self.path / name for name in (JOURNAL, _LEDGER, _MANIFEST)]
        last = [self._checkpoints / _SECRET, *records]
        return [p for p in (*first, *self._checkpoint_paths(), *last) if p.exists()]
