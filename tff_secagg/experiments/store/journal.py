"""``rounds.jsonl``: a line for each round, with its metrics and its clients.

Lines are only ever added. A checkpoint vouches for the first so many, by their hash, so
it need not repeat them. A private run keeps this file in ``secret/``.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path

from tff_secagg.errors import InputError
from tff_secagg.experiments.store.secret import write_file

JOURNAL = "rounds.jsonl"

Row = dict[str, float]
ClientId = int | str


@dataclasses.dataclass(frozen=True)
class Record:
    """What is kept of one round.

    Attributes:
        metrics: Its row of the history, with the columns that a private run hides.
        clients: The ids of those who were drawn, by outcome. It is empty if the cohort
            is secret, or the round was stored by version 1 of the format.
        attackers: The ids of those who cheated.
        staleness: In buffered training, that of each client who was counted.
    """

    metrics: Row
    clients: dict[str, list[ClientId]] = dataclasses.field(default_factory=dict)
    attackers: list[ClientId] = dataclasses.field(default_factory=list)
    staleness: list[int] = dataclasses.field(default_factory=list)


class Journal:
    """Writes the file, beginning with the rounds that are done."""

    def __init__(self, path: Path, done: Sequence[Record]) -> None:
        content = b"".join(map(_line, done))
        write_file(path, content)
        self._path, self._hash = path, hashlib.sha256(content)
        self.rounds = len(done)

    def add(self, record: Record) -> None:
        """Add a round. `seal` makes it last."""
        line = _line(record)
        append(self._path, line)
        self._hash.update(line)
        self.rounds += 1

    def seal(self) -> str:
        """Make sure that the rounds so far are on disk, and return their hash."""
        with self._path.open("ab") as file:
            os.fsync(file.fileno())
        return self._hash.hexdigest()


def read_sealed(path: Path, rounds: int, seal: str) -> list[Record]:
    """Return the rounds that a checkpoint vouches for."""
    lines = _whole_lines(path, rounds) if path.is_file() else []
    if hashlib.sha256(b"".join(lines)).hexdigest() != seal:
        raise InputError(
            f"{path} is missing or damaged: it does not begin with the {rounds} rounds "
            "that the checkpoint recorded, so the run cannot be resumed."
        )
    return [Record(**json.loads(line)) for line in lines]


def read_journal(path: Path) -> list[Record]:
    """Return every round so far, of a run that may be in progress."""
    try:
        return [Record(**json.loads(line)) for line in _whole_lines(path, None)]
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}).") from None


def append(path: Path, line: bytes) -> None:
    """Add a line to a file. A full disk leaves none of it."""
    size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(line)
    except OSError as error:
        os.truncate(path, size)
        error.filename = str(path)
        raise


def _whole_lines(path: Path, most: int | None) -> list[bytes]:
    with path.open("rb") as file:
        return [line for line in itertools.islice(file, most) if line.endswith(b"\n")]


def _line(record: Record) -> bytes:
    fields = dict(vars(record))
    if not record.staleness:  # Lines are written anew, and must keep their hash.
        del fields["staleness"]
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"
