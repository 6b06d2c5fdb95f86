"""Structures of tensors: their types, their norms, and functions mapped over them."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar, cast

import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.bridge import refusals
from tff_secagg.errors import InputError, RoundAborted

Tensor: TypeAlias = tf.Tensor
Type: TypeAlias = tff.Type
Value: TypeAlias = tff.Value  # A placed value inside a federated computation.
Struct: TypeAlias = tff.structure.Struct  # How `apply` passes a structure of tensors.
Output: TypeAlias = tff.templates.MeasuredProcessOutput

_Checked = TypeVar("_Checked")
# Clipping scales slightly more, so that rounding never leaves a norm above its limit.
SHRINK = 1 - 2**-44
_SMALL = 1 << 16
_SAME_SIZE_INTEGER = {2: tf.int16, 4: tf.int32, 8: tf.int64}


def apply(function: Callable[..., object], *values: Value) -> Value:
    """Map a TensorFlow function over values that share a placement.

    Structures reach it as ``tff.structure.Struct``, so that its tensors are in the
    order of their type whatever Python containers the caller chose.
    """
    zipped = tff.federated_zip(values)
    parameter = _without_containers(zipped.type_signature.member)
    computation = tff.tensorflow.computation(lambda args: function(*args), parameter)
    return tff.federated_map(computation, zipped)


def _without_containers(type_: Type) -> Type:
    if not isinstance(type_, tff.StructType):
        return type_
    elements = tff.structure.iter_elements(type_)
    return tff.StructType([(name, _without_containers(t)) for name, t in elements])


def at_server(constant: object) -> Value:
    return tff.federated_value(constant, tff.SERVER)


def leaves(structure: Struct | Tensor | Type) -> list[Tensor | Type]:
    """Return the tensors of a ``Struct``, or the tensor types of a type."""
    return list(tff.structure.flatten(structure))


def dtypes(value_type: Type) -> list[tf.DType]:
    return [tf.as_dtype(leaf.dtype) for leaf in leaves(value_type)]


def shapes(value_type: Type) -> list[tf.TensorShape]:
    return [tf.TensorShape(leaf.shape) for leaf in leaves(value_type)]


def pack(value_type: Type, tensors: Sequence[Tensor]) -> object:
    """Arrange tensors in the structure and Python containers of a type."""
    if isinstance(value_type, tff.TensorType):
        return tensors[0]
    packed = tff.structure.pack_sequence_as(value_type, list(tensors))
    return tff.types.type_to_py_container(packed, value_type)


def numeric_type(value_type: object) -> Type:
    """Return the TFF type, which must hold only dense float and integer tensors."""
    checked = tff.types.tensorflow_to_type(value_type)
    if not _is_numeric(checked):
        raise InputError(
            "Only dense float and integer tensors, and structures of them, can be "
            f"aggregated, but the type is {checked}."
        )
    return checked


def weight_type(given: object) -> Type:
    """Return the TFF type, which must be that of one number."""
    checked = numeric_type(given)
    if not isinstance(checked, tff.TensorType) or checked.shape != ():
        raise InputError(f"A weight must be one number, but its type is {checked}.")
    return checked


def _is_numeric(type_: Type) -> bool:
    if isinstance(type_, tff.TensorType):
        dtype = tf.as_dtype(type_.dtype)
        return bool(dtype.is_floating or dtype.is_integer)
    container = getattr(type_, "python_container", None)
    return (
        isinstance(type_, tff.StructType)
        and container not in (tf.RaggedTensor, tf.SparseTensor)
        and all(_is_numeric(element) for element in type_)
    )


def double(value: Tensor | float) -> Tensor:
    """Convert to float64; ``tf.cast`` would take a Python float through float32."""
    if tf.is_tensor(value):
        return tf.cast(value, tf.float64)
    return tf.constant(float(value), tf.float64)


def times(tensor: Tensor, factor: Tensor) -> Tensor:
    """Multiply in float64. A factor of zero gives zeros, even from NaN."""
    return tf.math.multiply_no_nan(double(tensor), factor)


def floats(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.dtype.is_floating]


def any_of(flags: Sequence[Tensor]) -> Tensor:
    if not flags:
        return tf.constant(False)
    return tf.reduce_any(tf.stack(flags))


def all_finite(tensors: Sequence[Tensor]) -> Tensor:
    return ~any_of([~tf.reduce_all(tf.math.is_finite(t)) for t in floats(tensors)])


def extremes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest element as float64."""
    return double(tf.reduce_min(tensor)), double(tf.reduce_max(tensor))


def norm(tensors: Sequence[Tensor], order: float) -> Tensor:
    """Return the L1, L2 or L∞ norm of the float tensors together, as float64.

    It is not finite if an element is not.
    """
    every = floats(tensors)
    tensors = [joined([every[at] for at in group]) for group in _groups(every)]
    zero = double(0)
    if order == 1:
        return tf.add_n([zero, *(tf.reduce_sum(tf.abs(double(t))) for t in tensors)])
    if order == 2:
        if all(tensor.dtype != tf.float64 for tensor in tensors):
            return _euclidean([double(tensor) for tensor in tensors])
        # Only squares of float64 can leave float64's range.
        peak = tf.maximum(_peak(tensors), double(1e-300))
        return peak * _euclidean([double(tensor) / peak for tensor in tensors])
    return _peak(tensors)  # TensorFlow's maximum passes NaN on.


