"""Secure sums of NumPy arrays, without TensorFlow."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence, Sized

import numpy as np
from numpy.typing import ArrayLike

from tff_secagg.crypto.arrays import Array
from tff_secagg.errors import InputError
from tff_secagg.network.channel import Hook
from tff_secagg.network.clock.links import Network
from tff_secagg.network.dropout import Dropout
from tff_secagg.network.reports.report import Report
from tff_secagg.network.session import Session
from tff_secagg.network.settings import RoundSettings, count_clients
from tff_secagg.protocols import Additive, Protocol, Segment


def secure_sum(
    vectors: Sequence[ArrayLike] | Array,
    *,
    max_input: int | None = None,
    modulus: int | None = None,
    protocol: Protocol = Additive(),  # noqa: B008 - it is frozen
    min_clients: int = 3,
    dropout: Dropout | None = None,
    transcript: bool = False,
    hooks: Sequence[Hook] = (),
    network: Network | None = None,
) -> Report:
    """Sum one integer array for each client through a protocol, without TensorFlow.

    Args:
        vectors: One array for each client, all of one shape, for at most 10,000,000
            clients. The sequence may be lazy: each array is read once.
        max_input: Values lie from 0 to this, at most 2⁶⁴. The sum is exact, because
            the ring is sized from this bound and the cohort.
        modulus: Instead of ``max_input``: sum modulo this, from 1 to 2⁶⁴. Inputs are
            reduced first, negative ones too.
        protocol: The protocol to run, with at most 1,000 servers.
        min_clients: The fewest contributors whose sum may be released.
        dropout: Who vanishes, and when.
        transcript: Keep every message that arrives.
        hooks: Functions ``hook(message, forward)`` through which each message passes.
        network: Time the round on these links, and drop clients that are late.

    Returns:
        A report whose ``total`` is the sum over its ``contributors``. It is ``int64``
        where that holds it, else ``uint64``, else an array of Python integers.

    Raises:
        InputError: An argument cannot be used. For a value out of range, the error
            names the client and never the value.
        RoundAborted: Too few clients or servers were left.
        ProtocolError: Shares disagreed during the release.

    Example:
        >>> import tff_secagg as sa
        >>> vectors = [[1, 2], [3, 4], [5, 6]]
        >>> sa.secure_sum(vectors, max_input=6).total
        array([ 9, 12])
    """
    if not _is_sequence(vectors):
        raise InputError(
            "vectors must be a sequence with one array for each client, not "
            f"{type(vectors).__name__}."
        )
    clients = range(count_clients(vectors))
    first = _read(vectors, 0) if clients else np.zeros((), np.int64)
    segment = Segment(
        "vector", first.shape, max_input, modulus, clear_bytes=first.itemsize
    )
    settings = RoundSettings(protocol, min_clients, dropout, hooks, transcript, network)
    session = Session(settings, [segment], clients)
    group = session.group(clients)
    for client in filter(group.present, clients):
        vector = _read(vectors, client) if client else first  # Each is read once.
        if vector.shape != first.shape:
            raise InputError(
                f"Client {client} has a vector of shape {vector.shape}, but client 0 "
                f"has shape {first.shape}."
            )
        group.upload(client, [vector])
    session.merge(group.finish())
    (total,) = session.release()
    if int(total.max(initial=0)) < 2**63:
        total = total.astype(np.int64)
    return dataclasses.replace(session.report(), total=total)


def _is_sequence(vectors: object) -> bool:
    """Return whether this can be indexed by position. It need not be a Sequence."""
    if isinstance(vectors, Mapping) or getattr(vectors, "ndim", 1) == 0:
        return False
    return isinstance(vectors, Sized) and hasattr(vectors, "__getitem__")


def _read(vectors: Sequence[ArrayLike] | Array, client: int) -> Array:
    vector = vectors[client]
    try:
        return np.asarray(vector)
    except ValueError:
        raise InputError(f"Client {client} has a ragged vector.") from None
