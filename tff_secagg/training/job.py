"""Prepares a run: all that can be done, and can fail, without TensorFlow."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import tff_secagg as sa
from tff_secagg.bridge import extras
from tff_secagg.data.checks import some
from tff_secagg.errors import InputError, SecAggError
from tff_secagg.experiments.store.folder import RunFolder
from tff_secagg.experiments.store.manifest import MODEL, PREPROCESSING, Manifest
from tff_secagg.experiments.store.sweeps import is_in_sweep
from tff_secagg.experiments.store.upgrades import ALLOW_UNCOVERED, MULTIPLIER
from tff_secagg.experiments.streams import Streams
from tff_secagg.training import examples, simulation
from tff_secagg.training.options import resolve
from tff_secagg.training.options.option import flag_of
from tff_secagg.training.options.table import FEWEST_PROTECTED_CLIENTS, Options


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
    asked, stored = _open_folder(resolve.from_given(given))
    is_resumed = stored is not None
    _check_extras(asked)
    options = resolve.with_defaults(asked, is_resumed=is_resumed)
    _check_other_files(options)
    network, attack = simulation.network(options), simulation.attack(options)
    rows = examples.load(options, stored, _fewest_whole_clients(asked))
    if rows.summary:
        say(rows.summary)
    if options.is_private and options.privacy_unit is None:
        # Other defaults follow from the unit, so they are filled in again.
        unit = _default_privacy_unit(asked, rows, say)
        asked = dataclasses.replace(asked, privacy_unit=unit)
        options = resolve.with_defaults(asked, is_resumed=is_resumed)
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


def _fewest_whole_clients(asked: Options) -> float:
    """Return from how many clients up a public share is drawn as whole clients."""
    if asked.protects_rows:
        return math.inf
    if asked.is_private and asked.privacy_unit == "client":
        return 0
    return FEWEST_PROTECTED_CLIENTS


def _default_privacy_unit(
    asked: Options, rows: examples.Rows, say: Callable[[str], None]
) -> str:
    clients, declared = rows.facts.named_clients, rows.declared
    if name := resolve.only_for_clients(asked):
        if asked.public_share and clients and declared and not declared.whole_clients:
            raise InputError(
                f"{flag_of(name)} is for an ε that protects whole clients, and then "
                f"--public-share gives away whole ones of the data's {clients}. Leave "
                f"{flag_of(name)} out to protect each row, or give "
                "--privacy-unit client."
            )
        say(f"ε protects whole clients, as {flag_of(name)} was given for them.")
        return "client"
    if clients >= FEWEST_PROTECTED_CLIENTS or (declared and declared.whole_clients):
        return "client"
    cause = f"only {clients} clients" if clients else "no clients"
    say(
        f"ε protects each row, as the data names {cause}. To protect whole clients, "
        "give --privacy-unit client."
    )
    return "row"


def _open_folder(options: Options) -> tuple[Options, Manifest | None]:
    """Check the run's folder. When resuming, take up its options and its record."""
    if options.out is None:
        if options.resume or options.overwrite:
            raise InputError("--resume and --overwrite need the run's folder as --out.")
        return options, None
    folder = RunFolder(options.out)
    options = dataclasses.replace(options, out=folder.path)
    if is_in_sweep(folder.path) and not options.overwrite:
        options = dataclasses.replace(options, resume=True)
    if (
        isinstance(options.data, str)
        and folder.path.resolve() == Path(options.data).resolve()
    ):
        raise InputError(
            f"{folder.path} is the data. Give the run a folder of its own."
        )
    folder.check_usable(resume=bool(options.resume), overwrite=bool(options.overwrite))
    if not options.resume or (stored := folder.manifest()) is None:
        return options, None
    if "data_sha256" not in stored.settings:
        raise InputError(f"{folder.path} was begun by run_experiment; use that again.")
    folder.latest_checkpoint()  # It raises if the checkpoints cannot be resumed.
    return resolve.resumed(options, stored), stored


def _check_other_files(options: Options) -> None:
    """Keep an ordinary run's plots and predictions out of a private run's folder."""
    if not (options.is_private and options.overwrite and options.out):
        return
    folder = RunFolder(options.out)
    replaced = folder.manifest()
    if replaced and not replaced.private and (others := folder.other_files()):
        raise InputError(
            f"{folder.path} holds a run without privacy, and {some(others)} would stay "
            "in the private run's folder, where ε covers everything. Move all that "
            "is not the run's own, or choose another folder."
        )


def _check_extras(options: Options) -> None:
    try:
        if options.scheduler:
            extras.require("dask", "--scheduler")
        if options.tensorboard:
            extras.require("tensorboard", "--tensorboard")
    except ImportError as error:
        raise SecAggError(str(error)) from None
