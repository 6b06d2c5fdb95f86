"""What one use of a mechanism spends, and its form as text in marks and ledgers."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterable
from typing import TypeAlias, get_args

import attrs
import dp_accounting

from tff_secagg.errors import InputError


@dataclasses.dataclass(frozen=True)
class Gaussian:
    """The server's independent noise, at ``multiplier`` times the sensitivity."""

    multiplier: float


@dataclasses.dataclass(frozen=True)
class Skellam:
    """The clients' noise. At whole Rényi orders it costs no more than that Gaussian."""

    multiplier: float


@dataclasses.dataclass(frozen=True)
class Correlated:
    """The server's Gaussian noise, correlated between rounds as in `toeplitz.py`."""

    multiplier: float
    decays: tuple[float, ...]
    scales: tuple[float, ...]
    min_separation: int
    max_participations: int


@dataclasses.dataclass(frozen=True)
class SampledRows:
    """The server's Gaussian noise on a sum over rows, each in it with chance ``rate``.

    Its ε protects one row. That of every other cost protects a whole client.
    """

    multiplier: float
    rate: float


@dataclasses.dataclass(frozen=True)
class Event:
    """Any other ``dp_accounting.DpEvent`` that has a Rényi bound, as JSON."""

    as_json: str

    @property
    def event(self) -> dp_accounting.DpEvent:
        return json.loads(self.as_json, object_hook=_event_from)


PrivacyCost: TypeAlias = Gaussian | Skellam | Correlated | SampledRows | Event
Costs: TypeAlias = tuple[PrivacyCost, ...]  # All that one round's cohort goes through.

_KINDS = {kind.__name__: kind for kind in get_args(PrivacyCost)}


def to_text(costs: Iterable[PrivacyCost]) -> str:
    """Write costs as text. Computations and run folders store it: never change it."""
    return json.dumps([[type(c).__name__, *dataclasses.astuple(c)] for c in costs])


def from_text(text: str) -> Costs:
    """Undo `to_text`."""
    return tuple(
        _KINDS[kind](*(tuple(f) if isinstance(f, list) else f for f in fields))
        for kind, *fields in json.loads(text)
    )


def of_event(event: dp_accounting.DpEvent) -> Costs:
    """Take an event apart, so that its Gaussians are accounted for exactly."""
    if isinstance(event, dp_accounting.NoOpDpEvent):
        return ()
    if isinstance(event, dp_accounting.NonPrivateDpEvent):
        return (Gaussian(0.0),)
    if isinstance(event, dp_accounting.GaussianDpEvent):
        return (Gaussian(float(event.noise_multiplier)),)
    if isinstance(event, dp_accounting.ComposedDpEvent):
        return tuple(cost for inner in event.events for cost in of_event(inner))
    if isinstance(event, dp_accounting.SelfComposedDpEvent):
        return of_event(event.event) * int(event.count)
    cost = Event(json.dumps(event, default=_fields_of))
    if not dp_accounting.rdp.RdpAccountant().supports(cost.event):
        raise InputError(f"dp-accounting has no Rényi bound for {event}.")
    return (cost,)


def _fields_of(event: dp_accounting.DpEvent) -> dict[str, object]:
    return {"kind": type(event).__name__, **attrs.asdict(event, recurse=False)}


def _event_from(fields: dict[str, object]) -> dp_accounting.DpEvent:
    kinds = {kind.__name__: kind for kind in dp_accounting.DpEvent.__subclasses__()}
    kind = kinds.get(str(fields.pop("kind")))
    # dp-accounting takes a whole multiplier for an answer, and drops the other events.
    if isinstance(multiplier := fields.get("noise_multiplier"), int):
        fields["noise_multiplier"] = float(multiplier)
    return dp_accounting.UnsupportedDpEvent() if kind is None else kind(**fields)


def precision(multiplier: float) -> float:
    """Return 1/z², which adds up when Gaussians are composed."""
    return 1 / multiplier**2 if multiplier**2 else math.inf


def agree(first: Costs, second: Costs) -> bool:
    """Tell whether two rounds spend the same, however it is split between sums."""

    def total(costs: Costs, kind: type[Gaussian | Skellam]) -> float:
        return sum(precision(c.multiplier) for c in costs if isinstance(c, kind))

    def rest(costs: Costs) -> list[str]:
        others = [c for c in costs if not isinstance(c, Gaussian | Skellam)]
        return sorted(to_text([cost]) for cost in others)

    return rest(first) == rest(second) and all(
        math.isclose(total(first, kind), total(second, kind), rel_tol=1e-6)
        for kind in (Gaussian, Skellam)
    )
