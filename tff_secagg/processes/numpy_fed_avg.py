"""Federated averaging for clients that train in any library, and return NumPy arrays.

The round is a TFF computation, like that of `build_fed_avg`. It broadcasts the weights,
and takes what each client made of them as an argument. `fit.py` computes that argument,
in the client's turn.

A computation's type must name its metrics, and only ``fit`` knows them. So unless they
are given, the first client of the first round is trained ahead of the others.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose.adapters import AnyFactory
from tff_secagg.aggregators.privacy.noisy_metrics import NoMetrics, PrivateMetrics
from tff_secagg.bridge.client_code import ClientCode, RunsClientCode
from tff_secagg.errors import InputError
from tff_secagg.processes.aggregation import Aggregation, outcome
from tff_secagg.processes.checks import checked_server_optimizer
from tff_secagg.processes.fit import EXAMPLES, Array, CheckedFit, Fit, WeightsLayout
from tff_secagg.processes.typed import (
    Hparams,
    MetricsAggregatorFn,
    Optimizer,
    federated,
    tensorflow,
)
from tff_secagg.support import checks


class NumpyState(NamedTuple):
    """The server's state. The weights are a flat list, and must come first."""

    weights: list[Array]
    round_number: np.int32
    optimizer: object
    aggregator: object


def build_numpy_fed_avg(
    fit: Fit,
    weights: object,
    server_optimizer_fn: Optimizer | None = None,
    *,
    model_aggregator: AnyFactory | None = None,
    metrics_aggregator: MetricsAggregatorFn | None = None,
    private: bool | None = None,
    metric_names: Iterable[str] | None = None,
    concurrent: bool | None = None,
) -> NumpyFedAvg:
    """Build FedAvg around a training function of your own, in any library.

    Args:
        fit: ``fit(weights, client)`` trains on one client's data, which may be any
            object. It returns the new weights, the number of examples, and a dict of
            numbers such as the mean loss. It runs once for each client in a round, and
            may change the arrays that it gets.
        weights: The first weights: a list or dict of arrays, or one array. Integer
            arrays move by their mean change, and not by the optimizer.
        server_optimizer_fn: As for `build_fed_avg`.
        model_aggregator: Likewise. A weighted one weights clients by their examples.
        metrics_aggregator: Likewise.
        private: Likewise.
        metric_names: The metrics to average. By default they are all that ``fit``
            returns, which its very first call tells. That call runs in this process.
        concurrent: Whether ``fit`` runs on several threads at once. By default it does,
            unless it or a client's data reaches what may be a shared model.

    Returns:
        A process for `simulate` and `run_experiment`, with ``initialize``, ``next``,
        ``get_model_weights`` and ``set_model_weights``. A round's metrics are those of
        `build_fed_avg`. Each of ``fit``'s is a mean, weighted by the examples.

    Raises:
        InputError: An argument is of the wrong kind. ``next`` raises it if ``fit``
            returns something else, and `ExecutionError` if ``fit`` raises. Both name
            the client.

    Example:
        >>> import numpy as np, tff_secagg as sa
        >>> def fit(weights, readings):
        ...     error = np.mean(readings) - weights
        ...     return weights + error, len(readings), {"loss": error**2}
        >>> process = sa.build_numpy_fed_avg(fit, np.float32(0))
        >>> with sa.simulate():
        ...     state = process.initialize()
        ...     state, metrics = process.next(state, [[0.25], [0.75], [0.5, 0.5]])
        >>> print(process.get_model_weights(state), metrics["training"]["loss"])
        0.5 0.28125
    """
    if not callable(fit):
        raise InputError(
            f"fit must be a function (weights, client), not a {type(fit).__name__}."
        )
    layout = WeightsLayout(weights)
    optimizer = checked_server_optimizer(server_optimizer_fn)
    try:
        aggregation = Aggregation(
            layout.type, model_aggregator, metrics_aggregator, private
        )
    except InputError as error:
        if not layout.integer_names:
            raise
        raise InputError(
            f"{error} The integers are {', '.join(layout.integer_names)}."
        ) from None
    names = _known_names(metric_names, aggregation.metrics_aggregator)
    if concurrent is not None:
        concurrent = checks.flag("concurrent", concurrent)
    first = [np.array(one) for one in layout.flatten(weights, "weights")]
    return NumpyFedAvg(fit, layout, first, optimizer, aggregation, names, concurrent)


def _known_names(given: Iterable[str] | None, aggregator: object) -> list[str] | None:
    """Return the metrics to sum, if that does not depend on ``fit``."""
    if isinstance(aggregator, NoMetrics | PrivateMetrics) and given:
        raise InputError(
            "A private process averages only the metrics that its metrics_aggregator "
            "names. Give private_metrics(), and leave metric_names out."
        )
    if isinstance(aggregator, NoMetrics):
        return []
    if isinstance(aggregator, PrivateMetrics):
        given = aggregator._sum.norms
    if given is None:
        return None
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"metric_names must be a list of names, not {given!r}.")
    return [name for name in given if name != EXAMPLES]


