"""What happens after each round, beside storing it: warnings, releases, progress."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tff_secagg.experiments.releases import release
from tff_secagg.experiments.store.journal import Record, Row
from tff_secagg.runtime.simulation import LeakWarning

if TYPE_CHECKING:
    import tensorflow_federated as tff
    from tqdm import tqdm

STALLED_ROUNDS = 10
_AGAINST_STALLING = (
    "scale the model's inputs and targets to about 1, or raise clip and zero"
)
_ON_THE_BAR = ("test_accuracy", "train_loss", "epsilon")
_COUNTS_OF_VALUES = ("client_count", "effective_clients")
_CALLER = 4  # The frame that called run_experiment, counted from a callback.


class FinishedRound(NamedTuple):
    """A round that has run.

    Attributes:
        state: The state after it.
        record: All that is known of it.
        row: What may be published of it.
    """

    state: object
    record: Record
    row: Row


class Callback(Protocol):
    def after_round(self, finished: FinishedRound) -> None: ...


@dataclasses.dataclass
class Releases:
    """Hands each row to TFF's release managers."""

    managers: Sequence[tff.program.ReleaseManager]

    def after_round(self, finished: FinishedRound) -> None:
        release(self.managers, finished.row)


@dataclasses.dataclass
class Progress:
    """Moves the progress bar on."""

    bar: tqdm

    def after_round(self, finished: FinishedRound) -> None:
        row = finished.row
        if shown := {name: row[name] for name in _ON_THE_BAR if name in row}:
            self.bar.set_postfix(shown, refresh=False)
        self.bar.update()


@dataclasses.dataclass
class StallWarning:
    """Warns if no update has gone through whole for many rounds."""

    rounds_in_a_row: int = 0

    def after_round(self, finished: FinishedRound) -> None:
        row = finished.record.metrics
        if row["aborted"]:
            return
        held_back = row.get("clipped_count", 0) + row.get("zeroed_count", 0)
        if 0 < row["contributors"] <= held_back:
            self.rounds_in_a_row += 1
        else:
            self.rounds_in_a_row = 0
        if self.rounds_in_a_row == STALLED_ROUNDS:
            advice = _AGAINST_STALLING
            if "expected_error" in row:  # The error of compression may feed on itself.
                advice = f"lower the server's learning rate, or {advice}"
            warnings.warn(
                f"Every update was clipped or zeroed in {STALLED_ROUNDS} rounds, up to "
                f"round {row['round']}. If that is not meant, {advice}.",
                stacklevel=_CALLER,
            )


@dataclasses.dataclass
class FewClientsWarning:
    """Warns once if ``min_clients`` was met only by clients who sent nothing."""

    min_clients: int
    warned: bool = False

    def after_round(self, finished: FinishedRound) -> None:
        row = finished.record.metrics
        counts = [row[name] for name in _COUNTS_OF_VALUES if name in row]
        useful = min([row["contributors"] - row.get("zeroed_count", 0), *counts])
        released = useful > 0 and not row.get("withheld")
        too_few = useful < self.min_clients <= row["contributors"]
        if released and too_few and not self.warned:
            self.warned = True
            warnings.warn(
                f"The result of round {row['round']} holds the values of only "
                f"{useful:g} clients, since the others were zeroed or had no weight. "
                f"Those count towards min_clients={self.min_clients}, but hide nobody.",
                LeakWarning,
                stacklevel=_CALLER,
            )
