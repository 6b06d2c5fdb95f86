"""Features of new rows, for a trained model to predict from. No row is left out."""

from __future__ import annotations

import dataclasses
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from tff_secagg.data.checks import Array, name_key, some
from tff_secagg.data.examples import Examples
from tff_secagg.data.formats.array_sites import part_arrays
from tff_secagg.data.formats.arrays import Arrays, array_features
from tff_secagg.data.preprocessing import Preprocessing
from tff_secagg.data.reading import Reading
from tff_secagg.data.sources import Part, Source, is_frame, leaf_files, parts_of
from tff_secagg.data.tables.opening import open_table
from tff_secagg.data.tables.stack import CLIENTS, LABELS
from tff_secagg.errors import InputError


def load_features(
    source: Source | Array, preprocessing: Preprocessing | None, reading: Reading
) -> tuple[Array, pd.Index]:
    """Return one row of features for each row of a source, and an index of the rows.

    Args:
        source: Anything that `load` takes, or a bare array. Labels are passed over.
        preprocessing: That of a model which was trained on a table, or else None.
        reading: Options that do not apply to the source are passed over, since they
            may be those by which the model's own data was read.

    Returns:
        The features, and a DataFrame's own index or else the rows' positions. For
        sites the index has the levels "site" and "row".
    """
    if _is_nested_list(source):
        source = np.array(source, object if preprocessing else None)
    parts = parts_of(source)
    xs, indexes = [], []
    for part in parts.parts:
        if isinstance(part.content, tuple):
            x = part.content[0]
            part = Part(part.name, x if is_frame(x) else np.asarray(x))
        if preprocessing is None:
            xs.append(_as_arrays(part, reading))
        else:
            xs.append(_as_table(part, preprocessing, reading))
        if xs[-1].shape[1:] != xs[0].shape[1:]:
            raise InputError(
                f"{part.name} has rows of shape {xs[-1].shape[1:]}, but "
                f"{parts.parts[0].name} of shape {xs[0].shape[1:]}."
            )
        indexes.append(_index(part, len(xs[-1])))
    if parts.sites is None:
        return xs[0], indexes[0]
    sites = np.repeat(np.array(parts.sites, object), [len(x) for x in xs])
    first, *others = (index.to_flat_index() for index in indexes)
    levels = [sites, first.append(others)]
    return np.concatenate(xs), pd.MultiIndex.from_arrays(levels, names=["site", "row"])


def _is_nested_list(source: object) -> bool:
    """Tell rows that were typed out, such as [[5.5, 1]], from a list of sites."""
    if not isinstance(source, list) or not source:
        return False
    if not all(isinstance(row, list) for row in source):
        return False
    if len(set(map(len, source))) > 1:
        raise InputError("The rows differ in length.")
    return True


def _index(part: Part, rows: int) -> pd.Index:
    if isinstance(part.content, pd.DataFrame):
        return part.content.index
    return pd.RangeIndex(rows)


def _as_table(part: Part, preprocessing: Preprocessing, reading: Reading) -> Array:
    """Encode the rows for a model that was trained on a table."""
    content = part.content
    names = list(dict.fromkeys(preprocessing._sources))
    if isinstance(content, Examples) and content.preprocessing is not None:
        if content.preprocessing._columns == preprocessing._columns:
            return content.x
        own, needed = content.preprocessing, preprocessing
        has_numbers = set(needed._numeric) <= set(own._numeric)
        if has_numbers and set(needed._categorical) <= set(own._categorical):
            return preprocessing._encode(own._decode(content.x))
    # An array with a value for each column has them in the order of training.
    if isinstance(content, np.ndarray) and content.shape[1:] == (len(names),):
        content = pd.DataFrame(content, columns=names).infer_objects()
    elif not part.is_table:
        raise InputError(
            f"{part.name} is not a table, and the model was trained on one. Give a "
            f"file or a DataFrame with the columns {some(map(repr, names), 20)}."
        )
    reading = dataclasses.replace(reading, keeps_empty_rows=True)
    table = open_table(part.name, content, reading, preprocessing._categorical)
    raw = preprocessing._read(table, reading.decimal)
    for name, values in preprocessing._new_categories(raw).items():
        warnings.warn(
            f"{part.name}: the model never saw {some(map(repr, values))} in {name!r}, "
            "and takes such cells for none of its categories.",
            stacklevel=4,
        )
    return preprocessing._encode(raw)


def _as_arrays(part: Part, reading: Reading) -> Array:
    """Scale the rows for a model that was trained on arrays."""
    content = part.content
    if isinstance(content, Examples):
        return content.x
    if isinstance(content, pd.DataFrame):
        return array_features(Arrays(part.name, [_numbers_of(part, reading)], []))
    if part.is_table:
        raise InputError(
            f"{part.name} is a table, and the model was trained on arrays, whose "
            "columns have no names. Give an array or an NPZ file."
        )
    own = Reading()
    if isinstance(content, Path) and content.suffix.lower() == ".npz":
        own = Reading(label=reading.label, client=reading.client, ignore=reading.ignore)
    elif isinstance(content, Path) and leaf_files(content):
        own = Reading(encoding=reading.encoding)
    return array_features(part_arrays(part, own, labelled=False))


def _numbers_of(part: Part, reading: Reading) -> Array:
    """Take a DataFrame of numbers for an array, less its labels and clients."""
    frame = pd.DataFrame(part.content)
    roles = filter(None, (reading.label, reading.client, *reading.ignore))
    unused = {*LABELS, *CLIENTS, *(name_key(str(name)) for name in roles)}
    frame = frame.loc[:, [name_key(str(name)) not in unused for name in frame.columns]]
    for name, dtype in frame.dtypes.items():
        if dtype.kind not in "biuf":
            raise InputError(
                f"{part.name}: the column {name!r} is not numbers, and the model was "
                "trained on arrays. Give the features alone."
            )
    if all(dtype == np.uint8 for dtype in frame.dtypes):
        return np.asarray(frame.to_numpy())
    return np.asarray(frame.to_numpy(np.float64, na_value=np.nan))
