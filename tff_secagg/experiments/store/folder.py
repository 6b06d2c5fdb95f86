"""A run's folder, safe against a kill or a full disk at any moment.

A checkpoint is the one record of progress: on resuming, the journal is cut back to the
rounds that it vouches for, and ``metrics.csv`` is made again from those.
``privacy.json`` alone runs ahead of it.

A private run keeps its checkpoints and its journal in ``secret/``, and its
``metrics.csv`` has only the columns that ε covers.

A file is the run's only if there is a ``run.json``, and if every run has such a file or
``run.json`` lists it. No other file is deleted or replaced.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from tff_secagg.errors import InputError
from tff_secagg.experiments.store.checkpoints import (
    Arrays,
    Checkpoint,
    DamagedCheckpoint,
    ShelfIndex,
    blanked,
    read_checkpoint,
    write_checkpoint,
)
from tff_secagg.experiments.store.journal import JOURNAL, Journal, Record, Row, append
from tff_secagg.experiments.store.ledger_file import LEDGER
from tff_secagg.experiments.store.manifest import (
    EVENTS,
    MANIFEST,
    MODEL,
    PREPROCESSING,
    Manifest,
    read_manifest,
    write_manifest,
)
from tff_secagg.experiments.store.models import remove_dates
from tff_secagg.experiments.store.secret import (
    SECRET,
    hide,
    located,
    make_secret_folder,
)
from tff_secagg.experiments.store.shelf import SHELF_FILE, Shelf
from tff_secagg.experiments.store.sweeps import ERROR, FINISHED, VALUES
from tff_secagg.experiments.store.tables import METRICS, columns_of, metrics_csv
from tff_secagg.support.atomic import atomic_path, remove_leftovers, write_bytes

if TYPE_CHECKING:
    import tensorflow as tf

_LOCK = "lock"
_CHECKPOINTS = "checkpoints"
_OLD_NOTICE = f"{_CHECKPOINTS}/SECRET.txt"  # Versions 2 and 3 had it for ``secret/``.
_KEPT_CHECKPOINTS = 2


class RunFolder:
    """The files of one run. Write to it only inside ``locked``, after ``begin``."""

    _journal: Journal

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._resumable = self.path  # Where checkpoints and the journal are written.
        self._records: list[Record] = []
        self._rows: list[Row] = []  # Those of metrics.csv.
        self._columns: list[str] = []
        self._noted_leaks: set[str] = set()
        self._earlier_index: ShelfIndex = {}  # That of the newest checkpoint so far.

    def check_usable(self, *, resume: bool, overwrite: bool) -> None:
        """Raise now, without writing anything, what ``locked`` would raise later."""
        lock = self.path / _LOCK
        if lock.exists():
            if lock.stat().st_size and not (self.path / MANIFEST).exists():
                raise _not_ours(lock)  # Locking would empty it.
            with self._lock():
                pass
        self._check_wanted(resume, overwrite)

    def check_free(self, name: str) -> None:
        """Raise if a file that the run is going to write is somebody else's."""
        path = self.path / name
        if os.path.lexists(path) and path not in self._listed_files():
            raise _not_ours(path)

    def other_files(self) -> list[str]:
        """Return the names in the folder that no run wrote, apart from hidden ones."""
        own = {_LOCK, _CHECKPOINTS, SECRET, VALUES, ERROR}
        for path in *self._listed_files(), *self._run_files():
            own.add(path.relative_to(self.path).parts[0])
        return sorted({path.name for path in self.path.glob("[!.]*")} - own)

    def claim(self, name: str) -> None:
        """List a file as the run's own."""
        stored = read_manifest(self.path / MANIFEST)
        if name not in stored.files:
            dataclasses.replace(stored, files=[*stored.files, name]).write()

    def note_in_the_clear(self, leaks: Sequence[str]) -> None:
        """Record what clients send outside a secure sum, before they do."""
        if self._noted_leaks.issuperset(leaks):
            return
        stored = read_manifest(self.path / MANIFEST)
        listed = list(dict.fromkeys([*stored.in_the_clear, *leaks]))
        dataclasses.replace(stored, in_the_clear=listed).write()
        self._noted_leaks.update(listed)

    @contextlib.contextmanager
    def locked(self, *, resume: bool, overwrite: bool) -> Iterator[None]:
        """Keep other runs out. The system frees the lock when a process dies."""
        self.check_usable(resume=resume, overwrite=overwrite)
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock():
            self._check_wanted(resume, overwrite)
            written = MANIFEST, LEDGER, JOURNAL, METRICS, MODEL, PREPROCESSING
            for folder in self.path, self.path / SECRET:
                remove_leftovers(folder, written)
                remove_leftovers(folder / _CHECKPOINTS, ["round-*.npz", "shelf-*.npz"])
            yield

    def manifest(self) -> Manifest | None:
        """Return what ``run.json`` holds, or ``None`` if no run has begun here."""
        path = self.path / MANIFEST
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
            return read_checkpoint(paths[-1], located(self.path, JOURNAL))
        except DamagedCheckpoint as error:
            advice = "There is no earlier one; start the run again."
            if len(paths) > 1:
                advice = f"Delete that file to resume from {paths[-2].name}."
            raise InputError(f"Cannot use the checkpoint. {error} {advice}") from None

    def clear(self) -> None:
        """Delete the run's own files, and nothing else."""
        (self.path / FINISHED).unlink(missing_ok=True)
        for path in *self._listed_files(), *self._run_files():
            path.unlink()
        (self.path / SECRET / MANIFEST).unlink(missing_ok=True)

    def begin(
        self,
        settings: Mapping[str, object],
        notes: Mapping[str, object],
        start: Checkpoint,
        *,
        private: bool,
    ) -> None:
        """Record the run, and cut the journal back to ``start``."""
        write_manifest(self.path / MANIFEST, settings, notes, private=private)
        self._records = list(start.records)
        if private:
            self._hide_files()
        (self._resumable / _CHECKPOINTS).mkdir(exist_ok=True)
        self._journal = Journal(self._resumable / JOURNAL, self._records)

    def make_private(self) -> None:
        """Move into ``secret/`` what ε does not cover, when a run first adds noise."""
        stored = read_manifest(self.path / MANIFEST)
        dataclasses.replace(stored, private=True).write()
        self._hide_files()
        self._journal = Journal(self._resumable / JOURNAL, self._records)

    def _hide_files(self) -> None:
        """Each file moves on its own, and is found in either place after a kill."""
        self._resumable = make_secret_folder(self.path)
        (self._resumable / _CHECKPOINTS).mkdir(0o700, exist_ok=True)
        (self.path / _OLD_NOTICE).unlink(missing_ok=True)
        # TensorBoard's events have the time of each round.
        events = [path for path in self._listed_files() if path.match(EVENTS)]
        moved = [*self._checkpoint_paths(), *self._shelf_paths(), *events]
        moved += [self.path / name for name in (JOURNAL, VALUES)]
        # A sweep's error may quote values, unless it only points into secret/.
        is_swept = located(self.path, VALUES).exists()
        if is_swept and not (self._resumable / ERROR).exists():
            moved.append(self.path / ERROR)
        for path in moved:
            if not path.is_relative_to(self._resumable):
                hide(self.path, path.relative_to(self.path).as_posix())
        for emptied in self.path / _CHECKPOINTS, (self.path / EVENTS).parent:
            with contextlib.suppress(OSError):
                emptied.rmdir()

    def add_round(self, record: Record, row: Row) -> None:
        """Add a round to the journal, and its published row to ``metrics.csv``."""
        self._journal.add(record)
        self._records.append(record)
        if set(row) <= set(self._columns):
            self._rows.append(row)
            append(self.path / METRICS, metrics_csv(self._columns, [row], header=False))
        else:
            self.write_history([*self._rows, row])

    def write_history(self, rows: Sequence[Row]) -> None:
        """Write ``metrics.csv`` anew."""
        self._rows, self._columns = list(rows), columns_of(rows)
        write_bytes(self.path / METRICS, metrics_csv(self._columns, rows, header=True))

    def save_checkpoint(
        self, arrays: Arrays, shelf: Shelf, noise_buffers: Sequence[str] = ()
    ) -> None:
        """Save the state after the rounds so far, and keep only the newest two."""
        folder, journal = self._resumable / _CHECKPOINTS, self._journal
        index = shelf.save(folder, journal.rounds)
        path = folder / f"round-{journal.rounds:06}.npz"
        write_checkpoint(path, arrays, noise_buffers, journal, index)
        for path in self._checkpoint_paths()[:-_KEPT_CHECKPOINTS]:
            path.unlink()
        for path in self._shelf_paths():
            if path.name not in index and path.name not in self._earlier_index:
                path.unlink()
        self._earlier_index = index

    def load_shelf(self, saved: Checkpoint, shelf: Shelf) -> None:
        """Fill a shelf as it was at a checkpoint."""
        shelf.load(
            saved.shelf, lambda name: located(self.path, f"{_CHECKPOINTS}/{name}")
        )
        self._earlier_index = saved.shelf

    def discard_noise(self) -> None:
        """Take the noise buffers out of a run that cannot go on."""
        saved = self.latest_checkpoint()
        if saved is None or not saved.noise_buffers:
            return
        *earlier, newest = self._checkpoint_paths()
        for path in earlier:
            path.unlink()
        arrays = dict(saved.arrays)
        for name in saved.noise_buffers:
            arrays[name] = blanked(arrays[name])
        journal = Journal(located(self.path, JOURNAL), saved.records)
        write_checkpoint(newest, arrays, saved.noise_buffers, journal, saved.shelf)

    def save_model(self, model: tf.keras.Model) -> None:
        """Save a Keras model."""
        self.check_free(MODEL)
        self.claim(MODEL)
        with atomic_path(self.path / MODEL) as partial:
            model.save(str(partial))
            if self._resumable != self.path:  # It is a private run.
                remove_dates(partial)

    def discard_model(self) -> None:
        """Remove a final model that further rounds would make stale."""
        if self.path / MODEL in self._listed_files():
            (self.path / MODEL).unlink()

    def _check_wanted(self, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise InputError("Ask for resume or for overwrite, not both.")
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, and a run needs a folder.")
        if not (self.path / MANIFEST).exists():
            if resume:
                self.manifest()
            if in_the_way := self._run_files():
                raise _not_ours(in_the_way[0])
            if overwrite:
                self.check_free(MODEL)
        elif not (resume or overwrite):
            raise InputError(
                f"{self.path} already holds a run. Continue it with `resume=True`, "
                "replace it with `overwrite=True`, or choose another folder."
            )
        elif resume and self._lacks_secret_folder():
            raise InputError(
                f"{self.path} is a private run without its folder {SECRET}/, which "
                "resuming needs."
            )

    def _lacks_secret_folder(self) -> bool:
        is_private = read_manifest(self.path / MANIFEST).private
        return is_private and not (self.path / SECRET / MANIFEST).exists()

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
            for folder in (self.path, self.path / SECRET)
            for path in (folder / _CHECKPOINTS).glob("round-*.npz")
            if (match := re.fullmatch(r"round-(\d+)\.npz", path.name))
        }
        return [by_round[number] for number in sorted(by_round)]

    def _shelf_paths(self) -> list[Path]:
        return [
            path
            for folder in (self.path, self.path / SECRET)
            for path in (folder / _CHECKPOINTS).glob("shelf-*.npz")
            if SHELF_FILE.fullmatch(path.name)
        ]

    def _listed_files(self) -> list[Path]:
        """Return those that are there, of the files that only some runs write."""
        path = self.path / MANIFEST
        listed = read_manifest(path).files if path.exists() else []
        # Whatever else a foreign run.json may list is not looked at.
        places = [(self.path, pattern) for pattern in (MODEL, PREPROCESSING, EVENTS)]
        places.append((self.path / SECRET, EVENTS))
        return [
            found
            for folder, pattern in places
            for found in folder.glob(pattern)
            if pattern in listed or found.relative_to(folder).as_posix() in listed
        ]

    def _run_files(self) -> list[Path]:
        """List them so that deleting only the first few leaves a resumable run."""
        first = [self.path / name for name in (FINISHED, METRICS)]
        records = [_OLD_NOTICE, JOURNAL, f"{SECRET}/{JOURNAL}", LEDGER]
        records.append(MANIFEST)
        last = [self.path / name for name in records]
        saved = [*self._checkpoint_paths(), *self._shelf_paths()]
        return [path for path in (*first, *saved, *last) if path.exists()]


def _not_ours(path: Path) -> InputError:
    return InputError(
        f"{path} is in the way, and no run.json says that a run wrote it. Move it, or "
        "choose another folder."
    )
