"""The order that ``tf.data.Dataset.shuffle`` gives, computed from its seeds.

TensorFlow fills a buffer, takes out a random element, and puts the next one in its
place. That is a Fisher–Yates shuffle in which each swap reaches at most the buffer's
size ahead. Its random numbers are the 32-bit words of a Philox stream.
"""

from __future__ import annotations

import functools
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

Seeds: TypeAlias = tuple[int, int]

_PHILOX = 1  # TensorFlow's number for the algorithm.
_WORDS_KEPT = 1024  # Clients often share a seed, and few need more of its stream.


def seeds_of_epoch(seeds: Seeds, epoch: int) -> Seeds:
    """Return the seeds of one pass over a shuffle that reshuffles."""
    first, second = _words(seeds, 2 * epoch + 2)[-2:].tolist()
    return first, second


def shuffled(length: int, count: int, buffer: int, seeds: Seeds) -> NDArray[np.int64]:
    """Return the first ``count`` elements of ``range(length)``, shuffled."""
    places = np.arange(count)
    partners = places + _words(seeds, count) % np.minimum(buffer, length - places)
    order = list(range(length))
    for place, partner in enumerate(partners.tolist()):
        order[place], order[partner] = order[partner], order[place]
    return np.array(order[:count], np.int64)


def _words(seeds: Seeds, count: int) -> NDArray[np.int64]:
    if count <= _WORDS_KEPT:
        return _first_words(seeds)[:count]
    return _stream(seeds, count)


@functools.lru_cache(256)
def _first_words(seeds: Seeds) -> NDArray[np.int64]:
    return _stream(seeds, _WORDS_KEPT)


def _stream(seeds: Seeds, count: int) -> NDArray[np.int64]:
    key, high = np.array(seeds, np.int64).view(np.uint64)
    words = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=np.array([count]),
        key=np.array([key]),
        counter=np.array([0, high], np.uint64),
        alg=_PHILOX,
        dtype=tf.uint32,
    )
    return np.asarray(words, np.int64)
