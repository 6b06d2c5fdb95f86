"""Federated averaging (McMahan et al. 2017), with a server optimizer.

In a round the server broadcasts the model, each client trains it on its own data, and
an aggregator averages the clients' updates. The server's optimizer then takes that mean
as a gradient. `next_round` and `FedAvgServer.step` are just those steps; their tensor
maths is in `fed_avg_steps.py`.

TFF has a FedAvg too. This one sums everything securely by default, metrics included,
keeps metrics inside a privacy budget, and trains statistics such as BatchNorm's.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose.adapters import AnyFactory
from tff_secagg.bridge.process_wide import keras_back_to_eager
from tff_secagg.errors import InputError
from tff_secagg.processes.aggregation import Aggregation
from tff_secagg.processes.fed_avg_steps import FedAvgSteps, Weighting
from tff_secagg.processes.typed import (
    Hparams,
    MetricsAggregatorFn,
    Model,
    Optimizer,
    federated,
    tensorflow,
)


class FedAvgState(NamedTuple):
    """The server's state in a process from `build_fed_avg`.

    Attributes:
        global_model_weights: The model, as ``tff.learning.models.ModelWeights``.
        round_number: How many rounds have finished.
        client_hparams: The settings of the clients' optimizer.
        optimizer: The state of the server's optimizer.
        distributor: The state of the ``model_distributor``.
        aggregator: The state of the ``model_aggregator``, such as its clipping norm.

    Example:
        >>> import tff_secagg as sa
        >>> def rewound(state: sa.FedAvgState) -> sa.FedAvgState:
        ...     # Starts the learning rates again, and keeps the model.
        ...     return state._replace(round_number=0)
    """

    global_model_weights: tff.learning.models.ModelWeights
    round_number: np.int32
    client_hparams: Hparams
    optimizer: object
    distributor: object
    aggregator: object


def build_fed_avg(
    model_fn: Model,
    client_optimizer_fn: Optimizer,
    server_optimizer_fn: Optimizer | None = None,
    *,
    client_learning_rate_fn: Callable[[tf.Tensor], tf.Tensor] | None = None,
    model_distributor: tff.learning.templates.DistributionProcess | None = None,
    model_aggregator: AnyFactory | None = None,
    metrics_aggregator: MetricsAggregatorFn | None = None,
    private: bool | None = None,
    faulty_clients: bool = False,
    client_weighting: tff.learning.ClientWeighting | str = "num_examples",
    proximal_strength: float = 0.0,
) -> tff.learning.templates.LearningProcess:
    """Build FedAvg as a ``tff.learning.templates.LearningProcess``.

    By default everything that comes from a client goes through a secure sum. Arguments
    that TFF's ``build_weighted_fed_avg`` also has carry the same names.

    Args:
        model_fn: Builds a new ``tff.learning.models.VariableModel`` on each call.
            Or a ``FunctionalModel``, whose metrics gain a ``loss`` if they have none.
        client_optimizer_fn: A ``tff.learning.optimizers.Optimizer``, started afresh on
            each client in each round.
        server_optimizer_fn: Another; by default SGD at rate 1, which is simple
            averaging. Momentum gives FedAvgM and Adam gives FedAdam.
        client_learning_rate_fn: Maps the number of finished rounds, an int32 tensor,
            to the clients' learning rate.
        model_distributor: A ``tff.learning.templates.DistributionProcess`` for the
            model's weights; by default a simple broadcast.
        model_aggregator: A ``tff.aggregators`` factory that averages; by default
            ``robust_mean()``, which zeroes and clips updates by adaptive thresholds.
        metrics_aggregator: By default ``secure_metrics()``, or none when private.
        private: Sum nothing that depends on clients' data outside a privacy budget.
            By default true if the model's aggregator is one of our private ones, or
            wraps one. Set it yourself for TFF's private aggregators.
        faulty_clients: Each client's data is a pair ``(dataset, factor)``, and it
            multiplies its update by that factor: 1, or say NaN or 1e6.
        client_weighting: What a weighted aggregator gets for each client: the examples
            that it trained on (``"num_examples"``), or 1 (``"uniform"``). With
            ``"given"``, a client's data is ``(dataset, weight)``, and any factor goes
            between the two. TFF's ``ClientWeighting`` works too.
        proximal_strength: FedProx's μ. Clients add μ/2 times their squared distance
            from the round's model to their loss.

    Returns:
        The process, whose state is a `FedAvgState`. A round's metrics are ``broadcast``
        and ``aggregation`` (the distributor's and the aggregator's measurements),
        ``training`` (the model's metrics over all batches), ``round_number`` and
        ``effective_clients`` (contributors with an example and a finite update; under
        privacy, all contributors).

    Raises:
        InputError: An argument is of the wrong kind, or the process is private and its
            metrics are not.

    Example:
        >>> import tensorflow as tf, tensorflow_federated as tff, tff_secagg as sa
        >>> rows = tf.data.Dataset.from_tensors(([[1.0]], [[3.0]]))
        >>> def model_fn():
        ...     layer = tf.keras.layers.Dense(1, kernel_initializer="zeros")
        ...     loss = tf.keras.losses.MeanSquaredError()
        ...     model = tf.keras.Sequential([tf.keras.Input([1]), layer])
        ...     return tff.learning.models.from_keras_model(
        ...         model, loss, rows.element_spec
        ...     )
        >>> sgd = tff.learning.optimizers.build_sgdm(0.1)
        >>> process = sa.build_fed_avg(model_fn, sgd)
        >>> with sa.simulate():
        ...     state, metrics = process.next(process.initialize(), [rows] * 3)
        >>> print(metrics["training"]["loss"], state.round_number)
        9.0 1
    """
    steps = FedAvgSteps(
        model_fn, client_optimizer_fn, server_optimizer_fn, client_learning_rate_fn
    )
    weighting = Weighting.of(client_weighting)
    train = steps.client_training(
        scaled=faulty_clients, weighting=weighting, proximal_strength=proximal_strength
    )
    distributor = _distributor(model_distributor, steps.weights_type)
    aggregation = Aggregation(
        train.type_signature.result.update,
        model_aggregator,
        metrics_aggregator,
        private,
    )
    server = FedAvgServer(steps, aggregation, weighting, distributor.initialize)
    data_type = tff.FederatedType(train.type_signature.parameter[0], tff.CLIENTS)

    @federated(server.state_type, data_type)
    def next_round(
        state: tff.Value, client_data: tff.Value
    ) -> tff.learning.templates.LearningProcessOutput:
        sent = distributor.next(state.distributor, state.global_model_weights)
        hparams = tff.federated_map(
            tensorflow()(steps.hparams_for_round),
            (state.client_hparams, state.round_number),
        )
        sent_hparams = tff.federated_broadcast(hparams)
        local = tff.federated_map(train, (client_data, sent.result, sent_hparams))
        return server.step(state, local, hparams, sent.state, sent.measurements)

    return server.process(next_round, tff.learning.templates.LearningProcess)


class FedAvgServer:
    """The server's side of FedAvg, which `build_fed_buff` shares."""

    def __init__(
        self,
        steps: FedAvgSteps,
        aggregation: Aggregation,
        weighting: Weighting,
        first_distributor_state: Callable[[], tff.Value],
    ) -> None:
        if weighting is Weighting.GIVEN and not aggregation.mean.is_weighted:
            raise InputError(
                "This model_aggregator is unweighted, so it would ignore the weights "
                "of client_weighting='given'."
            )
        self._steps, self._aggregation = steps, aggregation

        def at_server(function: Callable[[], object]) -> tff.Value:
            return tff.federated_eval(tensorflow()(function), tff.SERVER)

        @federated()
        def initialize() -> tff.Value:
            state = FedAvgState(
                at_server(steps.initial_weights),
                tff.federated_value(np.int32(0), tff.SERVER),
                at_server(steps.initial_hparams),
                at_server(steps.initial_optimizer),
                first_distributor_state(),
                aggregation.mean.initialize(),
            )
            return tff.federated_zip(state)

        self._initialize = initialize
        self.state_type = initialize.type_signature.result

    def step(
        self,
        state: tff.Value,
        local: tff.Value,
        hparams: tff.Value,
        distributor_state: tff.Value,
        distributor_measurements: tff.Value,
    ) -> tff.learning.templates.LearningProcessOutput:
        """Average the clients' outcomes, and step the optimizer."""
        mean, metrics, effective_clients = self._aggregation.next(
            state.aggregator, local, self._steps.metric_finalizers
        )
        weights, optimizer, round_number = tff.federated_map(
            tensorflow()(self._steps.apply_update),
            (
                state.global_model_weights,
                state.optimizer,
                state.round_number,
                mean.result,
            ),
        )
        new_state = FedAvgState(
            weights, round_number, hparams, optimizer, distributor_state, mean.state
        )
        measurements = OrderedDict(
            broadcast=distributor_measurements,
            aggregation=mean.measurements,
            training=metrics,
            round_number=round_number,
            effective_clients=effective_clients,
        )
        return tff.learning.templates.LearningProcessOutput(
            tff.federated_zip(new_state), tff.federated_zip(measurements)
        )

    def process(
        self,
        next_round: tff.Computation,
        kind: type[tff.learning.templates.LearningProcess],
    ) -> tff.learning.templates.LearningProcess:
        """Add the getters and setters that TFF's ``LearningProcess`` has."""
        keras_back_to_eager()
        state_type, optimizer = self.state_type.member, self._steps.server_optimizer

        @tensorflow(state_type)
        def get_weights(state: FedAvgState) -> tff.learning.models.ModelWeights:
            return state.global_model_weights

        @tensorflow(state_type, state_type.global_model_weights)
        def set_weights(
            state: FedAvgState, weights: tff.learning.models.ModelWeights
        ) -> FedAvgState:
            return state._replace(global_model_weights=weights)

        @tensorflow(state_type)
        def get_hparams(state: FedAvgState) -> dict[str, Hparams]:
            server = optimizer.get_hparams(state.optimizer)
            return OrderedDict(client=state.client_hparams, server=server)

        @tensorflow(state_type, get_hparams.type_signature.result)
        def set_hparams(state: FedAvgState, hparams: dict[str, Hparams]) -> FedAvgState:
            changed = optimizer.set_hparams(state.optimizer, hparams["server"])
            return state._replace(client_hparams=hparams["client"], optimizer=changed)

        return kind(
            self._initialize,
            next_round,
            get_weights,
            set_weights,
            get_hparams_fn=get_hparams,
            set_hparams_fn=set_hparams,
        )


def _distributor(
    process: tff.learning.templates.DistributionProcess | None, weights_type: tff.Type
) -> tff.learning.templates.DistributionProcess:
    if process is None:
        return tff.learning.templates.build_broadcast_process(weights_type)
    if not isinstance(process, tff.templates.MeasuredProcess):
        raise InputError(
            "model_distributor must be a tff.learning.templates.DistributionProcess, "
            f"not a {type(process).__name__}."
        )
    return process
