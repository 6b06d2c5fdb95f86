"""Tensors at run time, and the bytes in which they travel outside a secure sum.

Every client's values cross between NumPy and TensorFlow, and the public conversions
copy more often than they need to. `as_array` and `as_tensor` do it with the fewest
copies.

`encode` and `decode` give broadcasts and plain uploads a real form on the wire, so that
traffic can be counted and hooks can alter it. A message is a version byte, and then for
each tensor a header (dtype, rank, length of the content), its dimensions, and its
content. Integers in headers and dimensions are little-endian.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.eager import context
from tensorflow.python.framework.ops import EagerTensor

from tff_secagg.errors import InputError
from tff_secagg.executor import datasets
from tff_secagg.plan.nodes import DType, Spec, TensorSpec

Array: TypeAlias = NDArray[np.generic]
# A client's compiled steps pass arrays, NumPy's scalars and bytes to each other and to
# the upload. Everything else takes tensors.
Value: TypeAlias = tf.Tensor | Array | np.generic | bytes

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"

_VIEW_OF_TENSOR = EagerTensor._numpy_internal
_VERSION = b"\x01"
_HEADER = struct.Struct("<BBQ")
# TensorFlow takes over an array without a copy if it starts at a multiple of 64 bytes.
_ALIGNMENT, _WORTH_ALIGNING = 64, 1 << 16


def on_cpu() -> AbstractContextManager[object]:
    """Return a scope in which eager ops run on the first CPU."""
    if context.context().device_name == CPU:  # Entering one takes as long as ten ops.
        return nullcontext()
    scope: AbstractContextManager[object] = tf.device(CPU)
    return scope


def as_array(value: Value) -> Array:
    """View a value without copying it. The view must not be written to."""
    own = _VIEW_OF_TENSOR(value) if type(value) is EagerTensor else value
    if type(own) is bytes:  # NumPy's own string type would drop trailing zeros.
        return np.asarray(own, object)
    return np.asarray(own)


def as_tensor(value: object, spec: TensorSpec) -> tf.Tensor:
    return _copied(np.asarray(value, spec.dtype))


def to_tensor(value: Value) -> tf.Tensor:
    """Return a tensor as it is, and a copy of an array."""
    return value if type(value) is EagerTensor else _copied(as_array(value))


def _copied(array: Array) -> tf.Tensor:
    """Copy an array. tf.constant does so twice, after a dispatch that is slower yet."""
    eager = context.context()
    eager.ensure_initialized()
    return EagerTensor(copy_of(array), eager.device_name, _dtype_number(array.dtype))


@functools.cache
def _dtype_number(dtype: DType) -> int:
    return int(tf.as_dtype(dtype).as_datatype_enum)


def copy_of(array: Array) -> Array:
    """Return a copy whose memory TensorFlow can take over."""
    if array.nbytes < _WORTH_ALIGNING or array.dtype == object:
        return array.copy()
    room = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def encode(values: Sequence[Value]) -> bytes:
    return b"".join([_VERSION, *(part for value in values for part in _parts(value))])


def sizes(values: Sequence[Value]) -> list[tuple[int, int]]:
    """Return each tensor's number of values and of encoded bytes."""
    counts = [1 if is_dataset(value) else as_array(value).size for value in values]
    return [(n, sum(map(len, _parts(v)))) for n, v in zip(counts, values, strict=True)]


def is_dataset(value: Value) -> bool:
    return getattr(value, "dtype", None) is tf.variant


def _parts(value: Value) -> list[bytes | memoryview]:
    content: bytes | memoryview
    shape: tuple[int, ...] = ()
    if is_dataset(value):
        dtype, content = tf.variant.as_datatype_enum, datasets.serialize(value)
    else:
        array = as_array(value)
        dtype = _dtype_number(array.dtype)
        if array.dtype == object:
            content = tf.io.serialize_tensor(to_tensor(value)).numpy()
        else:
            content, shape = array.reshape(-1).view(np.uint8).data, array.shape
    header = _HEADER.pack(dtype, len(shape), len(content))
    return [header, struct.pack(f"<{len(shape)}Q", *shape), content]


def decode(payload: bytes, specs: Sequence[Spec], what: str) -> list[tf.Tensor]:
    """Undo ``encode``. ``what`` names the message in errors."""
    view, tensors = memoryview(payload)[len(_VERSION) :], []
    try:
        if not payload.startswith(_VERSION):
            raise ValueError("unknown version")
        for spec in specs:
            dtype, rank, length = _HEADER.unpack_from(view)
            shape = struct.unpack_from(f"<{rank}Q", view, _HEADER.size)
            view = view[_HEADER.size + 8 * rank :]
            if length > len(view):
                raise ValueError("truncated")
            tensors.append(_decode(view[:length], dtype, shape, spec))
            view = view[length:]
        if view:
            raise ValueError("trailing bytes")
    except (ValueError, struct.error, tf.errors.OpError) as error:
        raise InputError(f"{what} is malformed: {error}") from None
    return tensors


def _decode(
    content: memoryview, dtype: int, shape: tuple[int, ...], spec: Spec
) -> tf.Tensor:
    expected = tf.as_dtype(spec.dtype) if isinstance(spec, TensorSpec) else tf.variant
    if dtype != expected.as_datatype_enum:
        raise ValueError(f"expected {spec}")
    if not isinstance(spec, TensorSpec):
        return datasets.parse(bytes(content))
    if expected == tf.string:
        tensor = tf.io.parse_tensor(bytes(content), tf.string)
    else:
        tensor = as_tensor(np.frombuffer(content, spec.dtype).reshape(shape), spec)
    if not tensor.shape.is_compatible_with(spec.shape):
        raise ValueError(f"expected {spec}, found shape {tensor.shape}")
    return tensor
