"""The entry point for experiments."""

# ruff: noqa: E402 - TFF is checked for before it is imported.

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import pandas as pd

from tff_secagg.bridge import process_wide
from tff_secagg.bridge.keras_versions import refuse_keras_3
from tff_secagg.bridge.requirement import require_tff

require_tff()

import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.errors import InputError
from tff_secagg.experiments.accountant import Accountant
from tff_secagg.experiments.cohorts import Sampling, cohort_source, population_of
from tff_secagg.experiments.conditions import fitted_settings
from tff_secagg.experiments.known_settings import known_settings, shapes
from tff_secagg.experiments.progress import progress_bar
from tff_secagg.experiments.releases import release
from tff_secagg.experiments.result import ExperimentResult
from tff_secagg.experiments.rounds import Evaluate, Process, Rounds, State, weights_of
from tff_secagg.experiments.store.checkpoints import Checkpoint
from tff_secagg.experiments.store.folder import RunFolder
from tff_secagg.experiments.store.journal import Record
from tff_secagg.experiments.store.manifest import INDEPENDENT_STREAMS, MODEL
from tff_secagg.experiments.store.state_arrays import from_arrays, to_arrays
from tff_secagg.experiments.store.sweeps import is_in_sweep
from tff_secagg.experiments.store.tables import columns_of
from tff_secagg.experiments.streams import Streams
from tff_secagg.processes.checks import check_model_fn
from tff_secagg.runtime.simulation import branched, current_simulation, simulate
from tff_secagg.support.checks import fraction, positive, whole_number

if TYPE_CHECKING:
    from tff_secagg.experiments.accountant import Privacy
    from tff_secagg.experiments.cohorts import Clients

_ON_THE_BAR = ("test_accuracy", "train_loss", "epsilon")
_SEEDING = threading.RLock()  # First weights come from the global generators.


