"""`Additive` beside TFF's test runtime, which adds in the clear.

    python -m benchmarks.runtimes

TFF's runtime exists only on x86-64. Elsewhere the peer is the bare work: the same
program in this runtime with `Plaintext`.
"""

from __future__ import annotations

import platform
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import measure, save

# Title, our work, the peer's work, clients, size.
CASES = (
    ("Stock `secure_aggregator()`, 50 × 1M", "stock", "stock", 50, 10**6),
    ("Our `secure_mean()`, 50 × 1M", "ours", "stock", 50, 10**6),
    ("Stock `secure_aggregator()`, 1,000 × 1,000", "stock", "stock", 1000, 1000),
    ("Stock secure FedAvg, 784-128-10, 50 clients", "fedavg", "fedavg", 50, 0),
)


def main() -> None:
    has_worker = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    peer = "tff" if has_worker else "plaintext"
    runs: dict[tuple[object, ...], tuple[dict[str, Any], np.ndarray]] = {}

    def run(work: str, runtime: str, clients: int, size: int) -> Any:
        key = (work, runtime, "--clients", clients, "--size", size)
        if key not in runs:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "result.npy"
                runs[key] = measure("tff_case", *key, "--save", path), np.load(path)
        return runs[key]

    results = []
    for title, work, peer_work, clients, size in CASES:
        theirs, expected = run(peer_work, peer, clients, size)
        ours, result = run(work, "additive", clients, size)
        # Stock TFF rounds to 2**-32 of a range that allows for heavy weights.
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-6)
        results.append({"title": title, "ours": ours, "peer": theirs, "against": peer})
    save("runtimes", results)

    name = "TFF" if has_worker else "bare work (no TFF runtime on this machine)"
    print(f"| Work | Ours | {name} | Faster by | First call | Peak memory |")
    print("|---|--:|--:|--:|--:|--:|")
    for row in results:
        ours, theirs = row["ours"], row["peer"]
        print(
            f"| {row['title']} | {ours['steady']:.2f} s | {theirs['steady']:.2f} s "
            f"| {theirs['steady'] / ours['steady']:.1f}× "
            f"| {ours['first']:.2f} s against {theirs['first']:.2f} s "
            f"| {ours['peak_bytes'] / 1e9:.2f} GB against "
            f"{theirs['peak_bytes'] / 1e9:.2f} GB |"
        )


if __name__ == "__main__":
    main()
