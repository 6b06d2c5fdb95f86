"""Chooses the bits of a parameter from the sizes of a run's clients.

A mean that knows nothing of its weights keeps 20 bits for them. `train` knows them, and
so can upload less than float32 would.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tff_secagg.experiments.store.upgrades import SIZED_BITS
from tff_secagg.training.job import Job
from tff_secagg.training.options.table import Options

_UPLOAD_BITS = 30  # With the room that the sum adds for the cohort.
# An element of an average client's clipped update has at least this many, even if the
# upload then takes more.
_FEWEST_BITS = 8


def sized_bits(
    job: Job, parameters: int, cohort: float, weights: Sequence[int]
) -> int | None:
    """Return the argument ``bits`` for a run that gave none, or None for the mean's."""
    options = job.options
    if job.stored is not None:
        stored: int | None = job.stored.notes.get(SIZED_BITS)
        return stored
    has_own_width = options.bits or options.wire_bits or options.is_verified
    if has_own_width or options.plain or options.privacy not in (None, "central"):
        return None
    # A fixed norm may be far above the updates. Under privacy the noise then is too.
    if not (isinstance(options.clip, dict) or options.privacy):
        return None
    for_cohort = math.ceil(math.log2(largest_cohort(options, cohort)))
    steps_in_norm = max(weights) * len(weights) / sum(weights) * math.sqrt(parameters)
    needed = math.ceil(math.log2(steps_in_norm)) + _FEWEST_BITS
    return max(_UPLOAD_BITS - for_cohort, needed)


def largest_cohort(options: Options, expected: float) -> int:
    """Return a size that a round's cohort hardly ever passes."""
    if options.sampling_rate:
        return math.ceil(expected + 6 * math.sqrt(expected))
    return round(expected)
