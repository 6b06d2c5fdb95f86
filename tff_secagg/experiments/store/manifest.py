"""``run.json``: what a run was begun with.

A private run keeps the entries that its ε does not cover in ``secret/run.json``.
"""

from __future__ import annotations

import dataclasses
import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path

from tff_secagg.errors import InputError
from tff_secagg.experiments.store.secret import SECRET, make_secret_folder, write_file
from tff_secagg.experiments.store.upgrades import KEPT_NOTES, JsonObject, upgraded

VERSION = 4
MANIFEST = "run.json"
MODEL, PREPROCESSING = "model.keras", "preprocessing.json"
EVENTS = "tensorboard/events.out.tfevents.*"
# The data's digest and paths, and the simulation's settings, which may name clients.
_SECRET_ENTRIES = {
    "settings": {
        *("data_sha256", "run/client_ids_sha256", "run/client_state"),
        *("run/dropout", "run/network", "run/attack"),
    },
    "notes": {"data", "public", "model", "protected_rows"},
}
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
        private: Whether the run has an ε, and so a folder ``secret/``.
    """

    path: Path
    settings: JsonObject
    notes: JsonObject
    libraries: list[dict[str, str]]
    files: list[str]
    in_the_clear: list[str]
    private: bool = False

    def write(self) -> None:
        """Write the newest version."""
        content = {name: value for name, value in vars(self).items() if name != "path"}
        if self.private:
            hidden: JsonObject = {}
            for part, names in _SECRET_ENTRIES.items():
                entries = content[part].items()
                hidden[part] = {k: v for k, v in entries if k in names}
                content[part] = {k: v for k, v in entries if k not in names}
            # The name of a file of events has the time at which the first round ended.
            hidden["files"] = [name for name in self.files if Path(name).match(EVENTS)]
            content["files"] = [f for f in self.files if f not in hidden["files"]]
            secret = make_secret_folder(self.path.parent)
            write_json(secret / MANIFEST, VERSION, **hidden)
        write_json(self.path, VERSION, **content)

    def check_settings(self, settings: Mapping[str, object], *, whole: bool) -> None:
        """Raise if the settings, whole or in part, differ from the stored ones."""
        absent = dict.fromkeys(self.settings if whole else ())
        # A run that did not record these takes those that it is given.
        later = "run/aggregators", "run/client_ids_sha256"
        given = {name: settings.get(name) for name in later}
        self.check_unchanged(given | self.settings, absent | dict(settings))

    def check_unchanged(self, old: JsonObject, new: Mapping[str, object]) -> None:
        """Raise if a value in ``new`` differs from that in ``old``."""
        changes = [
            f"{name} was {old.get(name)!r} and is now {value!r}"
            for name, value in json.loads(json.dumps(new, default=_as_json)).items()
            # As text NaN equals itself, and as a number 1 equals 1.0.
            if json.dumps(old.get(name)) != json.dumps(value) and old.get(name) != value
        ]
        if changes:
            raise InputError(
                f"Cannot resume {self.path.parent} with changed settings: "
                f"{'; '.join(changes)}. Change them back, or use another folder."
            )


def read_manifest(path: Path) -> Manifest:
    """Read a manifest of any version so far, with its secret part if that is there."""
    content = upgraded(_read_parts(path))
    secret = path.parent / SECRET / MANIFEST
    if content.get("private") and secret.exists():
        hidden = _read_parts(secret)
        for part in _SECRET_ENTRIES:
            content[part] |= hidden[part]
        content["files"] += hidden.get("files", [])
    return Manifest(
        path,
        content["settings"],
        content["notes"],
        content.get("libraries", []),
        content.get("files", []),
        content.get("in_the_clear", []),
        bool(content.get("private")),
    )


def _read_parts(path: Path) -> JsonObject:
    content = read_json(path, VERSION)
    if not all(isinstance(content.get(key), dict) for key in ("settings", "notes")):
        raise InputError(f"{path} is damaged: it lacks the run's settings.")
    return content


def write_manifest(
    path: Path,
    settings: Mapping[str, object],
    notes: Mapping[str, object],
    *,
    private: bool,
) -> None:
    """Write the newest version, and add today's libraries to those recorded."""
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    versions["python"] = platform.python_version()
    stored = Manifest(path, {}, {}, [], [], [])
    if path.exists():
        stored = read_manifest(path)
    kept = {name: stored.notes[name] for name in KEPT_NOTES if name in stored.notes}
    libraries = stored.libraries
    if versions not in libraries:
        libraries = [*libraries, versions]
    dataclasses.replace(
        stored,
        settings=dict(settings),
        notes={**notes, **kept},
        libraries=libraries,
        private=private,
    ).write()


def describe(value: object) -> str:
    """Return a repr that is the same in another process: one without addresses."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def write_json(path: Path, version: int, **content: object) -> None:
    """Write a JSON file that states its format's version."""
    text = json.dumps({"version": version, **content}, indent=2, default=_as_json)
    write_file(path, f"{text}\n".encode())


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


def _as_json(value: object) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return describe(value)
