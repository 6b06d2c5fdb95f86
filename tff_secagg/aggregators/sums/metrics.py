"""Metrics aggregators for ``tff.learning``.

A client reports unfinalized metrics, such as its summed loss and its number of
examples. Those are summed securely, and the server then finalizes them, for instance by
dividing. Each metric is screened on its own, so a client whose loss is NaN still counts
in the accuracy.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.adapters import UnweightedFactory
from tff_secagg.aggregators.compose.calls import Described, described
from tff_secagg.aggregators.compose.chain import (
    Built,
    Chain,
    Known,
    Pending,
    Sum,
)
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Type, Value
from tff_secagg.aggregators.norms import lone_client
from tff_secagg.aggregators.sums.encoding import MAX_BITS, bits_of_digits
from tff_secagg.aggregators.sums.fixed_point import MAX_INTEGER, FixedPointSum
from tff_secagg.bridge.marks import note_aggregator
from tff_secagg.errors import InputError
from tff_secagg.support import checks

# Without a bound, floats cover all of float32, in steps of 2⁻⁷³.
_ANY_FLOAT, _BITS = 2.0**128, bits_of_digits(6)


# What turns totals into metrics: a function for each name, or one for them all.
Finalizers: TypeAlias = (
    Mapping[str, Callable[[Struct], Tensor]] | Callable[[Struct], Mapping[str, Tensor]]
)
ModelFn: TypeAlias = Callable[[], tff.learning.models.VariableModel]


@described
def secure_metrics(
    bound: float | Mapping[str, float] | None = None,
) -> MetricsAggregator:
    """Return a ``metrics_aggregator`` that sums securely and then finalizes.

    A client whose metric is not finite is left out of that metric. The result has one
    more entry, ``secure_sum_measurements``, whose ``nonfinite_count`` counts such
    clients.

    Args:
        bound: The largest size of a client's unfinalized metric, such as its summed
            loss: one number, or numbers by name. A larger one is an error. By default
            any float32 fits, and integers up to 2⁴⁰. Under `Verified`, clients prove
            it.

    Returns:
        A `MetricsAggregator`. A metric comes out as NaN if it is finite on no client,
        or if it would be one client's where ``min_clients`` asks for more.

    Raises:
        InputError: A bound is not positive and finite.

    Example:
        >>> import tff_secagg as sa
        >>> sa.secure_metrics({"loss": 1e6})
        secure_metrics({'loss': 1000000.0})
    """
    if isinstance(bound, Mapping):
        for value in bound.values():
            checks.positive("bound", value)
    elif bound is not None:
        checks.positive("bound", bound)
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

    _sum: Sum

    def __call__(
        self, metric_finalizers: Finalizers, local_unfinalized_metrics_type: Type = None
    ) -> tff.Computation:
        """Return the computation from the clients' metrics to the finalized ones."""

        def aggregate(metrics: Value) -> Value:
            note_aggregator(repr(self))
            metrics_type = tensors.numeric_type(metrics.type_signature.member)
            _check_finalizers(metric_finalizers, metrics_type)
            built = self._sum.build(Known(metrics_type))
            output = built.next(built.initialize(), Pending.of(metrics))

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
        """Return the metrics to report. Private metrics report only some."""
        return finalized

    def process(
        self,
        model: ModelFn | tff.learning.models.FunctionalModel,
        metrics_fn: Callable[[], Iterable[tf.keras.metrics.Metric]] | None = None,
    ) -> tff.templates.AggregationProcess:
        """Return the ``metrics_aggregation_process`` for TFF's ``build_fed_eval``.

        It serves ``build_fed_recon_eval`` too. A metric that is not finite on some
        client is NaN.

        Args:
            model: The ``model_fn`` or ``FunctionalModel`` that is evaluated.
            metrics_fn: For a ``ReconstructionModel``, which has no metrics of its own,
                the one that ``build_fed_recon_eval`` is given.
        """
        with tf.Graph().as_default():
            finalizers, metrics = _metrics_of(model, metrics_fn)
            specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, metrics)
        total = self._sum
        if isinstance(total, _MetricsSum):  # TFF reports no count of clients left out.
            total = dataclasses.replace(total, leaves_out=False)
        return tff.learning.metrics.SumThenFinalizeFactory(
            lambda totals: self._released(_finalize(finalizers, totals)),
            inner_summation_factory=UnweightedFactory(Chain((), total)),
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
        given = list(metrics_fn()) if metrics_fn else []
        metrics = [*given, tf.keras.metrics.Mean("loss")]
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
class _MetricsSum(Sum):
    """Sums each metric over the clients where it is finite.

    Attributes:
        leaves_out: Otherwise one client whose metric is not finite makes it NaN.
    """

    bound: float | Mapping[str, float] | None
    leaves_out: bool = True

    def _bounds(self, metrics_type: Type) -> list[float]:
        """Return the bound of each tensor."""
        given: Mapping[str, float] = {}
        if isinstance(self.bound, Mapping):
            given = self.bound
        elif self.bound:
            given = dict.fromkeys(metric_names(metrics_type), self.bound)
        names = metric_names(metrics_type, given)
        bounds = []
        for name, metric in zip(names, metrics_type, strict=True):
            for dtype in tensors.dtypes(metric):
                widest = _ANY_FLOAT if dtype.is_floating else MAX_INTEGER
                bounds.append(given.get(name) or widest)
        return bounds

    def build(self, known: Known) -> Built:
        leaves = tensors.leaves(known.value_type)
        bounds = self._bounds(known.value_type)
        bundles = _bundles(leaves, bounds)
        flat_type = tff.StructType([_sent_type(leaves, bundle) for bundle in bundles])
        total = FixedPointSum(
            [bounds[bundle[0]] for bundle in bundles],
            precise=True,
            clips=False,
            precise_bits=_BITS if _ANY_FLOAT in bounds else MAX_BITS,
        ).build(dataclasses.replace(known, value_type=flat_type, finite=True))

        def screen(metrics: Struct) -> object:
            groups = [tensors.leaves(metric) for metric in metrics]
            finite = [tensors.all_finite(group) for group in groups]
            cleaned = [
                _widened(tf.where(usable, tensor, tf.zeros_like(tensor)))
                for group, usable in zip(groups, finite, strict=True)
                for tensor in group
            ]
            # A client with no examples does not count towards min_clients.
            has_data = True
            if "num_examples" in metric_names(known.value_type):
                has_data = tf.reduce_any(tensors.leaves(metrics["num_examples"])[0] > 0)
            broken = [~usable for usable in finite]
            counted = [usable & has_data for usable in finite]
            sent = [tensors.joined([cleaned[at] for at in one]) for one in bundles]
            return sent, [
                tensors.as_count(tensors.any_of(broken)),
                tensors.as_count(broken),
                tensors.as_count(counted),
                lone_client.minimum_flag(),
            ]

        def finish(totals: Struct, counts: Struct) -> object:
            nonfinite, *by_metric, minimum = counts
            by_position: dict[int, Tensor] = {}
            for bundle, summed in zip(bundles, totals, strict=True):
                parts = tf.unstack(summed) if len(bundle) > 1 else [summed]
                by_position.update(zip(bundle, parts, strict=True))
            sums, released = (by_position[at] for at in range(len(leaves))), []
            for metric, broken, count in zip(
                known.value_type, *map(tf.unstack, by_metric), strict=True
            ):
                # A total of zero from no client would look like data.
                spoiled = (broken > 0) & ((count < 1) | (not self.leaves_out))
                unusable = spoiled | lone_client.is_alone(count, minimum)
                for dtype in tensors.dtypes(metric):
                    tensor = tf.cast(next(sums), dtype)
                    if dtype.is_floating:
                        tensor = tf.where(unusable, _nan(tensor), tensor)
                    released.append(tensor)
            return tensors.pack(known.value_type, released), nonfinite

        def next_fn(state: Value, pending: Pending) -> Output:
            cleaned, flags = tensors.apply(screen, pending.value)
            output = total.next(state, Pending(cleaned, pending.terms))
            counts = tff.federated_secure_sum(flags, 1)
            result, nonfinite = tensors.apply(finish, output.result, counts)
            return Output(output.state, result, {"nonfinite_count": nonfinite})

        return Built(total.initialize, next_fn)


def _bundles(leaves: list[Type], bounds: list[float]) -> list[list[int]]:
    """Return the positions of the tensors that are sent as one.

    Those are the float scalars of one bound. A float takes several integer tensors,
    and each has a fixed cost in a client's turn.
    """
    alone, scalars = [], defaultdict[float, list[int]](list)
    for at, (leaf, bound) in enumerate(zip(leaves, bounds, strict=True)):
        if leaf.shape == () and tf.as_dtype(leaf.dtype).is_floating:
            scalars[bound].append(at)
        else:
            alone.append([at])
    return [*scalars.values(), *alone]


def _sent_type(leaves: list[Type], bundle: list[int]) -> Type:
    first = leaves[bundle[0]]
    if not tf.as_dtype(first.dtype).is_floating:
        return first
    # As float64, since the sum of a diverging loss may pass the largest float32.
    return tff.TensorType(np.float64, [len(bundle)] if bundle[1:] else first.shape)


def _widened(tensor: Tensor) -> Tensor:
    if tensor.dtype.is_floating:
        return tensors.double(tensor)
    return tensor


def _nan(like: Tensor) -> Tensor:
    return tf.constant(float("nan"), like.dtype)
