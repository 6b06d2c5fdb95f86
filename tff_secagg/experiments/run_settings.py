"""Fits a simulation's dropouts, network and attack to one run."""

from __future__ import annotations

import dataclasses

from tff_secagg.errors import InputError
from tff_secagg.experiments.cohorts import Population
from tff_secagg.experiments.streams import Streams
from tff_secagg.network.dropout import DropoutById
from tff_secagg.runtime.settings import Settings
from tff_secagg.support import limits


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
    if population is not None:
        given = given.by_id(population.ids)
    fitted = {}
    for name in "dropout", "network", "attack":
        if (setting := getattr(given, name)) is not None:
            seed = streams.varied(setting.seed)
            fitted[name] = dataclasses.replace(setting, seed=seed)
    if draws_by_id and "dropout" in fitted:
        fitted["dropout"] = DropoutById(**vars(fitted["dropout"]))
    return dataclasses.replace(given, **fitted)
