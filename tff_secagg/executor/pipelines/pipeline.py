"""A dataset as whole tensors, a rule that chooses their rows, and maps.

`Pipeline` has a method for each of tf.data's steps that it can follow. None of them
touches data. Each returns a pipeline whose ``choose`` asks its input for as many
elements as it needs, so a pipeline may be endless as long as a later step ends it.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tff_secagg.executor.pipelines import shuffling
from tff_secagg.executor.pipelines.maps import AppliedMap, Map, NeedsTfData
from tff_secagg.executor.pipelines.shuffling import Seeds

Indices: TypeAlias = NDArray[np.int64]

_MOST_ELEMENTS = 1 << 23  # Limits the memory for the rows' numbers.


@dataclass(frozen=True)
class Elements:
    """Rows by their numbers, or batches of them.

    Attributes:
        bounds: If given, the k-th batch is ``rows[bounds[k, 0] : bounds[k, 1]]``.
    """

    rows: Indices
    bounds: Indices | None = None

    def __getitem__(self, chosen: Indices | slice) -> Elements:
        if self.bounds is None:
            return Elements(self.rows[chosen])
        return Elements(self.rows, self.bounds[chosen])


def _joined(parts: Sequence[Elements]) -> Elements:
    starts = np.cumsum([0, *(len(part.rows) for part in parts)])
    _check_size(starts[-1])
    rows = np.concatenate([part.rows for part in parts])
    bounds = [
        part.bounds + start
        for part, start in zip(parts, starts, strict=False)
        if part.bounds is not None
    ]
    return Elements(rows, np.concatenate(bounds) if bounds else None)


def _check_size(count: float) -> None:
    if count > _MOST_ELEMENTS:
        raise NeedsTfData(f"it goes through more than {_MOST_ELEMENTS:,} rows")


@dataclass(frozen=True)
class Pipeline:
    """Its methods raise `NeedsTfData` where they could not give tf.data's elements.

    Attributes:
        whole: The tensors whose rows it yields.
        length: Its number of elements, which may be infinite.
        choose: Given a count and the number of an epoch, returns that many elements
            from the start of that epoch.
        shuffles: Whether a second pass over the dataset might have another order.
        repeats_shuffle: Whether such a shuffle has been repeated already.
    """

    whole: Sequence[tf.Tensor]  # Or arrays.
    length: float
    choose: Callable[[int, int], Elements]
    maps: tuple[AppliedMap, ...] = ()
    is_batched: bool = False
    shuffles: bool = False
    repeats_shuffle: bool = False

    @classmethod
    def of_rows(cls, whole: Sequence[tf.Tensor]) -> Pipeline:
        """Do as ``from_tensor_slices`` does."""
        return cls(whole, len(whole[0]), lambda count, _: Elements(np.arange(count)))

    def first(self, count: float, epoch: int) -> Elements:
        """Return up to ``count`` elements from the start of an epoch."""
        count = min(count, self.length)
        _check_size(count)
        return self.choose(int(count), epoch)

    def batch(self, size: int, drop_remainder: bool) -> Pipeline:
        if self.is_batched:
            raise NeedsTfData("it is batched twice")

        def choose(count: int, epoch: int) -> Elements:
            rows = self.first(count * size, epoch).rows
            step = min(size, len(rows))  # A huge batch size would overflow.
            ends = np.minimum(np.arange(count + 1) * step, len(rows))
            return Elements(rows, np.column_stack([ends[:-1], ends[1:]]))

        length = self.length
        if length < math.inf:
            length = (length if drop_remainder else length + size - 1) // size
        return replace(self, length=length, choose=choose, is_batched=True)

    def repeat(self, times: int) -> Pipeline:
        """A negative count repeats for ever."""
        if not times or not self.length:
            return self.take(0)
        if self.repeats_shuffle:  # Its seeds depend on how TensorFlow looks ahead.
            raise NeedsTfData("it repeats a shuffle that was repeated already")

        def choose(count: int, _: int) -> Elements:
            if count <= self.length:
                return self.first(count, 0)
            once = int(self.length)
            if not self.shuffles:
                return self.first(once, 0)[np.arange(count) % once]
            epochs = enumerate(range(0, count, once))
            return _joined([self.first(count - done, at) for at, done in epochs])

        length = math.inf if times < 0 else times * self.length
        return replace(
            self, length=length, choose=choose, repeats_shuffle=self.shuffles
        )

    def shuffle(self, buffer: int, seeds: Seeds, reshuffles: bool) -> Pipeline:
        """The seeds of a shuffle without any are (0, 0)."""
        if buffer < 1:
            raise NeedsTfData("its shuffle has a buffer of unknown size")
        is_seeded = any(seeds)
        if not is_seeded:
            seeds = secrets.randbits(63), secrets.randbits(63)

        def choose(count: int, epoch: int) -> Elements:
            own = shuffling.seeds_of_epoch(seeds, epoch) if reshuffles else seeds
            seen = int(min(count + buffer - 1, self.length))
            elements = self.first(seen, epoch)
            return elements[shuffling.shuffled(seen, count, buffer, own)]

        shuffles = self.shuffles or reshuffles or not is_seeded
        return replace(self, choose=choose, shuffles=shuffles)

    def take(self, count: int) -> Pipeline:
        """A negative count takes all."""
        return self if count < 0 else replace(self, length=min(count, self.length))

    def skip(self, count: int) -> Pipeline:
        """A negative count skips all."""
        return self.take(0) if count < 0 else self.shard(1, count)

    def shard(self, stride: int, start: int) -> Pipeline:
        def choose(count: int, epoch: int) -> Elements:
            return self.first(start + count * stride, epoch)[start::stride]

        length = self.length
        if length < math.inf:
            length = len(range(start, int(length), stride))
        return replace(self, length=length, choose=choose)

    def cache(self) -> Pipeline:
        if self.shuffles:
            raise NeedsTfData("it caches the order of a shuffle")
        return self

    def map(self, function: Map) -> Pipeline:
        applied = AppliedMap(function, by_row=not self.is_batched)
        return replace(self, maps=(*self.maps, applied))

    def concatenate(self, other: Pipeline) -> Pipeline:
        if self.maps or other.maps or self.shuffles or other.shuffles:
            raise NeedsTfData("it concatenates datasets that shuffle or map")
        pairs = list(zip(self.whole, other.whole, strict=True))
        same_rows = all(a.shape[1:] == b.shape[1:] for a, b in pairs)
        if self.is_batched != other.is_batched or not same_rows:
            raise NeedsTfData("it concatenates rows of different shapes")

        def choose(count: int, epoch: int) -> Elements:
            rest = other.first(max(count - self.length, 0), epoch)
            shifted = Elements(rest.rows + len(self.whole[0]), rest.bounds)
            return _joined([self.first(count, epoch), shifted])

        whole = [tf.concat(pair, 0) for pair in pairs]
        length = self.length + other.length
        return replace(self, whole=whole, length=length, choose=choose)
