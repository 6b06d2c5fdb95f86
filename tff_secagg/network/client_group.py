"""The upload phase of one group of clients, run apart from the rest of the cohort.

A cohort may be too large for one thread or one machine, so the session splits it into
groups. Each group gets its clients, and a *fork* of every server: a copy with an empty
sum. It can be pickled and run anywhere. Its clients download, retrieve and upload one
after another, and each upload is added to the forks' sums and then forgotten, so memory
does not grow with the cohort. `ClientGroup.finish` returns what the session merges
back.

An upload takes three steps. The client's shares are delivered to the servers, which
hold them as pending. What happened to the shares is recorded in the table of `fates`.
Then every server commits its share if the client counts, and discards it otherwise.

For many clients with short vectors, making a Python object for every message would take
longer than the cryptography. `ClientGroup.upload_many` then sends the same bytes as the
rows of a matrix (see `protocols.bulk`), past the same meter, clock and table of fates.
"""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Iterable, Sequence

from tff_secagg.crypto.arrays import Array
from tff_secagg.errors import InputError, RoundAborted, SecAggError
from tff_secagg.network.channel import Channel, Record
from tff_secagg.network.clock.phase import PhaseClock
from tff_secagg.network.delivery import LocalParticipants, converse, out_of_turn
from tff_secagg.network.fates import AT_WORK, Event, Fate, Fates
from tff_secagg.protocols import (
    Client,
    Message,
    Protocol,
    ProtocolError,
    Round,
    Server,
    Vector,
)
from tff_secagg.protocols.binding import BoundClient, Broadcast
from tff_secagg.protocols.bulk import Bulk, Rows
from tff_secagg.protocols.parties import Cheat
from tff_secagg.protocols.retrieval import Table, TableReader, TableServer
from tff_secagg.protocols.wire import BROADCAST, RETRIEVE, UPLOAD, client_name


@dataclasses.dataclass
class GroupResult:
    """What a finished group hands back to its session.

    Attributes:
        session: Identifies the session, so that no other one merges this.
        fates: Which clients count, and why the others do not.
        clients: The clients by name, with any state that a closing phase needs.
        servers: The forks of the servers, with this group's sums.
        record: The group's traffic, refusals and transcript.
        seconds: The real time that the uploads took.
        attackers: The clients that cheated.
        clock: The simulated times, if the round has a ``Network``.
        digests: For each client, the digest of the broadcasts that it has received.
    """

    session: bytes
    fates: Fates
    clients: dict[str, Client]
    servers: dict[str, Server]
    record: Record
    seconds: float
    attackers: list[int]
    clock: PhaseClock | None
    digests: dict[int, bytes]

    @property
    def contributors(self) -> list[int]:
        """The clients that count, in the order of their uploads."""
        return self.fates.clients_with(Fate.COUNTED)


