"""Random draws that differ on every call, whatever seeds TensorFlow was given.

A stateful op with a seed repeats itself in each new session, which would give every
client the same noise. These ops are stateless, and each takes a fresh seed. Those that
privacy rests on have a name by which `simulate` swaps them for cryptographic samplers.
"""

from __future__ import annotations

import tensorflow as tf

from tff_secagg.aggregators.compose.tensors import Tensor, double
from tff_secagg.bridge.mark_types import SECRET_DRAW


def fresh_seed() -> Tensor:
    """Return a seed for a stateless op, from the system's entropy."""
    return tf.raw_ops.NonDeterministicInts(shape=[2], dtype=tf.int64)


def integers(shape: Tensor, limit: int) -> Tensor:
    """Return uniform int64 from 0 to ``limit - 1``."""
    return tf.raw_ops.StatelessRandomUniformInt(
        shape=shape,
        seed=fresh_seed(),
        minval=tf.constant(0, tf.int64),
        maxval=tf.constant(limit, tf.int64),
        name=SECRET_DRAW,
    )


def round_stochastically(tensor: Tensor) -> Tensor:
    """Round each float64 up with a probability equal to its fractional part."""
    draw = tf.random.stateless_uniform(tf.shape(tensor), fresh_seed(), dtype=tf.float64)
    floor = tf.floor(tensor)
    return floor + double(draw < tensor - floor)


def gaussian(like: Tensor) -> Tensor:
    """Return standard normal float64."""
    return tf.raw_ops.StatelessRandomNormal(
        shape=tf.shape(like), seed=fresh_seed(), dtype=tf.float64, name=SECRET_DRAW
    )


def add_gaussian(tensor: Tensor, stddev: Tensor | float) -> Tensor:
    return add_scaled(tensor, gaussian(tensor), stddev)


def add_scaled(tensor: Tensor, draw: Tensor, stddev: Tensor | float) -> Tensor:
    """Add noise, and round to σ/1024: a float's last bits could tell the true value."""
    step = double(stddev) / 1024
    return tf.where(step > 0, tf.math.rint(tensor / step + draw * 1024) * step, tensor)


def add_skellam(tensor: Tensor, variance: Tensor | float) -> Tensor:
    """Add the difference of two Poisson draws to each int64."""
    gain, loss = (
        tf.raw_ops.StatelessRandomPoisson(
            shape=tf.shape(tensor),
            seed=fresh_seed(),
            lam=double(variance / 2),
            dtype=tf.int64,
            name=SECRET_DRAW,
        )
        for _ in range(2)
    )
    return tensor + gain - loss
