"""Checks one party's Python value against its TFF type, and flattens it to tensors."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial

import cachetools
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.python.data.util import nest as dataset_nest

from tff_secagg.bridge.field_order import depends_on_containers
from tff_secagg.executor import building, datasets
from tff_secagg.executor.pipelines import batches
from tff_secagg.executor.pipelines.maps import NeedsTfData
from tff_secagg.executor.tensors import Array, as_tensor
from tff_secagg.frontend import containers, types
from tff_secagg.frontend.containers import ArgumentError, mismatch, subject
from tff_secagg.plan.nodes import SequenceSpec, TensorSpec

# The kinds of NumPy data that a dtype of each kind accepts. "V" is bfloat16, and
# "O" holds Python integers that are too large for NumPy.
_ACCEPTED = {"b": "b", "i": "iuO", "u": "iuO", "f": "iufV", "V": "iufV", "c": "iufc"}


def to_tensors(
    value: object, type_spec: tff.Type, path: types.Path, as_slices: bool = False
) -> list[tf.Tensor]:
    """Return the leaves of ``value``.

    Args:
        value: What the user gave.
        type_spec: Its declared type.
        path: Its name in errors.
        as_slices: Give a dataset as `SlicedBatches`, or else as `Unsliced`.
    """
    tensors = []
    for leaf, own_type, at in _leaves(value, type_spec, path):
        if isinstance(own_type, tff.TensorType):
            spec = types.tensor_spec(own_type)
            tensors.append(as_tensor(_array(leaf, spec, at), spec))
        else:
            tensors.append(_sequence(leaf, own_type.element, at, as_slices))
    return tensors


def to_arrays(value: object, type_spec: tff.Type, path: types.Path) -> list[Array]:
    """Return the leaves of a value that holds no dataset. They may share its memory."""
    leaves = _leaves(value, type_spec, path)
    return [
        _array(leaf, types.tensor_spec(own_type), at) for leaf, own_type, at in leaves
    ]


def _leaves(
    value: object, type_spec: tff.Type, path: types.Path
) -> Iterator[tuple[object, tff.Type, types.Path]]:
    if isinstance(type_spec, tff.TensorType | tff.SequenceType):
        yield value, type_spec, path
    elif isinstance(type_spec, tff.FederatedType):
        yield from _leaves(value, type_spec.member, path)
    else:
        for element in containers.elements(value, type_spec, path):
            yield from _leaves(*element)


def _array(value: object, spec: TensorSpec, path: types.Path) -> Array:
    try:
        array = np.asarray(value, object if spec.dtype == object else None)
        if array.dtype.kind in "fO" and spec.dtype.kind in "iu":
            array = _python_integers(value, array)
    except (TypeError, ValueError):
        raise mismatch(path, str(spec), value) from None
    if not spec.allows(array.shape):
        raise ArgumentError(
            f"{subject(path)} should have shape {spec.shape}, but has {array.shape}."
        )
    if spec.dtype == object:
        if not all(isinstance(one, str | bytes) for one in array.flat):
            array = np.vectorize(_unwrapped, [object])(array)
            if not all(isinstance(one, str | bytes) for one in array.flat):
                raise mismatch(path, str(spec), value)
    elif array.dtype != spec.dtype:
        array = _cast(array, spec, path)
    return array


def _unwrapped(value: object) -> object:
    return value.numpy() if isinstance(value, tf.Tensor) else value


def _python_integers(value: object, array: Array) -> Array:
    """NumPy turns a list with both small and huge integers into floats; undo that."""
    exact = np.asarray(value, object)
    if all(type(one) is int for one in exact.flat):
        return exact
    return array.astype(float)


def _cast(array: Array, spec: TensorSpec, path: types.Path) -> Array:
    integers = spec.dtype.kind in "iu"
    if array.size and array.dtype.kind not in _ACCEPTED[spec.dtype.kind]:
        raise ArgumentError(f"{subject(path)} should be {spec}, not {array.dtype}.")
    if integers:
        limits = np.iinfo(spec.dtype.name)
        if not array.size or (
            limits.min <= int(array.min()) <= int(array.max()) <= limits.max
        ):
            return array.astype(spec.dtype)
    else:
        with np.errstate(over="ignore"):
            cast = array.astype(spec.dtype)
        if np.count_nonzero(np.isinf(cast)) == np.count_nonzero(np.isinf(array)):
            return cast
    raise ArgumentError(f"{subject(path)} has a value that {spec} cannot hold.")


def _sequence(
    value: object, element_type: tff.Type, path: types.Path, as_slices: bool
) -> tf.Tensor:
    if isinstance(value, tf.data.Dataset):
        spec, order = _spec_and_order(value, element_type, path)
        as_dataset = partial(_variant_of, value, order, spec)
        wanted = tuple(map(order.index, spec.known_order))
        sliced = partial(batches.of_dataset, value, wanted, as_dataset)
    else:
        spec = types.sequence_spec(element_type)
        listed = containers.rows(value, element_type)
        if not isinstance(listed, list | tuple | np.ndarray):
            raise mismatch(path, "a tf.data.Dataset or a list", value)
        rows = [
            to_arrays(row, element_type, (*path, at)) for at, row in enumerate(listed)
        ]
        as_dataset = partial(batches.dataset_of_arrays, rows, spec)
        sliced = partial(batches.of_arrays, rows, spec)
    if not as_slices:
        return as_dataset()
    try:
        return sliced()
    except NeedsTfData as reason:
        return batches.Unsliced(as_dataset(), str(reason))


def _variant_of(
    dataset: tf.data.Dataset, order: tuple[int, ...], spec: SequenceSpec
) -> tf.Tensor:
    variant = datasets.as_new(dataset)
    if order == spec.order:
        return variant
    return datasets.reorder(variant, replace(spec, order=order), spec)


# Most clients' elements have one structure, and checking it takes as long as a step of
# training. An entry keeps its TFF type alive, so that the id in its key stays unique.
_checked = cachetools.LRUCache[
    tuple[Hashable, int], tuple[SequenceSpec, tuple[int, ...], object]
](64)


@building.alone()
def _spec_and_order(
    dataset: tf.data.Dataset, element_type: tff.Type, path: types.Path
) -> tuple[SequenceSpec, tuple[int, ...]]:
    """Check a dataset's elements. Return their description, and `_order_of`."""
    key = datasets.structure_key(dataset.element_spec), id(element_type)
    if key not in _checked:
        spec = types.sequence_spec(element_type)
        order = _order_of(dataset, element_type, path)
        if order != spec.order and _lost_its_containers(element_type):
            raise ArgumentError(
                f"{subject(path)} should hold mappings with the fields of "
                f"{element_type}. This computation's type has lost its containers, so "
                "the order of any other container's fields cannot be checked."
            )
        _checked[key] = spec, order, element_type
    return _checked[key][:2]


