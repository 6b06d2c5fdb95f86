"""Random choices about a row that depend on the seed and on that row alone.

A shuffle would not do for protected rows: taking one row out would deal all the others
anew, and change every client's data. Here each row's draw is a hash of its features.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from tff_secagg.data.checks import Array
from tff_secagg.data.examples import Examples, refuse_sequences

Keys: TypeAlias = Iterable[bytes]  # One for each row.
_SHARDS_PER_CLIENT = 2


def uniform(seed: int, purpose: str, keys: Keys) -> Array:
    """Return a number from 0 to below 1 for each key."""
    prefix = f"{purpose}/{seed}/".encode()
    words = b"".join(hashlib.sha256(prefix + key).digest()[:8] for key in keys)
    return np.asarray((np.frombuffer(words, "<u8") >> np.uint64(11)) / 2**53)


def keys_of(x: Array) -> Iterator[bytes]:
    """Return a key for each row of features."""
    return (hashlib.sha256(row.astype("<f4").tobytes()).digest() for row in x)


def _numbered_keys(examples: Examples) -> Iterator[bytes]:
    """Return keys that tell equal rows apart, so that they do not all go to one client.

    Equal rows are numbered. Taking any of them out then takes out just the last key.
    """
    seen = Counter[tuple[bytes, Hashable]]()
    labels = map(tuple, examples.y.reshape(len(examples), -1).tolist())
    for key, label in zip(keys_of(examples.x), labels, strict=True):
        seen[key, label] += 1
        yield b"%b/%d" % (key, seen[key, label])


def deal(
    examples: Examples,
    public: Examples,
    clients: int,
    partition: str,
    alpha: float | None,
    seed: int,
) -> Array:
    """Return each row's client, as a number. Some clients may get no row.

    Args:
        examples: The rows to deal.
        public: The rows that give the classes' shares, or the target's deciles.
        clients: How many there are to be.
        partition: "iid", or "dirichlet" or "shards", for which a row's label counts
            too.
        alpha: The Dirichlet concentration.
        seed: Fixes the deal.
    """
    draws = uniform(seed, "client", _numbered_keys(examples))
    if partition == "iid":
        return (draws * clients).astype(np.intp)
    refuse_sequences(examples, partition)
    groups, public_groups = examples.y, public.y
    if not public.classes:
        deciles = np.quantile(public.y, np.arange(1, 10) / 10)
        groups, public_groups = (
            np.searchsorted(deciles, y) for y in (groups, public.y)
        )
    sizes = np.bincount(public_groups, minlength=len(public.classes) or 10)
    random = np.random.default_rng(seed)
    if partition == "shards":
        # The row's place among all rows sorted by label, as the public rows suggest it.
        place = (np.cumsum(sizes)[groups] - (1 - draws) * sizes[groups]) / sizes.sum()
        owners = random.permutation(clients * _SHARDS_PER_CLIENT) % clients
        shards = np.minimum(place * len(owners), len(owners) - 1).astype(np.intp)
        return np.asarray(owners[shards])
    assert alpha is not None
    owners = np.empty(len(examples), np.intp)
    for group in range(len(sizes)):
        ends = np.cumsum(random.dirichlet([alpha] * clients))[:-1]
        owners[groups == group] = np.searchsorted(ends, draws[groups == group], "right")
    return owners
