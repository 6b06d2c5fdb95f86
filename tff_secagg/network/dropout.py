"""Which parties vanish, and when.

A user's `Dropout` gives rates and names. Before each stage it is turned into
`Departures`, a fixed schedule with the phase in which each vanishing party falls
silent. Deciding this ahead makes the outcome the same under every protocol, and however
the cohort is split between threads or machines.
"""

from __future__ import annotations

import bisect
import dataclasses
import secrets
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from tff_secagg.errors import InputError
from tff_secagg.network import by_client
from tff_secagg.network.by_client import ByClient, Floats, Ids
from tff_secagg.network.clock.lateness import late_share
from tff_secagg.network.clock.links import Network, check_network
from tff_secagg.network.fates import Event, Fates
from tff_secagg.protocols import Pairwise, Protocol
from tff_secagg.protocols.wire import UPLOAD, client_name, client_position, server_name
from tff_secagg.support import limits
from tff_secagg.support.checks import fraction, store, whole_number

START, AFTER_UPLOAD = "start", "after_upload"
# What a phase means to a protocol that lacks it, so that one Dropout serves them all.
_STAND_INS = {
    **dict.fromkeys(("key", "quorum", "advertise", "share", "deliver"), START),
    **dict.fromkeys(("verify", "agree", "release", "unmask"), AFTER_UPLOAD),
}
_RARELY = 1e-6  # How often a draw may pass `Dropout.tolerance`.
_USUAL_BITS = 48  # Above what the default encoding of a mean takes.
_MOST_BITS = 1_024
_CLIENTS, _SERVERS = 0, 1  # Each role draws from a stream of its own.

_Named = Iterable[int] | Mapping[int, str]


