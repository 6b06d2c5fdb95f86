"""A sweep's folder: ``sweep.json``, which lists its runs, and a folder for each."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from tff_secagg.errors import InputError
from tff_secagg.experiments.store.journal import JOURNAL, read_journal
from tff_secagg.experiments.store.manifest import (
    MANIFEST,
    read_json,
    read_manifest,
    write_json,
)
from tff_secagg.experiments.store.secret import (
    SECRET,
    hide,
    located,
    make_secret_folder,
    write_file,
)
from tff_secagg.experiments.store.upgrades import as_called_today

Label: TypeAlias = str | int | float

_INDEX = "sweep.json"
FINISHED = "sweep-finished.json"
VALUES = "sweep-values.json"
ERROR = "error.txt"
_VERSION = 2
_LONGEST_NAME = 60
# What is left of a description that leaves the settings out.
_VAGUE = re.compile(r"<.*>|\.\.\.")


class Value(NamedTuple):
    """What is stored of a setting's value, and whether the user gave it its label."""

    description: str
    digest: str
    labelled: bool


@dataclasses.dataclass(frozen=True)
class SweptRun:
    """One combination of settings, by their labels, with one seed."""

    sweep: Path
    labels: dict[str, Label]
    seed: int

    @property
    def path(self) -> Path:
        """A folder whose name is readable and safe. The hash keeps names apart."""
        # 1 and 1.0 are the same setting.
        plain = {
            name: int(label) if isinstance(label, float) and label % 1 == 0 else label
            for name, label in sorted(self.labels.items())
        }
        digest = hashlib.sha256(json.dumps(plain).encode()).hexdigest()[:8]
        text = "_".join(f"{name}-{label}" for name, label in plain.items())
        readable = re.sub(r"[^A-Za-z0-9_.]+", "-", text)[:_LONGEST_NAME].strip("-.")
        return self.sweep / f"{readable or 'run'}-{digest}" / f"seed-{self.seed}"

    @property
    def columns(self) -> dict[str, Label]:
        return {**self.labels, "seed": self.seed}

    def is_finished(self) -> bool:
        return (self.path / FINISHED).exists()

    def check_values(self, values: dict[str, Value]) -> None:
        """Raise if the run has begun, and its labels then stood for other values."""
        if not (self.path / MANIFEST).exists():
            return
        if (recorded := located(self.path, VALUES)).exists():
            stored = read_json(recorded, _VERSION).get("values", {})
        elif self.is_finished():
            stored = self._values_of_version_1(values)
        else:  # Version 1 recorded nothing until a run had finished.
            return
        for name, value in values.items():
            description, digest = stored.get(name, ("unknown", ""))
            if digest != value.digest:
                same = description == value.description
                raise InputError(
                    f"The run {self} began with {name} as {description}, and would now "
                    f"have {'one with other contents' if same else value.description}. "
                    "Change it back, or use another label or another folder."
                )

    def _values_of_version_1(
        self, values: dict[str, Value]
    ) -> dict[str, tuple[str, str]]:
        """Version 1 has only descriptions, so a value passes for the one described."""
        stored = {}
        for name, text in (
            read_json(self.path / FINISHED, _VERSION).get("values", {}).items()
        ):
            text, value = as_called_today(text), values[name]
            if _VAGUE.search(text) and not value.labelled:
                raise InputError(
                    f"The run {self} did not record enough to tell whether {name} has "
                    f"changed. If it has not, give it the label {self.labels[name]!r}."
                )
            stored[name] = text, value.digest if text == value.description else ""
        return stored

    def mark_begun(self, values: dict[str, Value]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        stored = {name: (v.description, v.digest) for name, v in values.items()}
        write_json(located(self.path, VALUES), _VERSION, values=stored)

    def mark_finished(self) -> None:
        for folder in self.path, self.path / SECRET:
            (folder / ERROR).unlink(missing_ok=True)
        write_json(self.path / FINISHED, _VERSION)

    def mark_failed(self, error: str) -> None:
        """Store an error. It may quote a client's values, so it may be secret."""
        content = f"{error}\n".encode(errors="replace")
        with contextlib.suppress(OSError):  # The failure may be a full disk.
            self.path.mkdir(parents=True, exist_ok=True)
            if self._may_be_private():
                write_file(make_secret_folder(self.path) / ERROR, content)
                hide(self.path, VALUES)
                content = f"The run failed. See {SECRET}/{ERROR}.\n".encode()
            write_file(self.path / ERROR, content)

    def _may_be_private(self) -> bool:
        """A run shows that it has no noise only by finishing a round without any."""
        try:
            stored = read_manifest(self.path / MANIFEST)
            return stored.private or not read_journal(self.path / JOURNAL)
        except (InputError, OSError):
            return True

    def __str__(self) -> str:
        return ", ".join(f"{name}={label}" for name, label in self.columns.items())


def is_sweep(path: Path) -> bool:
    return (path / _INDEX).is_file()


def is_in_sweep(run: Path) -> bool:
    """Tell whether a run's folder is one that a sweep hands out."""
    run = run.absolute()
    return bool(re.fullmatch(r"seed-\d+", run.name)) and is_sweep(run.parent.parent)


def write_sweep(path: Path, runs: Sequence[SweptRun]) -> None:
    """Make these the sweep's runs. Folders of earlier ones stay where they are."""
    if (path / _INDEX).exists():
        read_sweep(path)  # It refuses a file that no sweep wrote.
    listed = [{"labels": run.labels, "seed": run.seed} for run in runs]
    write_json(path / _INDEX, _VERSION, runs=listed)


def read_sweep(path: Path) -> list[SweptRun]:
    """Return the runs of the newest grid, begun or not."""
    content = read_json(path / _INDEX, _VERSION)
    try:
        return [
            SweptRun(path, dict(run["labels"]), int(run["seed"]))
            for run in content["runs"]
        ]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path / _INDEX} is damaged: it lacks the runs.") from None
