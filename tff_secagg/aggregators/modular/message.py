"""What a client uploads to a modular sum, and how the server tells that it wrapped.

A total that wrapped cannot be told from its residues. So a message has a few integers
more, which are summed in a ring too wide to wrap:

- A *checksum*: a shared random linear function of the client's integers, before they
  are reduced. The server applies it to the total that it decoded. If any element of
  that is off by a multiple of the modulus, the two differ, but for a chance of about
  one in a million.
- *Probes*: the values at a few shared random positions. They tell the size of a total
  that did not fit, and so the step for the next round.

Both are linear in the client's values. They tell the server nothing that the total
would not tell in a ring wide enough for it.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.chain import Known
from tff_secagg.aggregators.compose.tensors import Struct, Tensor, Value
from tff_secagg.aggregators.modular.ring import Ring
from tff_secagg.bridge.mark_types import Declaration
from tff_secagg.bridge.marks import marked
from tff_secagg.bridge.modular_sum import sum_of_residues

_WIDE_BITS = 62
_PROBES = 16
_MOST_COLUMNS = 1024  # Of the matrix as which the checksum views a vector.
# Drawing a number for each element would take as long as the rotation. So draws repeat
# along the vector, which changes neither an element's expectation nor its variance.
_ROUNDING_DRAWS = 4096
# Added to a round's seed, so that each use of it draws other numbers.
_FOR_CHECKSUM, _FOR_PROBES = np.array([3, 0]), np.array([4, 0])


class Total(NamedTuple):
    """The sum of the messages.

    Attributes:
        integers: The elements, as int64. They are garbage if ``wrapped``.
        wrapped: Whether any element did not fit the ring.
        probes: As float64.
    """

    integers: Tensor
    wrapped: Tensor
    probes: Tensor


def rounded(vector: Tensor, seed: Tensor) -> Tensor:
    """Round each float32 up with a probability equal to its fractional part."""
    (length,) = vector.shape
    draws = tf.random.stateless_uniform([min(length, _ROUNDING_DRAWS)], seed)
    repeated = tf.tile(draws, [-(-length // _ROUNDING_DRAWS)])
    return tf.floor(vector + repeated[:length])


def probed(vector: Tensor, seed: Tensor) -> Tensor:
    """Return the elements at this round's probes."""
    (length,) = vector.shape
    at = tf.random.stateless_uniform([_PROBES], seed + _FOR_PROBES, 0, length, tf.int32)
    return tf.gather(vector, at)


def of(ring: Ring, integers: Tensor, probes: Tensor, seed: Tensor) -> dict[str, Tensor]:
    """Return the message for a vector of int64, and its int64 probes."""
    checks = tf.concat([[_checksum(integers, seed)], probes], 0)
    return OrderedDict(
        update=_reduced(integers, ring.bits), wrap_checks=_reduced(checks, _WIDE_BITS)
    )


def secure_sum(
    ring: Ring, known: Known, messages: Value, declared: Declaration
) -> Value:
    """Sum the clients' messages, in a way that shows no carries."""
    messages = marked(messages, declared | Declaration(hide_carries=True))
    dtypes, shapes = tensors.dtypes(known.value_type), tensors.shapes(known.value_type)
    size = sum(d.size * s.num_elements() for d, s in zip(dtypes, shapes, strict=True))
    update = marked(messages.update, Declaration(clear_bytes=size))
    messages = tff.federated_zip(
        OrderedDict(update=update, wrap_checks=messages.wrap_checks)
    )
    moduli = OrderedDict(
        update=np.int64(2**ring.bits), wrap_checks=np.int64(2**_WIDE_BITS)
    )
    return sum_of_residues(messages, moduli)


def added(ring: Ring, summed: Struct, more: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a sum with one more message in it. A carry would tell of the first."""
    return OrderedDict(
        update=_reduced(summed.update + more["update"], ring.bits),
        wrap_checks=_reduced(summed.wrap_checks + more["wrap_checks"], _WIDE_BITS),
    )


def opened(ring: Ring, summed: Struct, seed: Tensor) -> Total:
    """Read a sum of messages."""
    integers = _centred(summed.update, ring.bits)
    checks = _centred(summed.wrap_checks, _WIDE_BITS)
    difference = _reduced(checks[0] - _checksum(integers, seed), _WIDE_BITS)
    return Total(integers, tf.not_equal(difference, 0), tensors.double(checks[1:]))


def first_seed() -> Value:
    return tensors.at_server(np.zeros(2, np.int64))


def next_seed(seed: Tensor) -> Tensor:
    return seed + np.array([0, 1])


def mean_square(vector: Tensor) -> Tensor:
    return 2 * tf.nn.l2_loss(tensors.double(vector)) / vector.shape[0]


def _checksum(integers: Tensor, seed: Tensor) -> Tensor:
    """Return uᵀZv modulo 2⁶⁴, for the integers as a matrix Z, and random u and v."""
    (length,) = integers.shape
    columns = max(n for n in range(1, _MOST_COLUMNS + 1) if length % n == 0)
    rows = length // columns
    draws = tf.random.stateless_uniform(
        [rows + columns], seed + _FOR_CHECKSUM, None, None, tf.int64
    )
    by_row = tf.linalg.matvec(tf.reshape(integers, [rows, columns]), draws[rows:])
    return tf.reduce_sum(by_row * draws[:rows])


def _reduced(integers: Tensor, bits: int) -> Tensor:
    return tf.bitwise.bitwise_and(integers, 2**bits - 1)


def _centred(residues: Tensor, bits: int) -> Tensor:
    half = 2 ** (bits - 1)
    return _reduced(residues + half, bits) - half
