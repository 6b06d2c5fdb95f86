"""The entry point for experiments."""

# ruff: noqa: E402 - TFF is checked for before it is imported.

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import pandas as pd
from tqdm import tqdm

from tff_secagg.bridge.requirement import require_tff

require_tff()

import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.accounting.ledger import Ledger
from tff_secagg.errors import InputError
from tff_secagg.experiments import callbacks
from tff_secagg.experiments.buffered.rounds import BufferedRounds, check_buffered_run
from tff_secagg.experiments.client_memory import ClientMemory, check_signature
from tff_secagg.experiments.cohorts import (
    ONE_CLIENT,
    Population,
    Sampling,
    cohort_source,
    population_of,
)
from tff_secagg.experiments.known_settings import digest_of_ids, known_settings
from tff_secagg.experiments.privacy.amplification import (
    amplified_ledger,
    can_be_amplified,
)
from tff_secagg.experiments.privacy.columns import secret_columns
from tff_secagg.experiments.privacy.guard import BudgetSpent, PrivacyGuard
from tff_secagg.experiments.privacy.round_cost import RoundCost
from tff_secagg.experiments.privacy.statement import Scope
from tff_secagg.experiments.process import (
    Evaluate,
    Process,
    State,
    final_model,
    initial_state,
    traced_next,
)
from tff_secagg.experiments.progress import progress_bar
from tff_secagg.experiments.result import ExperimentResult
from tff_secagg.experiments.rounds import CannotGoOn, LeakRecorder, Rounds
from tff_secagg.experiments.run_settings import fitted_settings
from tff_secagg.experiments.storage import Storage
from tff_secagg.experiments.store.checkpoints import digest_of
from tff_secagg.experiments.store.folder import RunFolder
from tff_secagg.experiments.store.journal import Record
from tff_secagg.experiments.store.manifest import MODEL
from tff_secagg.experiments.store.models import check_saves
from tff_secagg.experiments.store.shelf import Shelf
from tff_secagg.experiments.store.sweeps import is_in_sweep
from tff_secagg.experiments.store.tables import columns_of
from tff_secagg.experiments.store.upgrades import ALLOW_UNCOVERED, INDEPENDENT_STREAMS
from tff_secagg.experiments.streams import Streams
from tff_secagg.processes.fed_buff import BufferedProcess, Buffering
from tff_secagg.processes.numpy_fed_avg import NumpyFedAvg
from tff_secagg.protocols import Plaintext
from tff_secagg.runtime.round_context import RoundContext, in_round
from tff_secagg.runtime.settings import Settings
from tff_secagg.runtime.simulation import current_simulation, simulate
from tff_secagg.support.checks import flag, fraction, positive, whole_number

if TYPE_CHECKING:
    from tff_secagg.experiments.cohorts import Clients
    from tff_secagg.experiments.privacy.round_cost import Privacy


