"""What every kind of federated averaging does with the outcome of clients' training.

That outcome has four fields: a client's ``update``, its ``weight``, its unfinalized
``metrics``, and ``effective``, which is 1 if it had data and its update is finite.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose.adapters import AnyFactory
from tff_secagg.aggregators.factories import robust_mean
from tff_secagg.aggregators.privacy.noisy_metrics import no_metrics
from tff_secagg.aggregators.sums.metrics import Finalizers, secure_metrics
from tff_secagg.bridge.marks import adds_noise
from tff_secagg.bridge.noise_flow import exposes_its_argument
from tff_secagg.errors import InputError
from tff_secagg.processes.typed import MetricsAggregatorFn, federated


class Aggregation:
    """The mean of the updates, and whether the process is private.

    The arguments are those of `build_fed_avg`.
    """

    def __init__(
        self,
        update_type: tff.Type,
        model_aggregator: AnyFactory | None,
        metrics_aggregator: MetricsAggregatorFn | None,
        private: bool | None,
    ) -> None:
        if model_aggregator is None:
            model_aggregator = robust_mean()
        self.mean = _created(model_aggregator, update_type)
        if private is None:
            private = adds_noise(self.mean.next)
        self.private = private
        if metrics_aggregator is None:
            metrics_aggregator = no_metrics() if private else secure_metrics()
        self.metrics_aggregator = metrics_aggregator

    def next(
        self, state: tff.Value, local: tff.Value, finalizers: Finalizers
    ) -> tuple[tff.templates.MeasuredProcessOutput, tff.Value, tff.Value]:
        """Return the mean's output, the metrics and the number of effective clients."""
        aggregate_metrics = self.metrics_aggregator(finalizers)
        if self.private:
            _check_metrics_are_private(aggregate_metrics, local.metrics.type_signature)
        if self.mean.is_weighted:
            mean = self.mean.next(state, local.update, local.weight)
        else:
            mean = self.mean.next(state, local.update)
        effective = local.effective
        if self.private:  # Even whether a client had usable data must stay hidden.
            effective = tff.federated_value(1, tff.CLIENTS)
        effective_clients = tff.federated_secure_sum(effective, 1)
        return mean, aggregate_metrics(local.metrics), effective_clients


def outcome(
    update: Sequence[tf.Tensor], examples: tf.Tensor, weight: tf.Tensor, metrics: object
) -> OrderedDict[str, object]:
    """Return a client's outcome, inside its graph."""
    floats = [change for change in update if change.dtype.is_floating]
    finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in floats])
    effective = tf.cast((examples > 0) & finite, tf.int32)
    return OrderedDict(
        update=update, weight=weight, effective=effective, metrics=metrics
    )


def _created(
    factory: AnyFactory, update_type: tff.Type
) -> tff.templates.AggregationProcess:
    if isinstance(factory, tff.aggregators.WeightedAggregationFactory):
        return factory.create(update_type, tff.TensorType(np.float32))
    if isinstance(factory, tff.aggregators.UnweightedAggregationFactory):
        return factory.create(update_type)
    raise InputError(
        "model_aggregator must be a tff.aggregators factory such as robust_mean(), "
        f"not a {type(factory).__name__}."
    )


def _check_metrics_are_private(aggregate: object, at_clients: tff.Type) -> None:
    """Refuse an aggregation of metrics that releases any of them without noise."""
    if callable(aggregate):
        traced = federated(at_clients)(lambda metrics: aggregate(metrics))
        if not exposes_its_argument(traced):
            return
    raise InputError(
        "These training metrics would be outside the privacy budget. Use "
        "private_metrics(), or pass private=False to release them all the same."
    )
