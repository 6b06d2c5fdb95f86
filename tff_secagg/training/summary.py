"""The summary with which a run ends."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

from tff_secagg.errors import SecAggError
from tff_secagg.experiments.store.secret import SECRET
from tff_secagg.training.options.table import Options

if TYPE_CHECKING:
    import pandas as pd

    import tff_secagg as sa
    from tff_secagg.protocols import Protocol
    from tff_secagg.training.setup import Setup

_RECENT_ROUNDS = 10


def summarize(
    options: Options,
    setup: Setup,
    result: sa.ExperimentResult,
    protocol: Protocol,
    out: Path,
) -> str:
    """Return the score, the cost, what went wrong, and any privacy statement."""
    history = result.history
    if history.empty:
        raise SecAggError(
            "Rounds that were lost before the first checkpoint have spent --epsilon."
        )
    skipped = int(history["aborted"].sum())
    finished = history
    if skipped < len(history):
        finished = history[history["aborted"] == 0]
    lines = _held_out(setup, result)
    # Under sampling, a private run's history has no bytes and no counts of clients.
    if "upload_bytes" in history:
        up, down = finished["upload_bytes"].mean(), finished["download_bytes"].mean()
        lines["Bytes per client"] = f"{up:,.0f} up and {down:,.0f} down a round"
    lines["Protocol"] = repr(protocol)
    if options.plain:
        lines["Protocol"] = "none: plain FedAvg, sent in the clear"
    if setup.aggregator:
        lines["Aggregator"] = setup.aggregator
    if "attackers" in history:
        lines["Attackers"] = f"{finished['attackers'].mean():.3g} a round"
    if "rejected" in history:
        lines["Rejected"] = f"{history['rejected'].sum():,.0f} uploads in all"
    if "late" in history:
        lines["Simulated time"] = (
            f"{history['simulated_seconds'].sum():,.1f} s in all, with "
            f"{history['late'].mean():.3g} late clients a round"
        )
    if len(history) < options.rounds:
        lines["Stopped early"] = "rounds lost to a kill or an abort spent the rest of ε"
    if skipped:
        lines["Skipped"] = f"{skipped} of {len(history)} rounds aborted"
    if "withheld" in history:
        lines["Withheld"] = (
            f"{history['withheld'].count()} of {len(history)} rounds made no update, "
            "as only one client's was left"
        )
    if not result.privacy and _all_clipped_or_zeroed(finished):
        lines["Note"] = (
            f"Every update of the last {_RECENT_ROUNDS} rounds was clipped or zeroed. "
            "If that is not meant, --standardize your model's input or raise --clip."
        )
    shown = [f"{name + ':':19}{text}" for name, text in lines.items()]
    saved = str(out)
    if result.privacy:
        shown.append(str(result.privacy))
        saved += f", which may be published without its {SECRET}/"
    shown.append(f"{'Saved in:':19}{saved}")
    return "\n".join(shown)


def _held_out(setup: Setup, result: sa.ExperimentResult) -> dict[str, str]:
    from tff_secagg.experiments.process import weights_of

    # The history may lack the scores, if the run ended on a round without evaluation.
    scores = setup.evaluate(weights_of(setup.process, result.state))
    after = f"after {len(result.history)} rounds"
    if math.isnan(scores["loss"]):
        return {"Held-out score": f"none, as the model gives NaN {after}"}
    if "accuracy" in scores:
        return {"Held-out accuracy": f"{scores['accuracy']:.2%} {after}"}
    return {
        "Held-out error": f"MAE {scores['mae']:.4g}, RMSE {scores['rmse']:.4g} {after}"
    }


def _all_clipped_or_zeroed(history: pd.DataFrame) -> bool:
    recent = history.tail(_RECENT_ROUNDS)
    counts = recent.filter(["clipped_count", "zeroed_count"]).sum(axis=1)
    everyone = (counts >= recent["contributors"]) & (counts > 0)
    return int(everyone.sum()) == _RECENT_ROUNDS
