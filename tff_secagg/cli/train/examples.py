"""The rows that ``tff-secagg train`` trains and tests on."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import warnings
from typing import TYPE_CHECKING

from tff_secagg import data
from tff_secagg.data.checks import LeftOutWarning
from tff_secagg.data.examples import split_examples
from tff_secagg.errors import InputError
from tff_secagg.experiments.store.manifest import PREPROCESSING, Manifest

if TYPE_CHECKING:
    from tff_secagg.experiments.store.folder import RunFolder

_OPTIONS = (
    *("label", "client", "ignore", "categorical", "keep", "task"),
    *("header", "separator", "decimal", "encoding"),
)
_HELD_OUT = 0.2

Split = tuple[data.Examples, data.Examples]


def load(args: argparse.Namespace, stored: Manifest | None) -> Split:
    """Return the training and the test examples."""
    if args.data is None:
        return data.held_out_split(data.load_digits(), _HELD_OUT, seed=args.seed)
    if stored is not None and "task" not in stored.settings:
        # A folder older than these flags used every column, and guessed the mark.
        for mark in [args.decimal] if args.decimal else [None, ".", ","]:
            as_then = vars(args) | {"keep": True, "decimal": mark}
            with contextlib.suppress(InputError):
                split = _load(argparse.Namespace(**as_then))
                if digest(split) == stored.settings["data_sha256"]:
                    return split
    return _load(args)


def _load(args: argparse.Namespace) -> Split:
    options = {name: getattr(args, name) for name in _OPTIONS}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LeftOutWarning)  # The summary says it.
        examples = data.load(args.data, **options)
    # The saved preprocessing gives its means and categories away, so under privacy
    # they come from the held-out rows, which are public.
    return split_examples(examples, _HELD_OUT, args.seed, fit_test=bool(args.privacy))


def digest(split: Split) -> str:
    """Return a checksum, by which a resumed run knows its data."""
    total = hashlib.sha256()
    for part in split:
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
