"""The rows that a run trains and tests on.

An ordinary run holds out a fifth of the data, and fits a table's preprocessing to the
rest. A private run may fit nothing to the rows that it protects, so it fits to public
rows and scores on them too; ``data/protected.py`` explains how. A resumed run must get
exactly the arrays that it began with, so it is split as its own release split it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from tff_secagg import data
from tff_secagg.data import protected
from tff_secagg.data.checks import Array, counted, some
from tff_secagg.data.examples import split_examples
from tff_secagg.data.loaders import read
from tff_secagg.data.reading import Reading
from tff_secagg.data.sources import Source
from tff_secagg.errors import InputError
from tff_secagg.experiments.store.manifest import PREPROCESSING, Manifest
from tff_secagg.experiments.store.upgrades import (
    EARLIER_READING,
    FITTED_TO,
    HELD_OUT_ROWS,
)
from tff_secagg.training.options.option import DataFacts
from tff_secagg.training.options.table import Options

if TYPE_CHECKING:
    from tff_secagg.experiments.store.folder import RunFolder

_HELD_OUT = 0.2


@dataclasses.dataclass(frozen=True)
class Rows:
    """The examples of a run.

    Attributes:
        train: Those to train on.
        test: Those to score on.
        fitted_to: Those that set the model's scaling, which its file gives away.
        summary: What is printed of them.
        public: What the privacy statement says is public.
        declared: If some rows were declared public, all that is known of the others.
    """

    train: data.Examples
    test: data.Examples
    fitted_to: data.Examples
    summary: str = ""
    public: str | None = None
    declared: protected.ProtectedData | None = None

    @property
    def facts(self) -> DataFacts:
        """What the defaults of some options depend on."""
        named: Iterable[str] = ()
        if self.declared is not None:
            named = self.declared.client_ids or ()
        elif self.train.clients is not None:
            named = self.train.clients
        return DataFacts(
            rows=len(self.train),
            named_clients=len(set(named)),
            has_public_rows=self.declared is not None,
            is_tabular=self.train.x.ndim == 2 and self.train.y.ndim == 1,
            has_sequence_labels=self.train.y.ndim > 1,
        )

    @property
    def test_sites(self) -> Array | None:
        """The client of each test row, if scores by site may be published."""
        if self.public is not None and self.declared is None:
            return None  # An earlier private run declared no client's name public.
        return self.test.clients

    @property
    def notes(self) -> dict[str, object]:
        """What ``run.json`` records about the rows."""
        notes: dict[str, object] = {"classes": self.train.classes}
        if self.declared is not None:
            counts = {"used": len(self.train), "left_out": self.declared.left_out}
            notes["protected_rows"] = counts
        return notes


def load(
    options: Options, stored: Manifest | None, fewest_whole_clients: float
) -> Rows:
    """Return the examples that the options name.

    ``fewest_whole_clients`` is that of a public share's `protected.Declaration`.
    """
    if stored is not None and FITTED_TO in stored.notes:
        return _without_declared_rows(options, stored)
    if options.data is None:
        train, test = _split(options, stored)
        fitted_to = test if options.privacy else train
        return Rows(train, test, fitted_to, public="the held-out digits")
    if options.privacy or options.public is not None or options.public_share:
        return _with_declared_rows(options, fewest_whole_clients)
    train, test = _split(options, stored)
    return Rows(train, test, train, train.summary)


def _without_declared_rows(options: Options, stored: Manifest) -> Rows:
    """A private run that began before rows could be declared public keeps its split."""
    train, test = _split(options, stored)
    public = (
        "the held-out rows, the classes, the columns' kinds and how the rows were "
        "dealt, all of which this run's first release read from every row"
    )
    if stored.notes[FITTED_TO] == HELD_OUT_ROWS:
        return Rows(train, test, test, public=public)
    return Rows(train, test, train, public=f"{public}; the training rows' scaling")


def _split(
    options: Options, stored: Manifest | None
) -> tuple[data.Examples, data.Examples]:
    if options.data is None:
        return data.held_out_split(data.load_digits(), _HELD_OUT, seed=options.seed)

    is_earlier = stored is not None and EARLIER_READING in stored.notes
    reading = dataclasses.replace(_reading(options), earlier_rules=is_earlier)

    def split(reading: Reading) -> tuple[data.Examples, data.Examples]:
        return split_examples(
            read(cast("Source", options.data), reading),
            _HELD_OUT,
            options.seed,
            fit_test=bool(options.privacy),
            by_client=not is_earlier,
        )

    if stored is not None and "task" not in stored.settings:
        # A run older than --task used every column, and guessed the decimal mark. Its
        # digest tells which mark that was.
        marks: list[str | None] = [None, ".", ","]
        if options.decimal:
            marks = [options.decimal]
        for mark in marks:
            with contextlib.suppress(InputError):
                parts = split(dataclasses.replace(reading, keep=True, decimal=mark))
                if digest(parts) == stored.settings["data_sha256"]:
                    return parts
    return split(reading)


def _reading(options: Options) -> Reading:
    """Return the options that are arguments of ``data.load``."""
    names = vars(options).keys() & vars(Reading())
    return Reading(**{name: getattr(options, name) for name in names})


def _with_declared_rows(options: Options, fewest_whole_clients: float) -> Rows:
    declaration = protected.Declaration(
        cast("Source | None", options.public),
        options.public_share,
        fewest_whole_clients,
    )
    found = protected.load_protected(
        cast("Source", options.data), declaration, _reading(options)
    )
    if options.public is not None:
        public = "the rows that were given as public"
    elif options.public_share:
        whole = "rows"
        if found.whole_clients:
            whole = "clients, with all their rows"
        public = f"a share of {options.public_share:g} of the {whole}"
    else:
        public = "the data's own test part"
    summary = _describe(found.public, private=bool(options.privacy))
    if not options.privacy:
        summary += f": {found.left_out:,} rows"
    return Rows(found.protected, found.public, found.public, summary, public, found)


def _describe(public: data.Examples, *, private: bool) -> str:
    """Say how the rows are read, with nothing that depends on the protected ones."""
    lines = [
        f"Fitted to {counted(len(public), 'public row')}, which give the scores too"
    ]
    if public.summary:
        lines.append(f"Note: {public.summary}")
    if public.preprocessing is not None:
        used = dict.fromkeys(public.preprocessing._sources)
        lines.append(f"Columns used: {some(map(repr, used), 40)}")
    left_out = "Left out, if they have no label"
    if public.classes:
        lines.append(f"Classes: {some(map(repr, public.classes))}")
        left_out += " or another class"
    if private:
        left_out += ": protected rows, which secret/run.json counts"
    return "\n  ".join([*lines, left_out])


def digest(parts: Iterable[data.Examples]) -> str:
    """Return a checksum, by which a resumed run knows its data."""
    total = hashlib.sha256()
    for part in parts:
        total.update(part.x.astype("<f4", order="C", copy=False).data)
        total.update(part.y.astype("<i4" if part.classes else "<f4").data)
        if part.clients is not None:
            total.update("\0".join(part.clients).encode())
    return total.hexdigest()


def save_preprocessing(folder: RunFolder, train: data.Examples) -> None:
    """Write a table's preprocessing beside the model."""
    if train.preprocessing is not None:
        folder.check_free(PREPROCESSING)
        folder.claim(PREPROCESSING)
        train.preprocessing.write(folder.path / PREPROCESSING)
