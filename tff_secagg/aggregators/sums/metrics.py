"""Metrics aggregators for ``tff.learning``."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.adapters import UnweightedFactory
from tff_secagg.aggregators.compose.calls import Described, described
from tff_secagg.aggregators.compose.parts import Known, Part, Pending, Step
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Type, Value
from tff_secagg.aggregators.sums.encoding import MAX_BITS
from tff_secagg.aggregators.sums.fixed_point import FixedPointSum
from tff_secagg.bridge.marks import note_aggregator
from tff_secagg.errors import InputError
from tff_secagg.support import checks

_BOUND = 2**40


# What turns totals into metrics: a function for each name, or one for them all.
Finalizers: TypeAlias = (
    Mapping[str, Callable[[Struct], Tensor]] | Callable[[Struct], Mapping[str, Tensor]]
)
ModelFn: TypeAlias = Callable[[], tff.learning.models.VariableModel]


@described
def secure_metrics(bound: float | Mapping[str, float] = _BOUND) -> MetricsAggregator:
    """Return a ``metrics_aggregator`` that sums securely and then finalizes.

    A client whose metric is not finite is left out of that metric. The result has one
    more entry, ``secure_sum_measurements``, which counts such clients and the clipped.

    Args:
        bound: The largest size of a client's unfinalized metric, such as its summed
            loss: one number, or numbers by name. Metrics not named get 2⁴⁰. Floats
            travel in steps of 2⁻⁷³ of their bound.

    Returns:
        A `MetricsAggregator`. A metric that is finite on no client comes out as NaN.

    Raises:
        InputError: A bound is not positive and finite.

    Example:
        >>> import tff_secagg as sa
        >>> sa.secure_metrics({"loss": 1e6})
        secure_metrics({'loss': 1000000.0})
    """
    for value in bound.values() if isinstance(bound, Mapping) else [bound]:
        checks.positive("bound", value)
    return MetricsAggregator(_MetricsSum(bound))


@dataclasses.dataclass(frozen=True, repr=False)
class MetricsAggregator(Described):
    """What ``tff.learning`` algorithms take as ``metrics_aggregator``.

    `secure_metrics` and `private_metrics` return one.

    Example:
        >>> import numpy as np, tensorflow_federated as tff, tff_secagg as sa
        >>> aggregate = sa.secure_metrics()({"loss": lambda pair: pair[0] / pair[1]})
        >>> at_clients = tff.FederatedType({"loss": [np.float32] * 2}, tff.CLIENTS)
        >>> pool = tff.federated_computation(lambda x: aggregate(x), at_clients)
        >>> with sa.simulate():
        ...     out = pool([{"loss": [1, 1]}, {"loss": [2, 1]}, {"loss": [3, 2]}])
        >>> print(out["loss"])
        1.5
    """

    _sum: Part

    def __call__(
        self, metric_finalizers: Finalizers, local_unfinalized_metrics_type: Type = None
    ) -> tff.Computation:
        """Return the computation from the clients' metrics to the finalized ones."""

        def aggregate(metrics: Value) -> Value:
            note_aggregator(repr(self))
            metrics_type = tensors.numeric_type(metrics.type_signature.member)
            _check_finalizers(metric_finalizers, metrics_type)
            step = self._sum.build(Known(metrics_type))
            output = step.next(step.initialize(), Pending.of(metrics))

            def finalize(totals: Struct, *counts: Tensor) -> object:
                totals = tensors.pack(metrics_type, tensors.leaves(totals))
                finalized = self._released(_finalize(metric_finalizers, totals))
                if counts:
                    finalized["secure_sum_measurements"] = OrderedDict(
                        zip(output.measurements, counts, strict=True)
                    )
                return finalized

            return tensors.apply(finalize, output.result, *output.measurements.values())

        return tff.federated_computation(aggregate)

    def _released(
        self, finalized: OrderedDict[str, Tensor]
    ) -> OrderedDict[str, Tensor]:
        return finalized

    def process(
        self,
        model: ModelFn | tff.learning.models.FunctionalModel,
        metrics_fn: Callable[[], Iterable[tf.keras.metrics.Metric]] | None = None,
    ) -> tff.templates.AggregationProcess:
        """Return the ``metrics_aggregation_process`` for TFF's ``build_fed_eval``.

        It serves ``build_fed_recon_eval`` too.

        Args:
            model: The ``model_fn`` or ``FunctionalModel`` that is evaluated.
            metrics_fn: For a ``ReconstructionModel``, which has no metrics of its own,
                the one that ``build_fed_recon_eval`` is given.
        """
        with tf.Graph().as_default():
            finalizers, metrics = _metrics_of(model, metrics_fn)
            specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, metrics)
        return tff.learning.metrics.SumThenFinalizeFactory(
            lambda totals: self._released(_finalize(finalizers, totals)),
            inner_summation_factory=UnweightedFactory(self._sum),
        ).create(tff.types.tensorflow_to_type(specs))


