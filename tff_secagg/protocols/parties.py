"""Clients and servers: state machines that turn messages into messages, with no I/O.

A party never sends anything itself. The network hands it a message through
`Party.deliver`, and sends the replies that it returns. So the same party runs in one
thread, on a cluster or in a test, and the network can lose or time any message.

`Party.deliver` does the checks that every protocol needs, of the header and against
replays, and then calls what a protocol defines: `Server.read_upload` for an upload, and
`Party.receive` for anything else.

A server adds an upload in two steps. It first holds the share as *pending*, since the
other servers may not get theirs, and a sum with only some of a client's shares is
noise. The network then calls `Server.commit` on all servers, or `Server.discard`.
"""

from __future__ import annotations

import abc
import copy
import enum
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

import numpy as np

from tff_secagg.crypto.arrays import Array
from tff_secagg.protocols import wire
from tff_secagg.protocols.layout import Vector
from tff_secagg.protocols.round import Round
from tff_secagg.protocols.wire import UPLOAD, VERIFY, Message, ProtocolError

_FEWEST_IN_A_TASK = 16
_TOO_LONG_TO_COPY = 1 << 16  # A vector of so many bytes is packed into its payload.

_Part = bytes | memoryview | Array | Vector
_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")


class Spread(Protocol):
    """An ordered map that may run elsewhere, on copies, and more than once."""

    def __call__(
        self, function: Callable[[_Item], _Answer], items: Sequence[_Item], /
    ) -> Iterable[_Answer]: ...


def in_groups(items: Sequence[_Item], most: int) -> list[Sequence[_Item]]:
    """Cut work into at most ``most`` tasks, since each ships a copy of the round."""
    size = max(_FEWEST_IN_A_TASK, math.ceil(len(items) / most))
    return [items[start : start + size] for start in range(0, len(items), size)]


def _as_bytes(part: _Part, packed_size: int) -> bytes | memoryview:
    """Return one part of a message's body as flat bytes."""
    if isinstance(part, bytes):
        return part
    if isinstance(part, Vector):
        packed = np.empty(packed_size, np.uint8)
        part._pack_into(packed)
        return packed.data
    view = part.data if isinstance(part, np.ndarray) else memoryview(part)
    return view.cast("B") if view.nbytes else b""


def _size(part: _Part, packed_size: int) -> int:
    if isinstance(part, Vector):
        return packed_size
    return len(_as_bytes(part, packed_size))


def _write_parts(parts: Sequence[_Part], sizes: Sequence[int], body: Array) -> None:
    """Fill a message's body with parts of these sizes, one after another."""
    start = 0
    for part, size in zip(parts, sizes, strict=True):
        if isinstance(part, Vector):
            part._pack_into(body[start : start + size])
        else:
            body.data[start : start + size] = _as_bytes(part, size)
        start += size


class Cheat(enum.Enum):
    """How a client breaks the rules. In every case it skips its range checks.

    Attributes:
        VALUES: It follows the protocol otherwise, with its best effort at any proof.
        SHARES: It also sends shares that do not fit together.
        PROOF: It also forges its proof, if the protocol has one.
    """

    VALUES = "values"
    SHARES = "shares"
    PROOF = "proof"