@dataclasses.dataclass(frozen=True)
class Dropout:
    """Make clients and servers vanish, at random or by name.

    Of those drawn at random, half go before the upload, a quarter during it, and a
    quarter after it, so that they still count. The draw acts in the first stage. It
    depends only on ``seed`` and on how often the computation has been called, so every
    protocol gets the same contributors. Named parties vanish in every call. The two
    forms can be combined.

    Args:
        rate: The chance that each client vanishes: one number, a sequence by
            position, or a mapping by client id. Where clients have no ids, their
            positions serve.
        seed: Seeds the draw. None picks a seed, which ``.seed`` then holds.
        server_rate: The chance that each server vanishes.
        clients: Positions of clients that vanish, below 10,000,000, or a mapping from
            each to a phase of its own.
        servers: Likewise for servers, below 1,000.
        phase: When named parties vanish: "start", "upload", "after_upload" or one of
            the protocol's ``phases``.
        stage: The stage of a TFF computation in which they vanish. Losing a client
            after the first stage aborts the call.

    Raises:
        InputError: An argument is out of range, or ``phase`` or ``stage`` is given
            with only a rate.

    Example:
        >>> import tff_secagg as sa
        >>> vectors = [[1, 2], [3, 4], [5, 6]]
        >>> dropout = sa.Dropout(clients=[1])
        >>> report = sa.secure_sum(vectors, max_input=6, min_clients=2, dropout=dropout)
        >>> report.contributors, report.total
        ((0, 2), array([6, 8]))
    """

    rate: ByClient = 0.0
    seed: int | None = 0
    _: dataclasses.KW_ONLY
    server_rate: float = 0.0
    clients: _Named = ()
    servers: _Named = ()
    phase: str = UPLOAD
    stage: int = 0

    def __post_init__(self) -> None:
        if self.seed is None:  # Drawn once and kept, so that the run can be repeated.
            store(self, seed=secrets.randbits(63))
        store(
            self,
            rate=by_client.checked("rate", self.rate, fraction),
            server_rate=fraction("server_rate", self.server_rate),
            seed=whole_number("seed", self.seed, 0),
            stage=whole_number("stage", self.stage, 0),
            clients=_checked_names("clients", self.clients, limits.CLIENTS),
            servers=_checked_names("servers", self.servers, limits.SERVERS),
        )
        only_random = (self.rate or self.server_rate) and not (
            self.clients or self.servers
        )
        if only_random and (self.phase != UPLOAD or self.stage):
            raise InputError(
                "phase and stage apply only to named clients and servers. At a rate, "
                "parties vanish at random phases of the first stage."
            )

    def tolerance(
        self,
        clients: int,
        *,
        network: Network | None = None,
        parameters: int | None = None,
        bits: int | None = None,
    ) -> float:
        """Find the ``dropout`` for which to size ``Pairwise``.

        To ``Pairwise``, a client that misses a deadline is one more dropout. The chance
        of that is estimated on the high side, for a client that downloads a float32
        model and uploads an update of it.

        Args:
            clients: The size of the cohort, at most 10,000,000.
            network: Allow for the clients that miss this network's deadline too.
            parameters: How many values a client uploads. A deadline needs it.
            bits: What each value takes, at most 1,024. The default, 48, is above what
                the means send by default.

        Returns:
            A fraction of the cohort that the random draw passes less than once in a
            million rounds, but capped to leave two clients and a tenth of them. Of
            rates by client, the highest counts.

        Raises:
            InputError: A number is out of range, or the network has a deadline and
                ``parameters`` is missing.

        Example:
            >>> import tff_secagg as sa
            >>> sa.Dropout(0.1).tolerance(100)
            0.27
            >>> phones = sa.Network.preset("phones", deadline=15)
            >>> sa.Dropout(0.1).tolerance(100, network=phones, parameters=100_000)
            0.34
        """
        clients = whole_number("clients", clients, 0, limits.CLIENTS)
        rate = by_client.highest(self.rate)
        late = _chance_of_being_late(clients, network, parameters, bits)
        return _rarely_passed(clients, rate + (1 - rate) * late)

    def schedule(
        self,
        protocol: Protocol,
        clients: Sequence[int],
        call: int,
        stage: int,
        ids: Ids | None = None,
    ) -> Departures:
        """Decide who vanishes in one stage of one call."""
        departures, servers = Departures(protocol), range(protocol.servers)
        early = (START, *protocol.setup_phases)
        roles = (
            (_CLIENTS, client_name, clients, self.rate, self.clients),
            (_SERVERS, server_name, servers, self.server_rate, self.servers),
        )
        for role, name, invited, rate, named in roles:
            if rate != 0 and stage == 0 and invited:
                rates = by_client.look_up("Dropout's rate", rate, invited, ids)
                whether, when = self._draws(invited, call, role, ids).T
                for index in np.flatnonzero(whether < rates).tolist():
                    phase = _random_phase(when[index], early)
                    departures.remove(name(invited[index]), phase)
            if not named or stage != self.stage:
                continue
            # A later stage invites only the earlier one's contributors, so a client
            # may rightly be missing from it.
            must_be_invited = stage == 0 or role == _SERVERS
            known = frozenset(invited)
            for number, phase in self._with_phases(named).items():
                if must_be_invited and number not in known:
                    raise InputError(
                        f"Dropout names {name(number)}, but this round has only "
                        f"{len(invited)} of them, numbered from 0."
                    )
                departures.remove(name(number), phase)
        return departures

    def _loses_upload(self, client: Hashable, occasion: int) -> bool:
        """Tell whether a client that works alone vanishes before its upload is in."""
        (rate,) = by_client.look_up("Dropout's rate", self.rate, [0], [client])
        seed = f"dropout/{self.seed}/{occasion}"
        whether, when, *_ = by_client.uniform_by_id(seed, [client])[0]
        return bool(whether < rate) and _random_phase(when, [START]) != AFTER_UPLOAD

    def _with_phases(self, named: _Named) -> Mapping[int, str]:
        if isinstance(named, Mapping):
            return named
        return dict.fromkeys(named, self.phase)

    def _draws(
        self, invited: Sequence[int], call: int, role: int, ids: Ids | None
    ) -> Floats:
        """Return two uniform numbers for each party: whether it vanishes, and when."""
        generator = np.random.default_rng([self.seed or 0, call, role])
        return generator.random((max(invited) + 1, 2))[list(invited)]


