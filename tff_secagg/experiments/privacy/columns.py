"""Which columns of its history a private run may publish."""

from __future__ import annotations

import math
from collections.abc import Collection

from tff_secagg.errors import InputError
from tff_secagg.experiments.client_memory import without_client_states
from tff_secagg.experiments.cohorts import Sampling
from tff_secagg.experiments.privacy.round_cost import RoundCost
from tff_secagg.experiments.process import Process, split_output, traced_next
from tff_secagg.experiments.rows import metric_columns
from tff_secagg.experiments.store.journal import Row
from tff_secagg.experiments.store.state_arrays import named_leaves
from tff_secagg.frontend.results import flags_like

# A round's wall time follows how much data its clients have.
_ALWAYS_SECRET = {"time_seconds"}
_FOLLOWING_THE_COHORT = {
    *("contributors", "effective_clients", "attackers", "rejected", "late"),
    *("upload_bytes", "download_bytes", "total_bytes", "simulated_seconds"),
}


def secret_columns(
    process: Process, sampling: Sampling, cost: RoundCost, *, remembers: bool
) -> set[str]:
    """Return the columns that ε does not cover.

    Raises:
        InputError: The state tells a cohort's size, so amplification does not hold.
    """
    if sampling.rate is None:
        return set(_ALWAYS_SECRET)
    columns = _ALWAYS_SECRET | _FOLLOWING_THE_COHORT
    next_round = traced_next(process)
    if not sampling.secret or cost.audit is None or next_round is None:
        return columns
    flags = flags_like(next_round.type_signature.result, cost.audit._sized_results)
    if remembers:
        flags, _ = without_client_states(flags)
    state, metrics = split_output(process, flags)
    if sized := [name for name, flag in named_leaves(state).items() if flag]:
        raise InputError(
            f"This process keeps the number of clients in its state, as {sized[0]!r}, "
            "so sampling amplifies nothing. Make that a metric, or leave sampling_rate "
            "out."
        )
    # A metric is renamed if the run has a column of its own with that name.
    for taken in (), _FOLLOWING_THE_COHORT:
        flagged = metric_columns(metrics, taken=taken)
        columns |= {name for name, flag in flagged.items() if flag}
    return columns


def published(row: Row, secret: Collection[str], *, uncovered: bool) -> Row:
    """Return a row without its secret columns.

    The journal's ``epsilon`` is that of the covered releases. If there are others, it
    is published under another name.
    """
    shown: Row = {}
    for name, value in row.items():
        vector, _, _ = name.rpartition("/")
        if name in secret or vector in secret:
            continue
        if name == "epsilon" and uncovered:
            shown |= {"epsilon": math.inf, "covered_epsilon": value}
        else:
            shown[name] = value
    return shown
