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
        f"{other / own:.1f}× as fast" for own, other in zip(ours, theirs, strict=True)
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
    pfl = json.loads((FOLDER / "pfl.json").read_text())
    figure = Figure(figsize=(9, 10), layout="constrained")
    top, bare, middle, bottom = figure.subplots(4, height_ratios=[9, 2, 2, 3])
    peers = {
        "tff": (top, "TFF, no secrecy"),
        "plaintext": (top, "Plaintext"),
        "bare": (bare, "A bare loop, no secrecy"),
    }
    for against, (axes, peer) in peers.items():
        if rows := [row for row in runtimes if row["against"] == against]:
            draw(
                axes,
                [row["title"].replace("`", "") for row in rows],
                [row["ours"]["steady"] for row in rows],
                [row["peer"]["steady"] for row in rows],
                peer,
                "seconds per round",
            )
    bare.set_xlim(0, 1.7 * bare.get_xlim()[1])  # Room for the legend.
    draw(
        middle,
        [name.replace("`", "") + ", 50 clients" for name in pfl["ours"]],
        list(pfl["ours"].values()),
        [pfl["peer"]] * len(pfl["ours"]),
        "pfl-research, no secrecy",
        "seconds per round",
    )
    middle.set_xlim(0, 2.3 * middle.get_xlim()[1])  # Room for the legend.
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
