"""The order of events, against cases worked out by hand."""

import math
from collections import Counter

import numpy as np
import pytest

import tff_secagg as sa
from tff_secagg.experiments.buffered.schedule import COUNTED, Rules, Schedule
from tff_secagg.experiments.streams import Streams


def schedule_for(seconds, buffer_size, *, lost=(), seed=0, **changes):
    def travel(client, trip):
        return seconds[client], "dropped" if client in lost else COUNTED

    settings = {"concurrency": len(seconds), "max_staleness": 99, "min_separation": 1}
    settings |= {"max_participations": math.inf, **changes}
    rules = Rules(
        len(seconds),
        buffer_size=buffer_size,
        streams=Streams(seed),
        travel=travel,
        **settings,
    )
    return Schedule(rules)


def steps(schedule, count, server_seconds=0):
    """Return each step's time, its clients' staleness, and who became too stale."""
    found = []
    for _ in range(count):
        buffer = [trip for trip in schedule.fill() if trip.outcome == COUNTED]
        staleness = {trip.client: schedule.steps - trip.version for trip in buffer}
        stale = schedule.close(buffer, server_seconds, stepped=True)
        found.append((schedule.now, staleness, [trip.client for trip in stale]))
    return found


def test_three_clients_and_a_buffer_of_two():
    # 0 is in at 1 and waits for the step at 3. Both start again, and 0 is in at 4.
    # 2 is in at 4.5, a step behind. Then 0 is in at 5.5, and 1 at 3 + 3.
    assert steps(schedule_for([1, 3, 4.5], 2), 3) == [
        (3, {0: 0, 1: 0}, []),
        (4.5, {0: 0, 2: 1}, []),
        (6, {0: 0, 1: 1}, []),
    ]


def test_nobody_starts_while_the_servers_work():
    # The step ends at 5. Client 2 came in meanwhile, and 0 follows at 5 + 1.
    assert steps(schedule_for([1, 3, 4.5], 2), 2, server_seconds=2) == [
        (5, {0: 0, 1: 0}, []),
        (8, {2: 1, 0: 0}, []),
    ]


def test_a_client_that_is_too_stale_is_dropped_and_starts_again():
    schedule = schedule_for([1, 2, 100], 2, max_staleness=1)
    assert steps(schedule, 4) == [
        (2, {0: 0, 1: 0}, []),
        (4, {0: 0, 1: 0}, [2]),
        (6, {0: 0, 1: 0}, []),
        (8, {0: 0, 1: 0}, [2]),
    ]
    assert schedule.trips == 4 * 2 + 2


def test_a_lost_upload_frees_its_slot_when_it_was_due():
    schedule = schedule_for([2, 3, 7], 2, lost={0})
    ended = [(trip.due, trip.client) for trip in schedule.fill()]
    assert ended == [(2, 0), (3, 1), (4, 0), (6, 0), (7, 2)]


def test_an_aborted_buffer_makes_nobody_staler():
    schedule = schedule_for([1, 3, 4.5], 2)
    schedule.close(schedule.fill(), 0, stepped=False)
    assert steps(schedule, 1) == [(4.5, {0: 0, 2: 0}, [])]


def test_a_buffer_that_cannot_fill_is_refused():
    with pytest.raises(sa.InputError, match="only 1 uploaded in time"):
        schedule_for([1, 1, 1], 2, lost={0, 1}).fill()


@pytest.mark.parametrize("seed", range(5))
def test_caps_and_separations_hold_until_the_clients_run_out(seed):
    seconds = np.random.default_rng(seed).lognormal(sigma=1.5, size=30).tolist()
    limits = {"max_participations": 3, "min_separation": 4, "concurrency": 12}
    schedule, seen = schedule_for(seconds, 4, seed=seed, **limits), {}
    while (buffer := schedule.fill()) is not None:
        assert len(schedule.at_work) < 12
        assert max(Counter(trip.client for trip in buffer).values()) == 1
        for trip in buffer:
            seen.setdefault(trip.client, []).append(schedule.steps)
        schedule.close(buffer, 0, stepped=True)
    assert 18 <= schedule.steps <= 22
    assert max(map(len, seen.values())) == 3
    assert min(np.diff(one).min(initial=99) for one in seen.values()) >= 4
