"""Decides whether groups of runs share one mark for a baseline, or each has its own.

Runs on the same data usually have the same baselines, which are then drawn once, in
grey. Baselines that differ take their groups' colours. For many groups that would bury
the scores, so they become one grey mark with the range of all runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from tff_secagg.experiments.studies.curves import Curve, Groups

_MOST_COLOURED = 3


class Mark(NamedTuple):
    """A baseline's values, and the number of its group unless all groups share it."""

    curve: Curve
    group: int | None


def marks_of(
    groups: Groups, summarise: Callable[[list[pd.DataFrame]], Curve | None]
) -> list[Mark]:
    """Return what to draw for a baseline, which ``summarise`` finds in some runs."""
    marks = [
        Mark(curve, group)
        for group, histories in enumerate(groups.values())
        if (curve := summarise(histories))
    ]
    if not marks:
        return []
    all_agree = all(_alike(mark.curve, marks[0].curve) for mark in marks)
    if len(marks) == len(groups) and all_agree:
        return [Mark(marks[0].curve, None)]
    if len(marks) <= _MOST_COLOURED:
        return marks
    overall = summarise([run for histories in groups.values() for run in histories])
    assert overall is not None
    return [Mark(overall, None)]


def _alike(one: Curve, other: Curve) -> bool:
    return np.array_equal(one.x, other.x) and np.allclose(one, other, atol=0)
