import itertools
import pickle
import typing

import pytest

from tff_secagg.network.fates import AT_WORK, TRANSITIONS, Event, Fate, Fates
from tff_secagg.network.reports.report import Absence


def after(*events):
    fates = Fates()
    for event in events:
        fates.record(0, event)
    return fates


def test_only_an_accepted_upload_of_a_waiting_client_counts():
    ways_in = [
        (fate, event)
        for fate, row in TRANSITIONS.items()
        for event, new in row.items()
        if new is Fate.COUNTED
    ]
    assert ways_in == [(Fate.WAITING, Event.UPLOAD_ACCEPTED)]
    assert TRANSITIONS[Fate.COUNTED] == {}


@pytest.mark.parametrize("ending", [Event.UPLOAD_INCOMPLETE, Event.STAGE_ABORTS])
def test_every_history_ends_in_the_sum_or_in_a_documented_absence(ending):
    for events in itertools.product(Event, repeat=3):
        fate = after(*events).would_become(0, ending)
        assert fate not in AT_WORK
        assert fate.value in ("counted", *typing.get_args(Absence))


def test_the_gravest_reason_is_kept():
    events = [Event.VANISHES_IN_UPLOAD, Event.MISSES_DEADLINE, Event.UPLOAD_INVALID]
    reasons = [after(*events[:n], Event.UPLOAD_INCOMPLETE).of(0) for n in range(4)]
    assert reasons == [Fate.LOST, Fate.DROPPED, Fate.LATE, Fate.REJECTED]


def test_a_second_attempt_can_add_a_client_but_not_take_it_out():
    session = after(Event.UPLOAD_INCOMPLETE)
    for event in Event.UPLOAD_ACCEPTED, Event.UPLOAD_INCOMPLETE:
        group = pickle.loads(pickle.dumps(session.for_group([0, 1])))
        assert group.of(0) is Fate.WAITING
        group.record(0, event)
        session.merge(group)
        assert session.clients_with(Fate.COUNTED) == [0]
