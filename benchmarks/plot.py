"""Draws the saved results as runs/bench/speed.png."""

from __future__ import annotations

import json

from matplotlib.figure import Figure

from benchmarks.measure import ROOT

FOLDER = ROOT / "runs" / "bench"


def draw(axes, titles, ours, theirs, peer, unit) -> None:
    rows = range(len(titles))
    axes.barh([row - 0.2 for row in rows], theirs, 0.38, color="#b0b0b0", label=peer)
    bars = axes.barh(
        [row + 0.2 for row in rows], ours, 0.38, color="#1565c0", label="tff_secagg"
    )
    ratios = [
        f"{other / own:.1f}× faster" for own, other in zip(ours, theirs, strict=True)
    ]
    axes.bar_label(bars, ratios, padding=4)
    axes.set_yticks(rows, titles)
    axes.invert_yaxis()
    axes.set_xlabel(unit)
    axes.legend(loc="best", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    runtimes = json.loads((FOLDER / "runtimes.json").read_text())
    pairwise = json.loads((FOLDER / "pairwise.json").read_text())
    figure = Figure(figsize=(9, 6), layout="constrained")
    top, bottom = figure.subplots(2, height_ratios=[4, 3])
    draw(
        top,
        [row["title"].replace("`", "") for row in runtimes],
        [row["ours"]["steady"] for row in runtimes],
        [row["peer"]["steady"] for row in runtimes],
        "TFF, no secrecy" if runtimes[0]["against"] == "tff" else "Plaintext",
        "seconds per round",
    )
    title = "Pairwise, {clients} × {length:,}, {dropouts} drop"
    draw(
        bottom,
        [title.format(**row["case"]) for row in pairwise],
        [row["ours"]["cpu"] for row in pairwise],
        [row["flower"]["cpu"] for row in pairwise],
        "Flower SecAgg+",
        "CPU seconds per round",
    )
    figure.savefig(FOLDER / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
