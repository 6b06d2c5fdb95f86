"""Drives one run of a protocol: set-up, batches of uploads, and one release."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Container, Iterable, Iterator, Sequence

from tff_secagg.crypto.packing import Array
from tff_secagg.errors import InputError, RoundAborted, SecAggError
from tff_secagg.network.batch import Batch, Partial
from tff_secagg.network.by_client import Ids
from tff_secagg.network.channel import Channel
from tff_secagg.network.clock.stage import StageClock
from tff_secagg.network.dropout import AFTER_UPLOAD, Dropout
from tff_secagg.network.report import Absence, Report
from tff_secagg.network.settings import RoundSettings, count_clients
from tff_secagg.network.traffic import Traffic
from tff_secagg.network.transcript import Transcript
from tff_secagg.protocols import Message, ProtocolError, Round, Segment
from tff_secagg.protocols.parties import Client, Party, Server, in_groups
from tff_secagg.protocols.parties import Spread as Spread
from tff_secagg.protocols.retrieval import Table
from tff_secagg.protocols.wire import (
    MAY_BE_KNOWN,
    RETRIEVE,
    UPLOAD,
    client_name,
    client_position,
)
from tff_secagg.support import limits
from tff_secagg.support.checks import whole_number

_Mail = tuple[Party, list[Message]]
_Outcome = tuple[Party, list[Message], list[ProtocolError]]
_MOST_TASKS = 128


class Session:
    """One stage of one call, with fresh keys.

    Building it runs the protocol's set-up. ``spread(function, items)`` is an ordered
    map through which clients do their part of that and of the release, and the
    coordinator its heavy work. ``ids`` holds the id of the client at each position, by
    which a ``Network`` or ``Dropout`` knows it. With ``broadcasts``, clients bind their
    uploads to what they were sent, in this stage and in the ``earlier`` one.
    """

    def __init__(
        self,
        settings: RoundSettings,
        segments: Sequence[Segment],
        clients: Sequence[int],
        *,
        call: int = 0,
        stage: int = 0,
        ids: Ids | None = None,
        spread: Spread | None = None,
        broadcasts: bool = False,
        earlier: Session | None = None,
    ) -> None:
        protocol, min_clients = settings.protocol, settings.min_clients
        if count_clients(clients):
            whole_number("A client's position", max(clients), 0, limits.CLIENTS - 1)
            if ids is not None and len(ids) <= max(clients):
                raise InputError(f"ids has no entry for position {max(clients)}.")
        self._earlier_digests: dict[int, bytes] = earlier._digests if earlier else {}
        self._digests: dict[int, bytes] = {}
        broadcasts = broadcasts or bool(self._earlier_digests)
        round = Round(protocol, segments, clients, min_clients, stage, broadcasts)
        self._round = round
        self._departures = (settings.dropout or Dropout()).schedule(
            protocol, clients, call, stage, ids
        )
        network = settings.network
        self._clock = StageClock(network, round, ids) if network else None
        self._channel = Channel(settings.hooks, settings.transcript)
        self._spread = spread
        self._invited = frozenset(clients)
        self._clients: dict[str, Client] = {}
        self._servers: dict[str, Server] = {}
        self._quorum: list[str] = []
        self._handed_out: set[int] = set()
        self._contributors: set[int] = set()
        self._rejected: set[int] = set()
        self._attackers: set[int] = set()
        self._timings = {"setup": 0.0, "upload": 0.0, "release": 0.0}
        self._merged = self._released = False
        with self._step("setup"):
            if len(clients) < min_clients:
                raise RoundAborted(
                    f"Only {len(clients)} clients were invited, and min_clients is "
                    f"{min_clients}. Invite more clients or lower "
                    "min_clients."
                )
            if segments and clients:
                for name in (*round.servers, protocol.coordinator):
                    if name not in self._servers:
                        self._servers[name] = protocol.server(round, name)
                self._set_up()

    def _set_up(self) -> None:
        protocol = self._round.protocol
        for phase in protocol.setup_phases:
            self._run_phase(phase)
        self._quorum = [
            name
            for name in self._coordinator(UPLOAD).quorum()
            if self._departures.is_present(name, UPLOAD)
        ]
        self._round.require_servers(len(self._quorum), UPLOAD)
        for name in set(self._round.servers).difference(self._quorum):
            self._departures.remove(name, UPLOAD)

    def table(self, entries: Iterable[bytes]) -> Table:
        """Prepares entries for ``Batch.retrieve``. Aborts if servers are too few."""
        with self._step("setup"):
            self._round.require_servers(len(self._departures.servers_left()), RETRIEVE)
            return Table(entries)

    def batch(self, clients: Sequence[int]) -> Batch:
        """Hands out some of the invited clients, to upload anywhere."""
        if not self._invited.issuperset(clients):
            raise SecAggError("A batch may hold only invited clients.")
        if not self._round.protocol.reusable_batches:
            # Two copies of a client would put the same masks on different inputs.
            if again := self._handed_out.intersection(clients):
                raise SecAggError(
                    f"Client {min(again)} is in a batch already, and its masks serve "
                    "only one upload."
                )
            self._handed_out.update(clients)
        names = list(map(client_name, clients))
        clock = self._clock.batch(names) if self._clock else None
        earlier = self._earlier_digests
        return Batch(
            self._round,
            clients,
            {name: self._clients[name] for name in names if name in self._clients},
            {name: self._servers[name].fork() for name in self._quorum},
            self._departures,
            Channel(self._channel.hooks, self._channel.transcript, clock),
            {c: earlier[c] for c in clients if c in earlier} if earlier else {},
        )

    def merge(self, partial: Partial) -> None:
        """Adds a finished batch to the servers' sums."""
        if partial.session != self._round.context("batch"):
            raise SecAggError("This batch belongs to another session.")
        if self._released:
            raise SecAggError("No upload can be added after the release.")
        if twice := self._contributors.intersection(partial.contributors):
            raise SecAggError(f"Client {min(twice)} would be counted twice.")
        started = time.perf_counter()
        self._merged = True
        self._contributors.update(partial.contributors)
        self._rejected.update(partial.rejected)
        self._attackers.update(partial.attackers)
        self._clients.update(partial.clients)
        self._digests.update(partial.digests)
        for name, fork in partial.servers.items():
            self._servers[name].merge(fork)
        self._channel.record.merge(partial.record)
        if self._clock and partial.clock:
            self._clock.merge(partial.clock)
            for name in partial.clock.late:
                self._departures.remove(name, UPLOAD)
        self._timings["upload"] += partial.seconds + time.perf_counter() - started

    def release(self) -> list[Array]:
        """Returns each segment's exact total, or raises RoundAborted."""
        if self._released:
            raise SecAggError("A session releases only once.")
        self._released = True
        round = self._round
        with self._step("release"):
            round.require_clients(len(self._contributors))
            if not self._contributors or not self._servers:
                return round.layout.totals(Server(round, "").sum)
            for phase in round.protocol.closing_phases:
                self._run_phase(phase)
            last, spread = self._coordinator(AFTER_UPLOAD), self._spread
            total = last._total_through(spread) if spread else last.total()
            return round.layout.totals(total)

    def report(self) -> Report:
        """Describes the round so far."""
        round, record = self._round, self._channel.record
        recorded = self._channel.transcript
        timeline = self._clock.timeline() if self._clock else None
        late = (
            {c for phase in timeline.phases for c in phase.late} if timeline else set()
        )
        absent = sorted(self._invited - self._contributors)
        return Report(
            contributors=tuple(sorted(self._contributors)),
            traffic=Traffic._of_round(round, record),
            transcript=Transcript((round, m) for m in record.messages)
            if recorded
            else None,
            timings=dict(self._timings),
            protocol=round.protocol,
            refused=tuple(record.refused),
            rejected=tuple(sorted(self._rejected)),
            attackers=tuple(sorted(self._attackers)),
            late=tuple(sorted(late)),
            absent={client: self._why_absent(client, late) for client in absent},
            timeline=timeline,
        )

    def _why_absent(self, client: int, late: Container[int]) -> Absence:
        if client in self._rejected:
            return "rejected"
        if client in late:
            return "late"
        if not self._departures.is_present(client_name(client), UPLOAD):
            return "dropped"
        return "lost" if self._merged else "aborted"

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        """Times a step, and tells an error that ends it what may be known."""
        started = time.perf_counter()
        try:
            try:
                yield
            finally:
                self._timings[name] += time.perf_counter() - started
        except ProtocolError as error:
            error.may_be_known = self.may_be_known()
            raise
        except RoundAborted as error:
            error.report, error.may_be_known = self.report(), self.may_be_known()
            text = f"{error} {self._verdict()}"
            if self._rejected:
                text += f" The servers rejected {len(self._rejected)} of the uploads."
            if late := error.report.late:
                text += f" The deadline cut off {len(late)} of the clients."
            if refused := error.report.refused:
                text += f" The first of {len(refused)} refusals: {refused[0]}"
            error.args = (text,)
            raise

    def may_be_known(self) -> bool:
        """Whether anyone could finish this stage, from the batches merged so far."""
        round, protocol = self._round, self._round.protocol
        if not round.layout.segments:
            return self._sent_in_the_clear()
        senders = self._channel.record.client_senders()
        replies = sum(senders[phase] for phase in protocol.closing_phases)
        return senders[UPLOAD] > 0 and protocol.sum_may_be_known(
            round, len(self._contributors), replies
        )

    def _sent_in_the_clear(self) -> bool:
        phases = self._channel.record.client_senders().keys()
        return bool(phases - {RETRIEVE, *self._round.protocol.phases})

    def _verdict(self) -> str:
        if self.may_be_known():
            return MAY_BE_KNOWN
        if self._sent_in_the_clear():
            return "No secure sum was released, only what clients sent in the clear."
        return "Nothing was released."

    def _coordinator(self, phase: str) -> Server:
        name = self._round.protocol.coordinator
        if not self._departures.is_present(name, phase):
            raise RoundAborted(
                f"The coordinator, {name}, was gone by the {phase} phase, and "
                f"{self._round.protocol!r} cannot finish without it."
            )
        return self._servers[name]

    def _run_phase(self, phase: str) -> None:
        """Lets the servers open a phase, and delivers until nobody replies."""
        self._coordinator(phase)
        messages = [
            message
            for name, server in self._servers.items()
            if self._departures.is_present(name, phase)
            for message in server.begin(phase)
        ]
        clock = self._channel.clock = self._clock.begin(phase) if self._clock else None
        while messages:
            mail = self._carry(messages, phase)
            if clock:
                clock.end_wave(messages, (m for _, arrived in mail for m in arrived))
                for name in clock.late:
                    self._departures.remove(name, phase)
            for_clients = [item for item in mail if isinstance(item[0], Client)]
            outcomes = _deliver([m for m in mail if not isinstance(m[0], Client)])
            groups, spread = in_groups(for_clients, _MOST_TASKS), self._spread
            for group in (spread if spread and groups else map)(_deliver, groups):
                outcomes += group
            messages = []
            for party, replies, errors in outcomes:
                if isinstance(party, Client):
                    party.round = self._round  # It may have come back as a copy.
                    self._clients[party.name] = party
                messages += replies
                for error in errors:
                    self._channel.refuse(error)
        if self._clock and clock:
            self._clock.end(phase, clock)

    def _carry(self, messages: Iterable[Message], phase: str) -> list[_Mail]:
        """Sends messages to the parties that are left, and sorts what arrives."""
        mail: dict[str, _Mail] = {}
        for message in messages:
            if not self._departures.is_present(message.recipient, phase):
                continue
            for got in self._channel.carry(message):
                party = self._party(got.recipient, phase)
                if party is None or got.phase != phase:
                    self._channel.refuse_stray(got)
                else:
                    mail.setdefault(party.name, (party, []))[1].append(got)
        return list(mail.values())

    def _party(self, name: str, phase: str) -> Party | None:
        if not self._departures.is_present(name, phase):
            return None
        if name not in self._clients and client_position(name) in self._invited:
            self._clients[name] = self._round.protocol.client(self._round, name)
        return self._clients.get(name) or self._servers.get(name)


def _deliver(mail: Iterable[_Mail]) -> list[_Outcome]:
    outcomes = []
    for party, messages in mail:
        replies, errors = [], []
        for message in messages:
            try:
                replies += party.deliver(message)
            except ProtocolError as error:
                errors.append(error)
        outcomes.append((party, replies, errors))
    return outcomes
