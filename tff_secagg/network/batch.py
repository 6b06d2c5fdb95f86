"""The uploads of some of a round's clients, made apart from all the others."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Iterable, Mapping, Sequence

from tff_secagg.bridge import process_wide
from tff_secagg.crypto.packing import Array
from tff_secagg.errors import InputError, RoundAborted, SecAggError
from tff_secagg.network.channel import Channel, Record
from tff_secagg.network.clock.phase import PhaseClock
from tff_secagg.network.dropout import Departures
from tff_secagg.protocols import Client, Message, ProtocolError, Round, Server, Vector
from tff_secagg.protocols.binding import BoundClient, Broadcast
from tff_secagg.protocols.bulk import Bulk, Rows
from tff_secagg.protocols.parties import Cheat, Party
from tff_secagg.protocols.retrieval import Table, TableReader, TableServer
from tff_secagg.protocols.wire import BROADCAST, RETRIEVE, UPLOAD, client_name


@dataclasses.dataclass
class Partial:
    """What a finished batch hands back to its session."""

    session: bytes
    contributors: list[int]
    clients: dict[str, Client]
    servers: dict[str, Server]
    record: Record
    seconds: float
    rejected: list[int]
    attackers: list[int]
    clock: PhaseClock | None
    digests: dict[int, bytes]


class Batch:
    """Some clients, and an empty sum on each server. It can be pickled."""

    def __init__(
        self,
        round: Round,
        positions: Sequence[int],
        clients: dict[str, Client],
        servers: dict[str, Server],
        departures: Departures,
        channel: Channel,
        digests: dict[int, bytes],
    ) -> None:
        self._round = round
        self._waiting = set(positions)
        self._clients = clients
        self._servers = servers
        self._departures = departures
        self._channel = channel
        self._digests = digests  # Of the broadcasts that each client has received.
        self._contributors: list[int] = []
        self._rejected: list[int] = []
        self._attackers: list[int] = []
        self._seconds = 0.0

    def present(self, client: int) -> bool:
        """Whether the client is still there to do its work."""
        name, clock = client_name(client), self._channel.clock
        if clock is not None and name in clock.late:
            return False
        return self._departures.reaches(name, UPLOAD)

    def download(self, client: int, phase: str, payload: bytes) -> bytes | None:
        """Sends bytes to a client, and returns those that arrive."""
        coordinator = self._round.protocol.coordinator
        return self._carry(Message(coordinator, client_name(client), phase, payload))

    def broadcast(self, client: int, sent: Broadcast) -> bytes | None:
        """Like ``download``, for bytes to which the client binds its upload."""
        arrived = self.download(client, BROADCAST, sent.payload)
        if arrived is not None:
            self._bind(
                [client], sent if arrived is sent.payload else Broadcast(arrived)
            )
        return arrived

    def broadcast_many(self, clients: Sequence[int], sent: Broadcast) -> list[bool]:
        """Sends the same bytes to each client. Returns whether they arrive at each.

        Raises:
            SecAggError: There are hooks, which could change the bytes for a client.
        """
        if self._channel.hooks:
            raise SecAggError("With hooks, each client must download on its own.")
        if self._channel.is_watched:
            return [self.broadcast(client, sent) is not None for client in clients]
        carry, sender = self._channel.carry_unwatched, self._round.protocol.coordinator
        size = len(sent.payload)
        arrived = [carry(sender, client_name(c), BROADCAST, size) for c in clients]
        self._bind(itertools.compress(clients, arrived), sent)
        return arrived

    def _bind(self, clients: Iterable[int], received: Broadcast) -> None:
        if self._round._digest_bytes:
            digests = self._digests
            for client in clients:
                digests[client] = received.digest_after(digests.get(client, b""))

    def _digest(self, client: int) -> bytes:
        return self._digests.get(client) or bytes(self._round._digest_bytes)

    def send_plain(self, client: int, phase: str, payload: bytes) -> bytes | None:
        """Sends a client's bytes in the clear, and returns those that arrive."""
        coordinator = self._round.protocol.coordinator
        return self._carry(Message(client_name(client), coordinator, phase, payload))

    def _carry(self, message: Message) -> bytes | None:
        payload, route = None, (message.sender, message.recipient, message.phase)
        for got in self._channel.carry(message):
            if payload is None and (got.sender, got.recipient, got.phase) == route:
                payload = got.payload
            else:
                self._channel.refuse_stray(got)
        return payload

    def retrieve(
        self, client: int, table: Sequence[bytes], keys: Sequence[int]
    ) -> list[bytes] | None:
        """Lets a client read entries of a table that all servers hold, privately.

        The client asks every server that is left. If some do not answer, it asks the
        others again with fresh shares, as long as the protocol has enough of them.

        Args:
            client: The client's position.
            table: The entries. One from ``Session.table`` is encoded only once.
            keys: Positions in the table. Servers learn only how many there are.

        Returns:
            The entry at each key, or None if the client is gone or cannot go on
            because messages were lost or refused.

        Raises:
            InputError: A key is not a position in the table.
            RoundAborted: Too few servers are left.
        """
        round, name = self._round, client_name(client)
        table = table if isinstance(table, Table) else Table(table)
        servers = self._departures.servers_left()
        try:
            round.require_servers(len(servers), RETRIEVE)
        except RoundAborted as error:
            error.may_be_known = False  # A stage with a sum would have stopped earlier.
            error.args = (f"{error} Nothing was released.",)
            raise
        # Asking fewer than `servers_needed` could give a coalition all the shares.
        while self.present(client) and len(servers) >= round.protocol.servers_needed:
            reader = TableReader(round, name, servers, table, keys)
            holders = {s: TableServer(round, s, table, len(keys)) for s in servers}
            if len(servers) == 1:
                replies = [holders[servers[0]].send_all(name)]
            else:
                _, replies = self._deliver(reader.queries(), holders)
            self._deliver(replies, {name: reader})
            if reader.answered() == servers:
                try:
                    return reader.entries()
                except ProtocolError as error:
                    self._channel.refuse(error)
                    return None
            servers = reader.answered()
        return None

    def upload(
        self, client: int, values: Sequence[Array], cheat: Cheat | None = None
    ) -> bool:
        """Checks and sends a client's tensors. Returns whether the client counts.

        With a ``cheat``, integers of any size or sign go into the ring unchecked.
        """
        if client not in self._waiting:
            raise SecAggError(f"Client {client} has no upload left in this batch.")
        process_wide.keep_freed_blocks()
        started = time.perf_counter()
        name, layout = client_name(client), self._round.layout
        present = self.present(client)
        if cheat is not None:
            vector = layout.encode_unchecked(client, values)
            self._attackers.append(client)
        elif present and self._round._bulk:
            # Such a protocol's client keeps no state, and computes all before it sends.
            vector = layout.encode_lazily(client, values)
        else:
            vector = layout.encode(client, values)
        self._waiting.remove(client)
        if layout.segments:
            counts = present and self._send_shares(client, vector, cheat)
        else:
            counts = self._departures.is_present(name, UPLOAD)
            if counts and (clock := self._channel.clock):
                counts = clock.finish_work(name)
                clock.heard.add(name)
        for server in self._servers.values():
            (server.commit if counts else server.discard)(client)
        if counts:
            self._contributors.append(client)
        self._seconds += time.perf_counter() - started
        return counts

    def upload_many(
        self, clients: Sequence[int], values: Sequence[Array]
    ) -> list[bool]:
        """Does what ``upload`` would for each client in turn, at once where it can.

        Args:
            clients: The clients' positions.
            values: For each tensor, an array whose first axis runs over ``clients``.

        Returns:
            Whether each client counts.
        """
        if any(array.shape[:1] != (len(clients),) for array in values):
            raise InputError(
                f"Each of values must have a row for each of {len(clients)} clients."
            )
        bulk = None if self._channel.is_watched else self._round._bulk
        step, counts = bulk.clients_at_once if bulk else 1, []
        for start in range(0, len(clients), step):
            part = clients[start : start + step]
            arrays = [array[start : start + step] for array in values]
            if bulk and (done := self._upload_at_once(bulk, part, arrays)):
                counts += done
            else:  # This way also finds the client at fault, if there is one.
                for row, client in enumerate(part):
                    counts.append(self.upload(client, [a[row, ...] for a in arrays]))
        return counts

    def _upload_at_once(
        self, bulk: Bulk, clients: Sequence[int], values: Sequence[Array]
    ) -> list[bool] | None:
        """Returns whether each client counts, or None if it has done nothing."""
        started, waiting = time.perf_counter(), self._waiting.intersection(clients)
        if not self._servers or not 1 < len(clients) == len(waiting):
            return None
        if len(set(map(self._digests.get, clients))) > 1:
            return None
        process_wide.keep_freed_blocks()
        if (rows := bulk.encode(values)) is None:
            return None
        self._waiting -= waiting
        present = list(map(self.present, clients))
        senders = list(itertools.compress(clients, present))
        counted = self._send_rows(bulk, senders, [_kept(r, present) for r in rows])
        self._contributors += counted
        self._seconds += time.perf_counter() - started
        return list(map(set(counted).__contains__, clients))

    def _send_rows(self, bulk: Bulk, clients: list[int], rows: Rows) -> list[int]:
        """The twin of ``_send_shares``. Returns the clients that the servers added."""
        if not clients:
            return []
        digest = self._digest(clients[0])
        payloads = bulk.upload(clients, rows, digest)
        sizes = [(server, matrix.shape[1]) for server, matrix in payloads.items()]
        carry, complete = self._channel.carry_unwatched, []
        for name in map(client_name, clients):
            stays = self._departures.is_present(name, UPLOAD)
            sent = sizes if stays else sizes[:-1]
            arrived = [carry(name, server, UPLOAD, size) for server, size in sent]
            complete.append(stays and all(arrived))
        if counted := list(itertools.compress(clients, complete)):
            if clock := self._channel.clock:
                clock.heard.update(map(client_name, counted))
            for name, matrix in payloads.items():
                total = bulk.total(counted, name, _kept(matrix, complete))
                self._servers[name]._commit_many(counted, total, digest)
        return counted

    def _send_shares(self, client: int, vector: Vector, cheat: Cheat | None) -> bool:
        """Returns whether every server of the quorum accepted the client's share."""
        name = client_name(client)
        if name not in self._clients:
            self._clients[name] = self._round.protocol.client(self._round, name)
        if isinstance(party := self._clients[name], BoundClient):
            party.digest = self._digest(client)
        try:
            if cheat is None:
                messages = party.upload(vector)
            else:
                messages = party._upload_cheating(vector, cheat)
        except ProtocolError as error:
            self._channel.refuse(error)
            return False
        messages = [m for m in messages if m.recipient in self._servers]
        if not self._departures.is_present(name, UPLOAD):
            del messages[-1:]  # It vanishes before its last share is sent.
        accepted, _ = self._deliver(messages, self._servers)
        if (clock := self._channel.clock) and len(accepted) == len(self._servers):
            clock.heard.add(name)
        complete = sum(accepted.values()) == len(self._servers)
        if not self._round.protocol.checks_uploads:
            return complete
        verdicts = self._confer(client) if complete else list(accepted.values())
        if False in verdicts:
            self._rejected.append(client)
        return complete and all(verdicts)

    def _confer(self, client: int) -> list[bool | None]:
        """Lets the servers check an upload together. Returns each one's verdict."""
        servers = self._servers.values()
        messages = [m for server in servers for m in server._open_check(client)]
        waves = itertools.count()
        while messages := [m for m in messages if m.recipient in self._servers]:
            if clock := self._channel.clock:
                clock.wave = next(waves)
            _, messages = self._deliver(messages, self._servers)
        return [server.verdict(client) for server in servers]

    def _deliver(
        self, messages: Sequence[Message], parties: Mapping[str, Party]
    ) -> tuple[dict[str, bool], list[Message]]:
        """Sends messages. Returns whether each party reached took one, and replies."""
        accepted: dict[str, bool] = {}
        replies = []
        for message in messages:
            for got in self._channel.carry(message):
                expected = (got.sender, got.phase) == (message.sender, message.phase)
                if not expected or got.recipient not in parties:
                    self._channel.refuse_stray(got)
                    continue
                try:
                    replies += parties[got.recipient].deliver(got)
                    accepted[got.recipient] = True
                except ProtocolError as error:
                    if got.recipient == message.recipient:
                        accepted.setdefault(got.recipient, False)
                    self._channel.refuse(error)
        return accepted, replies

    def finish(self) -> Partial:
        """Ends the batch, and returns what ``Session.merge`` takes."""
        self._waiting.clear()
        return Partial(
            self._round.context("batch"),
            self._contributors,
            self._clients,
            self._servers,
            self._channel.record,
            self._seconds,
            self._rejected,
            self._attackers,
            self._channel.clock,
            self._digests,
        )


def _kept(rows: Array, keep: list[bool]) -> Array:
    return rows if all(keep) else rows[keep]
