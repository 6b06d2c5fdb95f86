"""Converts what earlier versions of the format stored, when a folder is opened.

Each function takes the content of ``run.json`` in one version to the next. The rest of
the package then sees only today's version. Where an old run has to go on in its old
way, the conversion adds a setting that says so.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

JsonObject = dict[str, Any]

# With this false, cohorts, partitions and batches share the dropouts' random stream.
INDEPENDENT_STREAMS = "run/independent_streams"

# These are notes, which a run keeps from then on.
# With this true, the run counted only the noise that its user stated, if any.
ONLY_STATED_NOISE = "run/only_stated_noise"
# With this true, releases without noise are allowed, and make ε infinite.
ALLOW_UNCOVERED = "run/allow_uncovered"
# For a private `train`: the part of a split of all rows that its scaling was fitted to.
FITTED_TO, HELD_OUT_ROWS = "fitted_to", "held-out rows"
# For a private `train`: the noise multiplier, as it was given or found from ε.
MULTIPLIER = "multiplier"
# For `train`: the bits of a parameter, if it chose them by the sizes of its clients.
SIZED_BITS = "sized_bits"
# With this true, `train` reads and splits its data by the rules before version 4.
EARLIER_READING = "earlier_reading"
KEPT_NOTES = ONLY_STATED_NOISE, ALLOW_UNCOVERED, FITTED_TO, EARLIER_READING

_AGGREGATORS = "run/aggregators"


def upgraded(content: JsonObject) -> JsonObject:
    """Return the content of a ``run.json`` as today's version has it."""
    steps = _from_version_1, _from_version_2, _from_version_3
    for step in steps[content["version"] - 1 :]:
        step(content)
    return content


def _from_version_1(content: JsonObject) -> None:
    content["settings"].setdefault(INDEPENDENT_STREAMS, False)


def _from_version_2(content: JsonObject) -> None:
    settings, notes = content["settings"], content["notes"]
    if calls := settings.get(_AGGREGATORS):
        settings[_AGGREGATORS] = [as_called_today(call) for call in calls]
    # It did not list its files, so these are the ones that it may have written.
    content["files"] = ["model.keras"]
    if "data_sha256" in settings:  # It was begun by `train`.
        content["files"].append("tensorboard/events.out.tfevents.*")
        if not (notes.get("data") or ".npz").lower().endswith(".npz"):
            content["files"].append("preprocessing.json")


def _from_version_3(content: JsonObject) -> None:
    settings, notes = content["settings"], content["notes"]
    notes[ALLOW_UNCOVERED] = True
    if not settings[INDEPENDENT_STREAMS]:  # It began in version 1.
        notes[ONLY_STATED_NOISE] = True
    if "data_sha256" in settings:
        notes[EARLIER_READING] = True
    if "data_sha256" in settings and settings.get("privacy"):
        notes[FITTED_TO] = HELD_OUT_ROWS
        if not settings[INDEPENDENT_STREAMS]:
            notes[FITTED_TO] = "training rows"
        notes[MULTIPLIER] = _multiplier(settings)


def _multiplier(settings: JsonObject) -> float | None:
    """Return the noise that a private `train` began with."""
    for call in settings.get(_AGGREGATORS, ()):
        if match := re.match(r"\w*private_mean\(([^,]+),", call):
            return float(match[1])
    if not settings.get("epsilon"):
        return None
    # Version 1 did not record it, and found it from Rényi bounds.
    from tff_secagg.accounting import costs, epsilon

    kind = costs.Gaussian if settings["privacy"] == "central" else costs.Skellam
    rounds, delta = settings["rounds"], settings["delta"]
    return epsilon.least_noise(
        lambda noise: epsilon.renyi_epsilon({(kind(noise),): rounds}, delta),
        settings["epsilon"],
    )


def as_called_today(call: str) -> str:
    """Translate an aggregator's call from version 2 of a run, or 1 of a sweep."""
    return re.sub(r"\bsecure_mean\(", "robust_mean(", call)


def ledger_rounds(content: JsonObject, usual: str, aborted: int) -> object:
    """Return the rounds of each cost in a ``privacy.json`` of any version.

    Version 1 holds one count, of rounds of the ``usual`` cost. It left out the
    ``aborted`` rounds, although some party may have been able to finish them.
    """
    if content["version"] > 1:
        return content.get("rounds")
    count = content.get("released_rounds")
    return {usual: count + aborted} if isinstance(count, int) else None


def noise_buffers_among(names: list[str]) -> list[str]:
    """Return the noise buffers of a checkpoint before version 3, which names them."""
    return [name for name in names if re.search(r"(^|/)noise/\d+$", name)]


def with_named_ring_state(
    saved: Mapping[str, NDArray[np.generic]], first: Mapping[str, NDArray[np.generic]]
) -> dict[str, NDArray[np.generic]]:
    """Return a checkpoint's arrays, with those of distributed noise as they are today.

    Before its ring followed the signal, its state was a pair that ended in the seed.
    The signal is taken from the process's ``first`` state, in which it is not known.
    """
    arrays = dict(saved)
    for name in first.keys() - saved.keys():
        parent = name.removesuffix("/signal")
        if f"{parent}/seed" in first and f"{parent}/1" in saved:
            arrays[f"{parent}/seed"] = arrays.pop(f"{parent}/1")
            arrays[name] = first[name]
    return arrays
