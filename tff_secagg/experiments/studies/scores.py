"""The columns in which ``train`` records its scores, their baselines and their sites.

A score is ``test_<score>``. Its baselines are ``test_pooled_<score>`` and
``test_alone_<score>``, and for accuracy also ``test_majority_share``. Any of these may
be followed by ``@<site>``, where a site's name is any text.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

_SCORES = "accuracy|balanced_accuracy|auc|loss|mae|rmse"
# A user's own metric, such as test_recall@5, is none of these.
_BASELINE = re.compile(rf"test_(majority_share|(pooled|alone)_({_SCORES}))")
_BY_SITE = re.compile(rf"(test_({_SCORES})|{_BASELINE.pattern})@.*", re.DOTALL)


class Baseline(NamedTuple):
    """What a score is compared with, and how that is drawn."""

    column: str
    label: str
    dashes: tuple[float, ...]
    marker: str


def is_detail(column: str) -> bool:
    """Return whether this is a baseline or a site's score, and so gets no panel."""
    return bool(_BASELINE.fullmatch(column) or _BY_SITE.fullmatch(column))


def baselines_of(score: str) -> list[Baseline]:
    """Return the baselines that a history may have for a score, such as "auc"."""
    baselines = [
        Baseline(f"test_pooled_{score}", "all rows pooled", (9, 2), "s"),
        Baseline(f"test_alone_{score}", "each site alone", (5, 2, 1, 2), "^"),
    ]
    if score == "accuracy":
        baselines.append(
            Baseline("test_majority_share", "majority's share", (1, 2), "_")
        )
    return [baseline for baseline in baselines if is_detail(baseline.column)]


def sites_of(column: str, columns: Collection[str]) -> list[str]:
    """Return the sites for which there is a column like this one."""
    prefix = f"{column}@"
    return [name.removeprefix(prefix) for name in columns if name.startswith(prefix)]
