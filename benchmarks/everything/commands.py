"""Each command in a new process, beside importing what it cannot do without."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.everything.files import write_table
from benchmarks.everything.timing import Row, Trial
from benchmarks.measure import ROOT
from benchmarks.updates import update

# TFF can only be imported once this package has adapted it to today's TensorFlow.
TFF = "tff_secagg, tensorflow_federated"


def python(*arguments: str) -> str:
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    return done.stdout


def command(line: str, imports: str, check: Callable[[str], None]) -> Trial:
    """``check`` gets what the command printed."""
    return Trial(
        lambda: python("-m", "tff_secagg", *line.split()),
        lambda: python("-c", f"import {imports}"),
        lambda printed, _: check(printed),
        fewest_turns=1,
    )


def train(flags: str, rounds: int) -> Trial:
    def check(_: str) -> None:
        history = pd.read_csv("run/metrics.csv")
        assert len(history) == rounds and np.isfinite(history["test_loss"].iloc[-1])

    return command(f"train {flags} --rounds {rounds} --out run", TFF, check)


def train_on_table(rows: int) -> Trial:
    write_table(rows)
    return train("--data table.csv --client site", rounds=1)


def plot(rounds: int) -> Trial:
    Path("run").mkdir()
    history = {"round": range(1, rounds + 1), "test_loss": np.linspace(1, 0, rounds)}
    pd.DataFrame(history).to_csv("run/metrics.csv", index=False)

    def check(_: str) -> None:
        assert Path("plot.png").read_bytes().startswith(b"\x89PNG")

    return command("plot run --out plot.png", "pandas, matplotlib.figure", check)


def cost(clients: int) -> Trial:
    def check(printed: str) -> None:
        assert "pairwise" in printed.lower()

    return command(f"cost --clients {clients} --parameters 1e5", "numpy", check)


def split(size: int) -> Trial:
    np.savez("model.npz", w=update(0, size))

    def check(_: str) -> None:
        assert Path("out/A_C000.share").stat().st_size > 16 * size

    return command("shares split --overwrite --out out model.npz", "numpy", check)


_TFF = "Importing TFF"
_NUMPY = "Importing NumPy"

ROWS = [
    Row("`train`", (1, 50), "rounds", _TFF, lambda rounds: train("", rounds)),
    Row("`train --data`, a round", (1_000, 50_000), "rows", _TFF, train_on_table),
    Row(
        "`train --vertical 8`",
        (1, 10),
        "rounds",
        _TFF,
        lambda rounds: train("--vertical 8", rounds),
    ),
    Row("`plot`", (50, 5_000), "rounds", "Importing pandas and Matplotlib", plot),
    Row("`cost`", (100, 100_000), "clients", _NUMPY, cost),
    Row("`shares split`", (1_000, 1_000_000), "floats", _NUMPY, split),
]
