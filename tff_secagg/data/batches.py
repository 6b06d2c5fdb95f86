"""Minibatches of named, row-aligned arrays."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from tff_secagg.data.checks import Array, Seed, aligned_arrays, generator
from tff_secagg.errors import InputError
from tff_secagg.support import checks, limits
from tff_secagg.support.checks import whole_number

if TYPE_CHECKING:
    import tensorflow as tf


class Batches:
    """Batches that each map the arrays' names to the same rows of every array.

    Each pass is one epoch: it samples without replacement, in a new order.

    Args:
        named_arrays: Arrays with one row for each example.
        batch_size: The rows in a batch. With ``last="keep"`` it may exceed them all.
        shuffle: If false, rows come in their own order.
        seed: Fixes the order of every epoch. Several integers, such as a run's seed, a
            round and a client, make one seed. ``None`` draws a new one.
        last: A short last batch is kept (``"keep"``), left out (``"drop"``) or filled
            with the epoch's first rows (``"pad"``).

    Raises:
        InputError: If the arrays differ in length or are empty, or cannot fill one
            batch where every batch must be full.

    Example:
        >>> from tff_secagg import data
        >>> batches = data.Batches({"y": range(5)}, 2, shuffle=False)
        >>> [batch["y"].tolist() for batch in batches]
        [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        named_arrays: Mapping[str, ArrayLike],
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: Seed = 0,
        last: Literal["keep", "drop", "pad"] = "keep",
    ) -> None:
        self._arrays = aligned_arrays(named_arrays)
        self._rows = len(next(iter(self._arrays.values())))
        batch_size = whole_number("batch_size", batch_size, 1, limits.BATCH_SIZE)
        self._batch_size = min(batch_size, self._rows)
        if last not in ("keep", "drop", "pad"):
            raise InputError(f"last must be 'keep', 'drop' or 'pad', not {last!r}.")
        if last != "keep" and batch_size > self._rows:
            raise InputError(
                f"{self._rows} rows cannot fill a batch_size of {batch_size}. Lower "
                "it, or use last='keep'."
            )
        self._shuffle = shuffle
        self._last = last
        self._random = generator(seed)

    def __len__(self) -> int:
        full, rest = divmod(self._rows, self._batch_size)
        if rest and self._last != "drop":
            return full + 1
        return full

    def __iter__(self) -> Iterator[collections.OrderedDict[str, Array]]:
        order, size = self._next_order(), self._batch_size
        return (self._take(order[i : i + size]) for i in range(0, len(order), size))

    def to_dataset(self, epochs: int = 1) -> tf.data.Dataset:
        """Return the next ``epochs`` epochs as a ``tf.data.Dataset``.

        Every pass over that dataset gives the same batches. Their first dimension is
        unknown, whatever the number of rows, so all clients' datasets have one type.

        Args:
            epochs: How many passes over the rows the dataset holds.

        Returns:
            A dataset of batches, each a mapping like those of iteration.
        """
        epochs = whole_number("epochs", epochs, 1, limits.EPOCHS)
        import tensorflow as tf

        datasets = [
            tf.data.Dataset.from_tensor_slices(self._take(self._next_order())).batch(
                self._batch_size
            )
            for _ in range(epochs)
        ]
        return _joined(datasets)

    def _next_order(self) -> Array:
        if self._shuffle:
            order = self._random.permutation(self._rows)
        else:
            order = np.arange(self._rows)
        if self._last == "keep":
            return order
        # resize cuts a longer order short, and repeats the start of a shorter one.
        return np.resize(order, len(self) * self._batch_size)

    def _take(self, rows: Array) -> collections.OrderedDict[str, Array]:
        return collections.OrderedDict(
            (name, array[rows]) for name, array in self._arrays.items()
        )


@dataclasses.dataclass(frozen=True)
class FreshBatches:
    """Clients that shuffle their rows anew in each round. See `Partition.batches`."""

    client_ids: Sequence[str] = dataclasses.field(repr=False)
    arrays: Callable[[str], Mapping[str, Array]] = dataclasses.field(repr=False)
    batch_size: int
    epochs: int | None
    steps: int | None
    with_sizes: bool

    def __post_init__(self) -> None:
        whole_number("batch_size", self.batch_size, 1, limits.BATCH_SIZE)
        if self.steps is None:
            epochs = 1 if self.epochs is None else self.epochs
            checks.store(self, epochs=whole_number("epochs", epochs, 1, limits.EPOCHS))
        elif self.epochs is None:
            checks.store(
                self, steps=whole_number("steps", self.steps, 1, limits.EPOCHS)
            )
        else:
            raise InputError("Give epochs or steps, not both.")

    def draw(self, client_id: str, seed: Seed) -> object:
        """Return what a client trains on in one round."""
        arrays = self.arrays(client_id)
        epochs = self.epochs or 1
        dataset = draw_batches(arrays, self.batch_size, seed, epochs, self.steps)
        if self.with_sizes:
            return dataset, np.float32(len(next(iter(arrays.values()))))
        return dataset


def draw_batches(
    arrays: Mapping[str, Array],
    batch_size: int,
    seed: Seed,
    epochs: int = 1,
    steps: int | None = None,
) -> list[collections.OrderedDict[str, Array]]:
    """Return ``steps`` batches, or else so many epochs. Each epoch has a new order.

    The runtime takes such a list faster than it takes a ``tf.data.Dataset``.
    """
    if not len(next(iter(arrays.values()))):
        return []
    epoch = Batches(arrays, batch_size, seed=seed)
    endless = itertools.chain.from_iterable(itertools.repeat(epoch))
    return list(itertools.islice(endless, steps or epochs * len(epoch)))


def _joined(datasets: Sequence[tf.data.Dataset]) -> tf.data.Dataset:
    """Concatenate by halves, since a long chain overflows TensorFlow's stack."""
    if half := len(datasets) // 2:
        return _joined(datasets[:half]).concatenate(_joined(datasets[half:]))
    return datasets[0]
