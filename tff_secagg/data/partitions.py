"""Horizontal partitions: each row goes to exactly one client, and none has no rows.

Each takes ``Examples`` or a mapping of row-aligned arrays whose labels are called "y",
and returns a ``tff.simulation.datasets.ClientData`` whose elements have those names.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from tff_secagg.data.checks import Array, Seed, aligned_arrays, generator
from tff_secagg.data.examples import Examples, refuse_sequences, strata
from tff_secagg.data.labels import client_codes
from tff_secagg.errors import InputError
from tff_secagg.support import limits
from tff_secagg.support.checks import number, whole_number

if TYPE_CHECKING:
    from tff_secagg.data.client_data import Partition

Rows = Examples | Mapping[str, ArrayLike]


def partition_iid(examples: Rows, clients: int, *, seed: Seed = 0) -> Partition:
    """Deal the rows out at random, in sizes that differ by at most one.

    Args:
        examples: ``Examples``, or a mapping of arrays with one row for each example.
        clients: How many clients there are to be.
        seed: Fixes the deal.

    Returns:
        A ``ClientData`` in which each row has one client and no client is empty.

    Raises:
        InputError: If there are fewer rows than clients.

    Example:
        >>> from tff_secagg import data
        >>> clients = data.partition_iid({"x": range(7)}, 3)
        >>> [len(clients.arrays(name)["x"]) for name in clients.client_ids]
        [3, 2, 2]
    """
    arrays = _arrays(examples)
    order, clients = _shuffled(arrays, clients, generator(seed))
    return _numbered(arrays, np.array_split(order, clients))


def partition_dirichlet(
    examples: Rows, clients: int, *, alpha: float = 0.5, seed: Seed = 0
) -> Partition:
    """Share each class among the clients in proportions drawn from Dirichlet(alpha).

    A small ``alpha`` leaves each client few classes, and sizes vary. A client that
    draws nothing takes one row from the largest. In regression, the target's deciles
    stand for classes.

    Args:
        examples: ``Examples``, or a mapping of arrays with one row for each example.
        clients: How many clients there are to be.
        alpha: The concentration, a positive number.
        seed: Fixes the deal.

    Returns:
        A ``ClientData`` in which each row has one client and no client is empty.

    Raises:
        InputError: If the rows are too few, or a mapping has no labels called "y".

    Example:
        >>> from tff_secagg import data
        >>> data.partition_dirichlet({"y": [0, 1] * 10}, 3, alpha=0.1).client_ids
        ['0', '1', '2']
    """
    if not 0 < number("alpha", alpha) < math.inf:
        raise InputError(f"alpha must be positive and finite, not {alpha}.")
    arrays, random = _arrays(examples), generator(seed)
    order, clients = _shuffled(arrays, clients, random)
    if isinstance(examples, Examples):
        refuse_sequences(examples, "dirichlet")
        labels = _labels({"y": strata(examples)})[order]
    else:
        labels = _labels(arrays)[order]
    owners = np.empty(len(order), int)
    for label in range(labels.max() + 1):
        rows = np.flatnonzero(labels == label)
        sizes = random.multinomial(len(rows), random.dirichlet([alpha] * clients))
        owners[rows] = np.repeat(np.arange(clients), sizes)
    groups = [order[rows] for rows in _group(owners, clients)]
    sizes = np.bincount(owners, minlength=clients)
    for empty in np.flatnonzero(sizes == 0):
        largest = sizes.argmax()
        groups[empty], groups[largest] = np.split(groups[largest], [1])
        sizes[largest] -= 1
    return _numbered(arrays, groups)


def partition_shards(
    examples: Rows, clients: int, *, shards_per_client: int = 2, seed: Seed = 0
) -> Partition:
    """Sort the rows by label, cut them into equal shards, and deal those at random.

    Args:
        examples: ``Examples``, or a mapping of arrays with one row for each example.
        clients: How many clients there are to be.
        shards_per_client: How many shards each gets.
        seed: Fixes the deal.

    Returns:
        A ``ClientData`` in which each row has one client and no client is empty.

    Raises:
        InputError: If the rows are too few, or a mapping has no labels called "y".

    Example:
        >>> from tff_secagg import data
        >>> clients = data.partition_shards({"y": [0, 1] * 2}, 2, shards_per_client=1)
        >>> sorted(clients.arrays(name)["y"].tolist() for name in clients.client_ids)
        [[0, 0], [1, 1]]
    """
    arrays, random = _arrays(examples), generator(seed)
    order, clients = _shuffled(arrays, clients, random)
    if isinstance(examples, Examples):
        refuse_sequences(examples, "shards")
    count = clients * whole_number("shards_per_client", shards_per_client, 1)
    if count > len(order):
        raise InputError(f"{len(order)} rows are too few for {count} shards.")
    by_label = order[np.argsort(_labels(arrays)[order], kind="stable")]
    shards = np.array_split(by_label, count)
    dealt = random.permutation(count).reshape(clients, -1)
    groups = [np.concatenate([shards[shard] for shard in own]) for own in dealt]
    return _numbered(arrays, [random.permutation(rows) for rows in groups])


def partition_by_client(examples: Rows, clients: ArrayLike | None = None) -> Partition:
    """Give each row to the client that ``clients``, or else the data, names for it.

    Args:
        examples: ``Examples``, or a mapping of arrays with one row for each example.
        clients: The name of each row's client.

    Returns:
        A ``ClientData`` in which each row has one client and no client is empty.

    Raises:
        InputError: If no clients are named, or a row's is missing.

    Example:
        >>> from tff_secagg import data
        >>> data.partition_by_client({"x": [1, 2]}, ["site 10", "site 2"]).client_ids
        ['site 2', 'site 10']
    """
    if clients is None and isinstance(examples, Examples):
        clients = examples.clients
    if clients is None:
        raise InputError("The data names no clients. Name their column with `client=`.")
    arrays = _arrays(examples)
    if isinstance(clients, list | tuple):
        clients = np.array(clients, object)
    column = aligned_arrays({"rows": next(iter(arrays.values())), "clients": clients})
    names, owners = client_codes(column["clients"], lambda row: f"Row {row}")
    return _partition(arrays, dict(zip(names, _group(owners, len(names)), strict=True)))


def partition_protected(
    examples: Examples, owners: Array, client_ids: Sequence[str]
) -> Partition:
    """Give each row to the client at that position. A client may get none."""
    groups = _group(owners, len(client_ids))
    return _partition(examples.arrays(), dict(zip(client_ids, groups, strict=True)))


def _arrays(examples: Rows) -> Mapping[str, Array]:
    if isinstance(examples, Examples):
        return examples.arrays()
    return aligned_arrays(examples)


def _labels(arrays: Mapping[str, Array]) -> Array:
    if "y" not in arrays:
        raise InputError(f"Call the labels 'y'. The arrays are: {list(arrays)}.")
    return np.unique(arrays["y"], axis=0, return_inverse=True)[1]


def _shuffled(
    arrays: Mapping[str, Array], clients: int, random: np.random.Generator
) -> tuple[Array, int]:
    """Return the rows' positions in a random order, and the checked count."""
    clients = whole_number("clients", clients, 1, limits.CLIENTS)
    rows = len(next(iter(arrays.values())))
    if clients > rows:
        raise InputError(f"{rows} rows are too few for {clients} clients.")
    return random.permutation(rows), clients


def _group(owners: Array, clients: int) -> list[Array]:
    """Return the positions of each client's rows."""
    ends = np.cumsum(np.bincount(owners, minlength=clients))
    return np.split(np.argsort(owners, kind="stable"), ends[:-1])


def _numbered(arrays: Mapping[str, Array], groups: Sequence[Array]) -> Partition:
    width = len(str(len(groups) - 1))  # So that the ids sort as their numbers do.
    return _partition(arrays, {f"{i:0{width}}": rows for i, rows in enumerate(groups)})


def _partition(arrays: Mapping[str, Array], rows: Mapping[str, Array]) -> Partition:
    from tff_secagg.data.client_data import Partition  # Imports TFF.

    return Partition(arrays, rows)
