"""Fits a simulation's dropouts, network and attack to one run."""

from __future__ import annotations

import dataclasses

from tff_secagg.errors import InputError
from tff_secagg.experiments.cohorts import Population
from tff_secagg.experiments.streams import Streams
from tff_secagg.network.dropout import DropoutById
from tff_secagg.runtime.settings import Settings
from tff_secagg.support import limits

# The settings that draw at random, and their arguments that may differ by client.
_BY_CLIENT = {
    "dropout": ("rate",),
    "network": ("uplink", "downlink", "latency", "compute"),
    "attack": (),
}


def fitted_settings(
    given: Settings,
    streams: Streams,
    population: Population | None,
    *,
    draws_by_id: bool,
) -> Settings:
    """Make draws follow the run's seed, and sequences follow the clients.

    With ``draws_by_id``, whether a client drops out does not depend on the others.
    """
    if given.attack is not None and population is not None:
        if population.size > limits.CLIENTS:
            raise InputError(
                f"An attack picks from at most {limits.CLIENTS:,} clients, and this "
                f"run has {population.size:,}."
            )
        given.attack._attackers(population.ids)  # Refuses an id that nobody has.
    fitted = {}
    for name, arguments in _BY_CLIENT.items():
        if (setting := getattr(given, name)) is None:
            continue
        by_id = {}
        for argument in arguments:
            numbers = getattr(setting, argument)
            if population is not None and isinstance(numbers, tuple):
                label = f"The {name}'s {argument}"
                by_id[argument] = _by_id(label, numbers, population)
        seed = streams.varied(setting.seed)
        fitted[name] = dataclasses.replace(setting, seed=seed, **by_id)
    if draws_by_id and "dropout" in fitted:
        fitted["dropout"] = DropoutById(**vars(fitted["dropout"]))
    return dataclasses.replace(given, **fitted)


def _by_id(
    name: str, numbers: tuple[float, ...], population: Population
) -> dict[object, float]:
    """Tie numbers to clients, since a client's place in the cohort changes."""
    if len(numbers) != population.size:
        raise InputError(
            f"{name} has {len(numbers)} entries, but a run needs one for each of its "
            f"{population.size:,} clients, in their order."
        )
    return dict(zip(population.ids, numbers, strict=True))
