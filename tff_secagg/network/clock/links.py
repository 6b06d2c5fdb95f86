"""The speeds of clients and servers, and how long the servers wait."""

from __future__ import annotations

import dataclasses
import math
import typing
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tff_secagg.errors import InputError
from tff_secagg.network import by_client
from tff_secagg.network.by_client import ByClient, Floats, Ids
from tff_secagg.network.clock import calibration
from tff_secagg.protocols.costs import Work
from tff_secagg.support.checks import number, store, whole_number, within


class Distribution(typing.Protocol):
    """A frozen SciPy distribution, such as ``scipy.stats.lognorm(0.5, scale=1e6)``."""

    def ppf(self, q: Floats) -> Floats: ...


Varying: TypeAlias = ByClient | Distribution


class Links(NamedTuple):
    """The fields of `Link`, each as an array with an entry for every client."""

    uplink: Floats
    downlink: Floats
    latency: Floats
    compute: Floats


class Link(NamedTuple):
    """One client's speeds in bytes a second, and its delays in seconds."""

    uplink: float
    downlink: float
    latency: float
    compute: float


def _speed(name: str, value: object) -> float:
    if (checked := number(name, value)) <= 0:
        raise InputError(f"{name} must be above 0, not {value!r}.")
    return float(checked)


def _seconds(name: str, value: object) -> float:
    return float(within(name, value, 0))


_OF_CLIENTS = {
    "uplink": _speed,
    "downlink": _speed,
    "latency": _seconds,
    "compute": _seconds,
}
_OF_ALL = {
    "server_capacity": _speed,
    "server_link": _speed,
    "server_latency": _seconds,
    "byte_seconds": _seconds,
    "agreement_seconds": _seconds,
    "proof_seconds": _seconds,
    "client_slowdown": _seconds,
}

