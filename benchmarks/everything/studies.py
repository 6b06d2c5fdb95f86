"""Runs, sweeps, figures and ε, beside their rounds alone or the library beneath."""

from __future__ import annotations

import functools
import itertools
import tempfile
from pathlib import Path

import dp_accounting
import matplotlib.figure
import numpy as np
import pandas as pd

import tff_secagg as sa
from benchmarks.everything.timing import Row, Trial, within

READINGS = list(np.random.default_rng(0).random(20, np.float32))
DELTA = 1e-5


@functools.cache
def process() -> object:
    return sa.robust_mean(weighted=False).create(np.float32)


def bare_rounds(rounds: int) -> list[float]:
    """Return each round's clipping norm, which adapts."""
    norms = []
    with sa.simulate():
        state = process().initialize()
        for _ in range(rounds):
            output = process().next(state, READINGS)
            state = output.state
            norms.append(output.measurements["clipping_norm"])
    return norms


def run(out: str | Path | None, seed: int, rounds: int) -> pd.DataFrame:
    with sa.simulate():
        return sa.run_experiment(
            process(), READINGS, rounds, out=out, seed=seed, progress=False
        ).history


def new_folder() -> str:
    return tempfile.mkdtemp(dir=".")


def norms_of(history: pd.DataFrame) -> pd.Series:
    return history["clipping_norm"]


def experiment(rounds: int, *, stored: bool) -> Trial:
    def work() -> pd.Series:
        return norms_of(run(new_folder() if stored else None, 0, rounds))

    bare_rounds(1)  # The row that runs first would pay for building the process.
    return Trial(work, lambda: bare_rounds(rounds), within(1e-6), fewest_turns=1)


def a_sweep(runs: int) -> Trial:
    def work() -> pd.Series:
        grid = {"rounds": [5]}
        return norms_of(
            sa.sweep(run, grid, seeds=runs, out=new_folder(), progress=False)
        )

    def floor() -> np.ndarray:
        return np.concatenate([bare_rounds(5) for _ in range(runs)])

    bare_rounds(1)
    return Trial(work, floor, within(1e-6), fewest_turns=1)


def sweep_history(runs: int) -> Trial:
    sa.sweep(run, {"rounds": [5]}, seeds=runs, out="study", progress=False)

    def floor() -> pd.Series:
        paths = Path("study").rglob("metrics.csv")
        return norms_of(pd.concat(map(pd.read_csv, paths)))

    return Trial(lambda: norms_of(sa.load_history("study")), floor, within(1e-6))


def a_figure(rounds: int) -> Trial:
    """Four settings, with three seeds each."""
    losses = np.random.default_rng(0).random((4, 3, rounds))
    steps = np.arange(1, rounds + 1)
    runs = {
        f"setting {at}": [pd.DataFrame({"round": steps, "test_loss": y}) for y in seeds]
        for at, seeds in enumerate(losses)
    }

    def saved(figure: matplotlib.figure.Figure) -> np.ndarray:
        figure.savefig("figure.png", dpi=100)
        return figure.axes[0].lines[0].get_ydata()

    def floor() -> np.ndarray:
        figure = matplotlib.figure.Figure()
        axes = figure.subplots()
        for label, seeds in zip(runs, losses, strict=True):
            axes.plot(steps, seeds.mean(axis=0), label=label)
            axes.fill_between(steps, seeds.min(axis=0), seeds.max(axis=0), alpha=0.2)
        figure.legend()
        return saved(figure)

    return Trial(lambda: saved(sa.plot_runs(runs, y="test_loss")), floor, within(1e-9))


def reference_epsilon(noise: float, rounds: int) -> float:
    event = dp_accounting.PoissonSampledDpEvent(
        0.01, dp_accounting.GaussianDpEvent(noise)
    )
    return dp_accounting.pld.PLDAccountant().compose(event, rounds).get_epsilon(DELTA)


def epsilon(rounds: int) -> Trial:
    # Each turn has its own noise, so that none finds its answer in a cache.
    ours, theirs = itertools.count(1.0, 1e-3), itertools.count(1.0, 1e-3)

    def work() -> float:
        mean = sa.private_mean(next(ours), 100, clip=1.0)
        return mean.epsilon(rounds, DELTA, sampling_rate=0.01)

    def floor() -> float:
        return reference_epsilon(next(theirs), rounds)

    return Trial(work, floor, within(0.05), fewest_turns=1)


def noise_for_epsilon(rounds: int) -> Trial:
    targets, noises = itertools.count(2.0, 1e-3), []

    def work() -> None:
        target = next(targets)
        noises.append(sa.noise_for_epsilon(target, rounds, DELTA, sampling_rate=0.01))

    def check(_: None, spent: float) -> None:
        within(0.05)(spent, 2.0)

    return Trial(
        work, lambda: reference_epsilon(noises[-1], rounds), check, fewest_turns=1
    )


def estimated_epsilon(dimension: int) -> Trial:
    mean = sa.private_mean(0.5, 50, clip=1.0)

    def floor() -> np.ndarray:
        """Draw the canaries, add them up, and take the sum's product with each."""
        canaries = np.random.default_rng(0).standard_normal((50, dimension), np.float32)
        return canaries @ canaries.sum(axis=0)

    def check(found: float, _: np.ndarray) -> None:
        assert 0.3 < found / mean.epsilon(1, DELTA) < 3

    return Trial(
        lambda: sa.estimate_epsilon(
            mean, delta=DELTA, canaries=50, dimension=dimension
        ),
        floor,
        check,
    )


_ROUNDS = "Its rounds alone"
_ONE_EPSILON = "One ε from dp-accounting"

ROWS = [
    Row(
        "`run_experiment`",
        (10, 100),
        "rounds",
        _ROUNDS,
        functools.partial(experiment, stored=False),
    ),
    Row(
        "`run_experiment(out=...)`",
        (10, 100),
        "rounds",
        _ROUNDS,
        functools.partial(experiment, stored=True),
    ),
    Row("`sweep`, of 5 rounds a run", (2, 20), "runs", _ROUNDS, a_sweep),
    Row("`load_history` of a sweep", (2, 20), "runs", "pandas", sweep_history),
    Row("`plot_runs`", (50, 5_000), "rounds", "Matplotlib", a_figure),
    Row("`epsilon`, sampled", (100, 5_000), "rounds", _ONE_EPSILON, epsilon),
    Row(
        "`noise_for_epsilon`, sampled",
        (100, 5_000),
        "rounds",
        _ONE_EPSILON,
        noise_for_epsilon,
    ),
    Row(
        "`estimate_epsilon`, 50 canaries",
        (5_000, 500_000),
        "floats",
        "NumPy's draws and products",
        estimated_epsilon,
    ),
]
