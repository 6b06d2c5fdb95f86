"""`Additive` beside TFF's test runtime, which adds in the clear.

    python -m benchmarks.runtimes [WORK ...]

The two take turns, round by round, so that a noisy machine slows both. First calls and
peak memory come from a process for each. Where the model's own kernels take most of the
time, the peer is a bare training loop instead.

TFF's runtime exists only on x86-64. Elsewhere the peer is the bare work: the same
program in this runtime with `Plaintext`.
"""

from __future__ import annotations

import platform
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measure import measure, save

ROUNDS = 7


class Case(NamedTuple):
    """The title of each work of ours, by name. The peer does the first of them."""

    titles: dict[str, str]
    clients: int
    size: int = 0
    peer: str = "tff"


CASES = (
    Case(
        {
            "stock": "Stock `secure_aggregator()`, 50 × 1M",
            "ours": "Our `robust_mean()`, 50 × 1M",
        },
        50,
        10**6,
    ),
    Case({"stock": "Stock `secure_aggregator()`, 1,000 × 1,000"}, 1000, 1000),
    Case({"fedavg": "Stock secure FedAvg, 784-128-10, 50 clients"}, 50),
    Case({"linear": "FedAvg as written, linear, 100 clients"}, 100),
    Case({"wide": "FedAvg as written, 784-200-200-10, 50 clients"}, 50),
    Case({"by_row": "The linear FedAvg, mapped by row and cached"}, 100),
    Case({"evaluation": "Evaluation as written, 100 clients"}, 100),
    Case({"private": "FedAvg as written, `dp_aggregator`, 100 clients"}, 100),
    Case({"lstm": "An LSTM as written, 10 clients"}, 10, peer="bare"),
    Case({"cnn": "A CNN as written, 10 clients"}, 10, peer="bare"),
)
PEERS = {"tff": "TFF", "plaintext": "`Plaintext`", "bare": "a bare loop"}


def run(sides: list[str], clients: int, size: int, repeats: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "results.npy"
        options = ("--clients", clients, "--size", size, "--repeats", repeats)
        measured = measure("tff_case", *sides, *options, "--save", path)
        expected, *others = np.load(path)
    for result in others:
        # Stock TFF rounds to 2**-32 of a range that allows for heavy weights. In
        # training, a last bit can also switch a ReLU, and so move a few weights.
        tolerance = 1e-6 if size else 1e-5
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=tolerance)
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


def main(*works: str) -> None:
    has_worker = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    results = []
    for titles, clients, size, peer in CASES:
        if works and titles.keys().isdisjoint(works):
            continue
        if peer == "tff" and not has_worker:
            peer = "plaintext"
        sides = [f"{next(iter(titles))}:{peer}", *(f"{w}:additive" for w in titles)]
        theirs, *own = compare(sides, clients, size)
        results += [
            {"title": title, "ours": ours, "peer": theirs, "against": peer}
            for title, ours in zip(titles.values(), own, strict=True)
        ]
    save("runtimes", results)

    print("| Work | Ours | Peer | Faster by | Range | First call | Peak memory |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for row in results:
        ours, theirs = row["ours"], row["peer"]
        ratios = np.divide(theirs["rounds"], ours["rounds"])
        print(
            f"| {row['title']} | {ours['steady']:.3f} s "
            f"| {theirs['steady']:.2f} s, {PEERS[row['against']]} "
            f"| {theirs['steady'] / ours['steady']:.1f}× "
            f"| {ratios.min():.1f} to {ratios.max():.1f} "
            f"| {ours['first']:.2f} s against {theirs['first']:.2f} s "
            f"| {ours['peak_bytes'] / 1e9:.2f} GB against "
            f"{theirs['peak_bytes'] / 1e9:.2f} GB |"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