class Party:
    """A client or a server. It hears once from each other party in each phase."""

    def __init__(self, round: Round, name: str) -> None:
        self.round = round
        self.name = name
        self._heard: set[tuple[str, str]] = set()  # Pairs of sender and phase.

    def message(
        self, recipient: str, phase: str, *body: bytes | memoryview | Array | Vector
    ) -> Message:
        """Encode a message whose body is these bytes, arrays and vectors, joined."""
        packed_size = self.round.layout.packed_size
        if packed_size >= _TOO_LONG_TO_COPY and any(
            isinstance(p, Vector) for p in body
        ):
            sizes = [_size(part, packed_size) for part in body]
            write = functools.partial(_write_parts, body, sizes)
            return self._written_messages([recipient], phase, sum(sizes), write)[0]
        parts = [_as_bytes(part, packed_size) for part in body]
        parts.append(self._ending(phase))
        header = self.round.header(self.name, recipient, phase, sum(map(len, parts)))
        return Message(self.name, recipient, phase, b"".join([header, *parts]))

    def _written_messages(
        self,
        recipients: Sequence[str],
        phase: str,
        length: int,
        write: Callable[..., None],
    ) -> list[Message]:
        """Make messages whose bodies are computed straight into their payloads.

        ``write`` is given an array of ``length`` bytes for each recipient, to fill.
        """
        ending = self._ending(phase)
        start, end = wire.HEADER.size, wire.HEADER.size + length

        def fill(payloads: list[Array]) -> None:
            for recipient, payload in zip(recipients, payloads, strict=True):
                size = length + len(ending)
                view = payload.data
                view[:start] = self.round.header(self.name, recipient, phase, size)
                view[end:] = ending
            write(*[payload[start:end] for payload in payloads])

        payloads = wire.filled_bytes(len(recipients), end + len(ending), fill)
        return [
            Message(self.name, recipient, phase, payload)
            for recipient, payload in zip(recipients, payloads, strict=True)
        ]

    def _ending(self, phase: str) -> bytes:
        """Return the bytes that end each of this party's bodies in a phase."""
        return b""

    def receive(self, message: Message) -> Iterable[Message]:
        """Act on a message and return any replies. Raise ValueError to refuse it."""
        raise ValueError("no such message is expected")

    def deliver(self, message: Message) -> list[Message]:
        """Check a message's header and pass it on, or raise ProtocolError."""
        try:
            self.round.check_header(message, self.name)
            if (message.sender, message.phase) in self._heard:
                raise ValueError("it is a replay")
            replies = list(self._dispatch(message))
        except ValueError as error:
            problem = f"{self.name} refused its message because {error}"
            raise ProtocolError(message.sender, message.phase, problem) from None
        self._heard.add((message.sender, message.phase))
        return replies

    def _dispatch(self, message: Message) -> Iterable[Message]:
        return self.receive(message)


class Client(Party, abc.ABC):
    """A party with an input.

    Define ``upload``, and ``receive`` if the client takes part in other phases. Make
    messages with ``self.message(recipient, phase, *body)``.

    Args:
        round: The public facts of the round.
        name: This party's name, such as "client 0".

    Example:
        >>> from tff_secagg.protocols import Client, Plaintext, Round, Segment
        >>> class Sender(Client):
        ...     def upload(self, vector):
        ...         return [self.message("server 0", "upload", vector)]
        >>> round = Round(Plaintext(), [Segment("x", (2,), 9)], range(3), min_clients=1)
        >>> Sender(round, "client 0").upload(round.layout.encode(0, [[4, 7]]))
        [Message(client 0 -> server 0, upload, 34 bytes)]
    """

    # The network sets this before the upload of an attacker.
    _cheat: Cheat | None = None
    # Whether `upload` acts on `Cheat.SHARES`. If not, it is given noise to upload.
    _forges_shares = False

    @abc.abstractmethod
    def upload(self, vector: Vector) -> Sequence[Message]:
        """Return one upload message for each server, to be sent in this order."""

    def _junk(self, purpose: str = "") -> Vector:
        """Return noise that is no secret, so that an attacked run can be repeated."""
        seed = hashlib.sha256(f"{self.name}/{purpose}".encode()).digest()
        return self.round.layout.expand(seed)


