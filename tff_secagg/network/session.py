"""Drives one run of a protocol, from its set-up to the release of the sums.

A session holds all the parties of one stage, and is used in four steps:

1. Building it runs the protocol's set-up phases, such as a key exchange.
2. `Session.group` hands out groups of clients, which upload on any thread or machine.
3. `Session.merge` adds each finished group to the servers' sums.
4. `Session.release` runs the closing phases, which unmask the totals, once.

Set-up and closing phases involve the whole cohort, so the session runs them itself,
each as one conversation of `delivery`. When too few parties are left, a step raises
`RoundAborted`. The session then adds its report to the error, and says whether the sum
may be known all the same, which decides whether the round costs privacy.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from tff_secagg.crypto.arrays import Array
from tff_secagg.errors import InputError, RoundAborted, SecAggError
from tff_secagg.network.by_client import Ids
from tff_secagg.network.channel import Channel, Record
from tff_secagg.network.client_group import ClientGroup, GroupResult
from tff_secagg.network.clock.phase import PhaseClock
from tff_secagg.network.clock.stage import StageClock
from tff_secagg.network.delivery import Inbox, Reading, converse, read_inboxes
from tff_secagg.network.dropout import AFTER_UPLOAD, Dropout
from tff_secagg.network.fates import Event, Fate, Fates
from tff_secagg.network.reports.report import Absence, Report
from tff_secagg.network.reports.traffic import Traffic
from tff_secagg.network.reports.transcript import Transcript
from tff_secagg.network.settings import RoundSettings, count_clients
from tff_secagg.protocols import Message, ProtocolError, Round, Segment
from tff_secagg.protocols.parties import Client, Party, Server, in_groups
from tff_secagg.protocols.parties import Spread as Spread
from tff_secagg.protocols.wire import (
    MAY_BE_KNOWN,
    RETRIEVE,
    UPLOAD,
    client_name,
    client_position,
)
from tff_secagg.support import limits
from tff_secagg.support.checks import whole_number

_MOST_TASKS = 128  # For `spread`, in one wave of messages.


class Session:
    """One stage of one call, with fresh keys. Building it runs the protocol's set-up.

    Args:
        settings: The protocol, and the conditions under which it runs.
        segments: The tensors to sum. With none, clients only send in the clear.
        clients: The positions of the invited clients, in ascending order.
        call: How often the computation has been called. It varies random dropouts.
        stage: Which of the call's successive sums this is.
        ids: The id of the client at each position, by which a ``Network`` or a
            ``Dropout`` knows it.
        spread: Runs heavy work on other threads or machines: the clients' part of the
            set-up and the release, and the coordinator's unmasking.
        broadcasts: Whether this stage has a broadcast, to which uploads are bound.
        earlier: The call's previous stage. Uploads are bound to its broadcasts too.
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
        if count_clients(clients):
            whole_number("A client's position", max(clients), 0, limits.CLIENTS - 1)
            if ids is not None and len(ids) <= max(clients):
                raise InputError(f"ids has no entry for position {max(clients)}.")
        protocol, min_clients = settings.protocol, settings.min_clients
        self._settings, self._protocol, self._spread = settings, protocol, spread

        self._earlier_digests: dict[int, bytes] = earlier._digests if earlier else {}
        self._digests: dict[int, bytes] = {}
        broadcasts = broadcasts or bool(self._earlier_digests)
        self._round = Round(protocol, segments, clients, min_clients, stage, broadcasts)

        dropout = settings.dropout or Dropout()
        self._departures = dropout.schedule(protocol, clients, call, stage, ids)
        self._fates = self._departures.fates()
        self._clock: StageClock | None = None
        if settings.network:
            self._clock = StageClock(settings.network, protocol, self._round, ids)

        self._invited = frozenset(clients)
        self._clients: dict[str, Client] = {}
        self._servers: dict[str, Server] = {}
        self._quorum: list[str] = []  # The servers that take uploads.
        self._handed_out: set[int] = set()
        self._attackers: set[int] = set()
        self._record = Record()
        self._timings = {"setup": 0.0, "upload": 0.0, "release": 0.0}
        self._merged = self._released = False
        with self._step("setup"):
            self._set_up()

    def _set_up(self) -> None:
        round, protocol = self._round, self._protocol
        if len(round.clients) < round.min_clients:
            raise RoundAborted(
                f"Only {len(round.clients)} clients were invited, and min_clients is "
                f"{round.min_clients}. Invite more clients or lower min_clients."
            )
        if not round.layout.segments or not round.clients:
            return
        for name in (*round.servers, protocol.coordinator):
            if name not in self._servers:
                self._servers[name] = protocol.server(round, name)
        for phase in protocol.setup_phases:
            self._run_phase(phase)
        self._quorum = [
            name
            for name in self._coordinator(UPLOAD).quorum()
            if self._departures.is_present(name, UPLOAD)
        ]
        round.require_servers(len(self._quorum), UPLOAD)
        for name in set(round.servers).difference(self._quorum):
            self._departures.remove(name, UPLOAD)

    def group(self, clients: Sequence[int]) -> ClientGroup:
        """Hand out a group of the invited clients, to upload anywhere."""
        if not self._invited.issuperset(clients):
            raise SecAggError("A group may hold only invited clients.")
        if not self._protocol.reusable_batches:
            # Two copies of a client would put the same masks on different inputs.
            if again := self._handed_out.intersection(clients):
                raise SecAggError(
                    f"Client {min(again)} is in a group already, and its masks serve "
                    "only one upload."
                )
            self._handed_out.update(clients)
        names = list(map(client_name, clients))
        fates, earlier = self._fates.for_group(clients), self._earlier_digests
        clock = self._clock.for_group(names) if self._clock else None
        return ClientGroup(
            protocol=self._protocol,
            round=self._round,
            positions=clients,
            clients={n: self._clients[n] for n in names if n in self._clients},
            servers={name: self._servers[name].fork() for name in self._quorum},
            servers_left=self._departures.servers_left(),
            fates=fates,
            channel=self._channel(Record(), clock, fates),
            digests={c: earlier[c] for c in clients if c in earlier},
        )

    def _channel(
        self, record: Record, clock: PhaseClock | None, fates: Fates
    ) -> Channel:
        settings = self._settings
        return Channel(settings.hooks, settings.transcript, record, clock, fates)

    def merge(self, result: GroupResult) -> None:
        """Add a finished group to the servers' sums."""
        if result.session != self._round.context("group"):
            raise SecAggError("This group belongs to another session.")
        if self._released:
            raise SecAggError("No upload can be added after the release.")
        if twice := self._fates.counted_in_both(result.fates):
            raise SecAggError(f"Client {min(twice)} would be counted twice.")
        started = time.perf_counter()
        self._merged = True
        self._fates.merge(result.fates)
        self._attackers.update(result.attackers)
        self._clients.update(result.clients)
        self._digests.update(result.digests)
        for name, fork in result.servers.items():
            self._servers[name].merge(fork)
        self._record.merge(result.record)
        if self._clock and result.clock:
            self._clock.merge(result.clock)
            for name in result.clock.late:
                self._departures.remove(name, UPLOAD)
        self._timings["upload"] += result.seconds + time.perf_counter() - started

    def release(self) -> list[Array]:
        """Return each segment's exact total, or raise RoundAborted."""
        if self._released:
            raise SecAggError("A session releases only once.")
        self._released = True
        layout = self._round.layout
        with self._step("release"):
            contributors = len(self._fates.clients_with(Fate.COUNTED))
            self._round.require_clients(contributors)
            if not contributors or not self._servers:
                return layout.totals(layout.zeros())
            for phase in self._protocol.closing_phases:
                self._run_phase(phase)
            coordinator = self._coordinator(AFTER_UPLOAD)
            coordinator._spread = self._spread
            return layout.totals(coordinator.total())

    def _run_phase(self, phase: str) -> None:
        """Let the servers open a set-up or closing phase, and see it to its end."""
        self._coordinator(phase)
        opening = [
            message
            for name, server in self._servers.items()
            if self._departures.is_present(name, phase)
            for message in server.begin(phase)
        ]
        clock = self._clock.begin(phase) if self._clock else None
        channel = self._channel(self._record, clock, self._fates)
        converse(channel, opening, _WholeCohort(self, phase, channel))
        for name in channel.late:
            self._departures.remove(name, phase)
        if self._clock and clock:
            self._clock.end(phase, clock)

    def _coordinator(self, phase: str) -> Server:
        """Return the coordinator, or abort if it is gone by this phase."""
        name = self._protocol.coordinator
        if not self._departures.is_present(name, phase):
            raise RoundAborted(
                f"The coordinator, {name}, was gone by the {phase} phase, and "
                f"{self._protocol!r} cannot finish without it."
            )
        return self._servers[name]

    def report(self) -> Report:
        """Describe the round so far."""
        round, record = self._round, self._record
        transcript, timeline, late = None, None, []
        if self._settings.transcript:
            transcript = Transcript((round, message) for message in record.messages)
        if self._clock:
            timeline = self._clock.timeline()
            late = [client for phase in timeline.phases for client in phase.late]
        contributors = self._fates.clients_with(Fate.COUNTED)
        return Report(
            contributors=tuple(sorted(contributors)),
            traffic=Traffic._of_round(self._protocol, round, record),
            transcript=transcript,
            timings=dict(self._timings),
            protocol=self._protocol,
            refused=tuple(record.refused),
            rejected=tuple(sorted(self._fates.clients_with(Fate.REJECTED))),
            attackers=tuple(sorted(self._attackers)),
            late=tuple(sorted(set(late))),
            absent=self._why_absent(sorted(self._invited.difference(contributors))),
            timeline=timeline,
        )

    def _why_absent(self, clients: Iterable[int]) -> dict[int, Absence]:
        """Return the fates of these clients, if the stage were to end now."""
        ending = Event.UPLOAD_INCOMPLETE if self._merged else Event.STAGE_ABORTS
        return {
            client: cast(Absence, self._fates.would_become(client, ending).value)
            for client in clients
        }

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        """Time a step. If an error ends it, add to the error what may be known."""
        started = time.perf_counter()
        try:
            try:
                yield
            finally:  # Before the report is made, so that it has this step's time.
                self._timings[name] += time.perf_counter() - started
        except ProtocolError as error:
            error.may_be_known = self.may_be_known()
            raise
        except RoundAborted as error:
            report = self.report()
            error.report, error.may_be_known = report, self.may_be_known()
            text = f"{str(error).removesuffix('.')}. {self._what_is_known()}"
            if rejected := report.rejected:
                text += f" The servers rejected {len(rejected)} of the uploads."
            if late := report.late:
                text += f" The deadline cut off {len(late)} of the clients."
            if refused := report.refused:
                text += f" The first of {len(refused)} refusals: {refused[0]}"
            error.args = (text,)
            raise

    def may_be_known(self) -> bool:
        """Return whether anyone could finish the stage from the uploads so far."""
        if not self._round.layout.segments:
            return self._sent_in_the_clear()
        senders = self._record.client_senders()
        if not senders[UPLOAD]:
            return False
        contributors = len(self._fates.clients_with(Fate.COUNTED))
        replies = sum(senders[phase] for phase in self._protocol.closing_phases)
        return self._protocol.sum_may_be_known(self._round, contributors, replies)

    def _sent_in_the_clear(self) -> bool:
        phases = self._record.client_senders().keys()
        return bool(phases - {RETRIEVE, *self._protocol.phases})

    def _what_is_known(self) -> str:
        if self.may_be_known():
            return MAY_BE_KNOWN
        if self._sent_in_the_clear():
            return "No secure sum was released, only what clients sent in the clear."
        return "Nothing was released."


