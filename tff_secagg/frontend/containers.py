"""Pairs the parts of a Python container with the fields of a TFF type."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence, ValuesView

import attrs
import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.errors import InputError
from tff_secagg.frontend import types


class ArgumentError(InputError, TypeError):
    """An argument does not have its declared type. Stock TFF raises TypeError."""


def subject(path: types.Path) -> str:
    return f"`{types.path_text(path)}`" if path else "the argument"


def mismatch(path: types.Path, expected: str, value: object) -> ArgumentError:
    kind = type(value).__name__
    return ArgumentError(f"{subject(path)} should be {expected}, but is a {kind}.")


def elements(
    value: object, struct_type: tff.StructType, path: types.Path
) -> list[tuple[object, tff.Type, types.Path]]:
    """Pair a container's elements with their types, by name if both have names."""
    fields = types.fields(struct_type)
    keys = [key for key, _ in fields]
    named = by_name(value)
    pairs_by_name = named is not None and all(isinstance(key, str) for key in keys)
    if named is not None and pairs_by_name:
        if set(named) != set(keys):
            raise ArgumentError(
                f"{subject(path)} needs the fields {keys}, but has {list(named)}."
            )
        values = [named[key] for key in keys]
    elif named is not None:
        values = list(named.values())
    elif isinstance(value, list | tuple | tff.structure.Struct | np.ndarray):
        values = list(value)
    else:
        raise mismatch(path, str(struct_type), value)
    if len(values) != len(fields):
        raise ArgumentError(
            f"{subject(path)} needs {len(fields)} elements, as in {struct_type}, "
            f"but has {len(values)}."
        )
    if not pairs_by_name:
        _check_names_agree(keys, list(named or _names(value)), path)
    return [(v, t, (*path, key)) for v, (key, t) in zip(values, fields, strict=True)]


def _check_names_agree(
    keys: Sequence[str | int], names: Sequence[object], path: types.Path
) -> None:
    """Elements that are paired by position must not have two different names."""
    for key, name in zip(keys, names, strict=False):
        if isinstance(key, str) and isinstance(name, str) and key != name:
            raise ArgumentError(
                f"{subject(path)} has {name!r} in the place of {key!r}."
            )


def _names(value: object) -> list[str | None]:
    """Return the names of a structure that has them for only some of its elements."""
    if not isinstance(value, tff.structure.Struct):
        return []
    return [name for name, _ in tff.structure.to_elements(value)]


def by_name(value: object) -> Mapping[object, object] | None:
    """Return a container's elements by name, or None if they have only positions."""
    if type(value) in (tuple, list):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tff.structure.Struct):
        pairs = tff.structure.to_elements(value)
        return dict(pairs) if all(name for name, _ in pairs) else None
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    if isinstance(value, pd.Series | pd.DataFrame):
        return dict(
            zip(_distinct(value.keys()), (v for _, v in value.items()), strict=True)
        )
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None)
    elif isinstance(value, tf.SparseTensor):
        names = ("indices", "values", "dense_shape")
    elif isinstance(value, tf.RaggedTensor):
        names = ("flat_values", "nested_row_splits")
    elif attrs.has(kind := type(value)):
        names = attrs.fields_dict(kind)
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        names = None
    if names is None:
        return None
    return {name: getattr(value, name) for name in names}


def _distinct(labels: pd.Index) -> list[object]:
    if labels.has_duplicates:
        twice = labels[labels.duplicated()][0]
        raise ArgumentError(f"An argument has two fields called {twice!r}.")
    return list(labels)


def rows(value: object, row_type: tff.Type) -> object:
    """Let a pandas object or a dictionary's values be indexed by position."""
    if isinstance(value, ValuesView):
        return list(value)
    if isinstance(value, pd.DataFrame) and isinstance(row_type, tff.StructType):
        # Column by column, since one array would turn integers into floats.
        columns = [column.to_numpy() for _, column in value.items()]
        records: Sequence[tuple[object, ...]] = list(zip(*columns, strict=True))
        if not any(isinstance(label, str) for label in value.columns):
            return records
        names = _distinct(value.columns)
        return [dict(zip(names, record, strict=True)) for record in records]
    if isinstance(value, pd.Series | pd.DataFrame):
        return value.to_numpy()
    return value
