"""Examples from files of arrays: NPZ, and MNIST's IDX."""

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
from tff_secagg.data.examples import Examples
from tff_secagg.data.labels import client_names, encode_labels
from tff_secagg.errors import InputError
from tff_secagg.support.npz import read_npz

_FEATURES = ("x", "features", "images", "data", "inputs")
_LABELS = ("y", "label", "labels", "target", "targets", "class")
_CLIENTS = ("client", "clients", "clientid", "clientids")
DIVIDED = "unsigned bytes were taken for pixels and divided by 255"
_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IDX_NAME = re.compile(
    r"(?!\.).*?(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?"
)


def load_npz(
    path: Path,
    label: str | None,
    client: str | None,
    ignore: Sequence[str],
    task: str | None,
) -> Examples:
    """Load arrays such as x and y, or x_train, y_train, x_test and y_test."""
    arrays = read_npz(path, max_values=MAX_VALUES)
    listed = ", ".join(arrays)
    parts: dict[str, dict[str, Array]] = {"train": {}, "test": {}}
    for name, array in arrays.items():
        part, role = _part_and_role(name)
        if {name_key(name), role}.isdisjoint(map(name_key, ignore)):
            if role in parts[part]:
                raise InputError(f"{path}: {name!r} repeats another of {listed}.")
            parts[part][role] = array
    train, test = parts["train"], parts["test"]

    def find(what: str, roles: Sequence[str], given: str | None = None) -> str | None:
        if given:
            roles = [_part_and_role(given)[1]]
        found = [role for role in roles if role in train]
        if len(found) > 1:
            raise InputError(
                f"{path}: {' and '.join(found)} could each be the {what}. Leave one "
                "out with `ignore=`."
            )
        if given and not found:
            raise InputError(f"{path} has no array {given!r}. It has: {listed}.")
        return next(iter(found), None)

    y, clients = find("labels", _LABELS, label), find("clients", _CLIENTS, client)
    if y is None:
        raise InputError(f"{path}: name the labels with `label=`. It has: {listed}.")
    others = [role for role in train if role not in (y, clients)]
    x = next(iter(others), None)
    if len(others) != 1:
        x = find("features", _FEATURES)
    if x is None or x in (y, clients):
        raise InputError(f"{path}: call the array of features x. It has: {listed}.")
    if (x in test) != (y in test):
        raise InputError(f"{path}: the test part needs both {x} and {y}: {listed}.")
    pairs = [(part[x], part[y]) for part in (train, test) if x in part]
    return array_examples(path, pairs, train.get(clients or ""), task)


def _part_and_role(name: str) -> tuple[str, str]:
    """Split a name such as "x_test" into its part, "test", and its role, "x"."""
    key = name_key(name)
    for part in ("train", "test"):
        role = key.removeprefix(part).removesuffix(part)
        if role and role != key:
            return part, role
    return "train", key


def load_idx(folder: Path, task: str | None) -> Examples:
    """Load train-images-idx3-ubyte, its labels and the t10k pair, gzipped or not."""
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
    pairs, room = [], MAX_VALUES
    for part in sorted({"train"} | {part for part, _ in files}, reverse=True):
        for kind, rank in (("images", 3), ("labels", 1)):
            if (part, kind) not in files:
                name = f"{part.replace('test', 't10k')}-{kind}-idx{rank}-ubyte"
                raise InputError(f"{folder} has no {name}, gzipped or not.")
        images = _read_idx(files[part, "images"], room)
        room -= images.size
        pairs.append((images, _read_idx(files[part, "labels"], room)))
    return array_examples(folder, pairs, None, task)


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


def array_examples(
    path: Path,
    pairs: list[tuple[Array, Array]],
    clients: Array | None,
    task: str | None,
) -> Examples:
    """Join the features and labels to train on and, if given, those to test on."""
    for x, y in pairs:
        if not x.ndim or not y.ndim or len(x) != len(y) or not x.size:
            raise InputError(
                f"{path}: features of shape {x.shape} and labels of shape {y.shape} do "
                "not give one row for each example."
            )
        if x.shape[1:] != pairs[0][0].shape[1:]:
            raise InputError(
                f"{path}: training examples have the shape {pairs[0][0].shape[1:]}, "
                f"but test examples {x.shape[1:]}."
            )
    trained = len(pairs[0][0])

    def place(row: int) -> str:
        if row < trained:
            return f"{path}, row {row} (counting from 0)"
        return f"{path}, test row {row - trained} (counting from 0)"

    x = np.concatenate([_as_features(path, x) for x, _ in pairs])
    finite = np.isfinite(x).reshape(len(x), -1)
    if not finite.all():
        row, column = divmod(int(finite.argmin()), finite.shape[1])
        raise InputError(f"{place(row)}, column {column}: not a finite float32.")
    classes: tuple[str, ...] = ()
    if task == "regression":
        y = np.concatenate([_as_targets(path, y) for _, y in pairs])
        if not np.isfinite(y).all():
            bad = int(np.isfinite(y).argmin())
            raise InputError(f"{place(bad)}: the target is not a finite float32.")
    else:
        labels = np.concatenate([_as_labels(path, y) for _, y in pairs])
        y, classes = encode_labels(labels, place, task)
    if clients is not None:
        if clients.shape not in ((trained,), (trained, 1)):
            raise InputError(
                f"{path}: clients of shape {clients.shape} for {trained} examples."
            )
        names = client_names(clients.ravel(), place)
        clients = np.concatenate([names, np.full(len(x) - trained, "")])
    held_out = None
    if len(pairs) > 1:
        held_out = np.arange(len(x)) >= trained
    examples = Examples(
        x, y, classes, clients, None, held_out, task or "classification"
    )
    parts = [f"Read {len(x):,} examples of shape {x.shape[1:]} from {path}"]
    if any(features.dtype == np.uint8 for features, _ in pairs):
        parts.append(DIVIDED)
    if classes:
        parts.append(f"{len(classes):,} classes")
    if clients is not None:
        parts.append(f"{len(set(clients[:trained])):,} clients")
    if held_out is not None:
        parts.append(f"{len(x) - trained:,} of them to test on")
    return examples._with(None, "; ".join(parts))


def _as_targets(path: Path, y: Array) -> Array:
    if y.size != len(y) or y.dtype.kind not in "biuf":
        raise InputError(
            f"{path}: regression needs one number for each example, not {y.dtype} "
            f"of shape {y.shape}."
        )
    with np.errstate(over="ignore"):
        return y.ravel().astype(np.float32)


def _as_features(path: Path, x: Array) -> Array:
    if x.dtype.kind not in "biuf":
        raise InputError(f"{path}: the features are {x.dtype}, not real numbers.")
    with np.errstate(over="ignore"):
        features = x.astype(np.float32, copy=False)
    if x.dtype == np.uint8:
        features /= 255
    if features.ndim == 1:
        return features[:, None]
    return features


def _as_labels(path: Path, y: Array) -> Array:
    if y.size == len(y):
        return y.ravel()
    is_numeric_table = y.ndim == 2 and y.dtype.kind in "biuf"
    if is_numeric_table and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        return np.asarray(y.argmax(1))
    raise InputError(
        f"{path}: labels of shape {y.shape} are neither one for each row nor one-hot."
    )
