"""Settings that may differ from client to client.

A client has a *position*, its index in this round's cohort, and may have an *id*, which
stays the same from round to round. A setting is one number for all clients, a sequence
by position, or a mapping by id. Where clients have no ids, their positions serve.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from tff_secagg.errors import InputError
from tff_secagg.support import checks, limits

Floats: TypeAlias = NDArray[np.float64]
Ids: TypeAlias = Sequence[Hashable]  # The id of the client at each position.
# One number for all, one for each position, or one for each id.
ByClient: TypeAlias = (
    float | Sequence[float] | Mapping[int, float] | Mapping[str, float]
)


def checked(
    name: str, value: object, check: Callable[[str, object], float]
) -> float | tuple[float, ...] | dict[Hashable, float]:
    """Check each number, and return a copy made of Python values."""
    each = f"Each {name}"
    if hasattr(value, "items"):  # A pandas Series too, whose index holds the ids.
        return {as_id(key): check(each, number) for key, number in value.items()}
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    if (is_array or isinstance(value, Sequence)) and not isinstance(value, str | bytes):
        assert isinstance(value, Iterable)
        numbers = checks.at_most(name, value, limits.CLIENTS)
        return tuple(check(each, number) for number in numbers)
    return check(name, value)


def as_id(key: Hashable) -> Hashable:
    """Return a client's id as a Python value, if it is a NumPy scalar."""
    if isinstance(key, np.generic):
        return cast(Hashable, key.item())
    return key


def highest(value: ByClient) -> float:
    """Return the largest number that any client has, or 0 if there is none."""
    if isinstance(value, Mapping):
        return max(value.values(), default=0.0)
    if isinstance(value, Sequence):
        return max(value, default=0.0)
    return value


def ids_of(positions: Sequence[int], ids: Ids | None) -> Ids:
    """Return these clients' ids. Without any, a position stands for one."""
    if ids is None:
        return positions
    return [ids[position] for position in positions]


def uniform_by_id(seed: object, ids: Ids) -> Floats:
    """Return four uniform numbers, strictly between 0 and 1, for each id."""
    digests = [hashlib.sha256(f"{seed}/{id_}".encode()).digest() for id_ in ids]
    words = np.frombuffer(b"".join(digests), "<u8").reshape(-1, 4)
    steps: Floats = (words >> np.uint64(12)).astype(np.float64)
    return (steps + 0.5) / 2**52


def look_up(
    name: str, value: ByClient, positions: Sequence[int], ids: Ids | None
) -> Floats:
    """Return each client's number, or raise InputError if one has none."""
    if isinstance(value, Mapping):
        return _by_id(name, dict(value.items()), ids_of(positions, ids))
    if not isinstance(value, Sequence):
        return np.full(len(positions), value, np.float64)
    if (last := max(positions, default=-1)) >= len(value):
        raise InputError(
            f"{name} has {len(value)} entries, but a client has position {last}."
        )
    return np.array([value[position] for position in positions], np.float64)


def _by_id(name: str, numbers: Mapping[Hashable, float], ids: Ids) -> Floats:
    try:
        return np.array([numbers[client] for client in ids], np.float64)
    except KeyError as error:
        raise InputError(f"{name} has no entry for the client {error}.") from None
