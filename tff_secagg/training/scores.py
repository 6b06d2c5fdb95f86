"""The held-out scores of a run: over all test rows, and for each site."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from tff_secagg.data.checks import Array
from tff_secagg.data.examples import Examples
from tff_secagg.data.labels import client_codes

MOST_SITES = 100  # Each adds columns to the history.


@dataclasses.dataclass(frozen=True)
class Predictions:
    """What a model makes of some examples. Each array has a row for each.

    Attributes:
        predicted: A class's number, or in regression the target.
        losses: The loss of each label.
        probabilities: Those of the classes, if an example has one label.
    """

    predicted: Array
    losses: Array
    probabilities: Array | None

    @classmethod
    def joined(cls, parts: Iterable[Predictions]) -> Predictions:
        predicted, losses, probabilities = zip(
            *(vars(part).values() for part in parts), strict=True
        )
        return cls(
            np.concatenate(predicted),
            np.concatenate(losses),
            None if probabilities[0] is None else np.concatenate(probabilities),
        )

    def take(self, rows: Array) -> Predictions:
        return Predictions(
            self.predicted[rows],
            self.losses[rows],
            None if self.probabilities is None else self.probabilities[rows],
        )


class Scorer:
    """Scores predictions for one set of test rows.

    Attributes:
        sites: For each site that has test rows, their positions.
    """

    def __init__(self, test: Examples, sites: Array | None) -> None:
        self._test = test
        self.sites: dict[str, Array] = {}
        if sites is not None:
            names, codes = client_codes(sites, lambda row: f"Test row {row}")
            ends = np.cumsum(np.bincount(codes))[:-1]
            groups = np.split(np.argsort(codes, kind="stable"), ends)
            self.sites = dict(zip(names, groups, strict=True))

    @property
    def has_too_many_sites(self) -> bool:
        return len(self.sites) > MOST_SITES

    def scores(self, predictions: Predictions) -> dict[str, float]:
        """Return each score by its name, and a site's as "name@site"."""
        scores = self.over(self._test.y, predictions)
        if not self.has_too_many_sites:
            for site, rows in self.sites.items():
                own = self.over(self._test.y[rows], predictions.take(rows))
                scores |= {f"{name}@{site}": score for name, score in own.items()}
        return scores

    def over(self, y: Array, predictions: Predictions) -> dict[str, float]:
        """Return the scores of some rows together."""
        scores = {"loss": float(predictions.losses.mean(dtype=np.float64))}
        if not self._test.classes:
            errors = predictions.predicted - y
            scores["mae"] = float(np.abs(errors).mean())
            scores["rmse"] = float(np.sqrt(np.square(errors).mean()))
            return scores
        sizes = np.bincount(y.ravel())
        right = np.bincount(y[predictions.predicted == y], minlength=len(sizes))
        present = np.flatnonzero(sizes)
        scores["accuracy"] = float(right.sum() / y.size)
        scores["majority_share"] = float(sizes.max() / y.size)
        scores["balanced_accuracy"] = float(np.mean(right[present] / sizes[present]))
        if predictions.probabilities is not None:
            scores["auc"] = _auc(y, predictions.probabilities, present)
        return scores


def _auc(y: Array, probabilities: Array, present: Array) -> float:
    """Return the mean, over the classes that are present, of each against the rest.

    scikit-learn's function refuses a site that lacks a class, and takes longer than a
    round.
    """
    if len(present) < 2 or np.isnan(probabilities).any():
        return math.nan
    areas = []
    for label in present:
        own, others = probabilities[y == label, label], probabilities[y != label, label]
        others = np.sort(others)
        # A tie counts as half.
        below = sum(np.searchsorted(others, own, side) for side in ("left", "right"))
        areas.append(np.mean(below) / 2 / len(others))
    return float(np.mean(areas))
