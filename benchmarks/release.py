"""The demo's rounds, and building an aggregator, beside an earlier commit.

    python -m benchmarks.release [COMMIT]

The two take turns, each in a new process. By default the peer is the last commit.
It must be one that runs in this environment, so of version 0.2 or later.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile

from benchmarks.measure import ROOT, measure, save

TURNS = 3
TITLES = {
    "demo": "A round of `make demo`",
    "build": "Building `robust_mean` for 100 tensors, and its first round",
}


def main(commit: str = "HEAD") -> None:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        archive = ["git", "archive", commit, "tff_secagg"]
        packed = subprocess.run(archive, cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-xC", folder], input=packed.stdout, check=True)
        for work in TITLES:
            turns = [
                [
                    measure("release_case", work, tree)["seconds"]
                    for tree in (ROOT, folder)
                ]
                for _ in range(TURNS)
            ]
            results[work] = list(map(statistics.median, zip(*turns, strict=True)))
    save("release", results)
    print(f"| Work | Now | At {commit} | Faster by |\n|---|--:|--:|--:|")
    for work, (now, then) in results.items():
        print(f"| {TITLES[work]} | {now:.3f} s | {then:.3f} s | {then / now:.1f}× |")


if __name__ == "__main__":
    main(*sys.argv[1:])
