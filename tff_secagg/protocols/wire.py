"""The wire format: a 32-byte header, then a body.

The header holds the format's version (1 byte), the phase (1), the session (14), the
sender (4), the recipient (4) and the body's length (8). That length is only compared:
nothing is allocated by it.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import struct
from collections.abc import Callable, Collection, Sequence

import numpy as np

from tff_secagg.crypto.arrays import Array
from tff_secagg.errors import SecAggError
from tff_secagg.support import memory

VERSION = 2
SESSION_BYTES = 14
DIGEST_BYTES = 32
# A size that is a multiple of 8 keeps bodies aligned.
HEADER = struct.Struct(f"<BB{SESSION_BYTES}sIIQ")
SENDER = slice(16, 20)  # Where a header holds the sender.
BROADCAST, UPLOAD, VERIFY, RETRIEVE = "broadcast", "upload", "verify", "retrieve"
COLLECTOR = "collector"
MAY_BE_KNOWN = (
    "The sum may be known: servers, alone or with others, may hold enough to finish it."
)
_FIRST_SERVER = 2**31


class ProtocolError(SecAggError):
    """A party refused a message, or found that the messages do not fit together.

    A refused message counts as lost, and its error goes into ``report.refused``. The
    error is raised only when shares disagree during the release.

    Args:
        party: The sender, or the parties of which one is at fault.
        phase: The phase of the message.
        problem: What was wrong.

    Attributes:
        may_be_known: On a raised error, whether some party or coalition could finish
            the round all the same, as for ``RoundAborted``.
    """

    may_be_known: bool = False

    def __init__(self, party: str, phase: str, problem: str) -> None:
        super().__init__(party, phase, problem)
        self.party, self.phase, self.problem = party, phase, problem

    def __str__(self) -> str:
        text = f"{self.party}, {self.phase} phase: {self.problem}."
        return f"{text} {MAY_BE_KNOWN}" if self.may_be_known else text


@dataclasses.dataclass(frozen=True, slots=True, repr=False)
class Message:
    """Bytes on their way between two parties.

    A message is frozen: a hook changes one with ``dataclasses.replace``.

    Args:
        sender: A name such as "client 3", "server 0" or "collector".
        recipient: Likewise.
        phase: The step of the round to which it belongs, such as "upload".
        payload: All its bytes. A protocol's messages start with a 32-byte header.

    Example:
        >>> import tff_secagg as sa
        >>> vectors = [[1, 2], [3, 4], [5, 6]]
        >>> message = sa.secure_sum(vectors, max_input=6, transcript=True).transcript[0]
        >>> message, len(message.body)
        (Message(client 0 -> server 1, upload, 64 bytes), 32)
    """

    sender: str
    recipient: str
    phase: str
    payload: bytes

    @property
    def body(self) -> memoryview:
        """What follows the header of a protocol's message."""
        return memoryview(self.payload)[HEADER.size :]

    def __repr__(self) -> str:
        route = f"{self.sender} -> {self.recipient}"
        return f"Message({route}, {self.phase}, {len(self.payload)} bytes)"


def filled_bytes(
    count: int, size: int, fill: Callable[[list[Array]], None]
) -> list[bytes]:
    """Return ``count`` payloads, which ``fill`` writes as arrays of ``size`` bytes.

    Copying a long payload would take a tenth of an upload's time, and keep all other
    threads waiting. A ``BytesIO`` hands over its bytes without a copy, provided that
    ``fill`` has kept no view of them.
    """
    buffers = [io.BytesIO(bytes(size)) for _ in range(count)]
    # Only arrays are handed out. A memoryview that a traceback kept alive could be
    # garbage-collected after its BytesIO, which Python reports as an error.
    fill([_writable(buffer) for buffer in buffers])
    return [buffer.getvalue() for buffer in buffers]


def _writable(buffer: io.BytesIO) -> Array:
    array = np.frombuffer(buffer.getbuffer(), np.uint8)
    if len(array) > memory.LARGEST_REUSED_BYTES:
        memory.ask_for_huge_pages(array.data)
    return array


def client_name(position: int) -> str:
    return f"client {position}"


def server_name(index: int) -> str:
    return f"server {index}"


def client_position(party: str) -> int | None:
    """Return 3 for "client 3", and None for any party that is not a client."""
    role, _, number = party.partition(" ")
    return int(number) if role == "client" and number.isdecimal() else None


@functools.lru_cache(maxsize=4096)
def address(party: str) -> int:
    """Return the number that stands for a party in a header."""
    if party == COLLECTOR:
        return 2**32 - 1
    role, _, number = party.partition(" ")
    if role not in ("client", "server") or not number.isdecimal():
        raise ValueError(f"there is no party called {party!r}")
    if role == "server":
        return _FIRST_SERVER + int(number)
    return int(number)


def subset_size(universe: int) -> int:
    """Return the bytes that ``pack_subset`` takes for so many candidates."""
    return (universe + 7) // 8


def pack_subset(members: Collection[int], universe: Sequence[int]) -> bytes:
    """Encode which of ``universe`` are ``members``, in one bit each."""
    return np.packbits(np.array([i in members for i in universe], bool)).tobytes()


def unpack_subset(data: memoryview, universe: Sequence[int]) -> list[int]:
    """Undo ``pack_subset``. Raise ValueError for any other bytes."""
    expect_size(data, subset_size(len(universe)))
    bits = np.unpackbits(np.frombuffer(data, np.uint8))
    if bits[len(universe) :].any():
        raise ValueError("it lists a client that does not exist")
    return [universe[index] for index in np.flatnonzero(bits).tolist()]


def expect_size(data: memoryview, size: int) -> None:
    """Refuse a message, by ValueError, unless this part of it has ``size`` bytes."""
    if len(data) != size:
        raise ValueError(f"it has {len(data)} bytes where {size} are expected")