def run_experiment(
    process: Process,
    clients: Clients,
    rounds: int,
    *,
    cohort_size: int | None = None,
    sampling_rate: float | None = None,
    seed: int = 0,
    keras_model_fn: Callable[[], tf.keras.Model] | None = None,
    evaluate: Evaluate | None = None,
    evaluate_every: int = 1,
    privacy: Privacy | None = None,
    delta: float = 1e-5,
    max_epsilon: float | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    checkpoint_every: int = 1,
    settings: Mapping[str, object] | None = None,
    notes: Mapping[str, object] | None = None,
    release_managers: Iterable[tff.program.ReleaseManager] = (),
    progress: bool = True,
) -> ExperimentResult:
    """Run a process for some rounds, in the enclosing ``simulate`` or a default one.

    A round that aborts is skipped, reported and marked in the history. If the
    process adds noise, the history has its ε, and a `LeakWarning` names each release
    that this does not cover. If ``strict=False`` lets clients send values outside a
    secure sum, ``run.json`` lists them and the column ``in_the_clear`` counts them.

    Clients keep their identity: an `Attack`, a `Network` and a `Dropout`'s rates go by
    a ``ClientData``'s ids, or by indices into a sequence. A function of the round has
    only positions in each cohort.

    Args:
        process: Anything with ``initialize()`` and ``next(state, data)``.
        clients: A ``ClientData``, a sequence with each client's data, or a function
            from the round's number (from 1) to that round's data.
        rounds: The round to stop after.
        cohort_size: How many clients to draw for each round, without replacement and
            from the seed and the round's number alone. By default all take part.
            Under correlated noise they take turns, in an order that the seed fixes.
        sampling_rate: Or let each client join each round with this probability. With
            the server's noise, ε then claims amplification, and no seed fixes cohorts.
        seed: Fixes the cohorts, and the first weights given ``keras_model_fn``. It
            also varies the draws of the simulation's dropout, network and attack.
        keras_model_fn: Builds the Keras model that the process trains. It is called
            after the global generators are seeded. Training starts from its weights,
            and it is returned and saved with the final ones. Another kind of process
            may offer a method ``to_keras(state)`` instead.
        evaluate: Maps a learning process's model weights, or another's state, to
            metrics. They become columns that start with ``test_``. Its calls meet no
            attack, no network and no dropout rates given by client.
        evaluate_every: Evaluate after these many rounds, and after the last.
        privacy: The process's private aggregator, or a list of all of them. It is
            checked against the process, and seldom needed.
        delta: The δ of ε.
        max_epsilon: Stop early, and say so, if another round would spend more in all.
        out: A folder for settings, metrics, checkpoints and the model.
        resume: Continue the run in ``out``, or start it if there is none. In a
            folder that `sweep` handed out, this goes without saying.
        overwrite: Replace the run in ``out``. Files that it did not write stay.
        checkpoint_every: Save the state after these many rounds, and after the last.
        settings: Stored with the run, which then refuses to resume with other values.
        notes: Stored with the run, and free to change.
        release_managers: ``tff.program.ReleaseManager``s that get each row.
        progress: Show a progress bar.

    Returns:
        The history, the final state and the final model.

    Raises:
        InputError: If an argument cannot be used, or ``out`` is in use, damaged, holds
            a run already or was begun with other settings.

    Example:
        >>> import types
        >>> import tff_secagg as sa
        >>> adding = types.SimpleNamespace(
        ...     initialize=lambda: 0,
        ...     next=lambda total, values: (total + sum(values), {"most": max(values)}),
        ... )
        >>> result = sa.run_experiment(adding, [1, 2, 3], rounds=2, progress=False)
        >>> result.history[["round", "most"]].values.tolist()
        [[1, 3], [2, 3]]
    """
    rounds = whole_number("rounds", rounds, 1)
    seed = whole_number("seed", seed, 0, 2**32 - 1)
    evaluate_every = whole_number("evaluate_every", evaluate_every, 1)
    checkpoint_every = whole_number("checkpoint_every", checkpoint_every, 1)
    if cohort_size is not None:
        cohort_size = whole_number("cohort_size", cohort_size, 1)
    managers = list(release_managers)
    _check_parts(process, evaluate, managers)
    if resume and out is None:
        raise InputError("resume=True needs the run's folder as out.")
    if sampling_rate is not None:
        sampling_rate = positive(
            "sampling_rate", fraction("sampling_rate", sampling_rate)
        )
    if max_epsilon is not None:
        max_epsilon = positive("max_epsilon", max_epsilon)
    folder = None if out is None else RunFolder(out)
    if folder is not None and not overwrite:
        resume = resume or is_in_sweep(folder.path)
    manifest = folder.manifest() if folder and resume else None
    streams = Streams.of_run(seed, manifest)
    old = manifest.settings if manifest and not streams.independent else {}
    accountant = Accountant(
        process.next, privacy, delta, sampling_rate, old.get("run/privacy"), manifest
    )
    accountant.affords(0, max_epsilon)
    # A next written in Python may turn out to add noise.
    traced = isinstance(process.next, tff.Computation)
    secret = accountant.amplifies and bool(accountant.of_a_round or not traced)
    cohort = cohort_source(
        clients,
        Sampling(
            streams, rounds, cohort_size, sampling_rate, secret, accountant.separation
        ),
    )

    with contextlib.ExitStack() as stack:
        shared = current_simulation() or (
            simulate(min_clients=0) if secret else simulate()
        )
        simulation = stack.enter_context(branched(shared))
        if population := population_of(clients, cohort_size):
            fewest = simulation.settings.min_clients
            accountant.check_cohorts(population.size, fewest, rounds)
        given = simulation.settings
        simulation.settings = fitted_settings(given, streams, population)
        if folder is not None:
            stack.enter_context(folder.locked(resume=resume, overwrite=overwrite))
            if keras_model_fn is not None or hasattr(process, "to_keras"):
                folder.check_free(MODEL)
        with _SEEDING:
            state, model = _initial_state(process, keras_model_fn, seed)
        records: list[Record] = []
        if folder is not None:
            if resume:
                accountant.resume(folder)
            known = known_settings(process, state, clients, given)
            known |= {"privacy": accountant.settings, "seed": seed}
            known |= {"cohort_size": cohort_size, "sampling_rate": sampling_rate}
            stored = {f"run/{name}": value for name, value in known.items()}
            stored[INDEPENDENT_STREAMS] = streams.independent
            state, records = _open(
                folder, state, rounds, {**(settings or {}), **stored}, notes, overwrite
            )
            accountant.keep_in(folder, [record.metrics for record in records])

        steps = Rounds(
            process, cohort, simulation, evaluate, accountant, secret, folder
        )
        bar = stack.enter_context(progress_bar(len(records), rounds, "round", progress))
        for number in range(len(records) + 1, rounds + 1):
            if not accountant.affords(1, max_epsilon):
                bar.write(
                    f"Stopped after {len(records)} of {rounds} rounds: another would "
                    f"take ε from {accountant.epsilon():.4g} past {max_epsilon:g}.",
                    sys.stderr,
                )
                break
            last = number == rounds or not accountant.affords(2, max_epsilon)
            state, record = steps.run(
                state, number, evaluating=last or number % evaluate_every == 0
            )
            records.append(record)
            row = record.metrics
            release(managers, row)
            if folder is not None:
                folder.add_round(record)
                if last or number % checkpoint_every == 0:
                    folder.save_checkpoint(to_arrays(state))
            if shown := {name: row[name] for name in _ON_THE_BAR if name in row}:
                bar.set_postfix(shown, refresh=False)
            bar.update()

        if model is not None:
            weights_of(process, state).assign_weights_to(model)
        elif hasattr(process, "to_keras"):
            model = process.to_keras(state)
        if folder is not None and model is not None:
            folder.save_model(model)
    history = [record.metrics for record in records]
    table = pd.DataFrame(history, columns=columns_of(history))
    return ExperimentResult(table, state, model, accountant.epsilon(), records)


