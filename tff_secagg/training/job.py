"""Prepares a run: all that can be done, and can fail, without TensorFlow."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import tff_secagg as sa
from tff_secagg.bridge import extras
from tff_secagg.errors import InputError, SecAggError
from tff_secagg.experiments.store.folder import RunFolder
from tff_secagg.experiments.store.manifest import MODEL, PREPROCESSING, Manifest
from tff_secagg.experiments.store.upgrades import ALLOW_UNCOVERED, MULTIPLIER
from tff_secagg.experiments.streams import Streams
from tff_secagg.training import examples, simulation
from tff_secagg.training.options import resolve
from tff_secagg.training.options.table import Options


@dataclasses.dataclass(frozen=True)
class Job:
    """A run that is ready to start.

    Attributes:
        options: The complete options.
        rows: The examples.
        stored: The record of the run, if it is being resumed.
        settings: What must not change on resuming, with the data's digest.
        network: The simulated network, if rounds are timed.
        attack: What attackers do, if there are any.
    """

    options: Options
    rows: examples.Rows
    stored: Manifest | None
    settings: Mapping[str, object]
    network: sa.Network | None
    attack: sa.Attack | None

    @property
    def streams(self) -> Streams:
        """The run's seeded random streams."""
        return Streams.of_run(self.options.seed, self.stored)

    @property
    def noise_multiplier(self) -> float | None:
        """The one that was given, or the one that a resumed run found for its ε."""
        if self.options.noise_multiplier or self.stored is None:
            return self.options.noise_multiplier
        return self.stored.notes.get(MULTIPLIER)

    @property
    def noise_ignores_attackers(self) -> bool:
        """Whether the run began before distributed noise was sized for attackers."""
        return bool(self.stored and self.stored.notes.get(ALLOW_UNCOVERED))


def prepare(given: Mapping[str, object], say: Callable[[str], None]) -> Job:
    """Check and complete the options, and load the data.

    Args:
        given: The values of options, by their names in `Options`. One that is absent
            or None gets its default.
        say: Is told what was read from the data.
    """
    options, stored = _open_folder(resolve.from_given(given))
    is_resumed = stored is not None
    _check_extras(options)
    options = resolve.with_defaults(options, is_resumed=is_resumed)
    network, attack = simulation.network(options), simulation.attack(options)
    rows = examples.load(options, stored)
    if rows.summary:
        say(rows.summary)
    options = resolve.with_defaults_from_data(
        options, rows.facts, is_resumed=is_resumed
    )

    settings = resolve.settings_of(options, stored)
    settings["data_sha256"] = examples.digest((rows.train, rows.test))
    if stored:
        stored.check_settings(settings, whole=False)
    if options.out is not None:
        RunFolder(options.out).check_free(MODEL)
        if rows.train.preprocessing is not None:
            RunFolder(options.out).check_free(PREPROCESSING)
    return Job(options, rows, stored, settings, network, attack)


def _open_folder(options: Options) -> tuple[Options, Manifest | None]:
    """Check the run's folder. When resuming, take up its options and its record."""
    if options.out is None:
        if options.resume or options.overwrite:
            raise InputError("--resume and --overwrite need the run's folder as --out.")
        return options, None
    folder = RunFolder(options.out)
    options = dataclasses.replace(options, out=folder.path)
    folder.check_usable(resume=bool(options.resume), overwrite=bool(options.overwrite))
    if not options.resume or (stored := folder.manifest()) is None:
        return options, None
    if "data_sha256" not in stored.settings:
        raise InputError(f"{folder.path} was begun in Python; resume it there.")
    folder.latest_checkpoint()  # It raises if the checkpoints cannot be resumed.
    return resolve.resumed(options, stored), stored


def _check_extras(options: Options) -> None:
    try:
        if options.scheduler:
            extras.require("dask", "--scheduler")
        if options.tensorboard:
            extras.require("tensorboard", "--tensorboard")
    except ImportError as error:
        raise SecAggError(str(error)) from None
