"""Runs each full buffer as a round, and keeps what the clock needs to resume."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tff_secagg.errors import InputError
from tff_secagg.experiments.buffered import trips
from tff_secagg.experiments.buffered.schedule import (
    COUNTED,
    TOO_STALE,
    Rules,
    Schedule,
    Trip,
)
from tff_secagg.experiments.cohorts import Cohort, Population, Sampling
from tff_secagg.experiments.process import State, weights_of
from tff_secagg.experiments.rounds import CannotGoOn, Rounds
from tff_secagg.experiments.rows import stored_id
from tff_secagg.experiments.store.journal import Record
from tff_secagg.experiments.store.shelf import Shelf
from tff_secagg.experiments.store.state_arrays import from_arrays, to_arrays
from tff_secagg.network.fates import Fate
from tff_secagg.processes.fed_buff import BufferedProcess, Buffering
from tff_secagg.runtime.round_context import Roster
from tff_secagg.runtime.settings import Settings

_SCHEDULE, _MODEL = "schedule", "model "  # Keys on the shelf.
_STALENESS_MARGIN = 10  # The default limit, in multiples of the usual staleness.


def check_buffered_run(
    buffering: Buffering,
    population: Population | None,
    sampling: Sampling,
    settings: Settings,
) -> None:
    """Refuse a run whose buffers could not be filled or summed."""
    if population is None or sampling.rate is not None:
        raise InputError(
            "In buffered training the clock chooses each buffer's clients. Pass all "
            "the clients, and give cohort_size and not sampling_rate."
        )
    size, most = buffering.buffer_size, buffering.max_participations
    trips.check_protocol(settings, size)
    for name, count in ("buffer_size", size), ("cohort_size", population.cohort_size):
        if count is not None and count > population.size:
            raise InputError(
                f"{name} is {count}, but there are {population.size} clients."
            )
    if most is not None and sampling.rounds * size > most * population.size:
        raise InputError(
            f"With max_participations={most}, {population.size} clients can fill only "
            f"{most * population.size // size} buffers of {size}, and not "
            f"{sampling.rounds}."
        )


class BufferedRounds:
    """Like `Rounds`, but the clock chooses the clients, and times them."""

    def __init__(
        self,
        rounds: Rounds,
        population: Population,
        sampling: Sampling,
        shelf: Shelf,
        state: State,
    ) -> None:
        assert isinstance(rounds.process, BufferedProcess)
        self._population, self._shelf, self.guard = population, shelf, rounds.guard
        self._settings = settings = rounds.context.settings
        self._sizes = trips.rehearse(rounds.process, state, settings)
        concurrency = population.cohort_size or population.size
        travel = trips.Travel(settings, self._sizes, population.ids, concurrency)
        rules = _rules(rounds.process.buffering, population, sampling, travel)
        self._schedule = _restored(rules, shelf)

        # The schedule has dealt with the network, and with clients that drop out.
        dropout = settings.dropout
        if dropout is not None:
            dropout = dataclasses.replace(dropout, rate=0.0)
        untimed = dataclasses.replace(settings, network=None, dropout=dropout)
        context = dataclasses.replace(rounds.context, settings=untimed)
        self._rounds = dataclasses.replace(rounds, context=context)

    def run(
        self, state: State, number: int, *, evaluating: bool
    ) -> tuple[State, Record]:
        """Return the state after buffer ``number``, from 1, and its record."""
        schedule = self._schedule
        began, earlier_trips = schedule.now, schedule.trips
        current = weights_of(self._rounds.process, state)
        self._shelf[f"{_MODEL}{schedule.steps}"] = to_arrays(current)
        ended = schedule.fill()
        if ended is None:
            raise CannotGoOn("too few clients may still take part to fill a buffer")

        # In the clients' order, as a cohort is, so that they draw the same seeds.
        arrived = [trip for trip in ended if trip.outcome == COUNTED]
        buffer = sorted(arrived, key=lambda trip: trip.client)
        staleness = [schedule.steps - trip.version for trip in buffer]
        cohort = self._cohort(buffer, current, number)
        rounds = dataclasses.replace(self._rounds, cohort=lambda *_: cohort)
        state, record = rounds.run(state, number, evaluating=evaluating)

        stepped = not record.metrics["aborted"]
        stale = schedule.close(buffer, self._sizes.server_seconds, stepped=stepped)
        self._put_on_shelf()
        wasted = [trip for trip in (*ended, *stale) if trip.outcome != COUNTED]
        record = self._with_clients(record, buffer, staleness, wasted)
        downloads = schedule.trips - earlier_trips
        self._add_columns(record, staleness, wasted, downloads, schedule.now - began)
        return state, record

    def _cohort(
        self, buffer: Sequence[Trip], current: State, number: int
    ) -> tuple[object, Roster]:
        population = self._population
        models = {
            version: from_arrays(self._shelf[f"{_MODEL}{version}"], current)
            for version in {trip.version for trip in buffer}
        }
        data_of = functools.partial(population.data, number)
        bring = functools.partial(_brought, data_of, models, self._schedule.steps)
        data: Sequence[object] = Cohort(bring, buffer)
        if not population.lazy:
            data = list(data)
        ids = [population.ids[trip.client] for trip in buffer]
        return data, Roster(ids, population.ids)

    def _put_on_shelf(self) -> None:
        """Store the schedule, and forget the models that nobody trains from."""
        schedule = self._schedule
        needed = {f"{_MODEL}{trip.version}" for trip in schedule.at_work}
        for key in self._shelf:
            if key.startswith(_MODEL) and key not in needed:
                del self._shelf[key]
        clock = schedule.now, schedule.steps, schedule.trips, schedule.at_work
        clients = list(schedule.last_step)
        self._shelf[_SCHEDULE] = {
            "clock": np.frombuffer(json.dumps(clock).encode(), np.uint8),
            "clients": np.array(clients, np.int64),
            "last_step": np.array(list(schedule.last_step.values()), np.int64),
            "participations": np.array(
                list(map(schedule.participations.get, clients)), np.int64
            ),
        }

    def _with_clients(
        self,
        record: Record,
        buffer: Sequence[Trip],
        staleness: Sequence[int],
        wasted: Sequence[Trip],
    ) -> Record:
        """Add the clients whose work was wasted, and the others' staleness."""
        ids = self._population.ids
        clients = {outcome: list(some) for outcome, some in record.clients.items()}
        for trip in wasted:
            clients.setdefault(trip.outcome, []).append(stored_id(ids[trip.client]))
        in_buffer = [stored_id(ids[trip.client]) for trip in buffer]
        by_id = dict(zip(in_buffer, staleness, strict=True))
        of_counted = [by_id[client] for client in clients.get(COUNTED, ())]
        return dataclasses.replace(record, clients=clients, staleness=of_counted)

    def _add_columns(
        self,
        record: Record,
        staleness: Sequence[int],
        wasted: Sequence[Trip],
        downloads: int,
        seconds: float,
    ) -> None:
        row, sizes, shares = record.metrics, self._sizes, self._schedule.participations
        outcomes = Counter(trip.outcome for trip in wasted)
        # The buffer's own report has the small downloads of its clients.
        row["total_bytes"] += downloads * sizes.model + len(wasted) * sizes.download
        row["download_bytes"] += sizes.model
        row["downloads"] = downloads
        row["staleness"] = statistics.fmean(staleness)
        row["max_staleness"] = max(staleness)
        row["too_stale"] = outcomes[TOO_STALE]
        row["largest_share"] = max(shares.values(), default=0) / (shares.total() or 1)
        if self._settings.network is not None:
            row["late"] = outcomes[Fate.LATE.value]
            row["simulated_seconds"] = seconds


