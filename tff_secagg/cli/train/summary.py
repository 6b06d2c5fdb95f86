"""The lines with which ``tff-secagg train`` ends."""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING

from tff_secagg.errors import SecAggError
from tff_secagg.experiments.store.secret import SECRET

if TYPE_CHECKING:
    import pandas as pd

    import tff_secagg as sa
    from tff_secagg.cli.train.training import Training
    from tff_secagg.protocols import Protocol

_TELLING_ROUNDS = 10


def summarize(
    args: argparse.Namespace,
    training: Training,
    result: sa.ExperimentResult,
    protocol: Protocol,
) -> None:
    history = result.history
    if history.empty:
        raise SecAggError(
            "Rounds that were lost before the first checkpoint have spent --epsilon."
        )
    skipped = int(history["aborted"].sum())
    finished = history[history["aborted"] == 0] if skipped < len(history) else history
    lines = _held_out(training, result)
    # Under sampling, a private run's history has no bytes and no counts of clients.
    if "upload_bytes" in history:
        up, down = (finished[f"{way}load_bytes"].mean() for way in ("up", "down"))
        lines["Bytes per client"] = f"{up:,.0f} up and {down:,.0f} down a round"
    lines["Protocol"] = repr(protocol)
    if args.plain:
        lines["Protocol"] = "none: plain FedAvg, sent in the clear"
    if training.aggregator:
        lines["Aggregator"] = training.aggregator
    if "attackers" in history:
        lines["Attackers"] = f"{finished['attackers'].mean():.3g} a round"
    if "rejected" in history:
        lines["Rejected"] = f"{history['rejected'].sum():,.0f} uploads in all"
    if "late" in history:
        lines["Simulated time"] = (
            f"{history['simulated_seconds'].sum():,.1f} s in all, with "
            f"{history['late'].mean():.3g} late clients a round"
        )
    if len(history) < args.rounds:
        lines["Stopped early"] = "rounds lost to a kill or an abort spent the rest of ε"
    if skipped:
        lines["Skipped"] = f"{skipped} of {len(history)} rounds aborted"
    if "withheld" in history:
        lines["Withheld"] = (
            f"{history['withheld'].count()} of {len(history)} rounds made no update, "
            "as only one client's was left"
        )
    if not result.privacy and _all_held_back(finished):
        lines["Note"] = (
            f"Every update of the last {_TELLING_ROUNDS} rounds was clipped or zeroed. "
            "If that is not meant, --standardize your model's input or raise --clip."
        )
    for name, text in lines.items():
        print(f"{name + ':':19}{text}")
    saved = str(args.out)
    if result.privacy:
        print(result.privacy)
        saved += f", which may be published without its {SECRET}/"
    print(f"{'Saved in:':19}{saved}")


def _held_out(training: Training, result: sa.ExperimentResult) -> dict[str, str]:
    from tff_secagg.experiments.process import weights_of

    # The history may lack it: a run can end on a round that it had not evaluated.
    scores = training.evaluate(weights_of(training.process, result.state))
    after = f"after {len(result.history)} rounds"
    if math.isnan(scores["loss"]):
        return {"Held-out score": f"none, as the model gives NaN {after}"}
    if "accuracy" in scores:
        return {"Held-out accuracy": f"{scores['accuracy']:.2%} {after}"}
    return {
        "Held-out error": f"MAE {scores['mae']:.4g}, RMSE {scores['rmse']:.4g} {after}"
    }


def _all_held_back(history: pd.DataFrame) -> bool:
    recent = history.tail(_TELLING_ROUNDS)
    counts = recent.filter(["clipped_count", "zeroed_count"]).sum(axis=1)
    everyone = (counts >= recent["contributors"]) & (counts > 0)
    return int(everyone.sum()) == _TELLING_ROUNDS
