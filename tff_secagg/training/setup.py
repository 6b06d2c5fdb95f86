"""What horizontal and vertical training each set up for ``run_experiment``."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tensorflow as tf

    from tff_secagg.experiments.cohorts import Clients
    from tff_secagg.experiments.process import Process, State


@dataclasses.dataclass(frozen=True)
class Setup:
    """The arguments for ``run_experiment``, and what is said about them.

    Attributes:
        cohort_size: How many clients a round has, which the protocol is sized for.
        parameters: How many values a client uploads.
        description: What is said before the first round.
        aggregator: Its line in the summary, where the options leave it unclear.
    """

    process: Process
    clients: Clients
    evaluate: Callable[[State], Mapping[str, float]]
    cohort_size: int
    parameters: int
    description: str
    keras_model_fn: Callable[[], tf.keras.Model] | None = None
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    notes: Mapping[str, object] = dataclasses.field(default_factory=dict)
    aggregator: str = ""
