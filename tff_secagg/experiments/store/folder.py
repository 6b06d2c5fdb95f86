"""A run's folder, safe against a kill or a full disk at any moment.

A checkpoint is the one record of progress: on resuming, the journal is cut back to the
rounds that it vouches for, and ``metrics.csv`` is made again from those.
``privacy.json`` alone runs ahead of it.

A file is the run's only if there is a ``run.json``, and if every run has such a file or
``run.json`` lists it. No other file is deleted or replaced.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping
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
    EVENTS,
    MODEL,
    PREPROCESSING,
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

_MANIFEST = "run.json"
_LOCK = "lock"
_LEDGER = "privacy.json"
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
        lock = self.path / _LOCK
        if lock.exists():
            if lock.stat().st_size and not (self.path / _MANIFEST).exists():
                raise _not_ours(lock)  # Locking would empty it.
            with self._lock():
                pass
        self._check_wanted(resume, overwrite)

    def check_free(self, name: str) -> None:
        """Raise if a file that the run is going to write is somebody else's."""
        path = self.path / name
        if os.path.lexists(path) and path not in self._listed_files():
            raise _not_ours(path)

    def claim(self, name: str) -> None:
        """List a file as the run's own."""
        stored = read_manifest(self.path / _MANIFEST)
        if name not in stored.files:
            dataclasses.replace(stored, files=[*stored.files, name]).write()

    def note_in_the_clear(self, leaks: Iterable[str]) -> None:
        """Record what clients send outside a secure sum, before they do."""
        stored = read_manifest(self.path / _MANIFEST)
        listed = list(dict.fromkeys([*stored.in_the_clear, *leaks]))
        if listed != stored.in_the_clear:
            dataclasses.replace(stored, in_the_clear=listed).write()

    @contextlib.contextmanager
    def locked(self, *, resume: bool, overwrite: bool) -> Iterator[None]:
        """Keep other runs out. The system frees the lock when a process dies."""
        self.check_usable(resume=resume, overwrite=overwrite)
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock():
            self._check_wanted(resume, overwrite)
            written = _MANIFEST, _LEDGER, JOURNAL, METRICS, MODEL, PREPROCESSING
            remove_leftovers(self.path, written)
            remove_leftovers(self._checkpoints, ("round-*.npz", _SECRET))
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
        (self.path / FINISHED).unlink(missing_ok=True)
        for path in *self._listed_files(), *self._run_files():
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
        self.check_free(MODEL)
        self.claim(MODEL)
        with atomic_path(self.path / MODEL) as partial:
            model.save(str(partial))

    def discard_model(self) -> None:
        """Remove a final model that further rounds would make stale."""
        if self.path / MODEL in self._listed_files():
            (self.path / MODEL).unlink()

    def _rewrite_metrics(self) -> None:
        self._columns = columns_of(self._history)
        content = metrics_csv(self._columns, self._history, header=True)
        write_bytes(self.path / METRICS, content)

    def _check_wanted(self, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise InputError("Ask for resume or for overwrite, not both.")
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, and a run needs a folder.")
        if not (self.path / _MANIFEST).exists():
            if resume:
                self.manifest()
            for path in self._run_files():
                raise _not_ours(path)
            if overwrite:
                self.check_free(MODEL)
        elif not (resume or overwrite):
            raise InputError(
                f"{self.path} already holds a run. Continue it with `resume=True`, "
                "replace it with `overwrite=True`, or choose another folder."
            )

    def _lock(self) -> contextlib.AbstractContextManager[object]:
        try:
            return filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"{self.path} is in use by another run. Wait for it to end, or choose "
                "another folder. If that run was killed on another machine, delete "
                f"{self.path / _LOCK}."
            ) from None

    def _checkpoint_paths(self) -> list[Path]:
        by_round = {
            int(match[1]): path
            for path in self._checkpoints.glob("round-*.npz")
            if (match := re.fullmatch(r"round-(\d+)\.npz", path.name))
        }
        return [by_round[number] for number in sorted(by_round)]

    def _listed_files(self) -> list[Path]:
        """Return those that are there, of the files that only some runs write."""
        path = self.path / _MANIFEST
        listed = read_manifest(path).files if path.exists() else []
        # Whatever else a foreign run.json may list is not looked at.
        return [
            found
            for pattern in (MODEL, PREPROCESSING, EVENTS)
            for found in self.path.glob(pattern)
            if pattern in listed or found.relative_to(self.path).as_posix() in listed
        ]

    def _run_files(self) -> list[Path]:
        """List them so that deleting only the first few leaves a resumable run."""
        first = [self.path / name for name in (FINISHED, METRICS)]
        records = [self.path / name for name in (JOURNAL, _LEDGER, _MANIFEST)]
        last = [self._checkpoints / _SECRET, *records]
        return [p for p in (*first, *self._checkpoint_paths(), *last) if p.exists()]


def _not_ours(path: Path) -> InputError:
    return InputError(
        f"{path} is in the way, and no run.json says that a run wrote it. Move it, or "
        "choose another folder."
    )
