"""Reads files of arrays: NPZ, and MNIST's IDX."""

from __future__ import annotations

import gzip
import math
import re
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tff_secagg.data.checks import MAX_VALUES, Array, name_key
from tff_secagg.data.formats.arrays import Arrays
from tff_secagg.data.reading import Reading
from tff_secagg.errors import InputError
from tff_secagg.support.npz import read_npz

_FEATURES = ("x", "features", "images", "data", "inputs")
_LABELS = ("y", "label", "labels", "target", "targets", "class")
_CLIENTS = ("client", "clients", "clientid", "clientids")
_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IDX_NAME = re.compile(
    r"(?!\.).*?(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?"
)


def read_npz_file(path: Path, reading: Reading, *, labelled: bool) -> Arrays:
    """Read arrays such as x and y, or x_train, y_train, x_test and y_test."""
    arrays = read_npz(path, max_values=MAX_VALUES)
    listed = ", ".join(arrays)
    parts: dict[str, dict[str, Array]] = {"train": {}, "test": {}}
    for name, array in arrays.items():
        part, role = _part_and_role(name)
        if {name_key(name), role}.isdisjoint(map(name_key, reading.ignore)):
            if role in parts[part]:
                raise InputError(f"{path}: {name!r} repeats another of {listed}.")
            parts[part][role] = array
    train, test = parts["train"], parts["test"]
    if not train and not labelled:
        train, test = test, {}

    def find(what: str, roles: Sequence[str], given: str | None = None) -> str | None:
        if given:
            roles = [_part_and_role(given)[1]]
        found = [role for role in roles if role in train]
        if len(found) > 1:
            raise InputError(
                f"{path}: {' and '.join(found)} could each be the {what}. Leave one "
                "out with `ignore=`."
            )
        if given and not found and labelled:
            raise InputError(f"{path} has no array {given!r}. It has: {listed}.")
        return next(iter(found), None)

    y = find("labels", _LABELS, reading.label)
    clients = find("clients", _CLIENTS, reading.client)
    if y is None and labelled:
        raise InputError(f"{path}: name the labels with `label=`. It has: {listed}.")
    others = [role for role in train if role not in (y, clients)]
    x = next(iter(others), None)
    if len(others) != 1:
        x = find("features", _FEATURES)
    if x is None or x in (y, clients):
        raise InputError(f"{path}: call the array of features x. It has: {listed}.")
    xs = [part[x] for part in (train, test) if x in part]
    if y is None or not labelled:
        return Arrays(str(path), xs, [])
    if (x in test) != (y in test):
        raise InputError(f"{path}: the test part needs both {x} and {y}: {listed}.")
    ys = [part[y] for part in (train, test) if y in part]
    return Arrays(str(path), xs, ys, train.get(clients or ""))


def _part_and_role(name: str) -> tuple[str, str]:
    """Split a name such as "x_test" into its part, "test", and its role, "x"."""
    key = name_key(name)
    for part in ("train", "test"):
        role = key.removeprefix(part).removesuffix(part)
        if role and role != key:
            return part, role
    return "train", key


def read_idx_folder(folder: Path, *, labelled: bool) -> Arrays:
    """Read train-images-idx3-ubyte, its labels and the t10k pair, gzipped or not."""
    files: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        match = _IDX_NAME.fullmatch(path.name.lower())
        if match and path.is_file():
            first = files.setdefault((match[1].replace("t10k", "test"), match[2]), path)
            if path.name not in (first.name, f"{first.name}.gz"):
                raise InputError(
                    f"{folder} holds both {first.name} and {path.name}. Keep one data "
                    "set in a folder."
                )
    parts, kinds = {part for part, _ in files}, {"images": 3}
    if labelled or not parts:
        parts.add("train")
        kinds["labels"] = 1
    read: dict[str, list[Array]] = {"images": [], "labels": []}
    room = MAX_VALUES
    for part in sorted(parts, reverse=True):
        for kind, rank in kinds.items():
            if (part, kind) not in files:
                name = f"{part.replace('test', 't10k')}-{kind}-idx{rank}-ubyte"
                raise InputError(f"{folder} has no {name}, gzipped or not.")
            read[kind].append(_read_idx(files[part, kind], room))
            room -= read[kind][-1].size
    return Arrays(str(folder), read["images"], read["labels"])


def _read_idx(path: Path, room: int) -> Array:
    """Read one file, unless its header promises more than ``room`` values."""
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"  # Browsers unpack but keep the name.
    try:
        with gzip.open(path) if gzipped else path.open("rb") as file:
            zero, code, rank = struct.unpack(">HBB", file.read(4))
            if zero or code not in _IDX_DTYPES or not 1 <= rank <= 8:
                raise InputError(f"{path} is not an IDX file.")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            if math.prod(shape) > room:
                raise InputError(
                    f"{path} holds {math.prod(shape):,} values, and the limit for a "
                    f"data set is {MAX_VALUES:,}."
                )
            dtype = np.dtype(_IDX_DTYPES[code])
            size = math.prod(shape) * dtype.itemsize
            content = file.read(size + 1)
    except (struct.error, EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{path} is truncated or damaged.") from None
    if len(content) != size:
        problem = "is truncated" if len(content) < size else "has bytes left over"
        raise InputError(f"{path} {problem}: its header gives the shape {shape}.")
    return np.frombuffer(content, dtype).reshape(shape)
