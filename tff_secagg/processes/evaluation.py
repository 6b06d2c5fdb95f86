"""Federated evaluation whose metrics meet only in a secure sum."""

from __future__ import annotations

import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.sums.metrics import secure_metrics
from tff_secagg.processes.local import LocalModel
from tff_secagg.processes.typed import MetricsAggregatorFn, Model, federated, tensorflow


def build_federated_evaluation(
    model_fn: Model, *, metrics_aggregator: MetricsAggregatorFn | None = None
) -> tff.Computation:
    """Build a computation ``(weights, client_data) -> metrics``.

    Args:
        model_fn: Builds a new ``tff.learning.models.VariableModel`` on each call.
            Or a ``FunctionalModel``, whose metrics gain a ``loss`` if they have none.
        metrics_aggregator: By default ``secure_metrics()``.

    Returns:
        The computation. Its metrics are pooled over all clients' examples.

    Raises:
        InputError: ``model_fn`` is neither.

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
        >>> evaluate = sa.build_federated_evaluation(model_fn)
        >>> weights = tff.learning.models.ModelWeights(([[1.0]], [0.0]), ())
        >>> with sa.simulate():
        ...     print(evaluate(weights, [rows] * 3)["loss"])
        4.0
    """
    if metrics_aggregator is None:
        metrics_aggregator = secure_metrics()
    with tf.Graph().as_default():
        sample = LocalModel(model_fn)
        aggregate = metrics_aggregator(sample.model.metric_finalizers())
    weights_type = tff.learning.models.weights_type_from_model(sample.model)

    @tensorflow(weights_type, sample.data_type)
    def evaluate_locally(
        weights: tff.learning.models.ModelWeights, dataset: tf.data.Dataset
    ) -> object:
        return LocalModel(model_fn).evaluate(weights, dataset)

    @federated(
        tff.FederatedType(weights_type, tff.SERVER),
        tff.FederatedType(sample.data_type, tff.CLIENTS),
    )
    def evaluate(weights: tff.Value, client_data: tff.Value) -> tff.Value:
        sent = tff.federated_broadcast(weights)
        return aggregate(tff.federated_map(evaluate_locally, (sent, client_data)))

    return evaluate