class DropoutById(Dropout):
    """A `Dropout` whose draw for a client does not depend on who else is invited."""

    def _draws(
        self, invited: Sequence[int], call: int, role: int, ids: Ids | None
    ) -> Floats:
        if role == _SERVERS:  # Servers have no ids.
            return super()._draws(invited, call, role, ids)
        clients = by_client.ids_of(invited, ids)
        return by_client.uniform_by_id(f"dropout/{self.seed}/{call}", clients)[:, :2]


def _rarely_passed(clients: int, rate: float) -> float:
    """Return a fraction of the cohort that losses at this rate rarely pass."""
    from scipy.special import bdtrc  # bdtrc(k, n, p) is P[Binomial(n, p) > k].

    allowed = range(min(clients - 2, clients * 9 // 10 - 1))
    lost = bisect.bisect_left(
        allowed, True, key=lambda k: bdtrc(k, clients, rate) < _RARELY
    )
    return lost / max(clients, 1)


def _chance_of_being_late(
    clients: int, network: Network | None, parameters: int | None, bits: int | None
) -> float:
    check_network(network)
    if parameters is not None:
        parameters = whole_number("parameters", parameters, 0)
    bits = _USUAL_BITS if bits is None else whole_number("bits", bits, 1, _MOST_BITS)
    if network is None or network.deadline is None or not clients:
        return 0.0
    if parameters is None:
        raise InputError(
            "Who misses the deadline depends on the size of an upload. Give "
            "parameters, the number of values that a client sends."
        )
    # Assume large messages: the neighbours for a dropout rate of 0.5.
    densest = Pairwise(dropout=_rarely_passed(clients, 0.5))
    return late_share(network, densest, clients, parameters, bits)


def _random_phase(uniform: float, early: Sequence[str]) -> str:
    """Pick an early phase half of the time, and the upload or after it otherwise."""
    if uniform < 0.5:
        return early[int(2 * uniform * len(early))]
    if uniform < 0.75:
        return UPLOAD
    return AFTER_UPLOAD


def _checked_names(role: str, named: _Named, limit: int) -> _Named:
    if not isinstance(named, Iterable):
        raise InputError(f"Dropout's {role} must be a list of numbers, not {named!r}.")
    label = f"Each of Dropout's {role}"
    if isinstance(named, range) and named:  # Refuses a huge one without walking it.
        whole_number(label, named[-1], 0, limit - 1)
    numbers = tuple(whole_number(label, number, 0, limit - 1) for number in named)
    if isinstance(named, Mapping):
        return dict(zip(numbers, named.values(), strict=True))
    return numbers


class Departures:
    """The phase at whose beginning each vanishing party is gone."""

    def __init__(self, protocol: Protocol) -> None:
        before, after = protocol.setup_phases, protocol.closing_phases
        phases = (START, *before, UPLOAD, AFTER_UPLOAD, *after)
        self._order = {phase: index for index, phase in enumerate(phases)}
        self._servers = tuple(map(server_name, range(protocol.servers)))
        self._gone: dict[str, int] = {}  # The place of that phase in `_order`.

    def fates(self) -> Fates:
        """Return what the departures so far mean for the clients' uploads."""
        fates, upload = Fates(), self._order[UPLOAD]
        for party, moment in self._gone.items():
            client = client_position(party)
            if client is not None and moment < upload:
                fates.record(client, Event.VANISHES_EARLY)
            elif client is not None and moment == upload:
                fates.record(client, Event.VANISHES_IN_UPLOAD)
        return fates

    def servers_left(self) -> list[str]:
        """Return the servers that stay for as long as clients work and upload."""
        return [name for name in self._servers if self.is_present(name, UPLOAD)]

    def remove(self, party: str, phase: str) -> None:
        """Make a party silent from this phase on, unless it is gone earlier."""
        if phase not in self._order:
            phase = _STAND_INS.get(phase, phase)
        moment = self._order.get(phase)
        if moment is None:
            raise InputError(
                f"Dropout names the phase {phase!r}, but this protocol's phases are "
                f"{', '.join(self._order)}."
            )
        self._gone[party] = min(moment, self._gone.get(party, moment))

    def is_present(self, party: str, phase: str) -> bool:
        """Return whether the party lasts to the end of the phase."""
        return party not in self._gone or self._gone[party] > self._order[phase]
