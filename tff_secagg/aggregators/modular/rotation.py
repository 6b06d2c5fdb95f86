"""A shared random rotation, which spreads a vector's norm evenly over its elements.

It flips the signs of random elements, and multiplies by an orthonormal matrix whose
entries are all about as large. That matrix is a Kronecker product of small ones, so
the vector is viewed as a tensor, and each axis is multiplied by its own. An axis whose
length is a power of two gets a Hadamard matrix, and any other a Hartley matrix. So a
vector needs little padding, where the Hadamard transform alone can double it.

To send less, clients keep only a window of the rotated vector. It starts at a random
element and may run round the end, so each element is in it with the same probability.
Scaling by that probability's inverse keeps the result unbiased.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math

import numpy as np
import scipy.linalg
import tensorflow as tf
from numpy.typing import NDArray

from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.tensors import Tensor, Type

# An axis costs a pass over the vector, and as many products as it is long.
_LONGEST_AXIS = 32
# Row b has the signs that the bits of the byte b stand for.
_SIGNS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) * 2.0 - 1
# Added to a round's seed, so that each use of it draws other numbers.
_FOR_SIGNS, _FOR_WINDOW = np.array([1, 0]), np.array([2, 0])


@functools.cache
def axes_for(size: int, odd_axes: int) -> tuple[int, ...]:
    """Return the axes of the smallest tensor that holds so many values.

    At most ``odd_axes`` of them have an odd length, and those come last.
    """

    def with_even_axes(odd: tuple[int, ...]) -> tuple[int, ...]:
        doublings = (-(-size // math.prod(odd)) - 1).bit_length()
        count = math.ceil(doublings / math.log2(_LONGEST_AXIS))
        even = [2 ** ((doublings + at) // count) for at in range(count)]
        return (*even, *odd) or (1,)

    choices = [
        with_even_axes(odd)
        for count in range(odd_axes + 1)
        for odd in itertools.combinations_with_replacement(
            range(3, _LONGEST_AXIS, 2), count
        )
    ]
    # A little padding is better than a further axis.
    enough = max(min(map(math.prod, choices)), size * 1.005)
    short = [axes for axes in choices if math.prod(axes) <= enough]
    return min(short, key=lambda axes: (len(axes), sum(axes)))


@dataclasses.dataclass(frozen=True)
class Rotation:
    """Turns float tensors into one rotated float32 vector, and such a vector back.

    Attributes:
        size: The number of values in the tensors.
        axes: The shape as which they are viewed, after padding.
        sent: How many elements of the rotated vector are kept.
    """

    size: int
    axes: tuple[int, ...]
    sent: int

    @classmethod
    def whole(cls, size: int) -> Rotation:
        """Return one that sends all elements. Padding is sent too, so it is slight."""
        axes = axes_for(size, odd_axes=3)
        return cls(size, axes, math.prod(axes))

    @classmethod
    def with_window(cls, size: int, sent: int) -> Rotation:
        """Return one that sends so many elements, which must be fewer than ``size``.

        A row of a Hartley matrix weights its inputs unevenly. So a window that cut
        across such an axis would hold much more of the norm in some rounds than in
        others. Here only the last axis can be one, for up to 7% of padding.
        """
        return cls(size, axes_for(size, odd_axes=1), sent)

    @property
    def length(self) -> int:
        """The number of elements in the whole rotated vector."""
        return math.prod(self.axes)

    @property
    def share(self) -> float:
        """The probability that an element is sent."""
        return self.sent / self.length

    def forward(self, leaves: list[Tensor], factor: Tensor, seed: Tensor) -> Tensor:
        """Return what is sent of ``leaves × factor``. A factor of 0 clears NaN too."""
        dtype = tf.float32
        if any(leaf.dtype == tf.float64 for leaf in leaves):
            dtype = tf.float64  # Its values may fit a float32 only once scaled.
        pieces = [tf.reshape(tf.cast(leaf, dtype), [-1]) for leaf in leaves]
        if self.length > self.size:
            pieces.append(tf.zeros([self.length - self.size], dtype))
        signs = self._signs(tensors.cast_saturating(factor, dtype), seed)
        vector = tf.cast(
            tf.math.multiply_no_nan(tf.concat(pieces, 0), signs), tf.float32
        )

        rows, start = self._window(seed)
        vector = tf.matmul(rows, tf.reshape(vector, [rows.shape[1], -1]))
        return tf.slice(self._along_later_axes(vector), [start], [self.sent])

    def back(
        self, vector: Tensor, factor: Tensor, seed: Tensor, value_type: Type
    ) -> list[Tensor]:
        """Return float64 tensors whose expectation is ``factor`` times the original."""
        rows, start = self._window(seed)
        count, first_axis = rows.shape
        row_length = self.length // first_axis
        after = count * row_length - self.sent - start
        vector = tf.pad(tf.cast(vector, tf.float32), [[start, after]])
        vector = self._along_later_axes(tf.reshape(vector, [count, row_length]))
        vector = tf.matmul(rows, tf.reshape(vector, [count, -1]), transpose_a=True)
        signs = self._signs(tf.constant(1.0), seed)
        vector = tensors.times(tf.reshape(vector, [-1]) * signs, factor / self.share)

        shapes = tensors.shapes(value_type)
        sizes = [shape.num_elements() for shape in shapes]
        *pieces, _ = tf.split(vector, [*sizes, self.length - self.size])
        return list(map(tf.reshape, pieces, shapes))

    def _signs(self, factor: Tensor, seed: Tensor) -> Tensor:
        """Return plus or minus ``factor`` for each element, from a random bit each."""
        words = tf.random.stateless_uniform(
            [math.ceil(self.length / 32)], seed + _FOR_SIGNS, None, None, tf.int32
        )
        table = tf.constant(_SIGNS, factor.dtype) * factor
        signs = tf.gather(table, tf.cast(tf.bitcast(words, tf.uint8), tf.int32))
        return tf.reshape(signs, [-1])[: self.length]

    def _window(self, seed: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first axis's rows that the window needs, and its start in them.

        The other rows are never computed, so sending less also costs less.
        """
        first_axis = self.axes[0]
        matrix = tf.constant(_matrix(first_axis))
        if self.sent == self.length:
            return matrix, tf.constant(0)
        start = tf.random.stateless_uniform(
            [], seed + _FOR_WINDOW, 0, self.length, tf.int32
        )
        row_length = self.length // first_axis
        count = math.ceil(self.sent / row_length) + 1
        rows = (start // row_length + tf.range(count)) % first_axis
        return tf.gather(matrix, rows), start % row_length

    def _along_later_axes(self, vector: Tensor) -> Tensor:
        """Multiply along each axis but the first. That undoes itself."""
        later = self.axes[1:]
        for at, axis in enumerate(later):
            matrix, stride = _matrix(axis), math.prod(later[at + 1 :])
            if stride == 1:
                vector = tf.matmul(tf.reshape(vector, [-1, axis]), matrix)
            else:
                vector = tf.matmul(matrix, tf.reshape(vector, [-1, axis, stride]))
        return tf.reshape(vector, [-1])


def _matrix(size: int) -> NDArray[np.float32]:
    """Return a symmetric orthonormal matrix, which is therefore its own inverse."""
    if size & (size - 1) == 0:
        entries = scipy.linalg.hadamard(size)
    else:
        fourier = scipy.linalg.dft(size)
        entries = fourier.real - fourier.imag
    return np.asarray(entries / math.sqrt(size), np.float32)
