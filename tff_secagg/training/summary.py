"""The summary with which a run ends."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tff_secagg.errors import SecAggError
from tff_secagg.experiments.store.folder import RunFolder
from tff_secagg.experiments.store.secret import SECRET
from tff_secagg.support.text_tables import text_table
from tff_secagg.training.options.table import Options

if TYPE_CHECKING:
    import pandas as pd

    import tff_secagg as sa
    from tff_secagg.protocols import Protocol
    from tff_secagg.training.setup import Setup

_RECENT_ROUNDS = 10
_MOST_SITES_SHOWN = 20
_BASELINES = {
    "alone_accuracy": "Each client alone",
    "pooled_accuracy": "All rows pooled",
    "alone_mae": "MAE, each alone",
    "pooled_mae": "MAE, all pooled",
}
# The scores in the table of sites, with their headings.
_BY_SITE = {
    "accuracy": "accuracy",
    "majority_share": "majority",
    "balanced_accuracy": "balanced",
    "auc": "AUC",
    "mae": "MAE",
    "rmse": "RMSE",
    "alone_accuracy": "alone",
    "pooled_accuracy": "pooled",
    "alone_mae": "MAE alone",
    "pooled_mae": "MAE pooled",
}


def summarize(
    options: Options,
    setup: Setup,
    result: sa.ExperimentResult,
    protocol: Protocol,
    out: Path,
) -> str:
    """Return the score, the cost, what went wrong, and any privacy statement."""
    from tff_secagg.experiments.process import weights_of

    history = result.history
    if history.empty:
        raise SecAggError(
            "Rounds that were lost before the first checkpoint have spent --epsilon."
        )
    skipped = int(history["aborted"].sum())
    finished = history
    if skipped < len(history):
        finished = history[history["aborted"] == 0]
    # The history may lack the scores, if the run ended on a round without evaluation.
    scores = setup.evaluate(weights_of(setup.process, result.state))
    lines: dict[str, str] = {}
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
    if withheld := _withheld(options, history):
        lines["Withheld"] = withheld
    if not result.privacy and _all_clipped_or_zeroed(finished):
        lines["Note"] = (
            f"Every update of the last {_RECENT_ROUNDS} rounds was clipped or zeroed. "
            "If that is not meant, --standardize your model's input or raise --clip."
        )
    shown = _labelled(_held_out(scores, len(history)))
    shown += _by_site(scores) + _labelled(lines)
    saved = str(out)
    if result.privacy:
        shown.append(str(result.privacy))
        uncovered = ", ".join([f"{SECRET}/", *RunFolder(out).other_files()])
        saved += f", which may be published without its {uncovered}"
    shown.append(f"{'Saved in:':19}{saved}")
    return "\n".join(shown)


def _withheld(options: Options, history: pd.DataFrame) -> str | None:
    """Say how many rounds made no update, and why, if any did."""
    flags = history.reindex(columns=["withheld", "wrapped"]) > 0
    flags = flags[flags.any(axis=1)]
    if flags.empty:
        return None
    causes = []
    if flags["wrapped"].any():
        causes.append("the sum did not fit its ring")
    if not flags["wrapped"].all():
        causes.append("only one client's was left")
        if options.wire_bits:
            causes.append("the step was too coarse")
    count = f"{len(flags)} of {len(history)} rounds"
    return f"{count} made no update, as {' or '.join(causes)}"


def _labelled(lines: Mapping[str, str]) -> list[str]:
    return [f"{name + ':':19}{text}" for name, text in lines.items()]


def _held_out(scores: Mapping[str, float], rounds: int) -> dict[str, str]:
    after = f"after {rounds} rounds"
    if math.isnan(scores["loss"]):
        return {"Held-out score": f"none, as the model gives NaN {after}"}
    if "accuracy" not in scores:
        errors = f"MAE {scores['mae']:.4g}, RMSE {scores['rmse']:.4g}"
        lines = {"Held-out error": f"{errors} {after}"}
    else:
        lines = {
            "Held-out accuracy": f"{scores['accuracy']:.2%} {after}",
            "Majority's share": f"{scores['majority_share']:.2%}",
            "Balanced accuracy": f"{scores['balanced_accuracy']:.2%}",
        }
    if "auc" in scores:
        lines["AUC"] = _shown("auc", scores["auc"])
    for name, label in _BASELINES.items():
        if name in scores:
            lines[label] = _shown(name, scores[name])
    return lines


def _by_site(scores: Mapping[str, float]) -> list[str]:
    """Return a table with a row for each site, or for the worst and the best few."""
    main = "accuracy" if "accuracy" in scores else "mae"
    sites = [name.partition("@")[2] for name in scores if name.startswith(f"{main}@")]
    if not sites:
        return []
    names = [name for name in _BY_SITE if f"{name}@{sites[0]}" in scores]
    left_out = len(sites) - _MOST_SITES_SHOWN
    if left_out > 0:
        sites.sort(key=lambda site: scores[f"{main}@{site}"])
        del sites[_MOST_SITES_SHOWN // 2 : -_MOST_SITES_SHOWN // 2]
    rows = [
        [repr(site)[1:-1], *(_shown(name, scores[f"{name}@{site}"]) for name in names)]
        for site in sites
    ]
    lines = [text_table(["site", *(_BY_SITE[name] for name in names)], rows)]
    if left_out > 0:
        lines.append(f"The history has the {left_out} sites between these extremes.")
    return ["", *lines, ""]


def _shown(name: str, score: float) -> str:
    if math.isnan(score):
        return "none"
    if name.endswith(("accuracy", "share")):
        return f"{score:.2%}"
    if name == "auc":
        return f"{score:.3f}"
    return f"{score:.4g}"


def _all_clipped_or_zeroed(history: pd.DataFrame) -> bool:
    recent = history.tail(_RECENT_ROUNDS)
    counts = recent.filter(["clipped_count", "zeroed_count"]).sum(axis=1)
    everyone = (counts >= recent["contributors"]) & (counts > 0)
    return int(everyone.sum()) == _RECENT_ROUNDS
