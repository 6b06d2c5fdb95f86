"""What a row of the table is, and how it is timed.

A row sets up a *trial* for each size: the work, and a floor that does the bare job
without this package. The two take turns, so that a busy machine slows both, and the
quickest turn of each counts. Every result of the work is checked.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np

_Result = TypeVar("_Result")
_Expected = TypeVar("_Expected")
_MOST_TURNS = 5
_ENOUGH_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Trial(Generic[_Result, _Expected]):
    """The work at one size, and its floor.

    Attributes:
        check: Gets the results of both, and raises if the work's is wrong.
        fewest_turns: With 2, a slow first call that compiles or imports does not count.
    """

    work: Callable[[], _Result]
    floor: Callable[[], _Expected]
    check: Callable[[_Result, _Expected], None]
    fewest_turns: int = 2


@dataclasses.dataclass(frozen=True)
class Row:
    """A line of the table. ``trial`` takes a size, and runs in an empty folder."""

    name: str
    sizes: tuple[int, int]
    unit: str
    floor: str
    trial: Callable[[int], Trial]


@dataclasses.dataclass(frozen=True, order=True)
class Seconds:
    """The time of one call. CPU time includes the processes that it waited for."""

    wall: float
    cpu: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The quickest calls at one size, and the work's first call."""

    size: int
    work: Seconds
    floor: Seconds
    first: Seconds


def compare(row: Row, size: int) -> Comparison:
    works: list[Seconds] = []
    floors: list[Seconds] = []
    with _empty_folder():
        trial = row.trial(size)
        for turn in range(1, _MOST_TURNS + 1):
            result = _timed(trial.work, works)
            trial.check(result, _timed(trial.floor, floors))
            spent = sum(seconds.wall for seconds in works + floors)
            if turn >= trial.fewest_turns and spent > _ENOUGH_SECONDS:
                break
    return Comparison(size, min(works), min(floors), works[0])


def within(tolerance: float) -> Callable[[object, object], None]:
    """Return a check that each element of a result is this close to the floor's."""

    def check(result: object, expected: object) -> None:
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance)

    return check


def _timed(function: Callable[[], _Result], times: list[Seconds]) -> _Result:
    wall, cpu = time.perf_counter(), _cpu_seconds()
    result = function()
    times.append(Seconds(time.perf_counter() - wall, _cpu_seconds() - cpu))
    return result


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


@contextlib.contextmanager
def _empty_folder() -> Iterator[None]:
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)
