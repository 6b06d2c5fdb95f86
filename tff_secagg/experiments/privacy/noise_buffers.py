"""Follows the buffers of correlated noise through a process's state.

The buffers hold the noise of earlier rounds. Whoever has them can take the noise off a
result, so they are left out of the state that a run returns. And ε holds only if each
round continues from the buffers of the round before.

A ``next`` may keep them anywhere in its state, so they are recognised by their values.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tff_secagg.errors import InputError
from tff_secagg.executor.tensors import Array
from tff_secagg.experiments.store.checkpoints import Checkpoint, blanked
from tff_secagg.experiments.store.state_arrays import map_leaves, named_leaves
from tff_secagg.runtime.round_context import ObservedCall

_STALE = (
    "Correlated noise must go on from the state that its last call returned, and this "
    "process {}. ε would not hold. Keep the new state, and let RoundAborted pass."
)


class NoiseBuffers:
    """The buffers of one run.

    Attributes:
        names: Their paths in the latest state.
    """

    def __init__(self) -> None:
        self.names: Sequence[str] = ()
        self._kept: list[Array] = []  # What the next round has to take.
        self._returned: list[Array] = []  # By this round's calls.

    def resume(self, saved: Checkpoint) -> None:
        self.names = saved.noise_buffers
        if any(not row["aborted"] for row in saved.history):
            self._kept = [saved.arrays[name] for name in self.names or saved.arrays]

    def begin_round(self) -> None:
        self._returned = []

    def check_taken(self, call: ObservedCall) -> None:
        """Raise unless a call continues from the last round's buffers."""
        taken = call.buffers_taken
        if not taken:
            raise InputError(_STALE.format("does not pass its noise on"))
        if any(np.isnan(buffer).any() for buffer in taken):
            raise InputError(
                "This run has ended, and its noise buffers were deleted, so it cannot "
                "go on."
            )
        if self._kept and not all(_is_among(one, self._kept) for one in taken):
            raise InputError(_STALE.format("gave it another state"))

    def note_returned(self, call: ObservedCall) -> None:
        self._returned += call.buffers_returned

    def end_round(self, state: object, metrics: object) -> None:
        """Find the new buffers in the state, or raise if they are not just there."""
        leaves = named_leaves(state)
        names = [name for name in leaves if _is_among(leaves[name], self._returned)]
        found = [leaves[name] for name in names]
        if not names or not all(_is_among(one, found) for one in self._returned):
            raise InputError(_STALE.format("ended a round without that state"))
        shown = named_leaves(metrics).values()
        if any(_is_among(metric, self._returned) for metric in shown):
            raise InputError(
                "This process gives the state of its correlated noise as a metric, and "
                "that state would undo the noise. Leave it out of the metrics."
            )
        self.names, self._kept = names, self._returned

    def removed_from(self, state: object) -> object:
        """Return the state with NaN in the place of the buffers."""
        if not self.names:
            return state

        def remove(path: str, leaf: object) -> object:
            if path in self.names:
                return blanked(np.asarray(leaf))
            return leaf

        return map_leaves(remove, state)


def _is_among(value: object, others: Iterable[object]) -> bool:
    shape = getattr(value, "shape", None)
    alike = [other for other in others if getattr(other, "shape", None) == shape]
    return any(np.array_equal(value, other) for other in alike)  # type: ignore[arg-type]
