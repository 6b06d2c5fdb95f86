"""Secure sums of NumPy arrays, without TensorFlow."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence, Sized
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from tff_secagg.crypto.arrays import Array
from tff_secagg.errors import InputError
from tff_secagg.network import encodings
from tff_secagg.network.channel import Hook
from tff_secagg.network.clock.links import Network
from tff_secagg.network.dropout import Dropout
from tff_secagg.network.reports.report import Report
from tff_secagg.network.session import Session
from tff_secagg.network.settings import RoundSettings, count_clients
from tff_secagg.protocols import Additive, Protocol


def secure_sum(
    vectors: Sequence[ArrayLike] | Array,
    *,
    max_input: float | None = None,
    modulus: int | None = None,
    protocol: Protocol = Additive(),  # noqa: B008 - it is frozen
    min_clients: int = 3,
    dropout: Dropout | None = None,
    transcript: bool = False,
    hooks: Sequence[Hook] = (),
    network: Network | None = None,
) -> Report:
    """Sum one array for each client through a protocol, without TensorFlow.

    Integers need ``max_input`` or ``modulus``. Floats need neither: their total is the
    exact sum, rounded once, as by ``math.fsum``. That takes 42 bytes or more for each
    value, whose magnitude must be 0 or within the range of a float32. The first
    client's type says which kind of sum it is.

    Args:
        vectors: One array for each client, all of one shape, for at most 10,000,000
            clients. The sequence may be lazy: each array is read once.
        max_input: Integers lie from 0 to this, at most 2⁶⁴. The sum is exact, because
            the ring is sized from this bound and the cohort. Floats lie within plus or
            minus this, and each is then rounded by at most 2⁻⁵² of it, which takes a
            sixth of the bytes. A protocol that verifies needs it for floats too.
        modulus: Instead of ``max_input``: sum integers modulo this, from 1 to 2⁶⁴.
            Inputs are reduced first, negative ones too.
        protocol: The protocol to run, with at most 1,000 servers.
        min_clients: The fewest contributors whose sum may be released.
        dropout: Who vanishes, and when.
        transcript: Keep every message that arrives.
        hooks: Functions ``hook(message, forward)`` through which each message passes.
        network: Time the round on these links, and drop clients that are late.

    Returns:
        A report whose ``total`` is the sum over its ``contributors``. For floats it is
        ``float64``. For integers it is ``int64`` where that holds it, else ``uint64``,
        else an array of Python integers.

    Raises:
        InputError: An argument cannot be used. For a value that is out of range or not
            finite, the error names the client and never the value.
        RoundAborted: Too few clients or servers were left.
        ProtocolError: Shares disagreed during the release.

    Example:
        >>> import tff_secagg as sa
        >>> vectors = [[1, 2], [3, 4], [5, 6]]
        >>> sa.secure_sum(vectors, max_input=6).total
        array([ 9, 12])
        >>> sa.secure_sum([[0.5, 1e30], [-2.0, 1e-30], [0.25, -1e30]]).total.tolist()
        [-1.25, 1e-30]
    """
    if not _is_sequence(vectors):
        raise InputError(
            "vectors must be a sequence with one array for each client, not "
            f"{type(vectors).__name__}."
        )
    clients = range(count_clients(vectors))
    first = _read(vectors, 0) if clients else np.zeros((), np.int64)
    settings = RoundSettings(protocol, min_clients, dropout, hooks, transcript, network)
    encoding = _encoding(first, len(clients), max_input, modulus, protocol)
    session = Session(settings, encoding.segments, clients)
    group = session.group(clients)
    for client in filter(group.present, clients):
        vector = _read(vectors, client) if client else first  # Each is read once.
        if vector.shape != first.shape:
            raise InputError(
                f"Client {client} has a vector of shape {vector.shape}, but client 0 "
                f"has shape {first.shape}."
            )
        group.upload(client, encoding.encode(client, vector))
    session.merge(group.finish())
    totals = session.release()
    report = session.report()
    total = encoding.decode(totals, len(report.contributors))
    return dataclasses.replace(report, total=total)


def _encoding(
    first: Array,
    clients: int,
    max_input: float | None,
    modulus: int | None,
    protocol: Protocol,
) -> encodings.Encoding:
    """Choose by the first client's type and shape. Its values must play no part."""
    has_floats = encodings.is_float(first)
    if max_input is None and modulus is None:
        if clients and not has_floats:
            raise InputError(
                f"Client 0 has a vector of {first.dtype}. Give either max_input or "
                "modulus to sum integers, or convert it to floats of at most 64 bits."
            )
        if protocol.checks_uploads:
            raise InputError(
                f"{protocol!r} checks that each value is within a bound. Give "
                "max_input, the largest magnitude that a client may send."
            )
        return encodings.ExactFloats(first, clients)
    # NumPy calls an empty list floats, though it holds none.
    if has_floats and first.size and modulus is None and max_input is not None:
        return encodings.BoundedFloats(first, max_input)
    return encodings.Integers(first, cast("int | None", max_input), modulus)


def _is_sequence(vectors: object) -> bool:
    """Return whether this can be indexed by position. It need not be a Sequence."""
    if isinstance(vectors, Mapping) or getattr(vectors, "ndim", 1) == 0:
        return False
    return isinstance(vectors, Sized) and hasattr(vectors, "__getitem__")


def _read(vectors: Sequence[ArrayLike] | Array, client: int) -> Array:
    vector = vectors[client]
    try:
        array = np.asarray(vector)
    except ValueError:
        raise InputError(f"Client {client} has a ragged vector.") from None
    # NumPy rounds a list of integers to floats if only some of them fit an int64.
    if isinstance(vector, list | tuple) and encodings.is_float(array) and array.size:
        items = np.array(vector, object)
        if all(isinstance(item, int | np.integer) for item in items.flat):
            return items
    return array