class NumpyFedAvg:
    """The process that `build_numpy_fed_avg` returns.

    Attributes:
        computation: The round, as ``audit`` takes it. It is None until the metrics'
            names are known, which they are from the start in a private process.
        first_state: The computation behind ``initialize``.
    """

    def __init__(
        self,
        fit: Fit,
        layout: WeightsLayout,
        first: list[Array],
        optimizer: Optimizer,
        aggregation: Aggregation,
        names: list[str] | None,
        concurrent: bool | None,
    ) -> None:
        self._fit, self._layout, self._first = fit, layout, first
        self._optimizer, self._aggregation = optimizer, aggregation
        self._concurrent = concurrent
        self._floats = [at for at, one in enumerate(first) if one.dtype.kind == "f"]
        self.first_state = self._traced_initialize()
        if names is None and aggregation.private:
            names = []
        self._takes_all_metrics = names is None
        self._names = names
        self.computation = None if names is None else self._traced_round(names)

    def initialize(self) -> NumpyState:
        """Return the first state."""
        state: NumpyState = self.first_state(self._first)
        return state

    def next(
        self, state: NumpyState, clients: Sequence[object]
    ) -> tff.learning.templates.LearningProcessOutput:
        """Run a round on a sequence with each client's data."""
        context = tff.framework.get_context_stack().current
        if not isinstance(context, RunsClientCode):
            raise InputError("This process runs only inside `with sa.simulate():`.")
        if isinstance(clients, Mapping | str) or not isinstance(clients, Sized):
            raise InputError(
                "clients must be a list with each client's data, not a "
                f"{type(clients).__name__}."
            )
        fit = CheckedFit(
            self._fit,
            self._layout,
            self._names,
            self._takes_all_metrics,
            self._concurrent,
        )
        if self.computation is None:
            fit.run_ahead(state.weights, clients, context._ids_of(len(clients)))
            if fit.names is not None:
                self._names, self.computation = fit.names, self._traced_round(fit.names)
        computation = self.computation or self._traced_round([])
        code = ClientCode(fit, clients, len(self._first), fit.decide_on_threads())
        return computation(state, code)

    def get_model_weights(self, state: NumpyState) -> object:
        """Return the weights, in the containers in which they were given."""
        return self._layout.pack([np.array(one) for one in state.weights])

    def set_model_weights(self, state: NumpyState, weights: object) -> NumpyState:
        """Return the state with other weights."""
        arrays = self._layout.flatten(weights, "weights")
        return state._replace(weights=[np.array(one) for one in arrays])

    def get_hparams(self, state: NumpyState) -> dict[str, Hparams]:
        """Return the settings of the server's optimizer."""
        return {"server": self._optimizer.get_hparams(state.optimizer)}

    def _traced_initialize(self) -> tff.Computation:
        def first_optimizer() -> object:
            floats = [self._first[at] for at in self._floats]
            specs = [tf.TensorSpec(one.shape, one.dtype) for one in floats]
            return self._optimizer.initialize(specs)

        # The weights are an argument, since a graph can hold only 2 GB of constants.
        @federated(tff.FederatedType(self._layout.type, tff.SERVER))
        def initialize(weights: tff.Value) -> tff.Value:
            state = NumpyState(
                weights,
                tff.federated_value(np.int32(0), tff.SERVER),
                tff.federated_eval(tensorflow()(first_optimizer), tff.SERVER),
                self._aggregation.mean.initialize(),
            )
            return tff.federated_zip(state)

        return initialize

    def _traced_round(self, names: list[str]) -> tff.Computation:
        fitted_type = self._layout.type, np.float64, (np.float64, [len(names)])

        def as_outcome(start: list[tf.Tensor], fitted: Sequence[tf.Tensor]) -> object:
            trained, examples, values = fitted
            totals = tf.unstack(tf.math.multiply_no_nan(values, examples))
            weight = tf.cast(examples, tf.float32)
            metrics = OrderedDict(
                (name, [tf.cast(total, tf.float32), weight])
                for name, total in zip(names, totals, strict=True)
            )
            metrics[EXAMPLES] = [tf.cast(tf.round(examples), tf.int64)]
            update = [a - b for a, b in zip(start, trained, strict=True)]
            return outcome(update, examples, weight, metrics)

        finalizers = OrderedDict(
            (name, lambda sums: sums[0] / sums[1]) for name in names
        )
        finalizers[EXAMPLES] = lambda sums: sums[0]

        @federated(
            self.first_state.type_signature.result,
            tff.FederatedType(fitted_type, tff.CLIENTS),
        )
        def next_round(
            state: tff.Value, fitted: tff.Value
        ) -> tff.learning.templates.LearningProcessOutput:
            start = tff.federated_broadcast(state.weights)
            local = tff.federated_map(tensorflow()(as_outcome), (start, fitted))
            mean, metrics, effective_clients = self._aggregation.next(
                state.aggregator, local, finalizers
            )
            weights, optimizer, round_number = tff.federated_map(
                tensorflow()(self._stepped),
                (state.weights, state.optimizer, state.round_number, mean.result),
            )
            measurements = OrderedDict(
                aggregation=mean.measurements,
                training=metrics,
                round_number=round_number,
                effective_clients=effective_clients,
            )
            new_state = NumpyState(weights, round_number, optimizer, mean.state)
            return tff.learning.templates.LearningProcessOutput(
                tff.federated_zip(new_state), tff.federated_zip(measurements)
            )

        return next_round

    def _stepped(
        self,
        weights: list[tf.Tensor],
        optimizer_state: object,
        round_number: tf.Tensor,
        update: list[tf.Tensor],
    ) -> object:
        """Step the optimizer on the floats, and move integers by their mean change."""
        optimizer_state, floats = self._optimizer.next(
            optimizer_state,
            [weights[at] for at in self._floats],
            [update[at] for at in self._floats],
        )
        stepped = dict(zip(self._floats, floats, strict=True))
        moved = [
            stepped[at] if at in stepped else weights[at] - update[at]
            for at in range(len(weights))
        ]
        return moved, optimizer_state, round_number + 1