def _metrics_of(
    source: ModelFn | tff.learning.models.FunctionalModel,
    metrics_fn: Callable[[], Iterable[tf.keras.metrics.Metric]] | None,
) -> tuple[Finalizers, Struct]:
    """Return a model's finalizers, and a sample of what they finalize."""
    models = tff.learning.models
    is_function = callable(source) and not isinstance(source, tf.keras.Model)
    model = source() if is_function else source
    if is_function and isinstance(model, models.ReconstructionModel):
        # TFF's reconstruction reports a mean loss after the metrics that it is given.
        metrics = [*(metrics_fn() if metrics_fn else ()), tf.keras.metrics.Mean("loss")]
        finalizer = tff.learning.metrics.create_keras_metric_finalizer
        return (
            OrderedDict((metric.name, finalizer(metric)) for metric in metrics),
            models.ReconstructionModel.read_metric_variables(metrics),
        )
    if metrics_fn is not None:
        raise InputError("metrics_fn is only for a ReconstructionModel.")
    if isinstance(source, models.FunctionalModel):
        return source.finalize_metrics, source.initialize_metrics_state()
    if is_function and isinstance(model, models.VariableModel):
        return model.metric_finalizers(), model.report_local_unfinalized_metrics()
    raise InputError(
        "model must be a function that builds a tff.learning.models.VariableModel or "
        f"ReconstructionModel, or a FunctionalModel, but is {source!r}."
    )


def _finalize(finalizers: Finalizers, totals: Struct) -> OrderedDict[str, Tensor]:
    if callable(finalizers):
        return OrderedDict(finalizers(totals))
    return OrderedDict((name, f(totals[name])) for name, f in finalizers.items())


def metric_names(metrics_type: Type, wanted: Iterable[str] = ()) -> list[str]:
    """Return the names of the metrics, among which the ``wanted`` ones must be."""
    is_struct = isinstance(metrics_type, tff.StructType)
    names = list(tff.structure.name_list(metrics_type)) if is_struct else []
    if not is_struct or len(names) != len(metrics_type):
        raise InputError(f"Metrics must have names, but their type is {metrics_type}.")
    if unknown := sorted(set(wanted) - set(names)):
        raise InputError(f"There are no metrics named {unknown}, only {names}.")
    return names


def _check_finalizers(finalizers: Finalizers, metrics_type: Type) -> None:
    names = metric_names(metrics_type)
    if not callable(finalizers) and set(finalizers) != set(names):
        raise InputError(
            f"The finalizers are for {list(finalizers)}, but the metrics are {names}."
        )


@dataclasses.dataclass(frozen=True)
class _MetricsSum:
    """Sums each metric over the clients where it is finite."""

    bound: float | Mapping[str, float]

    def build(self, known: Known) -> Step:
        if isinstance(self.bound, Mapping):
            names = metric_names(known.value_type, self.bound)
            bound = [self.bound.get(name, _BOUND) for name in names]
        else:
            bound = [self.bound] * len(metric_names(known.value_type))
        total = FixedPointSum(bound, bits=MAX_BITS).build(
            dataclasses.replace(known, finite=True)
        )

        def screen(metrics: Struct) -> object:
            groups = [tensors.leaves(metric) for metric in metrics]
            finite = [tensors.all_finite(group) for group in groups]
            cleaned = [
                tf.where(usable, tensor, tf.zeros_like(tensor))
                for group, usable in zip(groups, finite, strict=True)
                for tensor in group
            ]
            flags = [tensors.any_of([~usable for usable in finite]), *finite]
            return tensors.pack(known.value_type, cleaned), tensors.as_count(flags)

        def finish(totals: Struct, counts: Tensor) -> object:
            nonfinite, *usable = tf.unstack(counts)
            # If no client's metric was finite, a total of zero would look like data.
            marked = [
                tf.where((nonfinite > 0) & (count < 1), _nan(tensor), tensor)
                if tensor.dtype.is_floating
                else tensor
                for metric, count in zip(totals, usable, strict=True)
                for tensor in tensors.leaves(metric)
            ]
            return tensors.pack(known.value_type, marked), nonfinite

        def next_fn(state: Value, pending: Pending) -> Output:
            cleaned, flags = tensors.apply(screen, pending.value)
            output = total.next(state, Pending(cleaned, pending.terms))
            counts = tff.federated_secure_sum(flags, 1)
            result, nonfinite = tensors.apply(finish, output.result, counts)
            measurements = {
                name: output.measurements[name]
                for name in ("upper_clipped_count", "lower_clipped_count")
            }
            return Output(
                output.state, result, {"nonfinite_count": nonfinite, **measurements}
            )

        return Step(total.initialize, next_fn)


def _nan(like: Tensor) -> Tensor:
    return tf.constant(float("nan"), like.dtype)