class _WholeCohort:
    """The participants of a set-up or closing phase: every party that is left."""

    def __init__(self, session: Session, phase: str, channel: Channel) -> None:
        self._session, self._phase, self._channel = session, phase, channel

    def listening(self, wave: Sequence[Message]) -> Sequence[Message]:
        is_present, late = self._session._departures.is_present, self._channel.late
        return [
            message
            for message in wave
            if is_present(message.recipient, self._phase)
            and message.recipient not in late
        ]

    def find(self, sent: Message, arrived: Message) -> Party | None:
        session, name = self._session, arrived.recipient
        is_present = session._departures.is_present(name, self._phase)
        if not is_present or arrived.phase != self._phase:
            return None
        # A client is made when its first message arrives.
        if name not in session._clients and client_position(name) in session._invited:
            session._clients[name] = session._protocol.client(session._round, name)
        return session._clients.get(name) or session._servers.get(name)

    def read(self, inboxes: Iterable[Inbox]) -> Iterable[Reading]:
        """Let servers read here, and clients wherever ``spread`` runs them."""
        session = self._session
        of_clients: list[Inbox] = []
        of_servers: list[Inbox] = []
        for party, messages in inboxes:
            if isinstance(party, Client):
                of_clients.append((party, messages))
            else:
                of_servers.append((party, messages))
        readings = read_inboxes(of_servers)
        if session._spread is None or not of_clients:
            return readings + read_inboxes(of_clients)
        for task in session._spread(read_inboxes, in_groups(of_clients, _MOST_TASKS)):
            for client, _, _ in task:  # It may have come back as a copy.
                assert isinstance(client, Client)
                client.round = session._round
                session._clients[client.name] = client
            readings += task
        return readings