# Illustrative, not measured. A pair is the median and the σ of a log-normal spread.
PRESETS: dict[str, dict[str, float | tuple[float, float]]] = {
    "phones": {
        "uplink": (1e6, 0.8),
        "downlink": (4e6, 0.8),
        "latency": (0.04, 0.5),
        "compute": (5.0, 0.6),
        "server_capacity": 1.25e9,
        "server_link": 1.25e8,
        "server_latency": 0.01,
        "client_slowdown": 5,
    },
    "hospitals": {
        "uplink": (1.25e7, 0.5),
        "downlink": (2.5e7, 0.5),
        "latency": (0.015, 0.4),
        "compute": (30.0, 0.4),
        "server_capacity": 1.25e8,
        "server_link": 1.25e8,
        "server_latency": 0.01,
    },
}
_PRESET_PRICES = {
    "byte_seconds": 1e-9,
    "agreement_seconds": 5e-5,
    "proof_seconds": 3e-7,
}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Network:
    """Time a round on a simulated clock, and drop the clients that miss a deadline.

    Reports then give ``simulated_seconds`` and ``late``, and can draw a timeline.
    Speeds are in bytes a second, and times in seconds. Nothing sleeps, and no measured
    time enters, so results repeat.

    Each of the first four arguments is a number, a sequence by position, a mapping by
    client id, or a frozen SciPy distribution. A draw depends only on ``seed`` and the
    client's id, so a slow client is slow in every round. Where clients have no ids,
    their positions serve.

    Args:
        uplink: How fast a client sends.
        downlink: How fast a client receives.
        latency: The one-way delay between a client and any server.
        compute: How long a client works in each stage before it uploads.
        deadline: How long the servers wait for clients in each phase. None is for ever.
        seed: Seeds the draws from distributions.
        server_capacity: What the servers together can send to clients, and receive.
            Each invited client has an equal part of it.
        server_link: The speed of the one link that all servers share.
        server_latency: The one-way delay on that link.
        byte_seconds: The time to mask, share or add one byte.
        agreement_seconds: The time for one key agreement.
        proof_seconds: The time to prove or verify one field element.
        client_slowdown: How many times longer those three take on a client.

    Raises:
        InputError: A speed is not above 0, or a time is negative or infinite.

    Example:
        >>> import tff_secagg as sa
        >>> from tff_secagg.network import Network
        >>> network = Network(latency=0.5, compute=[1, 2, 3, 60], deadline=10)
        >>> report = sa.secure_sum([[1], [2], [3], [4]], max_input=4, network=network)
        >>> report.total, report.late, report.simulated_seconds
        (array([6]), (3,), 10.0)
    """

    uplink: Varying = math.inf
    downlink: Varying = math.inf
    latency: Varying = 0.0
    compute: Varying = 0.0
    deadline: float | None = None
    seed: int = 0
    server_capacity: float = math.inf
    server_link: float = math.inf
    server_latency: float = 0.0
    byte_seconds: float = 0.0
    agreement_seconds: float = 0.0
    proof_seconds: float = 0.0
    client_slowdown: float = 1.0

    def __post_init__(self) -> None:
        for name, check in _OF_CLIENTS.items():
            value = getattr(self, name)
            if not hasattr(value, "ppf"):
                store(self, **{name: by_client.checked(name, value, check)})
            elif not hasattr(value, "dist"):
                raise InputError(
                    f"{name} must be a frozen distribution: call it with its "
                    "parameters, as in scipy.stats.lognorm(0.5, scale=2)."
                )
            elif not value.support()[0] >= 0:  # It is NaN for invalid parameters.
                raise InputError(
                    f"{name} must have valid parameters and never be negative, unlike "
                    f"{_shown(value)}. Try scipy.stats.lognorm."
                )
        for name, check in _OF_ALL.items():
            store(self, **{name: check(name, getattr(self, name))})
        store(self, seed=whole_number("seed", self.seed, 0))
        if self.deadline is not None:
            deadline = _speed("deadline", self.deadline)
            store(self, deadline=None if deadline == math.inf else deadline)

    @classmethod
    def preset(cls, name: str, **changes: Varying | None) -> Network:
        """Make a network of illustrative figures, which come from no measurement.

        Args:
            name: "phones" or "hospitals".
            **changes: Arguments of ``Network`` to add or replace.

        Returns:
            The network. Print it to see its figures.

        Raises:
            InputError: There is no such preset, or a change is out of range.

        Example:
            >>> from tff_secagg.network import Network
            >>> Network.preset("phones", deadline=20).deadline
            20.0
        """
        if not isinstance(name, str) or name not in PRESETS:
            raise InputError(f"name must be {' or '.join(PRESETS)}, not {name!r}.")
        from scipy.stats import lognorm

        figures: dict[str, Varying] = {}
        for key, value in PRESETS[name].items():
            if isinstance(value, tuple):
                median, sigma = value
                figures[key] = lognorm(sigma, scale=median)
            else:
                figures[key] = value
        return cls(**(_PRESET_PRICES | figures | changes))  # type: ignore[arg-type]

    def calibrated(self) -> Network:
        """Price cryptography by timing it on this machine, for a fraction of a second.

        Returns:
            A copy with ``byte_seconds``, ``agreement_seconds`` and ``proof_seconds``
            measured. They vary from call to call, so write them down to repeat a run.

        Example:
            >>> from tff_secagg.network import Network
            >>> Network(client_slowdown=5).calibrated().byte_seconds > 0
            True
        """
        return dataclasses.replace(
            self,
            byte_seconds=calibration.byte_seconds(),
            agreement_seconds=calibration.agreement_seconds(),
            proof_seconds=calibration.proof_seconds(),
        )

    def _links(self, positions: Sequence[int], ids: Ids | None = None) -> Links:
        """Return a cohort's figures, with speeds capped by ``server_capacity``."""
        columns, chances = [], None
        for index, (name, check) in enumerate(_OF_CLIENTS.items()):
            value = getattr(self, name)
            if not hasattr(value, "ppf"):
                columns.append(by_client.look_up(name, value, positions, ids))
                continue
            if chances is None:
                chances = by_client.uniform_by_id(
                    self.seed, by_client.ids_of(positions, ids)
                )
            columns.append(np.asarray(value.ppf(chances[:, index]), np.float64))
            check(f"Each draw of {name}", float(columns[-1].min(initial=1)))
        share = self.server_capacity / max(len(positions), 1)
        uplink, downlink, latency, compute = columns
        return Links(uplink.clip(max=share), downlink.clip(max=share), latency, compute)

    def _work_seconds(self, client: Work, server: Work) -> tuple[float, float]:
        """Return what a client's cryptography takes, and a server's."""
        of_client, of_server = (
            work.bytes * self.byte_seconds
            + work.agreements * self.agreement_seconds
            + work.proven * self.proof_seconds
            for work in (client, server)
        )
        return of_client * self.client_slowdown, of_server

    def _wave_seconds(self, size: int) -> float:
        """Return how long so many bytes, sent together, take between servers."""
        if not size:
            return 0.0
        return self.server_latency + size / self.server_link

    def __repr__(self) -> str:
        given = (
            f"{field.name}={_shown(getattr(self, field.name))}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        )
        return f"Network({', '.join(given)})"


def check_network(network: object) -> None:
    """Raise InputError unless this is a `Network` or None."""
    if not isinstance(network, Network | None):
        raise InputError(
            "network must be a Network, such as Network.preset('phones'), not "
            f"{network!r}."
        )


def _shown(value: object) -> str:
    """Show a setting. A distribution's own ``repr`` would leave out its parameters."""
    if not (
        hasattr(value, "dist") and hasattr(value, "args") and hasattr(value, "kwds")
    ):
        return repr(value)
    parts = [*map(str, value.args), *(f"{k}={v}" for k, v in value.kwds.items())]
    return f"{value.dist.name}({', '.join(parts)})"
