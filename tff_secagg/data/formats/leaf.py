"""Examples from the JSON files of the LEAF benchmark (Caldas et al. 2018)."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tff_secagg.data.checks import MAX_VALUES, Array
from tff_secagg.data.examples import Examples
from tff_secagg.data.formats.arrays import array_examples
from tff_secagg.data.labels import client_names
from tff_secagg.data.text_files import read_text
from tff_secagg.errors import InputError


def leaf_files(path: Path) -> list[list[Path]]:
    """Return the files to train on and, if any, to test on. [] if there are none."""
    if not path.is_dir():
        if path.name.lower().endswith((".json", ".json.gz")):
            return [[path]]
        return []
    train, test, own = (
        sorted(folder.glob("[!.]*.json"))
        for folder in (path / "train", path / "test", path)
    )
    parts = [own]
    if train:
        parts = [train, test]
    return [files for files in parts if files]


def load_leaf(
    path: Path, parts: Sequence[Sequence[Path]], encoding: str | None, task: str | None
) -> Examples:
    """Load what `leaf_files` found. Each user is a client."""
    pairs, clients, room = [], [], MAX_VALUES
    for files in parts:
        users = []
        for file in files:
            found = _users(file, encoding)
            users += found
            if (room := room - sum(x.size for _, x, _ in found)) < 0:
                raise InputError(f"{path} is over the limit of {MAX_VALUES:,} values.")
        if not users:
            raise InputError(f"{files[0]} holds no examples.")
        names, xs, ys = zip(*users, strict=True)
        for name, x, y in users:
            if (x.shape[1:], y.shape[1:]) != (xs[0].shape[1:], ys[0].shape[1:]):
                raise InputError(
                    f"{path}: examples of {name!r} and {names[0]!r} differ in shape."
                )
        pairs.append((np.concatenate(xs), np.concatenate(ys)))
        clients.append(np.repeat(np.array(names, object), [len(y) for y in ys]))
    return array_examples(path, pairs, clients[0], task)


def training_users(path: Path, encoding: str | None) -> list[str]:
    """Return all the users of data that has loaded, those without examples too."""
    files = next(iter(leaf_files(path)), [])
    contents = (json.loads(read_text(file, encoding)[0]) for file in files)
    names = [str(name) for content in contents for name in content["users"]]
    return list(client_names(np.array(names, object), lambda _: str(path)))


def _users(path: Path, encoding: str | None) -> list[tuple[str, Array, Array]]:
    """Return the name, features and labels of each user who has examples."""
    try:
        content = json.loads(read_text(path, encoding)[0])
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    try:
        held, names = content["user_data"], list(map(str, content["users"]))
        sizes = content.get("num_samples") or [len(held[n]["y"]) for n in names]
        listed = [
            (name, held[name]["x"], held[name]["y"], int(size))
            for name, size in zip(names, sizes, strict=True)
        ]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise InputError(
            f"{path} is not in LEAF's layout: a list of users, their num_samples, and "
            "user_data with an x and a y for each of them."
        ) from None
    if sorted(names) != sorted(held):
        raise InputError(f"{path}: users does not list each one in user_data once.")
    return [
        _user(path, name, x, y, size) for name, x, y, size in listed if x or y or size
    ]


def _user(
    path: Path, name: str, x: object, y: object, size: int
) -> tuple[str, Array, Array]:
    try:
        features, labels = np.array(x), np.array(y)
        usable = features.dtype.kind in "biuf" and labels.dtype != object
    except ValueError:
        usable = False
    if not usable:
        raise InputError(
            f"{path}: user {name!r} must have numbers of one shape as x, and a label "
            "for each as y. Text as x is not supported."
        )
    if not features.shape[:1] == labels.shape[:1] == (size,):
        raise InputError(
            f"{path}: user {name!r} has x of shape {features.shape} and y of shape "
            f"{labels.shape}, but num_samples is {size}."
        )
    with np.errstate(over="ignore"):
        return name, features.astype(np.float32), labels
