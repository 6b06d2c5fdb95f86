"""``tff-secagg train``: flags in, one call of ``run_experiment`` out."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import itertools
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import tff_secagg as sa
from tff_secagg.bridge import extras
from tff_secagg.cli.train import settings
from tff_secagg.cli.train.flags import DELTA
from tff_secagg.cli.train.summary import summarize
from tff_secagg.cli.train.training import Training
from tff_secagg.errors import InputError, SecAggError
from tff_secagg.experiments.store.manifest import MODEL, PREPROCESSING
from tff_secagg.experiments.store.upgrades import ALLOW_UNCOVERED, MULTIPLIER
from tff_secagg.experiments.streams import Streams

if TYPE_CHECKING:
    import distributed
    import tensorflow_federated as tff

    from tff_secagg.cli import Commands
    from tff_secagg.cli.train.examples import Rows
    from tff_secagg.experiments.store.manifest import Manifest


def add_parser(subparsers: Commands) -> None:
    """Add the command."""
    parser = subparsers.add_parser(
        "train",
        help="train a Keras model over secure sums",
        description="Train a Keras model by federated averaging over secure sums.",
        usage="%(prog)s [--rounds N] [--seed S] [--out DIR] [option ...]",
    )
    settings.add_flags(parser)
    parser.set_defaults(run=_run_quietly)


def _run_quietly(args: argparse.Namespace) -> int:
    """Leave warnings and logs as they were, for a program that goes on afterwards."""
    with warnings.catch_warnings(), contextlib.ExitStack() as restore:
        # The summary says this, with the flags that help.
        warnings.filterwarnings("ignore", "Every update was clipped or zeroed")
        return _run(args, restore)


def _run(args: argparse.Namespace, restore: contextlib.ExitStack) -> int:
    from tff_secagg.bridge.install import ensure_tff
    from tff_secagg.cli.train import examples, simulation
    from tff_secagg.experiments.store.folder import RunFolder

    # All that can fail without TensorFlow comes first, since importing it is slow.
    settings.check_limits(args)
    stored = _stored_run(args)
    _check_extras(args)
    settings.complete(args, resumed=bool(stored), after_loading=False)
    network, attack = simulation.network(args), simulation.attack(args)
    args.rows = rows = examples.load(args, stored)
    if rows.summary:
        print(rows.summary, flush=True)
    stored_notes = stored.notes if stored else {}
    args.stored_multiplier = stored_notes.get(MULTIPLIER)
    args.allow_uncovered = bool(stored_notes.get(ALLOW_UNCOVERED))
    settings.complete(args, resumed=bool(stored), after_loading=True)
    recorded = settings.settings_of(args, stored)
    recorded["data_sha256"] = examples.digest((rows.train, rows.test))
    if stored:
        stored.check_settings(recorded, whole=False)
    if args.out is not None:
        for name in MODEL, *[PREPROCESSING] * (rows.train.preprocessing is not None):
            RunFolder(args.out).check_free(name)
    ensure_tff()
    _import_quietly()
    for logger in map(logging.getLogger, ("tensorflow", "absl")):
        restore.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)

    kind = "vertical" if args.vertical else "horizontal"
    module = importlib.import_module(f"tff_secagg.cli.train.{kind}")
    streams = Streams.of_run(args.seed, stored)
    training: Training = module.prepare(args, streams, rows)
    protocol = simulation.protocol(args, training)
    dropout = sa.Dropout(args.dropout, args.seed) if args.dropout else None
    with (
        _cluster(args.scheduler) as cluster,
        sa.simulate(
            protocol,
            min_clients=args.min_clients,
            dropout=dropout,
            cluster=cluster,
            network=network,
            attack=attack,
            # Such a run's distributed noise was not sized for its attackers.
            strict=not (args.allow_uncovered and attack),
        ),
    ):
        print(training.description, flush=True)
        args.out = args.out or _new_folder()
        result = sa.run_experiment(
            training.process,
            training.clients,
            args.rounds,
            sampling_rate=args.sampling_rate,
            seed=args.seed,
            keras_model_fn=training.keras_model_fn,
            evaluate=training.evaluate,
            evaluate_every=args.evaluate_every,
            delta=args.delta or DELTA,
            max_epsilon=args.epsilon,
            out=args.out,
            resume=bool(args.resume),
            overwrite=bool(args.overwrite),
            checkpoint_every=args.checkpoint_every,
            settings={**recorded, **training.settings},
            notes={**settings.notes_of(args), **_notes_of(rows), **training.notes},
            release_managers=_release_managers(args),
            progress=not args.quiet,
            public=rows.public,
        )
        folder = RunFolder(args.out)
        with folder.locked(resume=True, overwrite=False):
            examples.save_preprocessing(folder, rows.train)
            if args.privacy == "correlated":  # Its rounds and its budget are fixed.
                folder.discard_noise()
        # It runs a computation, so it belongs in the simulation.
        summarize(args, training, result, protocol)
    return 0


def _notes_of(rows: Rows) -> dict[str, object]:
    notes: dict[str, object] = {"classes": rows.train.classes}
    if rows.declared is not None:
        counts = {"used": len(rows.train), "left_out": rows.declared.left_out}
        notes["protected_rows"] = counts
    return notes


def _check_extras(args: argparse.Namespace) -> None:
    try:
        if args.scheduler:
            extras.require("dask", "--scheduler")
        if args.tensorboard:
            extras.require("tensorboard", "--tensorboard")
    except ImportError as error:
        raise SecAggError(str(error)) from None


def _stored_run(args: argparse.Namespace) -> Manifest | None:
    """Check the run's folder, and complete ``args`` from it when resuming."""
    from tff_secagg.experiments.store.folder import RunFolder

    stored = None
    if args.out is not None:
        folder = RunFolder(args.out)
        args.out = folder.path
        folder.check_usable(resume=args.resume, overwrite=args.overwrite)
        stored = folder.manifest() if args.resume else None
        if args.resume and stored is None:
            print(f"{args.out} holds no run yet, so one starts there.", file=sys.stderr)
        if stored is not None:
            if "data_sha256" not in stored.settings:
                raise InputError(f"{args.out} was begun in Python; resume it there.")
            folder.latest_checkpoint()
    elif args.resume or args.overwrite:
        raise InputError("--resume and --overwrite need the run's folder as --out.")
    # Paths are stored whole, so that --resume works from any folder.
    for name in "data", "public":
        if (path := getattr(args, name)) is not None:
            setattr(args, name, os.path.abspath(os.path.expanduser(path)))
    if args.model is not None:
        source, colon, function = args.model.partition(":")
        if source.endswith(".py"):
            args.model = os.path.abspath(os.path.expanduser(source)) + colon + function
    if stored is not None:
        settings.take_up(args, stored)
    return stored


def _new_folder() -> Path:
    """Make the first free one. Of commands that race for a name, only one makes it."""
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", f"run-{number}")).mkdir()
            break
    return folder


def _import_quietly() -> None:
    """Import TFF. Its C++ writes some lines to stderr whatever the log level."""
    sys.stderr.flush()
    terminal = os.dup(2)
    with tempfile.TemporaryFile() as noise, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        os.dup2(noise.fileno(), 2)
        try:
            importlib.import_module("tensorflow_federated")
            tf = importlib.import_module("tensorflow")
            # TensorFlow 2.19 writes more in its first session.
            with tf.Graph().as_default(), tf.compat.v1.Session() as session:
                session.run(tf.no_op())
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)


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


def _release_managers(args: argparse.Namespace) -> list[tff.program.ReleaseManager]:
    if not args.tensorboard:
        return []
    from tff_secagg.experiments.releases import TensorBoardOnceStarted

    return [TensorBoardOnceStarted(args.out, private=bool(args.privacy))]