def run_experiment(
    process: Process,
    clients: Clients,
    rounds: int,
    *,
    cohort_size: int | None = None,
    sampling_rate: float | None = None,
    client_state: State = None,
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
    public: str | None = None,
    allow_uncovered: bool = False,
) -> ExperimentResult:
    """Run a process for some rounds, in the enclosing ``simulate`` or a default one.

    A round that aborts is skipped, reported and marked in the history. If
    ``strict=False`` lets clients send values outside a secure sum, ``run.json`` lists
    them and the column ``in_the_clear`` counts them.

    If the process adds noise, the run is private: all that it returns, or stores
    outside ``secret/``, is covered by the ε that it reports. Every call of a
    computation is charged, in ``evaluate`` too, and a release without noise is refused.
    What Python code reads of the data itself cannot be seen, and counts as public.

    Clients keep their identity: an `Attack`, a `Network` and a `Dropout`'s rates go by
    a ``ClientData``'s ids, or by indices into a sequence. A function of the round has
    only positions in each cohort.

    Args:
        process: Anything with ``initialize()`` and ``next(state, data)``.
        clients: A ``ClientData``, a partition's ``batches``, a sequence with each
            client's data, or a function from the round's number (from 1) to that
            round's data.
        rounds: The round to stop after.
        cohort_size: How many clients to draw for each round, without replacement and
            from the seed and the round's number alone. By default all take part.
            Under correlated noise they take turns, in an order that the seed fixes.
            For `build_fed_buff` it is how many train at once.
        sampling_rate: Or let each client join each round with this probability. With
            the server's noise and a ``next`` that is a TFF computation, ε then claims
            amplification, and no seed fixes the cohorts.
        client_state: The state with which each client starts: arrays, in any
            containers. The run keeps each client's own between its rounds. ``next``
            then takes the cohort's as a third argument, and returns their new ones
            last, with None for a client that keeps what it had.
        seed: Fixes the cohorts, and the first weights given ``keras_model_fn``. It
            also varies the draws of the simulation's dropout, network and attack.
        keras_model_fn: Builds the Keras model that the process trains. It is called
            with the global generators seeded. Training starts from its weights,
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
        public: Says which data needs no protection, as in ``"the test clients"``, for
            the privacy statement. ``evaluate`` may then release exact sums.
        allow_uncovered: Let a private run release sums without noise. Its ε is then
            infinite, and ``covered_epsilon`` is that of the rest.

    Returns:
        The history, the final state and the final model.

    Raises:
        InputError: If an argument cannot be used, or ``out`` is in use, damaged, holds
            a run already or was begun with other settings.
        LeakError: If a private run would release something that its noise does not
            cover.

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
    if sampling_rate is not None:
        sampling_rate = fraction("sampling_rate", sampling_rate)
        sampling_rate = positive("sampling_rate", sampling_rate)
    if max_epsilon is not None:
        max_epsilon = positive("max_epsilon", max_epsilon)
    managers = list(release_managers)
    _check_parts(process, evaluate, managers)
    _check_privacy_options(public, allow_uncovered, max_epsilon)

    folder, stored = None, None
    if out is not None:
        folder = RunFolder(out)
        resume = resume or (is_in_sweep(folder.path) and not overwrite)
        if resume:
            stored = folder.manifest()
    elif resume:
        raise InputError("resume=True needs the run's folder as out.")
    if stored is not None and stored.notes.get(ALLOW_UNCOVERED):
        allow_uncovered = True

    shelf, memory = Shelf(), None
    if client_state is not None:
        memory = ClientMemory(client_state, shelf)
    if isinstance(process, NumpyFedAvg) and (memory is not None or keras_model_fn):
        raise InputError(
            "A process from build_numpy_fed_avg takes neither client_state nor "
            "keras_model_fn."
        )
    check_signature(traced_next(process), remembers=memory is not None)
    cost = RoundCost(traced_next(process), privacy, delta, stored)
    amplified = can_be_amplified(cost, sampling_rate)
    streams = Streams.of_run(seed, stored)
    sampling = Sampling(
        streams, rounds, cohort_size, sampling_rate, amplified, cost.separation
    )
    population = population_of(clients, sampling)
    if memory is not None and population is None:
        raise InputError(
            "client_state needs to know who is who, which a function of the round "
            "does not say. Pass all the clients."
        )
    simulation = current_simulation()
    if simulation is None:
        # Skipping a small cohort would give away its size.
        simulation = simulate(min_clients=0) if amplified else simulate()
    if simulation._named_cohort is not None:
        raise InputError(
            "run_experiment names its own clients. Call it outside cohort."
        )
    buffering = process.buffering if isinstance(process, BufferedProcess) else None
    if buffering is not None:
        check_buffered_run(buffering, population, sampling, simulation.settings)
        sampling = dataclasses.replace(sampling, fixed_size=buffering.buffer_size)
    cohort = cohort_source(clients, sampling)
    conditions = fitted_settings(
        simulation.settings, streams, population, draws_by_id=amplified
    )
    scope = Scope(
        unit=population.unit if population else ONE_CLIENT,
        public=public,
        sampling_rate=sampling_rate,
        in_python=_parts_in_python(cost, evaluate),
        attacked=conditions.attack is not None,
        hides_uploads=not isinstance(conditions.protocol, Plaintext),
    )
    guard = PrivacyGuard(
        cost,
        scope,
        _empty_ledger(cost, sampling, population, conditions, delta, buffering),
        secret_columns(process, sampling, cost, remembers=memory is not None),
        allow_uncovered,
        max_epsilon,
        keeps_client_state=memory is not None,
    )
    guard.check_before_start()
    leaks = LeakRecorder()
    context = RoundContext(simulation, conditions, observers=(guard, leaks))

    with simulation, in_round(context), contextlib.ExitStack() as stack:
        if folder is not None:
            stack.enter_context(folder.locked(resume=resume, overwrite=overwrite))
            if keras_model_fn is not None or hasattr(process, "to_keras"):
                folder.check_free(MODEL)
        state, model = initial_state(process, keras_model_fn, seed)
        if folder is not None and model is not None:
            check_saves(model)
        records: list[Record] = []
        after_round: list[callbacks.Callback] = [
            callbacks.FewClientsWarning(conditions.min_clients),
            callbacks.StallWarning(),
            callbacks.Releases(managers),
        ]
        if folder is not None:
            known = known_settings(process, state, clients, simulation.settings)
            known |= {"seed": seed, "cohort_size": cohort_size}
            known |= {"sampling_rate": sampling_rate}
            if population is not None and (buffering or cost.separation):
                # A client's turns are counted by its place among the ids.
                known["client_ids_sha256"] = digest_of_ids(population.ids)
            if memory is not None:
                known["client_state"] = digest_of(memory.first)
            recorded = {f"run/{name}": value for name, value in known.items()}
            recorded[INDEPENDENT_STREAMS] = streams.independent
            recorded = {**(settings or {}), **recorded}
            storage = Storage(folder, guard, shelf, checkpoint_every)
            state, records = storage.open(
                state, rounds, recorded, notes or {}, overwrite=overwrite
            )
            leaks.on_leaks = folder.note_in_the_clear
            after_round.append(storage)
        bar = stack.enter_context(progress_bar(len(records), rounds, "round", progress))
        after_round.append(callbacks.Progress(bar))

        steps: Rounds | BufferedRounds
        steps = Rounds(process, cohort, evaluate, context, guard, leaks, memory)
        if buffering is not None and population is not None:
            steps = BufferedRounds(steps, population, sampling, shelf, state)
        state = _loop(steps, state, records, rounds, evaluate_every, after_round)

        if folder is not None:
            storage.save(state)
            has_ended = len(records) == rounds and cost.separation is not None
            if (
                has_ended
                and population
                and not sampling.allows_another_round(population)
            ):
                folder.discard_noise()
        state = guard.buffers.removed_from(state)
        model = final_model(process, state, model)
        if folder is not None and model is not None:
            folder.save_model(model)
    return _result(state, model, records, guard, folder, memory)


def _loop(
    steps: Rounds | BufferedRounds,
    state: State,
    records: list[Record],
    rounds: int,
    evaluate_every: int,
    after_round: Sequence[callbacks.Callback],
) -> State:
    """Run the remaining rounds, add them to ``records``, and return the last state."""
    guard, obstacle = steps.guard, None
    for number in range(len(records) + 1, rounds + 1):
        if not guard.affords(1):
            break
        is_last = number == rounds or not guard.affords(2)
        evaluating = is_last or number % evaluate_every == 0
        try:
            state, record = steps.run(state, number, evaluating=evaluating)
        except BudgetSpent:
            break
        except CannotGoOn as error:
            obstacle = str(error)
            break
        records.append(record)
        row = guard.published(record.metrics)
        for callback in after_round:
            callback.after_round(callbacks.FinishedRound(state, record, row))
    if len(records) < rounds:
        if obstacle is None:
            spent = guard.ledger.covered_epsilon
            obstacle = f"another would take ε from {spent:.4g} past {guard.budget:g}"
        stopped = f"Stopped after {len(records)} of {rounds} rounds"
        tqdm.write(f"{stopped}: {obstacle}.", sys.stderr)
    return state


def _result(
    state: State,
    model: tf.keras.Model | None,
    records: list[Record],
    guard: PrivacyGuard,
    folder: RunFolder | None,
    memory: ClientMemory | None,
) -> ExperimentResult:
    rows = [guard.published(record.metrics) for record in records]
    history = pd.DataFrame(rows, columns=columns_of(rows))
    statement = guard.statement()
    path = None if folder is None else folder.path
    if statement is None:
        return ExperimentResult(
            history, state, model, None, records, None, path, memory or {}
        )
    epsilon = statement.epsilon
    return ExperimentResult(history, state, model, epsilon, (), statement, path)


def _parts_in_python(cost: RoundCost, evaluate: Evaluate | None) -> tuple[str, ...]:
    parts = {"next": cost.audit is None, "evaluate": evaluate is not None}
    return tuple(name for name, is_python in parts.items() if is_python)


def _empty_ledger(
    cost: RoundCost,
    sampling: Sampling,
    population: Population | None,
    conditions: Settings,
    delta: float,
    buffering: Buffering | None,
) -> Ledger:
    if cost.audit is not None:
        cost.audit.epsilon(1, delta)  # What has no ε is refused before any release.
    if buffering is not None and cost.separation is None:
        return Ledger(delta, max_participations=buffering.max_participations)
    if not sampling.secret:
        return Ledger(delta)
    assert population is not None and sampling.rate is not None
    return amplified_ledger(
        cost, conditions, population.size, sampling.rate, sampling.rounds, delta
    )


def _check_parts(process: Process, evaluate: object, managers: list[object]) -> None:
    if not (hasattr(process, "initialize") and hasattr(process, "next")):
        raise InputError(
            f"process needs initialize and next; a {type(process).__name__} has not."
        )
    if evaluate is not None and not callable(evaluate):
        raise InputError("evaluate must be a function of the model's weights.")
    if not all(isinstance(m, tff.program.ReleaseManager) for m in managers):
        raise InputError("release_managers must be tff.program.ReleaseManagers.")


def _check_privacy_options(
    public: object, allow_uncovered: object, max_epsilon: float | None
) -> None:
    if public is not None and not (isinstance(public, str) and public.strip()):
        raise InputError(
            "public must be text that says which data needs no protection, such as "
            f"'the test clients', not a {type(public).__name__}."
        )
    if flag("allow_uncovered", allow_uncovered) and max_epsilon is not None:
        raise InputError(
            "With allow_uncovered, ε may be infinite, so max_epsilon cannot be kept."
        )
