"""The rows that ``tff-secagg train`` trains and tests on."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import hashlib
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from tff_secagg import data
from tff_secagg.data import protected
from tff_secagg.data.checks import LeftOutWarning, counted, some
from tff_secagg.data.examples import split_examples
from tff_secagg.data.loaders import is_table
from tff_secagg.errors import InputError
from tff_secagg.experiments.store.manifest import PREPROCESSING, Manifest
from tff_secagg.experiments.store.upgrades import FITTED_TO, HELD_OUT_ROWS

if TYPE_CHECKING:
    from tff_secagg.experiments.store.folder import RunFolder

_OPTIONS = [field.name for field in dataclasses.fields(protected.Reading)]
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


def load(args: argparse.Namespace, stored: Manifest | None) -> Rows:
    """Return the examples that the flags name."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LeftOutWarning)  # The summary says it.
        if stored is not None and FITTED_TO in stored.notes:
            return _as_split_then(args, stored)
        if args.data is None:
            train, test = _split(args, stored)
            fitted_to = test if args.privacy else train
            return Rows(train, test, fitted_to, public="the held-out digits")
        if args.privacy or args.public or args.public_share:
            return _declared(args)
        train, test = _split(args, stored)
        return Rows(train, test, train, train.summary)


def _as_split_then(args: argparse.Namespace, stored: Manifest) -> Rows:
    """A private run that began before rows could be declared public keeps its split."""
    train, test = _split(args, stored)
    public = (
        "the held-out rows, the classes, the columns' kinds and how the rows were "
        "dealt, all of which this run's first release read from every row"
    )
    if stored.notes[FITTED_TO] == HELD_OUT_ROWS:
        return Rows(train, test, test, public=public)
    return Rows(train, test, train, public=f"{public}; the training rows' scaling")


def _split(
    args: argparse.Namespace, stored: Manifest | None
) -> tuple[data.Examples, data.Examples]:
    if args.data is None:
        return data.held_out_split(data.load_digits(), _HELD_OUT, seed=args.seed)

    def split(**changes: object) -> tuple[data.Examples, data.Examples]:
        given = vars(argparse.Namespace(**vars(args) | changes))
        examples = data.load(args.data, **{name: given[name] for name in _OPTIONS})
        return split_examples(
            examples, _HELD_OUT, args.seed, fit_test=bool(args.privacy)
        )

    if stored is not None and "task" not in stored.settings:
        # A folder older than these flags used every column, and guessed the mark.
        for mark in [args.decimal] if args.decimal else [None, ".", ","]:
            with contextlib.suppress(InputError):
                parts = split(keep=True, decimal=mark)
                if digest(parts) == stored.settings["data_sha256"]:
                    return parts
    return split()


def _declared(args: argparse.Namespace) -> Rows:
    path, file = Path(args.data), args.public and Path(args.public)
    declaration = protected.Declaration(file, args.public_share, args.seed)
    reading = protected.Reading(**{name: getattr(args, name) for name in _OPTIONS})
    protected.check_declaration(path, declaration)
    if is_table(path):
        from tff_secagg.data.protected_tables import load_protected_table  # Slow.

        found = load_protected_table(path, declaration, reading)
    else:
        found = protected.load_protected_arrays(path, declaration, reading)
    if file:
        public = "the rows of --public"
    elif args.public_share:
        whole = "rows" if found.client_ids is None else "clients, with all their rows"
        public = f"a share of {args.public_share:g} of the {whole}, drawn by the seed"
    else:
        public = "the data's own test part"
    summary = _describe(found.public, private=bool(args.privacy))
    if not args.privacy:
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
    """Put it beside the model."""
    if train.preprocessing is not None:
        folder.check_free(PREPROCESSING)
        folder.claim(PREPROCESSING)
        train.preprocessing.write(folder.path / PREPROCESSING)
