"""`Additive` beside TFF's test runtime, which adds in the clear.

    python -m benchmarks.runtimes

The two take turns, round by round, so that a noisy machine slows both. First calls and
peak memory come from a process for each.

TFF's runtime exists only on x86-64. Elsewhere the peer is the bare work: the same
program in this runtime with `Plaintext`.
"""

from __future__ import annotations

import platform
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import measure, save

ROUNDS = 7
# Clients, size, the peer's work, and the title of each work of ours that it is peer to.
CASES = (
    (
        50,
        10**6,
        "stock",
        {
            "stock": "Stock `secure_aggregator()`, 50 × 1M",
            "ours": "Our `robust_mean()`, 50 × 1M",
        },
    ),
    (1000, 1000, "stock", {"stock": "Stock `secure_aggregator()`, 1,000 × 1,000"}),
    (50, 0, "fedavg", {"fedavg": "Stock secure FedAvg, 784-128-10, 50 clients"}),
)


def run(sides: list[str], clients: int, size: int, repeats: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "results.npy"
        options = ("--clients", clients, "--size", size, "--repeats", repeats)
        measured = measure("tff_case", *sides, *options, "--save", path)
        expected, *others = np.load(path)
    for result in others:
        # Stock TFF rounds to 2**-32 of a range that allows for heavy weights.
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-6)
    return measured


def compare(sides: list[str], clients: int, size: int) -> list[dict[str, Any]]:
    together = run(sides, clients, size, ROUNDS)["seconds"]
    figures = []
    for side in sides:
        alone, rounds = run([side], clients, size, 2), together[side][1:]
        figures.append(
            {
                "rounds": rounds,
                "steady": statistics.median(rounds),
                "first": alone["seconds"][side][0],
                "peak_bytes": alone["peak_bytes"],
            }
        )
    return figures


def main() -> None:
    has_worker = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    peer = "tff" if has_worker else "plaintext"
    results = []
    for clients, size, peer_work, titles in CASES:
        sides = [f"{peer_work}:{peer}", *(f"{work}:additive" for work in titles)]
        theirs, *own = compare(sides, clients, size)
        results += [
            {"title": title, "ours": ours, "peer": theirs, "against": peer}
            for title, ours in zip(titles.values(), own, strict=True)
        ]
    save("runtimes", results)

    name = "TFF" if has_worker else "bare work (no TFF runtime on this machine)"
    print(f"| Work | Ours | {name} | Faster by | Range | First call | Peak memory |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for row in results:
        ours, theirs = row["ours"], row["peer"]
        ratios = np.divide(theirs["rounds"], ours["rounds"])
        print(
            f"| {row['title']} | {ours['steady']:.2f} s | {theirs['steady']:.2f} s "
            f"| {theirs['steady'] / ours['steady']:.1f}× "
            f"| {ratios.min():.1f} to {ratios.max():.1f} "
            f"| {ours['first']:.2f} s against {theirs['first']:.2f} s "
            f"| {ours['peak_bytes'] / 1e9:.2f} GB against "
            f"{theirs['peak_bytes'] / 1e9:.2f} GB |"
        )


if __name__ == "__main__":
    main()
