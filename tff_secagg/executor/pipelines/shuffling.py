"""The order that ``tf.data.Dataset.shuffle`` gives, computed from its seeds.

TensorFlow fills a buffer, takes out a random element, and puts the next one in its
place. That is a Fisher–Yates shuffle in which each swap reaches at most the buffer's
size ahead. Its random numbers are the 32-bit words of a Philox stream.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import randomgen
from numpy.typing import NDArray

Seeds: TypeAlias = tuple[int, int]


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
    key, high = (seed % 2**64 for seed in seeds)
    # This generator steps its counter before it uses it, and TensorFlow's afterwards.
    counter = ((high << 64) - 1) % 2**128
    stream = randomgen.Philox(key=key, counter=counter, number=4, width=32)
    return np.asarray(stream.random_raw(count), np.int64)
