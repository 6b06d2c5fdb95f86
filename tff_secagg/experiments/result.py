"""What a run returns."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from tff_secagg.experiments.store.journal import ClientId, Record
from tff_secagg.experiments.store.tables import clients_table

if TYPE_CHECKING:
    import tensorflow as tf

    from tff_secagg.experiments.privacy.statement import PrivacyStatement
    from tff_secagg.experiments.process import State


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ExperimentResult:
    """What `train` and `run_experiment` return.

    Attributes:
        history: One row for each round. A private run's has only what its ε covers.
        state: The process's final state. Buffers of correlated noise are NaN in it.
        model: The final Keras model, if there was a way to build one.
        epsilon: All that a private run has spent. After a kill, that can be more than
            the last row shows.
        privacy: A private run's `PrivacyStatement`, which says what that ε means.
        folder: Where the run is stored, if it is.
        client_states: Given ``client_state``, that of each client who finished a round,
            by id. It is empty for a private run, which keeps them in ``secret/``.

    Example:
        >>> import types
        >>> import tff_secagg as sa
        >>> adding = types.SimpleNamespace(
        ...     initialize=lambda: 0,
        ...     next=lambda total, values: (total + sum(values), {"most": max(values)}),
        ... )
        >>> result = sa.run_experiment(adding, [1, 2, 3], rounds=2, progress=False)
        >>> result.state, result.model
        (12, None)
    """

    history: pd.DataFrame
    state: State
    model: tf.keras.Model | None
    epsilon: float | None = None
    _records: Sequence[Record] = ()
    privacy: PrivacyStatement | None = None
    folder: Path | None = None
    client_states: Mapping[ClientId, State] = dataclasses.field(default_factory=dict)

    @property
    def covered_epsilon(self) -> float | None:
        """ε without the releases that ``allow_uncovered`` let through."""
        if self.privacy is None:
            return None
        return self.privacy.covered_epsilon

    @property
    def clients(self) -> pd.DataFrame:
        """Who was drawn for each round, and what became of them: see `load_history`.

        It is empty for a private run, which keeps its clients' ids in ``secret/``.
        """
        return clients_table(self._records)

    def __repr__(self) -> str:
        if self.privacy is None:
            return repr(self.history)
        return f"{self.history!r}\n\n{self.privacy}"

    def _repr_html_(self) -> str:
        table = str(self.history.to_html(max_rows=10, index=False, notebook=True))
        if self.privacy is None:
            return table
        return f"{table}<pre>{html.escape(str(self.privacy))}</pre>"
