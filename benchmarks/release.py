"""Rounds, building and accounting, beside an earlier commit.

    python -m benchmarks.release [COMMIT] [--works WORK ...] [--turns N]

The two take turns, each in a new process, and their results must agree. By default the
peer is the last commit. If its requirements differ from ours, they are installed into
an environment of its own on first use. Release 0.1 needs Python 3.10 or 3.11 for that,
which the variable PEER_PYTHON can name.
"""

from __future__ import annotations

import argparse
import configparser
import hashlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import ROOT, measure, peer_python, save
from benchmarks.release_case import WORKS

USUAL = [work for work in WORKS if work != "robust"]  # It adds about a minute.


def _check_out(commit: str, tree: Path) -> None:
    archive = ["git", "archive", commit]
    packed = subprocess.run(archive, cwd=ROOT, check=True, stdout=subprocess.PIPE)
    subprocess.run(["tar", "-xC", tree], input=packed.stdout, check=True)


def _requirements(tree: Path) -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(tree / "setup.cfg", encoding="utf-8")
    return [line for line in setup["options"]["install_requires"].splitlines() if line]


def _python_for(tree: Path) -> Path:
    """Return an interpreter that has TFF and what this tree requires."""
    requirements = _requirements(tree)
    if requirements == _requirements(ROOT):
        return Path(sys.executable)
    digest = hashlib.sha256(" ".join(requirements).encode()).hexdigest()[:8]
    pins = f"--constraint={tree / 'constraints.txt'}"
    # The last requirement is met by the tree, and gives `peer_python` a name for it.
    python = peer_python(f"release-{digest}", pins, str(tree), "tff-secagg")
    setup = [python, "-m", "tff_secagg", "setup"]
    subprocess.run(setup, cwd=tree, check=True, stdout=sys.stderr)
    return python


def _compare(work: str, tree: Path, python: Path, turns: int) -> tuple[float, float]:
    """Return the median seconds of a work here, and in the other tree."""
    now, then = [], []
    for _ in range(turns):
        ours = measure("release_case", work, ROOT)
        theirs = measure("release_case", work, tree, python=python)
        np.testing.assert_allclose(ours["result"], theirs["result"], rtol=0.01)
        now.append(ours["seconds"])
        then.append(theirs["seconds"])
    return statistics.median(now), statistics.median(then)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("commit", nargs="?", default="HEAD")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=USUAL)
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("--python", type=Path, help="one that can run COMMIT already")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        _check_out(args.commit, tree)
        python = args.python or _python_for(tree)
        results = {
            work: _compare(work, tree, python, args.turns) for work in args.works
        }
    save("release", results)
    print(f"| Work | Now | At {args.commit} | Faster by |\n|---|--:|--:|--:|")
    for work, (now, then) in results.items():
        title, _ = WORKS[work]
        print(f"| {title} | {now:.3f} s | {then:.3f} s | {then / now:.1f}× |")


if __name__ == "__main__":
    main()