def clipping_scale(norm: Tensor, limit: Tensor) -> Tensor:
    """Return the factor, at most 1, that takes a value of this norm within a limit."""
    limit = double(limit)
    return tf.where(norm > limit, limit / norm * SHRINK, double(1))


def _groups(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Return groups of positions: each large tensor alone, and the small by dtype.

    Copying a small tensor into a shared vector costs less than running ops for it.
    """
    large, small = [], defaultdict[tf.DType, list[int]](list)
    for at, tensor in enumerate(tensors):
        size = tensor.shape.num_elements()
        if size is not None and size <= _SMALL:
            small[tensor.dtype].append(at)
        else:
            large.append([at])
    return [*large, *small.values()]


def elementwise(
    function: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]
) -> list[Tensor]:
    """Apply an elementwise function to each tensor, in few ops for any number."""
    results: dict[int, Tensor] = {}
    for group in _groups(tensors):
        members = [tensors[at] for at in group]
        whole = function(joined(members))
        results.update(zip(group, parted(whole, members), strict=True))
    return [results[at] for at in range(len(tensors))]


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors of one dtype into a vector. A lone one keeps its shape."""
    if len(tensors) == 1:
        return tensors[0]
    flat = tf.constant([-1])
    rows = [t if t.shape.rank == 1 else tf.reshape(t, flat) for t in tensors]
    return tf.concat(rows, 0)


def parted(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Split what `joined` made into tensors with the shapes of ``like``."""
    if len(like) == 1:
        return [vector]
    if not all(tensor.shape.is_fully_defined() for tensor in like):
        rows = tf.split(vector, tf.stack([tf.size(tensor) for tensor in like]))
        return [
            tf.ensure_shape(tf.reshape(row, tf.shape(tensor)), tensor.shape)
            for row, tensor in zip(rows, like, strict=True)
        ]
    rows = tf.split(vector, [tensor.shape.num_elements() for tensor in like])
    for at, tensor in enumerate(like):
        if tensor.shape.rank != 1:
            rows[at] = tf.reshape(rows[at], tensor.shape)
    return list(rows)


def _peak(tensors: Sequence[Tensor]) -> Tensor:
    ends = [end for low, high in map(extremes, tensors) for end in (-low, high)]
    return tf.reduce_max(tf.stack([double(0), *ends]))


def _euclidean(tensors: Sequence[Tensor]) -> Tensor:
    return tf.sqrt(2 * tf.add_n([double(0), *map(tf.nn.l2_loss, tensors)]))


def cast_nearest(tensor: Tensor, dtype: tf.DType) -> Tensor:
    """Narrow a float64 tensor. Integers stop at their dtype's ends, and never wrap."""
    if dtype.is_integer:
        highest = math.nextafter(int(dtype.max) + 1, 0)
        tensor = tf.clip_by_value(tf.math.rint(tensor), float(dtype.min), highest)
    return tf.cast(tensor, dtype)


def cast_saturating(tensor: Tensor, dtype: tf.DType) -> Tensor:
    """Narrow a float64 tensor to floats, which stop short of infinity."""
    largest = double(float(dtype.max))
    return tf.cast(tf.clip_by_value(tensor, -largest, largest), dtype)


def cast_towards_zero(tensor: Tensor, dtype: tf.DType) -> Tensor:
    """Narrow a float64 tensor so that no element grows, and so no norm does."""
    narrow = tf.cast(tensor, dtype)
    if dtype == tf.float64:
        return narrow
    # One less in a float's bits is the next float towards zero.
    integer = _SAME_SIZE_INTEGER[dtype.size]
    grew = tf.cast(tf.abs(double(narrow)) > tf.abs(tensor), integer)
    return tf.bitcast(tf.bitcast(narrow, integer) - grew, dtype)


def checked(value: _Checked, condition: Tensor, message: str) -> _Checked:
    """Return the tensors in ``value``; the round fails unless the condition holds."""
    with tf.control_dependencies(
        [tf.raw_ops.Assert(condition=condition, data=[message])]
    ):
        return cast(_Checked, tf.nest.map_structure(tf.identity, value))


def refused_if(
    condition: Tensor, error: InputError | RoundAborted, value: _Checked
) -> _Checked:
    """Return the tensors in ``value``; if the condition holds, raise ``error``."""
    return checked(value, ~condition, refusals.to_message(error))


def refused_if_any(count: Value, error: InputError, value: Value) -> Value:
    """Return a value at the server; if the count of clients is not 0, raise."""

    def refuse(count: Tensor, member: Struct) -> object:
        checked = refused_if(count > 0, error, leaves(member))
        return pack(value.type_signature.member, checked)

    return apply(refuse, count, value)


as_count = functools.partial(tf.cast, dtype=tf.int32)