def _lost_its_containers(element_type: tff.Type) -> bool:
    bare = not isinstance(element_type, tff.StructWithPythonType)
    return bare and depends_on_containers(element_type)


def _order_of(
    dataset: tf.data.Dataset, element_type: tff.Type, path: types.Path
) -> tuple[int, ...]:
    """Return the leaf of the type that each of a dataset's components fills."""
    components = dataset_nest.flatten(dataset.element_spec)
    numbered = dataset_nest.pack_sequence_as(
        dataset.element_spec, list(range(len(components)))
    )

    def matched(part: object, part_type: tff.Type) -> Iterator[int]:
        if isinstance(part_type, tff.StructType):
            has_names = all(isinstance(key, str) for key, _ in types.fields(part_type))
            if containers.by_name(part) and not has_names:
                raise ArgumentError
            for element, own_type, _ in containers.elements(part, part_type, path):
                yield from matched(element, own_type)
        elif isinstance(part, int) and _fits(components[part], part_type):
            yield part
        else:
            raise ArgumentError

    try:
        return tuple(np.argsort(list(matched(numbered, element_type))).tolist())
    except ArgumentError:
        raise _other_elements(dataset, element_type, path) from None


def _fits(component: tf.TypeSpec, leaf_type: tff.TensorType) -> bool:
    spec = types.tensor_spec(leaf_type)
    if not isinstance(component, tf.TensorSpec) or component.dtype != spec.dtype:
        return False
    if component.shape.rank is None:
        return spec.shape is None
    return spec.allows(tuple(component.shape))


def _other_elements(
    dataset: tf.data.Dataset, expected: tff.Type, path: types.Path
) -> ArgumentError:
    problem = f"{subject(path)} should have elements of type {expected}, but has"
    try:
        actual = tff.types.tensorflow_to_type(dataset.element_spec)
    except TypeError:  # TFF has no type for sparse or ragged elements.
        return ArgumentError(f"{problem} {dataset.element_spec}.")
    wanted, given = (types.sequence_spec(one).leaves for one in (expected, actual))
    unbatched = all(
        one and other and one.shape and one.shape[1:] == other.shape
        for one, other in itertools.zip_longest(wanted, given)
    )
    message = f"{problem} {actual}."
    if unbatched:
        message += " Batch the dataset, as with .batch(20)."
    return ArgumentError(message)
