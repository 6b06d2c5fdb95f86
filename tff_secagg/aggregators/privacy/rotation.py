"""A shared random rotation, which spreads a vector's norm evenly over its elements.

It is the randomised Hadamard transform: flip the signs of random elements, and multiply
by the Hadamard matrix. That matrix is a Kronecker product of small ones, so a few
matrix products apply it. TFF's `HadamardTransformFactory` computes the same rotation,
with a pass over the vector for each factor of two in its length.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import scipy.linalg
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.chain import Built, Chain, Known, Pending
from tff_secagg.aggregators.compose.tensors import Output, Tensor, Value

_LARGEST_FACTOR = 16


@dataclasses.dataclass(frozen=True)
class Rotation:
    """Rotates a float32 vector whose length is a power of two, and the total back.

    The seed is public, and new in each round. Norm: unchanged, but for rounding.
    """

    def build(self, known: Known, rest: Chain) -> Built:
        inner = rest.build(known)

        def initialize() -> Value:
            seed = tensors.at_server(np.zeros(2, np.int64))
            return tff.federated_zip((inner.initialize(), seed))

        def at_server(total: Tensor, seed: Tensor) -> tuple[Tensor, Tensor]:
            return rotated_back(total, seed), seed + np.array([0, 1], np.int64)

        def next_fn(state: Value, pending: Pending) -> Output:
            inner_state, seed = state
            vector = tensors.apply(
                rotated, pending.value, tff.federated_broadcast(seed)
            )
            output = inner.next(inner_state, Pending(vector, None))
            total, next_seed = tensors.apply(at_server, output.result, seed)
            next_state = tff.federated_zip((output.state, next_seed))
            return Output(next_state, total, output.measurements)

        return Built(initialize, next_fn)


def rotated(vector: Tensor, seed: Tensor) -> Tensor:
    return _hadamard(_flipped(vector, seed))


def rotated_back(vector: Tensor, seed: Tensor) -> Tensor:
    return _flipped(_hadamard(vector), seed)


def _flipped(vector: Tensor, seed: Tensor) -> Tensor:
    draws = tf.random.stateless_uniform(vector.shape, seed)
    return vector * (2 * tf.cast(draws >= 0.5, tf.float32) - 1)


def _hadamard(vector: Tensor) -> Tensor:
    """Multiply by the orthonormal Hadamard matrix, which is its own inverse."""
    (length,) = vector.shape
    remaining = length
    while remaining > 1:
        size = min(remaining, _LARGEST_FACTOR)
        factor = scipy.linalg.hadamard(size, np.float32)
        # This transforms the last axis and makes it the first, so each gets its turn.
        vector = tf.matmul(factor, tf.reshape(vector, [-1, size]), transpose_b=True)
        remaining //= size
    return tf.reshape(vector, [length]) / math.sqrt(length)