def _check_parts(process: Process, evaluate: object, managers: list[object]) -> None:
    if not (hasattr(process, "initialize") and hasattr(process, "next")):
        raise InputError(
            f"process needs initialize and next; a {type(process).__name__} has not."
        )
    if evaluate is not None and not callable(evaluate):
        raise InputError("evaluate must be a function of the model's weights.")
    if not all(isinstance(m, tff.program.ReleaseManager) for m in managers):
        raise InputError("release_managers must be tff.program.ReleaseManagers.")


def _initial_state(
    process: Process, keras_model_fn: Callable[[], tf.keras.Model] | None, seed: int
) -> tuple[State, tf.keras.Model | None]:
    state = process.initialize()
    if keras_model_fn is None:
        return state, None
    check_model_fn("keras_model_fn", keras_model_fn)
    process_wide.reseed(seed)
    model = keras_model_fn()
    refuse_keras_3(model)
    if not isinstance(model, tf.keras.Model) or not hasattr(
        process, "set_model_weights"
    ):
        raise InputError(
            "keras_model_fn must return a Keras model, and goes with a LearningProcess."
        )
    weights = tff.learning.models.ModelWeights.from_model(model)
    expected = weights_of(process, state)
    if shapes(weights) != shapes(expected):
        raise InputError(
            f"keras_model_fn builds weights of shapes {shapes(weights)}, but the "
            f"process trains {shapes(expected)}."
        )
    arrays = [variable.numpy() for variable in tf.nest.flatten(weights)]
    start = tf.nest.pack_sequence_as(expected, arrays)
    return process.set_model_weights(state, start), model


def _open(
    folder: RunFolder,
    state: State,
    rounds: int,
    settings: Mapping[str, object],
    notes: Mapping[str, object] | None,
    overwrite: bool,
) -> tuple[State, list[Record]]:
    """Ready the folder, and return the state and the rounds to go on from."""
    start = Checkpoint(to_arrays(state), [])
    if overwrite:
        folder.clear()
    if stored := folder.manifest():
        stored.check_settings(settings, whole=True)
    if saved := folder.latest_checkpoint():
        start, state = saved, from_arrays(saved.arrays, state)
    if len(start.records) > rounds:
        raise InputError(
            f"{folder.path} has already run {len(start.records)} rounds, which is more "
            f"than the {rounds} asked for."
        )
    if len(start.records) < rounds:
        folder.discard_model()
    folder.begin(
        settings,
        {**(notes or {}), "rounds": rounds},
        start,
        private=settings["run/privacy"] is not None,
    )
    return state, start.records