class Server(Party):
    """A party that adds up what clients upload.

    Define any of ``read_upload``, ``begin``, ``receive`` and ``total``. As it stands,
    it sums vectors that arrive in the clear.

    Args:
        round: The public facts of the round.
        name: This party's name, such as "server 0".

    Attributes:
        contributors: The clients whose upload every server accepted.
        sum: The sum of what ``read_upload`` returned for them.

    Example:
        >>> from tff_secagg.protocols import Plaintext, Round, Segment, Server
        >>> round = Round(Plaintext(), [Segment("x", (2,), 9)], range(3), min_clients=1)
        >>> client = Plaintext().client(round, "client 2")
        >>> (message,) = client.upload(round.layout.encode(2, [[4, 7]]))
        >>> server = Server(round, "server 0")
        >>> server.deliver(message)
        []
        >>> server.commit(2)
        >>> server.contributors, round.layout.decode(server.total())[0].tolist()
        ({2}, [4, 7])
    """

    # The network sets this on the coordinator, if `total` may do its work elsewhere.
    _spread: Spread | None = None

    def __init__(self, round: Round, name: str) -> None:
        super().__init__(round, name)
        self._start_empty()

    def _start_empty(self) -> None:
        self.contributors: set[int] = set()
        self._sums: list[Array] = []  # One for each block of the layout.
        self._pending: dict[str, Vector] = {}

    def read_upload(self, message: Message) -> Vector:
        """Return the vector to add for an upload. Raise ValueError to refuse it.

        It runs on a fork of the server, so it must change nothing.
        """
        return self.round.layout.unpack(message.body)

    def begin(self, phase: str) -> Iterable[Message]:
        """Return the messages with which this server opens a phase."""
        return ()

    def begin_check(self, client: int) -> Iterable[Message]:
        """Return the messages that open the "verify" phase for one upload.

        It is called only if the protocol ``checks_uploads``, once every server has
        accepted that upload, and on a fork of the server. The servers then reply to
        each other until all are silent.
        """
        return ()

    def verdict(self, client: int) -> bool | None:
        """Return whether the upload just checked is valid, or None if unknown."""
        return True

    def quorum(self) -> Sequence[str]:
        """Return the servers that take uploads. Only the coordinator is asked."""
        return self.round.servers

    def total(self) -> Vector:
        """Return the sum of the inputs. The coordinator is asked, at the very end."""
        return self.sum

    @property
    def sum(self) -> Vector:
        """The sum of the uploads that this server has added."""
        if not self._sums:
            return self.round.layout.zeros()
        return self.round.layout.from_blocks(self._sums)

    def _dispatch(self, message: Message) -> Iterable[Message]:
        if message.phase != UPLOAD:
            return self.receive(message)
        self._pending[message.sender] = self.read_upload(message)
        return ()

    def commit(self, client: int) -> None:
        """Add a client's accepted upload to the sum, for good."""
        self._add(self._pending.pop(wire.client_name(client)))
        self.contributors.add(client)
        self._end_check()

    def _commit_many(
        self, clients: Iterable[int], total: Vector, digest: bytes
    ) -> None:
        """Add the sum of these clients' accepted uploads, which end in ``digest``."""
        self._add(total)
        self.contributors.update(clients)

    def discard(self, client: int) -> None:
        """Forget an upload that not every server accepted."""
        self._pending.pop(wire.client_name(client), None)
        self._end_check()

    def _end_check(self) -> None:
        """Let the servers be heard again: each upload has its own "verify" phase."""
        if self.round.protocol.checks_uploads:
            self._heard.difference_update((name, VERIFY) for name in self.round.servers)

    def fork(self) -> Server:
        """Return a copy with an empty sum, to take one group's uploads."""
        fork = copy.copy(self)
        fork._start_empty()
        fork._heard = set()
        return fork

    def merge(self, fork: Server) -> None:
        """Take over the uploads that a fork has added up."""
        self.contributors |= fork.contributors
        if fork._sums:
            self._add(fork.sum)

    def _add(self, vector: Vector) -> None:
        if self._sums:
            vector.add_to(self._sums)
        else:
            self._sums = [values for _, values in vector.blocks()]
