"""One checkpoint file: a state's arrays and the hash of its rounds, with no pickle."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tff_secagg.errors import InputError
from tff_secagg.experiments.store.journal import Journal, Record, Row, read_sealed
from tff_secagg.experiments.store.secret import write_file
from tff_secagg.experiments.store.upgrades import JsonObject, noise_buffers_among
from tff_secagg.support.npz import read_npz

_VERSION = 4

Arrays = dict[str, NDArray[np.generic]]
ShelfIndex = dict[str, list[str]]  # By file, the keys of the entries to take from it.


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Where a run stood after ``len(records)`` rounds.

    Attributes:
        arrays: The state.
        records: Its rounds.
        noise_buffers: The names of the arrays that would undo a private run's noise.
        shelf: Where the entries of the run's `Shelf` are.
    """

    arrays: Arrays
    records: list[Record]
    noise_buffers: Sequence[str] = ()
    shelf: ShelfIndex = dataclasses.field(default_factory=dict)

    @property
    def history(self) -> list[Row]:
        return [record.metrics for record in self.records]


class DamagedCheckpoint(InputError):
    """The fault is in this one file, so an earlier checkpoint may serve."""


def write_checkpoint(
    path: Path,
    arrays: Arrays,
    noise_buffers: Sequence[str],
    journal: Journal,
    shelf: ShelfIndex,
) -> None:
    """Write an NPZ file, atomically. Only the shelf's index grows with the rounds."""
    manifest = {
        "names": list(arrays),
        "noise_buffers": list(noise_buffers),
        "rounds": journal.rounds,
        "journal_sha256": journal.seal(),
        "shelf": shelf,
    }
    write_archive(path, arrays.values(), manifest)


def read_checkpoint(path: Path, journal: Path) -> Checkpoint:
    """Read a checkpoint and its rounds, or raise an error that names the bad file."""
    values, manifest = read_archive(path)
    arrays = dict(zip(manifest["names"], values, strict=True))
    if manifest["version"] == 1:  # It holds the whole history itself.
        return Checkpoint(arrays, [Record(row) for row in manifest["history"]])
    records = read_sealed(journal, manifest["rounds"], manifest["journal_sha256"])
    buffers = manifest.get("noise_buffers", noise_buffers_among(manifest["names"]))
    return Checkpoint(arrays, records, buffers, manifest.get("shelf", {}))


def write_archive(
    path: Path, arrays: Iterable[NDArray[np.generic]], manifest: JsonObject
) -> None:
    """Write arrays, what describes them, a version and a checksum, atomically."""
    members: dict[str, Any] = {f"{i}": array for i, array in enumerate(arrays)}
    described = json.dumps({"version": _VERSION, **manifest})
    members["manifest"] = np.frombuffer(described.encode(), np.uint8)
    archive = io.BytesIO()  # On a full disk, NumPy would leave its ZIP file open.
    np.savez(archive, sha256=_digest(members), **members)
    write_file(path, archive.getvalue())


def read_archive(path: Path) -> tuple[list[NDArray[np.generic]], JsonObject]:
    """Undo `write_archive`, or raise an error that names the file."""
    try:
        members = read_npz(path, max_values=path.stat().st_size)
    except InputError as error:
        raise DamagedCheckpoint(str(error)) from None
    if not np.array_equal(members.pop("sha256", []), _digest(members)):
        raise DamagedCheckpoint(f"{path} is damaged: its checksum does not match.")
    manifest = json.loads(members.pop("manifest").tobytes())
    if manifest["version"] > _VERSION:
        raise InputError(f"{path} was written by a newer tff-secagg; upgrade it.")
    return [members[f"{i}"] for i in range(len(members))], manifest


def blanked(array: NDArray[np.generic]) -> NDArray[np.generic]:
    """Return what stands for a noise buffer that was taken out."""
    return np.full_like(array, np.nan)


def digest_of(arrays: Arrays) -> str:
    """Return text that changes with any name, shape or value."""
    return _digest(arrays).tobytes().hex()


def _digest(members: Arrays) -> NDArray[np.uint8]:
    digest = hashlib.sha256()
    for name, array in sorted(members.items()):
        digest.update(f"{name} {array.dtype.str} {list(array.shape)}".encode())
        digest.update(array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)
