"""Loads data for a private run: public rows say how the protected ones are read.

Whatever is fitted to data gives that data away. A column's mean, its categories, the
list of classes and even whether a column holds numbers all end up in the saved model.
So here they come from the public rows alone, and each protected row is then encoded on
its own. Two files that differ in one row give inputs that differ in one row.

An error may depend on protected rows, since a run that is refused publishes nothing.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tff_secagg.data import row_draws
from tff_secagg.data.checks import Array
from tff_secagg.data.examples import Examples
from tff_secagg.data.formats import leaf
from tff_secagg.data.formats.arrays import DIVIDED
from tff_secagg.data.labels import class_positions, encode_labels, natural_order
from tff_secagg.data.loaders import is_table, load
from tff_secagg.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

NO_PUBLIC_ROWS = (
    "A private run fits nothing to the rows that it protects, so it needs public ones "
    "for the columns' kinds and scaling, the classes and the held-out scores. Give a "
    "file of such rows with `public=`, or declare a share of this data public, as with "
    "`public_share=0.2`."
)


@dataclasses.dataclass(frozen=True)
class Reading:
    """The arguments of `load`, which apply to the public file too."""

    label: str | None = None
    client: str | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    keep: Sequence[str] | bool = ()
    task: str | None = None
    header: int | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None


class Declaration(NamedTuple):
    """Which rows are public: a file, a share, or else the data's own test part."""

    file: Path | None
    share: float | None
    seed: int

    def public_rows(self, keys: row_draws.Keys) -> Array:
        """Draw the share. Equal rows go the same way, lest one tell of the other."""
        return self._drawn(keys, "rows")

    def public_clients(self, names: Iterable[str]) -> set[str]:
        """Draw the share of data that names its clients."""
        distinct = list(set(names))
        drawn = self._drawn((name.encode() for name in distinct), "clients")
        return set(itertools.compress(distinct, drawn))

    def _drawn(self, keys: row_draws.Keys, what: str) -> Array:
        assert self.share is not None
        public = row_draws.uniform(self.seed, "public", keys) < self.share
        # Each is drawn on its own, so among a few, far more may be than was meant.
        if not public.any() or public.all() or public.mean() > 2 * self.share:
            raise InputError(
                f"`public_share={self.share:g}` would make {public.sum():,} of the "
                f"{len(public):,} {what} public. Change it or the seed, or give "
                "`public=`."
            )
        return public


@dataclasses.dataclass(frozen=True)
class ProtectedData:
    """Protected and public examples, with the same features and classes.

    Attributes:
        protected: The examples to train on.
        public: Those that everything was fitted to.
        client_ids: The protected clients, also those left without a row, if the data
            names clients.
        left_out: How many protected rows had no label, or one that no public row has.
    """

    protected: Examples
    public: Examples
    client_ids: list[str] | None
    left_out: int

    @classmethod
    def of(
        cls,
        x: Array,
        y: Array,
        clients: Array | None,
        public: Examples,
        usable: Array,
        idle_clients: Iterable[str] = (),
    ) -> ProtectedData:
        """Keep the ``usable`` ones of the protected rows.

        They are sorted by their content. In the file's order, taking out one of some
        equal rows would shuffle the batches of every client that has another.
        """
        if len(public.classes) == 1:
            raise InputError(
                f"All public rows have the class {public.classes[0]!r}, and the model "
                "learns only the classes that they have. Declare more rows public."
            )
        if not usable.any():
            raise InputError("No protected row has a label that a public row has.")
        kept = np.flatnonzero(usable)
        draws = row_draws.uniform(0, "order", row_draws.keys_of(x[kept]))
        kept = kept[np.lexsort((y[kept], draws))]
        client_ids = None
        if clients is not None:
            client_ids = sorted({*clients, *idle_clients}, key=natural_order)
            clients = clients[kept]
        protected = dataclasses.replace(
            public, x=x[kept], y=y[kept], clients=clients
        )._with(public.preprocessing, public.summary)
        return cls(protected, public, client_ids, int(np.count_nonzero(~usable)))


def check_declaration(path: Path, declaration: Declaration) -> None:
    """Refuse a public file that cannot stand for the protected one."""
    for given in filter(None, (path, declaration.file)):
        if not given.exists():
            raise InputError(f"{given} does not exist.")
    if declaration.file is None:
        return
    if os.path.samefile(path, declaration.file):
        raise InputError("`public=` names the data itself, so nothing is protected.")
    if is_table(path) != is_table(declaration.file):
        raise InputError(f"Of {path} and {declaration.file}, only one is a table.")


def load_protected_arrays(
    path: Path, declaration: Declaration, reading: Reading
) -> ProtectedData:
    """Load NPZ, IDX or LEAF data."""
    whole = load(path, **vars(reading))
    is_test = np.zeros(len(whole), bool)
    if whole.held_out is not None:
        is_test = whole.held_out.astype(bool)
    is_protected = ~is_test
    # LEAF lists its users, and one without examples must look like any other.
    listed = []
    if whole.clients is not None:
        listed = leaf.training_users(path, reading.encoding)
    if declaration.file is not None:
        ignored = [*reading.ignore, *filter(None, [reading.client])]
        alone = dataclasses.replace(reading, client=None, ignore=ignored)
        source = load(declaration.file, **vars(alone))
        public = _public_part(source, np.ones(len(source), bool))
    elif declaration.share is not None:
        is_public = np.zeros(len(whole), bool)
        if whole.clients is None:
            keys = row_draws.keys_of(whole.x[is_protected])
            is_public[is_protected] = declaration.public_rows(keys)
        else:
            names = whole.clients[is_protected]
            drawn = declaration.public_clients([*names, *listed])
            is_public[is_protected] = [name in drawn for name in names]
            listed = [name for name in listed if name not in drawn]
        is_protected &= ~is_public
        public = _public_part(whole, is_public)  # The test part then goes unused.
    elif is_test.any():
        public = _public_part(whole, is_test)
    else:
        raise InputError(NO_PUBLIC_ROWS)
    if public.x.shape[1:] != whole.x.shape[1:]:
        raise InputError(
            f"The public examples have the shape {public.x.shape[1:]}, but those of "
            f"{path} have {whole.x.shape[1:]}."
        )
    y, clients = _labels(whole)[is_protected], whole.clients
    usable = np.ones(len(y), bool)
    if public.classes:
        y = class_positions(y, public.classes)
        usable = y >= 0
    if clients is not None:
        clients = clients[is_protected]
    return ProtectedData.of(whole.x[is_protected], y, clients, public, usable, listed)


def _labels(examples: Examples) -> Array:
    """Return each row's class by name, or its target."""
    if examples.classes:
        # NumPy turns all truth values into numbers if one label is a number.
        as_numbers = {"False": "0", "True": "1"}
        names = [as_numbers.get(name, name) for name in examples.classes]
        return np.asarray(np.array(names, object)[examples.y])
    return examples.y


def _public_part(examples: Examples, rows: Array) -> Examples:
    if not rows.any():
        raise InputError("The public clients have no examples. Declare more public.")
    y, classes = _labels(examples)[rows], examples.classes
    if classes:
        y, classes = encode_labels(y, lambda row: f"Public row {row}", "classification")
    public = Examples(examples.x[rows], y, classes, task=examples.task)
    return public._with(None, DIVIDED if DIVIDED in examples.summary else "")
