"""Clients and servers: they turn messages into messages, and do no I/O."""

from __future__ import annotations

import abc
import copy
import enum
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from tff_secagg.crypto.packing import Array
from tff_secagg.protocols import wire
from tff_secagg.protocols.layout import Vector
from tff_secagg.protocols.wire import UPLOAD, VERIFY, Message, ProtocolError

if TYPE_CHECKING:
    from tff_secagg.protocols.base import Round

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")


class Spread(Protocol):
    """An ordered map that may run elsewhere, on copies, and more than once."""

    def __call__(
        self, function: Callable[[_Item], _Answer], items: Sequence[_Item], /
    ) -> Iterable[_Answer]: ...


def in_groups(items: Sequence[_Item], most: int) -> list[Sequence[_Item]]:
    """Cuts work into at most so many tasks. Each carries the round, so few is best."""
    size = max(16, -(-len(items) // most))
    return [items[start : start + size] for start in range(0, len(items), size)]


def _view(data: bytes | memoryview | Array) -> memoryview:
    return data.data if isinstance(data, np.ndarray) else memoryview(data)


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
        self._heard: set[tuple[str, str]] = set()

    def message(
        self, recipient: str, phase: str, *body: bytes | memoryview | Array | Vector
    ) -> Message:
        """Encodes a message whose body is these bytes, arrays and vectors, joined."""
        packed = self.round.layout.packed_size
        parts = [p if isinstance(p, Vector) else _view(p) for p in body]
        length = sum([packed if isinstance(p, Vector) else p.nbytes for p in parts])
        payload, rest = self._start_payload(recipient, phase, length)
        for part in parts:
            if isinstance(part, Vector):
                part._pack_into(np.asarray(rest[:packed]))
                rest = rest[packed:]
            elif part.nbytes:
                rest[: part.nbytes] = part.cast("B")
                rest = rest[part.nbytes :]
        return Message(self.name, recipient, phase, payload)

    def _start_payload(
        self, recipient: str, phase: str, length: int
    ) -> tuple[bytes, memoryview]:
        """Returns a payload, and its body, every byte of which must be written."""
        payload, view = wire.unwritten_bytes(wire.HEADER.size + length)
        view[: wire.HEADER.size] = self.round.header(
            self.name, recipient, phase, length
        )
        return payload, view[wire.HEADER.size :]

    def receive(self, message: Message) -> Iterable[Message]:
        """Acts on a message and returns any replies; ValueError refuses it."""
        raise ValueError("no such message is expected")

    def deliver(self, message: Message) -> list[Message]:
        """Checks a message's header and passes it on, or raises ProtocolError."""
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

    @abc.abstractmethod
    def upload(self, vector: Vector) -> Sequence[Message]:
        """Returns one upload message for each server, to be sent in this order."""

    def _upload_cheating(self, vector: Vector, cheat: Cheat) -> Sequence[Message]:
        """Like ``upload``, for an attacker. Shares that do not fit add up to noise."""
        return self.upload(self._junk() if cheat is Cheat.SHARES else vector)

    def _junk(self, purpose: str = "") -> Vector:
        """Returns noise that is no secret, so that an attacked run can be repeated."""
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

    def __init__(self, round: Round, name: str) -> None:
        super().__init__(round, name)
        self._start_empty()

    def _start_empty(self) -> None:
        self.contributors: set[int] = set()
        self._sums: list[Array] = []
        self._pending: dict[str, Vector] = {}

    def read_upload(self, message: Message) -> Vector:
        """Returns the vector to add for an upload; ValueError refuses it.

        It runs on a copy of the server, so it must change nothing.
        """
        return self.round.layout.unpack(message.body)

    def begin(self, phase: str) -> Iterable[Message]:
        """Returns the messages with which this server opens a phase."""
        return ()

    def begin_check(self, client: int) -> Iterable[Message]:
        """If the protocol ``checks_uploads``: opens the "verify" phase for one upload.

        It runs once every server has accepted that upload, on a copy of the server.
        The servers then reply to each other until all are silent.
        """
        return ()

    def verdict(self, client: int) -> bool | None:
        """After that exchange: whether the upload is valid, or None if unknown."""
        return True

    def _open_check(self, client: int) -> list[Message]:
        """Calls ``begin_check``, and lets each server be heard once more."""
        self._heard.difference_update((name, VERIFY) for name in self.round.servers)
        return list(self.begin_check(client))

    def quorum(self) -> Sequence[str]:
        """On the coordinator, after set-up: the servers that take uploads."""
        return self.round.servers

    def total(self) -> Vector:
        """On the coordinator, after the last phase: the sum of the inputs."""
        return self.sum

    def _total_through(self, spread: Spread) -> Vector:
        """Like ``total``, with any heavy work done through ``spread``."""
        return self.total()

    @property
    def sum(self) -> Vector:
        layout = self.round.layout
        return layout.from_blocks(
            self._sums or [np.zeros_like(block.empty()) for block in layout.blocks]
        )

    def _dispatch(self, message: Message) -> Iterable[Message]:
        if message.phase != UPLOAD:
            return self.receive(message)
        self._pending[message.sender] = self.read_upload(message)
        return ()

    def commit(self, client: int) -> None:
        """Adds a client's accepted upload to the sum, for good."""
        self._add(self._pending.pop(wire.client_name(client)))
        self.contributors.add(client)

    def _commit_many(
        self, clients: Iterable[int], total: Vector, digest: bytes
    ) -> None:
        """Adds the sum of these clients' accepted uploads, which end in ``digest``."""
        self._add(total)
        self.contributors.update(clients)

    def discard(self, client: int) -> None:
        """Forgets an upload that not every server accepted."""
        self._pending.pop(wire.client_name(client), None)

    def fork(self) -> Server:
        """Returns a copy with an empty sum, to take one batch of uploads."""
        fork = copy.copy(self)
        fork._start_empty()
        fork._heard = set()
        return fork

    def merge(self, fork: Server) -> None:
        """Takes over the uploads that a fork has added up."""
        self.contributors |= fork.contributors
        if fork._sums:
            self._add(fork.sum)

    def _add(self, vector: Vector) -> None:
        if self._sums:
            vector.add_to(self._sums)
        else:
            self._sums = [values for _, values in vector.blocks()]
