"""The server's side of ``federated_select`` and ``federated_secure_select``.

In a select, each client has some keys, and gets the *slice* that the server's
``select_fn`` makes for each. In the plain form the server sees the keys, and makes only
the slices that are asked for. In the secure form it may not see them, so it makes every
slice, and clients fetch theirs from that table by private information retrieval
(`protocols/retrieval.py`). The client's side of both is `Turn.select`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

import tensorflow as tf

from tff_secagg.errors import ExecutionError, InputError
from tff_secagg.executor import tensors
from tff_secagg.protocols.retrieval import Table
from tff_secagg.support.checks import whole_number

# Private retrieval makes every slice, and each server reads them all for each client.
MAX_SECURE_KEY = 2**22


class SliceServer:
    """Runs one ``select_fn`` once for each key, so that clients agree on a slice."""

    def __init__(self, make_slice: Callable[[int], list[tf.Tensor]]) -> None:
        self._make_slice = make_slice
        self._slices: dict[int, list[tf.Tensor]] = {}
        self._table: Table | None = None
        self._lock = threading.Lock()

    def slice(self, key: int) -> list[tf.Tensor]:
        with self._lock:
            if key not in self._slices:
                self._slices[key] = self._make_slice(key)
            return self._slices[key]

    def table(self, max_key: int) -> Table:
        """Return every slice up to ``max_key``, encoded; empty where there is none.

        TFF's users give either the largest key or one more, and may have fewer slices.
        So a key at which ``select_fn`` fails is an error only for a client that has it.
        """
        with self._lock:
            if self._table is None:
                name = "max_key of federated_secure_select"
                keys = range(whole_number(name, max_key, 0, MAX_SECURE_KEY) + 1)
                self._table = Table(map(self._encoded, keys))
            return self._table

    def _encoded(self, key: int) -> bytes:
        try:
            return tensors.encode(self._make_slice(key))
        except ExecutionError:
            return b""


def check_keys(client: object, keys: list[int], max_key: int) -> None:
    """Refuse a key that is out of range. The error names the client and not the key."""
    if not all(0 <= key <= max_key for key in keys):
        raise InputError(
            f"federated_secure_select: {client} has a key outside the range "
            f"[0, {max_key}]. Raise max_key."
        )
