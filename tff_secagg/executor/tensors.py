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

import struct
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.eager import context
from tensorflow.python.framework.ops import EagerTensor

from tff_secagg.errors import InputError
from tff_secagg.executor import datasets
from tff_secagg.plan.nodes import Spec, TensorSpec

Array: TypeAlias = NDArray[np.generic]

_VERSION = b"\x01"
_HEADER = struct.Struct("<BBQ")
# TensorFlow takes over an array without a copy if it starts at a multiple of 64 bytes.
_ALIGNMENT, _WORTH_ALIGNING = 64, 1 << 16


def as_array(tensor: tf.Tensor) -> Array:
    """View a tensor without copying it. The view must not be written to."""
    if isinstance(tensor, np.ndarray):  # A fused encoding gives an array already.
        return np.asarray(tensor)
    value = tensor._numpy()
    if type(value) is bytes:  # NumPy's own string type would drop trailing zeros.
        return np.asarray(value, object)
    return np.asarray(value)


def as_tensor(value: object, spec: TensorSpec) -> tf.Tensor:
    """Copy an array. tf.constant does so twice, after a dispatch that is slower yet."""
    array = np.asarray(value, spec.dtype)
    own = _aligned_copy(array) if array.nbytes >= _WORTH_ALIGNING else array.copy()
    eager = context.context()
    eager.ensure_initialized()
    return EagerTensor(own, eager.device_name, tf.as_dtype(spec.dtype).as_datatype_enum)


def _aligned_copy(array: Array) -> Array:
    """Return a copy whose memory TensorFlow can take over."""
    if array.dtype == object:
        return array.copy()
    room = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def encode(tensors: Sequence[tf.Tensor]) -> bytes:
    return b"".join(
        [_VERSION, *(part for tensor in tensors for part in _parts(tensor))]
    )


def sizes(tensors: Sequence[tf.Tensor]) -> list[tuple[int, int]]:
    """Return each tensor's number of values and of encoded bytes."""
    return [(t.shape.num_elements(), sum(map(len, _parts(t)))) for t in tensors]


def _parts(tensor: tf.Tensor) -> list[bytes | memoryview]:
    content: bytes | memoryview
    shape: tuple[int, ...] = ()
    if tensor.dtype == tf.variant:
        content = datasets.serialize(tensor)
    elif tensor.dtype == tf.string:
        content = tf.io.serialize_tensor(tensor).numpy()
    else:
        array = as_array(tensor)
        content, shape = array.reshape(-1).view(np.uint8).data, array.shape
    header = _HEADER.pack(tensor.dtype.as_datatype_enum, len(shape), len(content))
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
