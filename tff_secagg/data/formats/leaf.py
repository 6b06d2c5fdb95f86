"""Reads the JSON files of the LEAF benchmark (Caldas et al. 2018)."""

from __future__ import annotations

import itertools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tff_secagg.data.checks import MAX_VALUES, Array
from tff_secagg.data.formats.arrays import Arrays
from tff_secagg.data.labels import client_names
from tff_secagg.data.sources import leaf_files
from tff_secagg.data.text_files import read_text
from tff_secagg.errors import InputError


class _User(NamedTuple):
    name: str
    x: Array
    y: Array
    is_text: bool

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.x.shape[1:], self.y.shape[1:]


def read_leaf(path: Path, encoding: str | None, *, labelled: bool) -> Arrays:
    """Read what `leaf_files` finds. Each user is a client."""
    parts, room = [], MAX_VALUES
    for files in leaf_files(path):
        users = []
        for file in files:
            found = _users(file, encoding, labelled)
            users += found
            if (room := room - sum(user.x.size for user in found)) < 0:
                raise InputError(f"{path} is over the limit of {MAX_VALUES:,} values.")
        if not users:
            raise InputError(f"{files[0]} holds no examples.")
        parts.append(users)
    first = parts[0][0]
    for user in itertools.chain(*parts):
        if user.is_text != first.is_text:
            raise InputError(
                f"{path}: of {user.name!r} and {first.name!r}, only one has text as x."
            )
    for users in parts:
        for user in users:
            if user.shapes != users[0].shapes:
                raise InputError(
                    f"{path}: examples of {user.name!r} and {users[0].name!r} differ "
                    "in shape."
                )
    names = np.array([user.name for user in parts[0]], object)
    return Arrays(
        str(path),
        [np.concatenate([user.x for user in users]) for users in parts],
        [np.concatenate([user.y for user in users]) for users in parts],
        np.repeat(names, [len(user.y) for user in parts[0]]),
        are_ids=first.is_text,
    )


def training_users(path: Path, encoding: str | None) -> list[str]:
    """Return all the users of data that has loaded, those without examples too."""
    files = next(iter(leaf_files(path)), [])
    contents = (json.loads(read_text(file, encoding)[0]) for file in files)
    names = [str(name) for content in contents for name in content["users"]]
    return list(client_names(np.array(names, object), lambda _: str(path)))


def _users(path: Path, encoding: str | None, labelled: bool) -> list[_User]:
    """Return the name, features and labels of each user who has examples."""
    try:
        content = json.loads(read_text(path, encoding)[0])
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    try:
        held, names = content["user_data"], list(map(str, content["users"]))
        if not labelled:
            for own in held.values():
                own["y"] = [0] * len(own["x"])
        sizes = content.get("num_samples") or [len(held[n]["y"]) for n in names]
        listed = [
            (name, held[name]["x"], held[name]["y"], int(size))
            for name, size in zip(names, sizes, strict=True)
        ]
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise InputError(
            f"{path} is not in LEAF's layout: a list of users, their num_samples, and "
            "user_data with an x and a y for each of them."
        ) from None
    if sorted(names) != sorted(held):
        raise InputError(f"{path}: users does not list each one in user_data once.")
    return [
        _user(path, name, x, y, size) for name, x, y, size in listed if x or y or size
    ]


def _user(path: Path, name: str, x: object, y: object, size: int) -> _User:
    try:
        if is_text := _are_strings(x):
            x = _character_ids(x)
            if _are_strings(y):
                y = _character_ids(y).squeeze(axis=1)
        features, labels = np.array(x), np.array(y)
        usable = features.dtype.kind in "biuf" and labels.dtype != object
    except ValueError:
        usable = False
    if not usable:
        raise InputError(
            f"{path}: user {name!r} must have numbers of one shape as x, and a label "
            "for each as y. Text as x must be strings of one length, each with one "
            "character as y."
        )
    if not features.shape[:1] == labels.shape[:1] == (size,):
        raise InputError(
            f"{path}: user {name!r} has x of shape {features.shape} and y of shape "
            f"{labels.shape}, but num_samples is {size}."
        )
    with np.errstate(over="ignore"):
        return _User(name, features.astype(np.float32), labels, is_text)


def _are_strings(values: object) -> bool:
    return isinstance(values, list) and all(isinstance(one, str) for one in values)


def _character_ids(texts: object) -> Array:
    """Return Unicode's numbers, which need no vocabulary that the data would give."""
    assert isinstance(texts, list)
    if len(set(map(len, texts))) != 1:
        raise ValueError
    joined = "".join(texts).encode("utf-32-le")
    return np.frombuffer(joined, "<i4").reshape(len(texts), -1)
