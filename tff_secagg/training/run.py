"""Runs a prepared job: one call of ``run_experiment`` inside a simulation."""

from __future__ import annotations

import contextlib
import importlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import tff_secagg as sa
from tff_secagg.bridge import process_wide
from tff_secagg.errors import InputError
from tff_secagg.experiments.store.folder import RunFolder
from tff_secagg.training import examples, simulation
from tff_secagg.training.job import Job
from tff_secagg.training.options import resolve
from tff_secagg.training.options.table import DELTA, Options
from tff_secagg.training.setup import Setup
from tff_secagg.training.summary import summarize

if TYPE_CHECKING:
    import distributed
    import tensorflow_federated as tff


def run(job: Job, say: Callable[[str], None]) -> sa.ExperimentResult:
    """Train, and save the run. ``say`` is told what is trained, and the summary."""
    options, setup = job.options, _set_up(job)
    protocol = simulation.protocol(options, setup)
    with (
        _cluster(options.scheduler) as cluster,
        sa.simulate(
            protocol,
            min_clients=options.min_clients,
            dropout=simulation.dropout(options),
            cluster=cluster,
            network=job.network,
            attack=job.attack,
            strict=not (job.attack and job.noise_ignores_attackers),
        ),
    ):
        say(setup.description)
        out = options.out or _new_folder()
        result = sa.run_experiment(
            setup.process,
            setup.clients,
            options.rounds,
            sampling_rate=options.sampling_rate,
            seed=options.seed,
            keras_model_fn=setup.keras_model_fn,
            evaluate=setup.evaluate,
            evaluate_every=options.evaluate_every,
            delta=options.delta or DELTA,
            max_epsilon=options.epsilon,
            out=out,
            resume=bool(options.resume),
            overwrite=bool(options.overwrite),
            checkpoint_every=options.checkpoint_every,
            settings={**job.settings, **setup.settings},
            notes={**resolve.notes_of(options), **job.rows.notes, **setup.notes},
            release_managers=_release_managers(options, out),
            progress=not options.quiet,
            public=_public(job),
        )
        folder = RunFolder(out)
        with folder.locked(resume=True, overwrite=False):
            examples.save_preprocessing(folder, job.rows.train)
            if options.is_correlated:
                # Such a run cannot be extended, so its secret noise is needed no more.
                folder.discard_noise()
        # The summary evaluates the model, which needs the simulation.
        say(summarize(options, setup, result, protocol, out))
    return result


def _public(job: Job) -> str | None:
    """Return what a private run's statement names as having no protection."""
    if job.rows.public is None or job.options.model is None:
        return job.rows.public
    return f"{job.rows.public}; the given model, with its first weights"


def _set_up(job: Job) -> Setup:
    # Each of these imports TensorFlow.
    if job.options.vertical:
        from tff_secagg.training import vertical

        return vertical.set_up(job)
    from tff_secagg.training import horizontal

    # A user's file may build a model as it is imported, and Keras's random layers draw
    # their seeds as they are traced.
    with process_wide.seeded(job.options.seed):
        return horizontal.set_up(job)


def _new_folder() -> Path:
    """Make the first free ``runs/run-N``. Runs that start together get one each."""
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            folder = Path("runs", f"run-{number}")
            folder.mkdir()
            break
    return folder


@contextlib.contextmanager
def _cluster(address: str | None) -> Iterator[distributed.Client | None]:
    if address is None:
        yield None
        return
    try:
        client = importlib.import_module("distributed").Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from None
    with client:
        yield client


def _release_managers(options: Options, out: Path) -> list[tff.program.ReleaseManager]:
    if not options.tensorboard:
        return []
    from tff_secagg.experiments.releases import TensorBoardOnceStarted

    return [TensorBoardOnceStarted(out, private=bool(options.privacy))]
