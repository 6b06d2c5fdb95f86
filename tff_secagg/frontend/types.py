"""TFF types as flat lists of tensors and sequences."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import tensorflow_federated as tff

from tff_secagg.bridge.field_order import dataset_order
from tff_secagg.errors import UnsupportedError
from tff_secagg.plan.nodes import SequenceSpec, Spec, TensorSpec

Path = tuple[str | int, ...]


def fields(struct_type: tff.StructType) -> list[tuple[str | int, tff.Type]]:
    """Return a structure's elements, each under its name or else its position."""
    elements = tff.structure.iter_elements(struct_type)
    return [(name or at, element) for at, (name, element) in enumerate(elements)]


def typed_leaves(
    type_spec: tff.Type | None, path: Path = ()
) -> Iterator[tuple[Path, tff.Type]]:
    """Yield the path and type of each tensor and sequence in a type."""
    if isinstance(type_spec, tff.TensorType | tff.SequenceType):
        yield path, type_spec
    elif isinstance(type_spec, tff.FederatedType):
        yield from typed_leaves(type_spec.member, path)
    elif isinstance(type_spec, tff.StructType):
        for key, element in fields(type_spec):
            yield from typed_leaves(element, (*path, key))
    elif type_spec is not None:
        raise UnsupportedError(
            f"{path_text(path) or 'The value'} has type {type_spec}, but only tensors, "
            "sequences and structures of them can stand here."
        )


def leaves(type_spec: tff.Type | None, path: Path = ()) -> Iterator[tuple[Path, Spec]]:
    """Yield the path and description of each tensor and sequence in a type."""
    for own_path, leaf in typed_leaves(type_spec, path):
        if isinstance(leaf, tff.TensorType):
            yield own_path, tensor_spec(leaf)
        else:
            yield own_path, sequence_spec(leaf.element)


def tensor_spec(tensor_type: tff.TensorType) -> TensorSpec:
    dtype = np.dtype(tensor_type.dtype)
    if dtype.kind in "US":  # Strings have no fixed length here.
        dtype = np.dtype(object)
    shape = tensor_type.shape
    return TensorSpec(dtype, None if shape is None else tuple(shape))


def sequence_spec(element_type: tff.Type) -> SequenceSpec:
    """Describe a dataset. As in TFF, names without a container stand for a mapping."""
    specs = [spec for _, spec in leaves(element_type)]
    tensors = tuple(spec for spec in specs if isinstance(spec, TensorSpec))
    if len(tensors) < len(specs):
        raise UnsupportedError(
            f"tff_secagg cannot run sequences of sequences, as in {element_type}*."
        )
    return SequenceSpec(tensors, dataset_order(element_type))


def is_per_client(type_spec: tff.Type) -> bool:
    return isinstance(type_spec, tff.FederatedType) and not type_spec.all_equal


def path_text(path: Path) -> str:
    """Write a path as Python would: ``state.weights[0]``."""
    parts = (f".{key}" if isinstance(key, str) else f"[{key}]" for key in path)
    return "".join(parts).removeprefix(".")


def name_in(path: Path) -> str:
    """Write a path from its first name on; empty if it has only positions."""
    for at, key in enumerate(path):
        if isinstance(key, str):
            return path_text(path[at:])
    return ""
