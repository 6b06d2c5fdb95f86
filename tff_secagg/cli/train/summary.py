"""The lines with which ``tff-secagg train`` ends."""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING

from tff_secagg.errors import SecAggError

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
    *,
    public_scaling: bool,
) -> None:
    history = result.history
    if history.empty:
        raise SecAggError(
            "Rounds that were lost before the first checkpoint have spent --epsilon."
        )
    skipped = int(history["aborted"].sum())
    finished = history[history["aborted"] == 0] if skipped < len(history) else history
    up, down = (finished[f"{way}load_bytes"].mean() for way in ("up", "down"))
    lines = {
        **_held_out(training, result),
        "Bytes per client": f"{up:,.0f} up and {down:,.0f} down a round",
        "Protocol": "none: plain FedAvg, sent in the clear" if args.plain else protocol,
    }
    if training.aggregator:
        lines["Aggregator"] = training.aggregator
    if args.attackers:
        lines["Attackers"] = f"{finished['attackers'].mean():.3g} a round"
    if protocol.checks_uploads:
        lines["Rejected"] = f"{history['rejected'].sum():,.0f} uploads in all"
    if args.network:
        lines["Simulated time"] = (
            f"{history['simulated_seconds'].sum():,.1f} s in all, with "
            f"{history['late'].mean():.3g} late clients a round"
        )
    if result.epsilon is not None:
        spent = f"ε = {result.epsilon:.4g} at δ = {args.delta:g}"
        lines["Privacy"] = f"{spent}, {_protected_from(args)}"
        lines["Not covered"] = _not_covered(args, public_scaling)
    if len(history) < args.rounds:
        lines["Stopped early"] = "rounds lost to a kill or an abort spent the rest of ε"
    if skipped:
        lines["Skipped"] = f"{skipped} of {len(history)} rounds aborted"
    if "withheld" in history:
        lines["Withheld"] = (
            f"{history['withheld'].count()} of {len(history)} rounds made no update, "
            "as only one client's was left"
        )
    if _all_held_back(finished):
        lines["Note"] = (
            f"Every update of the last {_TELLING_ROUNDS} rounds was clipped or zeroed. "
            "If that is not meant, --standardize your model's input or raise --clip."
        )
    for name, text in (lines | {"Saved in": args.out}).items():
        print(f"{name + ':':19}{text}")


def _held_out(training: Training, result: sa.ExperimentResult) -> dict[str, str]:
    from tff_secagg.experiments.rounds import weights_of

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


def _not_covered(args: argparse.Namespace, public_scaling: bool) -> str:
    if not public_scaling:
        return "the held-out rows, and the training rows' means and spreads"
    scaled = "input's" if args.examples.classes else "input's and the target's"
    text = f"the held-out rows, which also set the {scaled} scaling"
    text += " and the preprocessing" if args.examples.preprocessing else ""
    return text + ("; the description of the data above" if args.data else "")


def _all_held_back(history: pd.DataFrame) -> bool:
    recent = history.tail(_TELLING_ROUNDS)
    counts = recent.filter(["clipped_count", "zeroed_count"]).sum(axis=1)
    everyone = (counts >= recent["contributors"]) & (counts > 0)
    return int(everyone.sum()) == _TELLING_ROUNDS


def _protected_from(args: argparse.Namespace) -> str:
    if args.privacy == "distributed" and args.protocol != "plaintext":
        return "against the server too, if every client adds its noise"
    seen = "each client's update" if args.protocol == "plaintext" else "the exact sums"
    scope = f"for the model only: the server sees {seen}"
    if args.sampling_rate:
        return (
            f"{scope}. Sampling amplifies it only against those who learn neither the "
            "cohorts nor their sizes, which metrics.csv holds"
        )
    if args.privacy == "correlated":
        return f"{scope}, and the checkpoints hold the noise"
    return scope
