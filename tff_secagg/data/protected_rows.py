"""Which rows of a private run are public, and what is known of the others."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tff_secagg.data import row_draws
from tff_secagg.data.checks import Array
from tff_secagg.data.examples import Examples
from tff_secagg.data.labels import natural_order
from tff_secagg.data.sources import Source
from tff_secagg.errors import InputError

NO_PUBLIC_ROWS = (
    "A private run fits nothing to the rows that it protects, so it needs public ones "
    "for the columns' kinds and scaling, the classes and the held-out scores. Give a "
    "file of such rows with `public=`, or declare a share of this data public, as with "
    "`public_share=0.2`."
)
_FEWEST_LOST_ROWS = 20  # Fewer may be of classes too rare for the public rows to have.


class Draw(NamedTuple):
    """The outcome of drawing a share.

    Attributes:
        is_public: For each row.
        client_ids: The clients that stay protected, if the data names any.
        whole_clients: Whether clients were drawn, with all their rows.
    """

    is_public: Array
    client_ids: Sequence[str] | None
    whole_clients: bool


class Declaration(NamedTuple):
    """Which rows are public: other data, a share, or else the data's own test part.

    Attributes:
        public: Data that is all public.
        share: The share of the data that is public.
        fewest_whole_clients: If the data names at least so many clients, the share is
            drawn as whole clients. Otherwise it is drawn row by row.
    """

    public: Source | None
    share: float | None
    fewest_whole_clients: float = 0

    def draw(
        self,
        keys: Callable[[], row_draws.Keys],
        clients: Array | None,
        client_ids: Sequence[str] | None,
    ) -> Draw:
        """Draw the share. Equal rows go the same way, lest one tell of the other.

        Args:
            keys: Returns each row's key.
            clients: Each row's client.
            client_ids: All clients, those without rows too.
        """
        if clients is None or len(client_ids or ()) < self.fewest_whole_clients:
            return Draw(self._drawn(keys(), "rows"), client_ids, whole_clients=False)
        assert client_ids is not None
        drawn = self._drawn((name.encode() for name in client_ids), "clients")
        is_drawn = dict(zip(client_ids, drawn, strict=True))
        is_public = np.array([is_drawn[name] for name in clients], bool)
        protected = [name for name in client_ids if not is_drawn[name]]
        return Draw(is_public, protected, whole_clients=True)

    def _drawn(self, keys: row_draws.Keys, what: str) -> Array:
        assert self.share is not None
        # Were it a run's own seed, a study's runs would give away most rows in turn.
        public = row_draws.uniform(0, "public", keys) < self.share
        # Each is drawn on its own, so among a few, far more may be than was meant.
        if not public.any() or public.all() or public.mean() > 2 * self.share:
            raise InputError(
                f"`public_share={self.share:g}` would make {public.sum():,} of the "
                f"{len(public):,} {what} public. Change it, or give `public=`."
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
        whole_clients: Whether a public share was drawn as whole clients.
    """

    protected: Examples
    public: Examples
    client_ids: list[str] | None
    left_out: int
    whole_clients: bool = False

    @classmethod
    def of(
        cls,
        x: Array,
        y: Array,
        clients: Array | None,
        public: Examples,
        usable: Array,
        labelled: Array,
        client_ids: Iterable[str] | None = None,
        whole_clients: bool = False,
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
        _refuse_lost_rows(clients, usable, labelled)
        kept = np.flatnonzero(usable)
        draws = row_draws.uniform(0, "order", row_draws.keys_of(x[kept]))
        steps = y[kept].reshape(len(kept), -1).T
        kept = kept[np.lexsort((*steps, draws))]
        names = None
        if clients is not None:
            names = sorted({*clients, *(client_ids or ())}, key=natural_order)
            clients = clients[kept]
        protected = dataclasses.replace(
            public, x=x[kept], y=y[kept], clients=clients
        )._with(public.preprocessing, public.summary)
        left_out = int(np.count_nonzero(~usable))
        return cls(protected, public, names, left_out, whole_clients)


def _refuse_lost_rows(clients: Array | None, usable: Array, labelled: Array) -> None:
    """Refuse to lose much of a site, as when it spells a label otherwise."""
    if clients is None:
        clients = np.full(len(usable), "the data")
    rows = collections.Counter(clients)
    of_other_classes = collections.Counter(clients[labelled & ~usable])
    for name, lost in collections.Counter(clients[~usable]).items():
        is_much = lost == rows[name] or of_other_classes[name] > rows[name] / 10
        if lost >= _FEWEST_LOST_ROWS and is_much:
            raise InputError(
                f"Many protected rows of {str(name)!r} lack a label that a public row "
                "has. Spell the labels alike, or declare rows of each class public."
            )