def _rules(
    buffering: Buffering,
    population: Population,
    sampling: Sampling,
    travel: trips.Travel,
) -> Rules:
    max_staleness = buffering.max_staleness
    if max_staleness is None:
        usual = travel.concurrency / buffering.buffer_size
        max_staleness = math.ceil(_STALENESS_MARGIN * usual)
    most, apart = buffering.max_participations or math.inf, 1
    if sampling.separation is not None:
        most = min(most, sampling.separation.max_participations)
        apart = sampling.separation.min_separation
    return Rules(
        population.size,
        travel.concurrency,
        buffering.buffer_size,
        max_staleness,
        most,
        apart,
        sampling.streams,
        travel,
    )


def _restored(rules: Rules, shelf: Shelf) -> Schedule:
    """Return the schedule that a resumed run left on the shelf, or a new one."""
    if _SCHEDULE not in shelf:
        return Schedule(rules)
    stored = shelf[_SCHEDULE]
    now, steps, begun, at_work = json.loads(stored["clock"].tobytes())
    clients = stored["clients"].tolist()
    return Schedule(
        rules,
        now,
        steps,
        begun,
        [Trip(*trip) for trip in at_work],
        Counter(dict(zip(clients, stored["participations"].tolist(), strict=True))),
        dict(zip(clients, stored["last_step"].tolist(), strict=True)),
    )


def _brought(
    data_of: Callable[[int], object],
    models: Mapping[int, State],
    steps: int,
    trip: Trip,
) -> tuple[object, State, int]:
    """Return a client's argument for `BufferedProcess`'s ``next``."""
    return data_of(trip.client), models[trip.version], steps - trip.version
