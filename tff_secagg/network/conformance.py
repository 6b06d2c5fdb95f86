"""The checks that every protocol should pass, the built-in ones included."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tff_secagg.crypto.arrays import Array
from tff_secagg.errors import InputError, RoundAborted
from tff_secagg.network.channel import Forward, Hook
from tff_secagg.network.dropout import AFTER_UPLOAD, START, Dropout
from tff_secagg.network.reports.report import Report
from tff_secagg.network.session import Session
from tff_secagg.network.settings import RoundSettings
from tff_secagg.protocols import Message, Protocol, Segment
from tff_secagg.protocols.wire import server_name
from tff_secagg.support import limits
from tff_secagg.support.checks import flag, whole_number

_SEGMENTS = (
    Segment("bit", (), max_input=1),
    Segment("matrix", (3, 50), max_input=1000),
    Segment("empty", (0, 2), max_input=5),
    Segment("zeros", (2,), max_input=0),
    Segment("wide", (5,), max_input=2**64 - 1),
    Segment("power of two", (40,), modulus=2**64),
    Segment("odd", (7,), modulus=2**33 - 1),
    Segment("prime", (), modulus=10**9 + 7),
)
_DAMAGE: dict[str, Callable[[bytes], list[bytes]]] = {
    "lost": lambda payload: [],
    "replayed": lambda payload: [payload, payload],
    "truncated": lambda payload: [payload[:-1]],
    "oversized": lambda payload: [payload + b"\0"],
}


def check_protocol(
    protocol: Protocol, *, clients: int = 8, secret: bool = True
) -> None:
    """Run the conformance suite that the built-in protocols pass.

    It checks exact sums over many widths and moduli, a client and servers vanishing in
    each phase, ``min_clients``, and lost, replayed, stale and misshapen messages.
    A protocol may refuse modular sums, or totals of 2⁶³ and more, with an
    ``InputError`` from ``layout`` or ``moduli`` that names the tensor.
    Passing shows that a protocol sums correctly; it is no proof of security.

    Args:
        protocol: The protocol to check.
        clients: The size of the cohort, from 2 to 5,000,000. The protocol must finish
            when one of them drops out.
        secret: Also check that each server's vectors are uniform and fresh.

    Raises:
        AssertionError: At the first failure.
        InputError: An argument is out of range.
        UnsupportedError: ``secret`` cannot be checked, since a server reads uploads
            with state from a set-up phase.

    Example:
        >>> import tff_secagg as sa
        >>> sa.check_protocol(sa.Plaintext(), secret=False)
    """
    RoundSettings(protocol, 0)  # Refuses what is no protocol, such as its class.
    clients = whole_number("clients", clients, 2, limits.CLIENTS // 2)
    checks = [_sums, _client_dropouts, _server_dropouts, _too_few_clients, _damage]
    if flag("secret", secret):
        checks.append(_secrecy)
    for check in checks:
        try:
            check(protocol, clients)
        except (AssertionError, RoundAborted) as error:
            name = check.__name__.strip("_").replace("_", " ")
            raise AssertionError(f"{protocol!r} fails on {name}: {error}") from error


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def _may_refuse(protocol: Protocol, segment: Segment, clients: int) -> bool:
    """Return whether the protocol refuses a modular or very wide sum, by its name."""
    if segment.modulus or segment.largest * clients >= 2**63:
        try:
            protocol.layout([segment], clients)
        except InputError as error:
            _require(segment.name in str(error), "it refused a sum without naming it")
            return True
    return False


def _run(
    protocol: Protocol,
    clients: int,
    segments: Sequence[Segment] = _SEGMENTS,
    fill: Callable[[Segment], int] | None = None,
    *,
    min_clients: int = 2,
    dropout: Dropout | None = None,
    hooks: Sequence[Hook] = (),
) -> Report:
    """Run a round in two copied groups, as workers would, and check its totals."""
    segments = [s for s in segments if not _may_refuse(protocol, s, clients)]
    generator = np.random.default_rng(0)

    def draw(s: Segment) -> Array:
        low, high = 0, s.largest
        if fill:
            low = high = fill(s)
        return generator.integers(low, high, s.shape, np.uint64, endpoint=True)

    invited = range(0, 2 * clients, 2)  # Positions need not be consecutive.
    inputs = {client: [draw(s) for s in segments] for client in invited}
    settings = RoundSettings(protocol, min_clients, dropout, hooks, transcript=True)
    session = Session(settings, segments, invited)
    for part in invited[::2], invited[1::2]:
        group = copy.deepcopy(session.group(part))
        for client in filter(group.present, part):
            group.upload(client, inputs[client])
        session.merge(copy.deepcopy(group.finish()))
    totals, report = session.release(), session.report()
    _require(bool(hooks) or not report.rejected, "it rejected an honest client")
    for index, (segment, total) in enumerate(zip(segments, totals, strict=True)):
        rows = [inputs[c][index].ravel().tolist() for c in report.contributors]
        sums = [sum(column) for column in zip(*rows, strict=True)]
        if segment.modulus:
            sums = [value % segment.modulus for value in sums]
        _require(
            total.shape == segment.shape and total.ravel().tolist() == sums,
            f"the total of {segment.name!r} is not the sum over the contributors",
        )
    return report


def _sums(protocol: Protocol, clients: int) -> None:
    for fill in None, lambda segment: segment.largest:
        report = _run(protocol, clients, fill=fill)
        _require(len(report.contributors) == clients, "a client was left out")
        _require(not report.refused, f"it refused good messages: {report.refused}")


def _client_dropouts(protocol: Protocol, clients: int) -> None:
    for phase in (START, *protocol.phases, AFTER_UPLOAD):
        report = _run(protocol, clients, dropout=Dropout(clients=[2], phase=phase))
        has_uploaded = phase in (AFTER_UPLOAD, *protocol.closing_phases)
        expected = clients if has_uploaded else clients - 1
        _require(
            len(report.contributors) == expected,
            f"the wrong clients count when one vanishes in the {phase} phase",
        )


def _server_dropouts(protocol: Protocol, clients: int) -> None:
    spare = protocol.servers - protocol.servers_needed
    last = range(protocol.servers)[::-1]
    for phase in protocol.phases:
        _run(protocol, clients, dropout=Dropout(servers=last[:spare], phase=phase))
        too_many = Dropout(servers=last[: spare + 1], phase=phase)
        with _must_abort(f"it finished without enough servers in the {phase} phase"):
            _run(protocol, clients, dropout=too_many)


def _too_few_clients(protocol: Protocol, clients: int) -> None:
    phases = set()

    def note(message: Message, forward: Forward) -> None:
        phases.add(message.phase)
        forward(message)

    dropout = Dropout(clients=[2])
    with _must_abort("it released a sum"):
        _run(protocol, clients, min_clients=clients, dropout=dropout, hooks=[note])
    _require(phases.isdisjoint(protocol.closing_phases), "it began to unmask")


@contextlib.contextmanager
def _must_abort(problem: str) -> Iterator[None]:
    with contextlib.suppress(RoundAborted):
        yield
        raise AssertionError(problem)


def _damage(protocol: Protocol, clients: int) -> None:
    """Check that a damaged message leaves the sum exact, or aborts the round."""
    transcript = _run(protocol, clients, _SEGMENTS[:2]).transcript
    routes = {}  # One message for each pair of roles in each phase.
    for m in transcript or ():
        routes[m.sender.split()[0], m.recipient.split()[0], m.phase] = m
    for target, kind in itertools.product(routes.values(), (*_DAMAGE, "stale")):
        try:
            with contextlib.suppress(RoundAborted):
                _run(protocol, clients, _SEGMENTS[:2], hooks=[_hit(target, kind)])
        except AssertionError as error:
            raise AssertionError(f"with {target} {kind}, {error}") from None


def _route(message: Message) -> tuple[str, str, str]:
    return message.sender, message.recipient, message.phase


def _hit(target: Message, kind: str) -> Hook:
    """Return a hook that damages messages on ``target``'s route, or replays it."""

    def hook(message: Message, forward: Forward) -> None:
        if _route(message) != _route(target):
            payloads = [message.payload]
        elif kind == "stale":
            payloads = [target.payload]
        else:
            payloads = _DAMAGE[kind](message.payload)
        for payload in payloads:
            forward(dataclasses.replace(message, payload=payload))

    return hook


def _secrecy(protocol: Protocol, clients: int) -> None:
    """Check that each server's vectors are uniform and fresh, for inputs of zero."""
    segment = Segment("zeros", (2000,), max_input=2**20)
    seen: set[tuple[int, ...]] = set()
    for _ in range(2):
        report = _run(protocol, clients, [segment], lambda _: 0)
        assert report.transcript is not None
        modulus = report.transcript.modulus()
        for server in map(server_name, range(protocol.servers)):
            vectors = report.transcript.vectors(server)
            unread = set(report.contributors).difference(vectors)
            _require(not unread, f"{server} could not read some uploads again")
            for vector in vectors.values():
                values = tuple(vector.tolist())
                _require(values not in seen, f"{server} saw the same vector twice")
                seen.add(values)
                top_bits = [value * 8 // modulus for value in values]
                bottom_bits = [value % 8 for value in values]
                for bins in top_bits, bottom_bits:
                    counts, mean = np.bincount(bins, minlength=8), len(values) / 8
                    # Eight standard deviations: chance alone never gets there.
                    _require(
                        np.abs(counts - mean).max() < 8 * math.sqrt(mean),
                        f"what {server} sees is not uniform",
                    )
