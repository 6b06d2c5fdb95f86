"""Buffered asynchronous training: FedBuff (Nguyen et al. 2022).

There is no barrier. Many clients train at once, each from the model that it downloaded,
and the server steps whenever enough uploads have gathered in a buffer. Each buffer is
one secure sum, so the server never sees a single update.

This file has the round for one buffer: FedAvg, in which each client brings its own
starting weights and scales its update by its staleness. Who lands in which buffer is
decided on the simulated clock, in `experiments/buffered/`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose.adapters import AnyFactory
from tff_secagg.aggregators.compose.chain import no_state
from tff_secagg.errors import InputError
from tff_secagg.processes.aggregation import Aggregation
from tff_secagg.processes.fed_avg import FedAvgServer
from tff_secagg.processes.fed_avg_steps import FedAvgSteps, Weighting
from tff_secagg.processes.typed import (
    MetricsAggregatorFn,
    Model,
    Optimizer,
    federated,
    tensorflow,
)
from tff_secagg.support import checks, limits


@dataclasses.dataclass(frozen=True)
class Buffering:
    """The arguments of `build_fed_buff` that the clock needs."""

    buffer_size: int
    max_staleness: int | None
    max_participations: int | None


class BufferedProcess(tff.learning.templates.LearningProcess):  # type: ignore[misc]
    """A learning process whose round is one buffer.

    A client's data in ``next`` is ``(data, weights, staleness)``.
    """

    buffering: Buffering


def _inverse_root(staleness: tf.Tensor) -> tf.Tensor:
    return (1 + staleness) ** -0.5


def build_fed_buff(
    model_fn: Model,
    client_optimizer_fn: Optimizer,
    server_optimizer_fn: Optimizer | None = None,
    *,
    buffer_size: int,
    staleness_weight: Callable[[tf.Tensor], tf.Tensor] = _inverse_root,
    max_staleness: int | None = None,
    max_participations: int | None = None,
    model_aggregator: AnyFactory | None = None,
    metrics_aggregator: MetricsAggregatorFn | None = None,
    private: bool | None = None,
    client_weighting: tff.learning.ClientWeighting | str = "num_examples",
    proximal_strength: float = 0.0,
) -> tff.learning.templates.LearningProcess:
    """Build buffered asynchronous training, to run with `run_experiment`.

    There, ``cohort_size`` clients train at once on the simulation's `Network`, and a
    round is one buffer. A client's staleness is the number of steps that the server has
    taken since its download.

    Args:
        model_fn: As for `build_fed_avg`.
        client_optimizer_fn: Likewise.
        server_optimizer_fn: Likewise. Stale updates bear less momentum than fresh ones.
        buffer_size: The server steps after so many uploads, from different clients.
        staleness_weight: A TensorFlow function from a client's staleness, as float32,
            to the factor of its update. By default it is 1 / √(1 + staleness).
        max_staleness: A client is dropped once it is staler. By default that is ten
            times ``cohort_size`` / ``buffer_size``, the usual staleness.
        max_participations: The most buffers that a client is in. ε then counts only
            so many rounds. Correlated noise brings a cap of its own.
        model_aggregator: As for `build_fed_avg`.
        metrics_aggregator: Likewise.
        private: Likewise.
        client_weighting: Likewise.
        proximal_strength: Likewise.

    Returns:
        The process, with the state and the metrics of `build_fed_avg`'s.

    Raises:
        InputError: An argument is out of range or of the wrong kind.

    Example:
        >>> import tensorflow as tf, tensorflow_federated as tff, tff_secagg as sa
        >>> rows = tf.data.Dataset.from_tensors(([[1.0]], [[3.0]]))
        >>> def model_fn():
        ...     model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_dim=1)])
        ...     loss = tf.keras.losses.MeanSquaredError()
        ...     return tff.learning.models.from_keras_model(
        ...         model, loss, rows.element_spec
        ...     )
        >>> sgd = tff.learning.optimizers.build_sgdm(0.1)
        >>> process = sa.build_fed_buff(model_fn, sgd, buffer_size=3)
        >>> with sa.simulate(network=sa.Network(compute=[1, 2, 3, 5])):
        ...     result = sa.run_experiment(process, [rows] * 4, 2, progress=False)
        >>> result.history[["simulated_seconds", "max_staleness"]].values.tolist()
        [[3.0, 0.0], [2.0, 1.0]]
    """
    buffer_size = checks.whole_number("buffer_size", buffer_size, 1, limits.CLIENTS)
    if max_staleness is not None:
        max_staleness = checks.whole_number("max_staleness", max_staleness, 0)
    if max_participations is not None:
        name = "max_participations"
        max_participations = checks.whole_number(name, max_participations, 1)
    if not callable(staleness_weight):
        raise InputError(
            "staleness_weight must be a function of the staleness, such as "
            f"lambda staleness: 1 / (1 + staleness), not {staleness_weight!r}."
        )
    steps = FedAvgSteps(model_fn, client_optimizer_fn, server_optimizer_fn, None)
    weighting = Weighting.of(client_weighting)
    train = steps.client_training(
        scaled=True, weighting=weighting, proximal_strength=proximal_strength
    )
    aggregation = Aggregation(
        train.type_signature.result.update,
        model_aggregator,
        metrics_aggregator,
        private,
    )
    server = FedAvgServer(steps, aggregation, weighting, no_state)

    scaled_type, weights_type, hparams_type = train.type_signature.parameter
    dataset_type, _, *given_weight = scaled_type
    data_type = (dataset_type, *given_weight) if given_weight else dataset_type
    brought_type = tff.to_type((data_type, weights_type, np.int32))

    @tensorflow(np.int32)
    def factor_for(staleness: tf.Tensor) -> tf.Tensor:
        try:
            factor = staleness_weight(tf.cast(staleness, tf.float32))
        except (NotImplementedError, TypeError) as error:
            raise InputError(
                "staleness_weight gets a tensor, so write it with operators or "
                f"TensorFlow's functions, and not with NumPy or math: {error}"
            ) from None
        return tf.cast(factor, tf.float32)

    @federated(brought_type, hparams_type)
    def train_stale(brought: tff.Value, hparams: tff.Value) -> tff.Value:
        data, weights, staleness = brought
        dataset, *weight = data if given_weight else (data,)
        return train((dataset, factor_for(staleness), *weight), weights, hparams)

    @federated(server.state_type, tff.FederatedType(brought_type, tff.CLIENTS))
    def next_buffer(
        state: tff.Value, client_data: tff.Value
    ) -> tff.learning.templates.LearningProcessOutput:
        hparams = tff.federated_broadcast(state.client_hparams)
        local = tff.federated_map(train_stale, (client_data, hparams))
        return server.step(state, local, state.client_hparams, no_state(), no_state())

    process = server.process(next_buffer, BufferedProcess)
    process.buffering = Buffering(buffer_size, max_staleness, max_participations)
    return process