class _PlainRecipient:
    """Takes one message that is sent in the clear, outside the protocol."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.payload: bytes | None = None

    def deliver(self, message: Message) -> list[Message]:
        if self.payload is not None:
            raise out_of_turn(message)
        self.payload = message.payload
        return []


class ClientGroup:
    """A group of clients, and an empty sum on each server. `Session.group` makes one.

    Args:
        protocol: The protocol that runs.
        round: The public facts of the round.
        positions: The clients in the group.
        clients: By name, those of them that took part in the set-up.
        servers: By name, a fork of each server that takes uploads.
        servers_left: The servers that have not vanished, and so answer retrievals.
        fates: The clients' fates so far.
        channel: Carries the group's messages, and records lateness in ``fates``.
        digests: For each client, the digest of its broadcasts in earlier stages.
    """

    def __init__(
        self,
        *,
        protocol: Protocol,
        round: Round,
        positions: Sequence[int],
        clients: dict[str, Client],
        servers: dict[str, Server],
        servers_left: list[str],
        fates: Fates,
        channel: Channel,
        digests: dict[int, bytes],
    ) -> None:
        self._protocol = protocol
        self._round = round
        self._bulk = protocol._bulk(round)
        self._to_upload = set(positions)
        self._clients = clients
        self._servers = servers
        self._among_servers = LocalParticipants(servers)
        self._servers_left = servers_left
        self._fates = fates
        self._channel = channel
        self._digests = digests
        self._attackers: list[int] = []
        self._seconds = 0.0

    def present(self, client: int) -> bool:
        """Return whether a client that has yet to upload is there to do its work."""
        return self._fates.of(client) in AT_WORK

    def download(self, client: int, phase: str, payload: bytes) -> bytes | None:
        """Send bytes to a client in the clear, and return those that arrive."""
        server = self._protocol.coordinator
        return self._send_plain(server, client_name(client), phase, payload)

    def send_plain(self, client: int, phase: str, payload: bytes) -> bytes | None:
        """Send a client's bytes in the clear, and return those that arrive."""
        server = self._protocol.coordinator
        return self._send_plain(client_name(client), server, phase, payload)

    def _send_plain(
        self, sender: str, recipient: str, phase: str, payload: bytes
    ) -> bytes | None:
        channel = self._channel
        if not channel.is_watched:
            # Nothing can change the bytes, or wants to see them.
            if channel.carry_unwatched(sender, recipient, phase, len(payload)):
                return payload
            return None
        reader = _PlainRecipient(recipient)
        message = Message(sender, recipient, phase, payload)
        converse(channel, [message], LocalParticipants({recipient: reader}))
        return reader.payload

    def broadcast(self, client: int, sent: Broadcast) -> bytes | None:
        """Do as ``download`` does, and bind the client's upload to what arrives."""
        arrived = self.download(client, BROADCAST, sent.payload)
        if arrived is sent.payload:
            self._bind([client], sent)
        elif arrived is not None:  # A hook replaced the bytes.
            self._bind([client], Broadcast(arrived))
        return arrived

    def broadcast_many(self, clients: Sequence[int], sent: Broadcast) -> None:
        """Do as ``broadcast`` does for each client. Those it misses become absent.

        Raises:
            SecAggError: There are hooks, which could change the bytes for a client.
        """
        if self._channel.hooks:
            raise SecAggError("With hooks, each client must download on its own.")
        if self._channel.is_watched:
            for client in clients:
                self.broadcast(client, sent)
            return
        carry, sender = self._channel.carry_unwatched, self._protocol.coordinator
        size = len(sent.payload)
        reached = [c for c in clients if carry(sender, client_name(c), BROADCAST, size)]
        self._bind(reached, sent)

    def _bind(self, clients: Iterable[int], received: Broadcast) -> None:
        if self._round._digest_bytes:
            digests = self._digests
            for client in clients:
                digests[client] = received.digest_after(digests.get(client, b""))

    def _digest(self, client: int) -> bytes:
        """Return a client's digest, or zeros if it has received no broadcast."""
        return self._digests.get(client) or bytes(self._round._digest_bytes)

    def retrieve(
        self, client: int, table: Sequence[bytes], keys: Sequence[int]
    ) -> list[bytes] | None:
        """Let a client read entries of a table that all servers hold, privately.

        The client asks every server that is left. If some do not answer, it asks the
        others again with fresh shares, as long as the protocol has enough of them.

        Args:
            client: The client's position.
            table: The entries. A ``Table`` is encoded only once for all its readers.
            keys: Positions in the table. Servers learn only how many there are.

        Returns:
            The entry at each key, or None if the client is gone or cannot go on
            because messages were lost or refused.

        Raises:
            InputError: A key is not a position in the table.
            RoundAborted: Too few servers are left.
        """
        if not isinstance(table, Table):
            table = Table(table)
        servers = self._servers_left
        try:
            self._round.require_servers(len(servers), RETRIEVE)
        except RoundAborted as error:
            error.may_be_known = False  # A stage with a sum would have stopped earlier.
            error.args = (f"{error} Nothing was released.",)
            raise
        # Asking fewer than `servers_needed` could give a coalition all the shares.
        while self.present(client) and len(servers) >= self._protocol.servers_needed:
            reader = self._ask(client_name(client), servers, table, keys)
            if reader.answered() == servers:
                try:
                    return reader.entries()
                except ProtocolError as error:
                    self._channel.refuse(error)
                    return None
            servers = reader.answered()
        return None

    def _ask(
        self, client: str, servers: list[str], table: Table, keys: Sequence[int]
    ) -> TableReader:
        """Ask these servers once. Return the client's side, with their answers."""
        reader = TableReader(self._round, client, servers, table, keys)
        holders = {s: TableServer(self._round, s, table, len(keys)) for s in servers}
        if len(servers) == 1:
            opening = [holders[servers[0]].send_all(client)]
        else:
            opening = reader.queries()
        converse(self._channel, opening, LocalParticipants({**holders, client: reader}))
        return reader

    def upload(
        self, client: int, values: Sequence[Array], cheat: Cheat | None = None
    ) -> bool:
        """Check and send a client's tensors. Return whether the client counts.

        With a ``cheat``, integers of any size or sign go into the ring unchecked.
        """
        if client not in self._to_upload:
            raise SecAggError(f"Client {client} has no upload left in this group.")
        started = time.perf_counter()
        layout, present = self._round.layout, self.present(client)
        if cheat is not None:
            vector = layout.encode_unchecked(client, values)
            self._attackers.append(client)
        elif present and self._bulk:
            # If a protocol has a bulk path, its client keeps no state, and computes all
            # its shares before it sends any. So the range check can wait until then.
            vector = layout.encode_lazily(client, values)
        else:
            vector = layout.encode(client, values)
        self._to_upload.remove(client)

        if not present:
            event = Event.UPLOAD_INCOMPLETE
        elif layout.segments:
            event = self._send_shares(client, vector, cheat)
        else:
            event = self._send_nothing(client)
        counts = self._fates.record(client, event) is Fate.COUNTED
        for server in self._servers.values():
            if counts:
                server.commit(client)
            else:
                server.discard(client)
        self._seconds += time.perf_counter() - started
        return counts

    def _send_nothing(self, client: int) -> Event:
        """End a client's turn in a stage without a secure sum."""
        if self._fates.of(client) is not Fate.LEAVING:
            self._channel.finish_work(client)
            self._channel.stop_waiting_for([client])
        return Event.UPLOAD_ACCEPTED

    def _send_shares(self, client: int, vector: Vector, cheat: Cheat | None) -> Event:
        """Deliver a client's shares, and return what the servers made of them."""
        try:
            shares = self._shares(client, vector, cheat)
        except ProtocolError as error:
            self._channel.refuse(error)
            return Event.UPLOAD_INCOMPLETE
        if self._fates.of(client) is Fate.LEAVING:
            # It vanishes before it sends the last share that a server is waiting for.
            shares = self._among_servers.listening(shares)[:-1]
        accepted = converse(self._channel, shares, self._among_servers)
        all_arrived = len(accepted) == len(self._servers)
        if all_arrived:
            self._channel.stop_waiting_for([client])

        checks_uploads = self._protocol.checks_uploads
        if False in accepted.values():
            return Event.UPLOAD_INVALID if checks_uploads else Event.UPLOAD_INCOMPLETE
        if not all_arrived:
            self._note_missing_shares(client, shares)
            return Event.UPLOAD_INCOMPLETE
        if checks_uploads:
            return self._check(client)
        return Event.UPLOAD_ACCEPTED

    def _note_missing_shares(self, client: int, shares: Sequence[Message]) -> None:
        """Say so if a client that uploaded left a server out, as a faulty one may."""
        missing = self._servers.keys() - {share.recipient for share in shares}
        if shares and missing and self._fates.of(client) is Fate.WAITING:
            problem = f"it sent nothing to {min(missing)}; every server needs a message"
            self._channel.refuse(ProtocolError(client_name(client), UPLOAD, problem))

    def _shares(
        self, client: int, vector: Vector, cheat: Cheat | None
    ) -> Sequence[Message]:
        """Let a client turn its vector into a message for each server."""
        name = client_name(client)
        if name not in self._clients:
            self._clients[name] = self._protocol.client(self._round, name)
        party = self._clients[name]
        if isinstance(party, BoundClient):
            party.digest = self._digest(client)
        party._cheat = cheat
        if cheat is Cheat.SHARES and not party._forges_shares:
            vector = party._junk()  # Shares that do not fit together add up to noise.
        return party.upload(vector)

    def _check(self, client: int) -> Event:
        """Let the servers check together an upload that they all hold."""
        servers = self._servers.values()
        opening = [m for server in servers for m in server.begin_check(client)]
        converse(self._channel, opening, self._among_servers)
        verdicts = [server.verdict(client) for server in servers]
        if False in verdicts:
            return Event.UPLOAD_INVALID
        if all(verdicts):
            return Event.UPLOAD_ACCEPTED
        # A lost message left a server without a verdict.
        return Event.UPLOAD_INCOMPLETE

    def upload_many(
        self, clients: Sequence[int], values: Sequence[Array]
    ) -> list[bool]:
        """Do what ``upload`` would for each client in turn, at once where possible.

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
        bulk = self._bulk
        if bulk is None or self._channel.is_watched or not self._servers:
            return self._upload_one_by_one(clients, values)
        counts = []
        for start in range(0, len(clients), bulk.clients_at_once):
            part = slice(start, start + bulk.clients_at_once)
            arrays = [array[part] for array in values]
            counts += self._upload_at_once(bulk, clients[part], arrays)
        return counts

    def _upload_one_by_one(
        self, clients: Sequence[int], values: Sequence[Array]
    ) -> list[bool]:
        return [
            self.upload(client, [array[row, ...] for array in values])
            for row, client in enumerate(clients)
        ]

    def _upload_at_once(
        self, bulk: Bulk, clients: Sequence[int], values: Sequence[Array]
    ) -> list[bool]:
        started, to_upload = time.perf_counter(), self._to_upload.intersection(clients)
        same_broadcast = len(set(map(self._digests.get, clients))) == 1
        rows = None
        if 1 < len(clients) == len(to_upload) and same_broadcast:
            rows = bulk.encode(values)
        if rows is None:  # If a client is at fault, this raises the error naming it.
            return self._upload_one_by_one(clients, values)
        self._to_upload -= to_upload
        present = list(map(self.present, clients))
        senders = list(itertools.compress(clients, present))
        counted = self._send_rows(bulk, senders, [_kept(r, present) for r in rows])
        self._seconds += time.perf_counter() - started
        return list(map(set(counted).__contains__, clients))

    def _send_rows(self, bulk: Bulk, clients: list[int], rows: Rows) -> list[int]:
        """Send and add many clients' shares as matrices. Return those that count."""
        if not clients:
            return []
        digest = self._digest(clients[0])
        payloads = bulk.upload(clients, rows, digest)
        sizes = [(server, matrix.shape[1]) for server, matrix in payloads.items()]

        # This loop runs for each of up to millions of clients, so it binds names once.
        carry, fates, counts = self._channel.carry_unwatched, self._fates, []
        accepted, incomplete = Event.UPLOAD_ACCEPTED, Event.UPLOAD_INCOMPLETE
        for client in clients:
            name, arrived = client_name(client), 0
            shares = sizes[:-1] if fates.of(client) is Fate.LEAVING else sizes
            for server, size in shares:
                arrived += carry(name, server, UPLOAD, size)
            event = accepted if arrived == len(sizes) else incomplete
            counts.append(fates.record(client, event) is Fate.COUNTED)

        counted = list(itertools.compress(clients, counts))
        if counted:
            self._channel.stop_waiting_for(counted)
            for server, matrix in payloads.items():
                total = bulk.total(counted, server, _kept(matrix, counts))
                self._servers[server]._commit_many(counted, total, digest)
        return counted

    def finish(self) -> GroupResult:
        """End the group's uploads, and return what ``Session.merge`` takes."""
        self._to_upload.clear()
        return GroupResult(
            session=self._round.context("group"),
            fates=self._fates,
            clients=self._clients,
            servers=self._servers,
            record=self._channel.record,
            seconds=self._seconds,
            attackers=self._attackers,
            clock=self._channel.clock,
            digests=self._digests,
        )


def _kept(rows: Array, keep: list[bool]) -> Array:
    """Return the rows to keep, without a copy if that is all of them."""
    return rows if all(keep) else rows[keep]
