"""Runs a grid of settings over seeds, with a run folder for each."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from tff_secagg.aggregators.compose.calls import comparable
from tff_secagg.errors import ExecutionError, InputError
from tff_secagg.experiments.histories import load_history, stacked
from tff_secagg.experiments.progress import progress_bar
from tff_secagg.experiments.store.folder import RunFolder
from tff_secagg.experiments.store.manifest import describe
from tff_secagg.experiments.store.sweeps import Label, SweptRun, Value, write_sweep
from tff_secagg.experiments.studies.fingerprints import fingerprint
from tff_secagg.support.checks import whole_number

if TYPE_CHECKING:
    import distributed

Grid: TypeAlias = Mapping[str, Iterable[object]]

_MOST_RUNS = 100_000
# A run may seed the global generators, so two at once would disturb each other.
_ONE_AT_A_TIME = threading.RLock()


class _Choice(NamedTuple):
    label: Label
    value: object
    record: Value


class _Job(NamedTuple):
    place: SweptRun
    setting: dict[str, object]
    values: dict[str, Value]


def sweep(
    run: Callable[..., object],
    settings: Grid | Sequence[Grid],
    *,
    seeds: int | Iterable[int] = 3,
    out: str | os.PathLike[str],
    cluster: distributed.Client | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Call ``run(out=, seed=, **setting)`` for each combination of settings and seed.

    Called again, it skips the runs that finished and resumes the others. A run that
    fails is named in a warning and left out of the table, and the others go on.

    Args:
        run: Passes ``out`` and ``seed`` on to `run_experiment`.
        settings: For each of its other arguments, a list of values, or a mapping from
            labels to values. Give a list of such grids to leave combinations out.
        seeds: How many seeds to use, from 0, or the seeds themselves.
        out: The folder for all runs.
        cluster: A ``dask.distributed.Client``, each of whose workers takes one run at a
            time. They must all see ``out`` at the same path.
        progress: Show a progress bar of runs.

    Returns:
        A row for each round of each run: the settings' labels, ``seed``, and then the
        history. A value is its own label if it is text or a number; else its ``repr``
        is. A setting named like a column of the history gets the suffix ``_setting``.

    Raises:
        InputError: An argument cannot be used, two values have one label, a label
            stood for another value when its run began, or a value needs a label
            because a change in it could not be seen.
        ExecutionError: Every run failed.

    Example:
        >>> import types
        >>> import tff_secagg as sa
        >>> def run(out, seed, step):
        ...     counting = types.SimpleNamespace(
        ...         initialize=int, next=lambda n, _: (n + step, {"count": n + step})
        ...     )
        ...     sa.run_experiment(counting, [0], 2, out=out, seed=seed, progress=False)
        >>> table = sa.sweep(run, {"step": [1, 5]}, seeds=2, out="study")
        >>> table.groupby("step")["count"].max().to_dict()
        {1: 2, 5: 10}
    """
    if not callable(run):
        raise InputError(f"run must be a function, not {run!r}.")
    if not isinstance(out, str | os.PathLike):
        raise InputError(f"out must be a folder, not {out!r}.")
    folder = Path(out).expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{out} is a file, and a sweep needs a folder.")
    if cluster is not None:
        from tff_secagg.runtime.dask.cluster import Cluster  # Dask is optional.

        Cluster(cluster).threads()  # Waits for a worker, and checks its packages.
    jobs = _jobs(folder, settings, _checked_seeds(seeds))
    for job in jobs:
        job.place.check_values(job.values)
    waiting = [job for job in jobs if not job.place.is_finished()]
    folder.mkdir(parents=True, exist_ok=True)
    write_sweep(folder, [job.place for job in jobs])

    failures: dict[Path, str] = {}
    outcomes: Iterator[tuple[_Job, str]]
    if cluster is None:
        outcomes = ((job, _attempt(run, job)) for job in waiting)
    else:
        outcomes = _on_cluster(cluster, run, waiting)
    with progress_bar(len(jobs) - len(waiting), len(jobs), "run", progress) as bar:
        for job, error in outcomes:
            place = job.place
            if error := error or _misplaced(place):
                failures[place.path] = f"{place}: {error.splitlines()[-1]}"
                place.mark_failed(error)
                bar.set_postfix(failed=len(failures), refresh=False)
            else:
                place.mark_finished()
            bar.update()
    if failures:
        _report(list(failures.values()), len(jobs))
    done = [job.place for job in jobs if job.place.path not in failures]
    return stacked([one.columns for one in done], [load_history(r.path) for r in done])


def _checked_seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(whole_number("seeds", seeds, 1, _MOST_RUNS)))
    listed = itertools.islice(seeds, _MOST_RUNS + 1)
    checked = [whole_number("Each seed", seed, 0, 2**32 - 1) for seed in listed]
    if not checked or len(set(checked)) < len(checked):
        raise InputError(f"seeds must hold each seed once, and not be {checked}.")
    return checked


