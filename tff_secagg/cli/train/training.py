"""What each kind of training hands to the ``train`` command."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tensorflow as tf

    from tff_secagg.experiments.cohorts import Clients
    from tff_secagg.experiments.process import Process, State


@dataclasses.dataclass(frozen=True)
class Training:
    """The arguments for ``run_experiment``, and a line that describes them."""

    process: Process
    clients: Clients
    evaluate: Callable[[State], Mapping[str, float]]
    cohort_size: int
    parameters: int  # How many values a client uploads.
    description: str
    keras_model_fn: Callable[[], tf.keras.Model] | None = None
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    notes: Mapping[str, object] = dataclasses.field(default_factory=dict)
    aggregator: str = ""  # For the summary, if the flags do not make it plain.
