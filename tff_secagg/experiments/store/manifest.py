"""``run.json``: what a run was begun with, in every version of the format."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tff_secagg.errors import InputError
from tff_secagg.support.atomic import write_bytes

JsonObject = dict[str, Any]

VERSION = 3
MODEL, PREPROCESSING = "model.keras", "preprocessing.json"
EVENTS = "tensorboard/events.out.tfevents.*"
INDEPENDENT_STREAMS = "run/independent_streams"
_AGGREGATORS = "run/aggregators"
# The runner's settings that older folders lack, with what such a run really had. One
# that was None needs no entry. The flags of `train` state theirs in their own table.
_BEFORE = {INDEPENDENT_STREAMS: False}
_LIBRARIES = (
    "tff-secagg",
    "tensorflow-federated",
    "tensorflow",
    "tf-keras",
    "numpy",
    "scipy",
    "cryptography",
    "dp-accounting",
)


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A stored run's record, brought up to the newest version.

    Attributes:
        path: The file.
        settings: What must stay the same. The runner's own start with ``run/``.
        notes: What may change.
        libraries: Each set of library versions that worked on the run.
        files: The files that it wrote, beside those that every run has.
        in_the_clear: What its clients sent outside a secure sum.
    """

    path: Path
    settings: JsonObject
    notes: JsonObject
    libraries: list[dict[str, str]]
    files: list[str]
    in_the_clear: list[str]

    def write(self) -> None:
        """Write the newest version."""
        content = {name: value for name, value in vars(self).items() if name != "path"}
        write_json(self.path, VERSION, **content)

    def check_settings(self, settings: Mapping[str, object], *, whole: bool) -> None:
        """Raise if the settings, whole or in part, differ from the stored ones."""
        absent = dict.fromkeys(self.settings if whole else ())
        # Version 1 did not record the aggregators, so it takes those that it is given.
        given = {_AGGREGATORS: settings.get(_AGGREGATORS)}
        self.check_unchanged(given | self.settings, absent | dict(settings))

    def check_unchanged(self, old: JsonObject, new: Mapping[str, object]) -> None:
        """Raise if a value in ``new`` differs from that in ``old``."""
        changes = [
            f"{name} was {old.get(name)!r} and is now {value!r}"
            for name, value in json.loads(json.dumps(new, default=_plain)).items()
            # As text NaN equals itself, and as a number 1 equals 1.0.
            if json.dumps(old.get(name)) != json.dumps(value) and old.get(name) != value
        ]
        if changes:
            raise InputError(
                f"Cannot resume {self.path.parent} with changed settings: "
                f"{'; '.join(changes)}. Change them back, or use another folder."
            )


def read_manifest(path: Path) -> Manifest:
    """Read a manifest of any version so far."""
    content = read_json(path, VERSION)
    if not all(isinstance(content.get(key), dict) for key in ("settings", "notes")):
        raise InputError(f"{path} is damaged: it lacks the run's settings.")
    settings = _BEFORE | content["settings"]
    notes, files = content["notes"], content.get("files", [])
    if content["version"] < 3:
        files = _files_before_version_3(settings, notes)
        if calls := settings.get(_AGGREGATORS):
            settings[_AGGREGATORS] = list(map(as_called_today, calls))
    libraries, plain = content.get("libraries", []), content.get("in_the_clear", [])
    return Manifest(path, settings, notes, libraries, files, plain)


def as_called_today(call: str) -> str:
    """Translate an aggregator's call from version 2 of a run, or 1 of a sweep."""
    return re.sub(r"\bsecure_mean\(", "robust_mean(", call)


def _files_before_version_3(settings: JsonObject, notes: JsonObject) -> list[str]:
    if "data_sha256" not in settings:  # It was begun in Python.
        return [MODEL]
    is_table = not (notes.get("data") or ".npz").lower().endswith(".npz")
    return [MODEL, EVENTS, *[PREPROCESSING] * is_table]


def write_manifest(
    path: Path, settings: Mapping[str, object], notes: Mapping[str, object]
) -> None:
    """Write the newest version, and add today's libraries to those recorded."""
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    versions["python"] = platform.python_version()
    stored = (
        read_manifest(path) if path.exists() else Manifest(path, {}, {}, [], [], [])
    )
    used = stored.libraries
    libraries = used if versions in used else [*used, versions]
    dataclasses.replace(
        stored, settings=dict(settings), notes=dict(notes), libraries=libraries
    ).write()


def describe(value: object) -> str:
    """Return a repr that is the same in another process: one without addresses."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def write_json(path: Path, version: int, **content: object) -> None:
    """Write a JSON file that states its format's version."""
    text = json.dumps({"version": version, **content}, indent=2, default=_plain)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: Path, newest: int) -> JsonObject:
    """Read such a file, unless its version is above ``newest``."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}).") from None
    version = content.get("version") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} is damaged, or is not part of a run.")
    if version > newest:
        raise InputError(f"{path} was written by a newer tff-secagg; upgrade it.")
    return dict(content)


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else describe(value)