def _jobs(
    folder: Path, settings: Grid | Sequence[Grid], seeds: list[int]
) -> list[_Job]:
    grids = list(settings) if isinstance(settings, Sequence) else [settings]
    if not grids or not all(isinstance(grid, Mapping) for grid in grids):
        raise InputError(
            "settings must map names to lists of values, as {'bits': [4, 8]} does, or "
            f"be a list of such mappings, not {settings!r}."
        )
    names = list(grids[0])
    if any(set(grid) != set(names) for grid in grids):
        raise InputError(f"Each grid must have the same settings: {names}.")
    jobs: list[_Job] = []
    for grid in grids:
        for chosen in itertools.product(*(_labelled(n, grid[n]) for n in names)):
            pairs = list(zip(names, chosen, strict=True))
            labels = {name: choice.label for name, choice in pairs}
            setting = {name: choice.value for name, choice in pairs}
            values = {name: choice.record for name, choice in pairs}
            jobs += [_Job(SweptRun(folder, labels, s), setting, values) for s in seeds]
            if len(jobs) > _MOST_RUNS:
                raise InputError(f"A sweep takes at most {_MOST_RUNS:,} runs.")
    counts = Counter(job.place.path for job in jobs)
    if twice := [job.place for job in jobs if counts[job.place.path] > 1]:
        raise InputError(
            f"Two runs would both be {twice[0]}. If the values differ, give a mapping "
            "from labels of your own to them."
        )
    return jobs


def _labelled(name: str, values: Iterable[object]) -> list[_Choice]:
    if not isinstance(name, str) or name in ("out", "seed"):
        raise InputError(f"A setting cannot be called {name!r}.")
    pairs = []
    if isinstance(values, Mapping):
        pairs = list(values.items())
    elif isinstance(values, Iterable) and not isinstance(values, str | bytes):
        pairs = [(value, value) for value in itertools.islice(values, _MOST_RUNS + 1)]
    if not pairs:
        raise InputError(f"The setting {name} needs a list of values, not {values!r}.")
    return [
        _Choice(_label(label), value, _record(name, value, isinstance(values, Mapping)))
        for label, value in pairs
    ]


def _record(name: str, value: object, labelled: bool) -> Value:
    description = comparable(str(_label(value)))
    digest, complete = fingerprint(value)
    has_name = getattr(value, "__name__", "<").isidentifier()
    if not (complete or labelled or has_name):
        raise InputError(
            f"A later call could not tell whether the {name} {description} has "
            "changed. Give it a label that says what it is, as in "
            f"{{{name!r}: {{'label': value}}}}."
        )
    return Value(description, digest, labelled)


def _label(value: object) -> Label:
    if isinstance(value, np.generic):
        value = value.item()
    # None and NaN become text, since pandas leaves them out of groups.
    if isinstance(value, str | int | float) and not pd.isna(value):
        return value
    return getattr(value, "__name__", None) or comparable(describe(value))


def _attempt(run: Callable[..., object], job: _Job) -> str:
    """Do one run. Return its traceback, which any worker can send, or no text."""
    try:
        job.place.mark_begun(job.values)
        with _ONE_AT_A_TIME:
            run(out=job.place.path, seed=job.place.seed, **job.setting)
    except Exception as error:  # Whatever it is, the other runs must not be lost.
        return _traceback_of(error)
    return ""


def _traceback_of(error: BaseException) -> str:
    """Return a traceback whose last line holds the whole message."""
    *frames, last = traceback.format_exception(error)
    return "".join(frames) + " ".join(last.split())


def _on_cluster(
    client: distributed.Client, run: Callable[..., object], jobs: list[_Job]
) -> Iterator[tuple[_Job, str]]:
    from distributed import as_completed

    # Inside a closure, Dask does not search the settings for tasks and keys.
    def task(job: _Job) -> Callable[[], str]:
        return lambda: _attempt(run, job)

    submit: Callable[..., distributed.Future[str]] = client.submit
    futures = {submit(task(job), pure=False): job for job in jobs}
    with contextlib.ExitStack() as stack:
        stack.callback(client.cancel, list(futures))
        for future in as_completed(futures, loop=client.loop):  # type: ignore[no-untyped-call]
            try:
                error = future.result()
            except Exception as lost:  # Such as a run that kills every worker it gets.
                error = _traceback_of(lost)
            yield futures[future], error


def _misplaced(place: SweptRun) -> str:
    """Say what is wrong if a run that returned did not use its folder and seed."""
    stored = RunFolder(place.path).manifest()
    if stored is None:
        return (
            f"{place.path} holds no run. Pass out on to run_experiment, and on a "
            "cluster use a folder that every machine shares."
        )
    if (seed := stored.settings.get("run/seed")) != place.seed:
        return f"It ran with the seed {seed}. Pass seed on to run_experiment."
    return ""


def _report(failures: list[str], runs: int) -> None:
    listed = "".join(f"\n  {failure}" for failure in failures[:20])
    message = (
        f"{len(failures)} of {runs} runs failed. Each has an error.txt in its folder, "
        f"and is tried again by the next call:{listed}"
    )
    if len(failures) == runs:
        raise ExecutionError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=3)
