"""Metrics for private training: noised and accounted for, or not summed at all."""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.accounting.costs import Costs, Gaussian
from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.calls import described
from tff_secagg.aggregators.compose.chain import (
    Built,
    Chain,
    Known,
    Pending,
    Sum,
)
from tff_secagg.aggregators.compose.tensors import (
    Output,
    Struct,
    Tensor,
    Type,
    Value,
    double,
)
from tff_secagg.aggregators.privacy.accounting import PrivateAggregator
from tff_secagg.aggregators.privacy.release import NoisyRelease
from tff_secagg.aggregators.sums.encoding import LANE_BITS, Rounding
from tff_secagg.aggregators.sums.fixed_point import FixedPointSum
from tff_secagg.aggregators.sums.metrics import (
    Finalizers,
    MetricsAggregator,
    metric_names,
)
from tff_secagg.errors import InputError
from tff_secagg.support import checks


@described
def no_metrics() -> NoMetrics:
    """Return a ``metrics_aggregator`` that sums nothing, and so costs nothing.

    Returns:
        A `PrivateAggregator` whose metrics are empty.

    Example:
        >>> import tff_secagg as sa
        >>> sa.no_metrics().epsilon(rounds=100, delta=1e-5)
        0.0
    """
    return NoMetrics()


class NoMetrics(PrivateAggregator):
    """A ``metrics_aggregator`` whose ε is zero."""

    def __call__(
        self, metric_finalizers: Finalizers, local_unfinalized_metrics_type: Type = None
    ) -> tff.Computation:
        """Return a computation that ignores the clients' metrics."""
        return tff.federated_computation(lambda _: tensors.at_server(OrderedDict()))

    def _costs(self) -> Costs:
        return ()


@described
def private_metrics(
    noise_multiplier: float, clip: Mapping[str, float]
) -> PrivateMetrics:
    """Return a ``metrics_aggregator`` with Gaussian noise from the server.

    Args:
        noise_multiplier: Noise over sensitivity, for all the metrics together.
        clip: For each metric to report, the largest L2 norm of a client's unfinalized
            numbers, such as its summed loss and its count of examples. Scaling both
            keeps their ratio. Metrics not named are not summed.

    Returns:
        A `MetricsAggregator` that is a `PrivateAggregator` too. With k metrics, each
        gets √k times the noise.

    Raises:
        InputError: ``clip`` names no metric, or a number is out of range.

    Example:
        >>> import tff_secagg as sa
        >>> sa.private_metrics(5.0, {"loss": 200}).epsilon(rounds=10, delta=1e-5) < 3
        True
    """
    multiplier = checks.within("noise_multiplier", noise_multiplier, 0)
    if not isinstance(clip, Mapping) or not clip:
        raise InputError(
            "clip must map each metric to report to its clipping norm, such as "
            f"{{'loss': 100}}, but is {clip!r}."
        )
    norms = {name: checks.positive(f"clip[{name!r}]", clip[name]) for name in clip}
    return PrivateMetrics(_NoisyMetricsSum(float(multiplier), norms))


@dataclasses.dataclass(frozen=True)
class _NoisyMetricsSum(Sum):
    """Clips each named metric to its norm, sums it, and adds noise at the server."""

    noise_multiplier: float
    norms: Mapping[str, float]

    def build(self, known: Known) -> Built:
        names = metric_names(known.value_type, self.norms)
        # Each metric is scaled to a norm of at most 1.
        sensitivity = np.float64(math.sqrt(len(self.norms)))
        unit_type = tff.StructType(
            [
                tff.TensorType(np.float64, leaf.shape)
                for name in names
                if name in self.norms
                for leaf in tensors.leaves(known.value_type[name])
            ]
        )
        exact = FixedPointSum(1, bits=LANE_BITS, rounding=Rounding.TOWARDS_ZERO)
        steps = Chain((NoisyRelease(Gaussian(self.noise_multiplier)),), exact)
        total = steps.build(Known(unit_type, wide=True, finite=True, counts=False))

        def to_unit_balls(metrics: Struct) -> list[Tensor]:
            units = []
            for name in filter(self.norms.__contains__, names):
                group = [double(tensor) for tensor in tensors.leaves(metrics[name])]
                norm = tensors.norm(group, 2)
                factor = tensors.SHRINK / tf.maximum(norm, double(self.norms[name]))
                factor = tf.where(tf.math.is_finite(norm), factor, double(0))
                units += [tensors.times(tensor, factor) for tensor in group]
            return units

        def rescale(totals: Struct) -> object:
            remaining = iter(tensors.leaves(totals))
            noisy = []
            for name in names:
                for leaf in tensors.leaves(known.value_type[name]):
                    if name in self.norms:
                        tensor = next(remaining) * self.norms[name]
                    else:
                        tensor = tf.zeros(leaf.shape, tf.float64)
                    noisy.append(tensors.cast_nearest(tensor, tf.as_dtype(leaf.dtype)))
            return tensors.pack(known.value_type, noisy)

        def next_fn(state: Value, pending: Pending) -> Output:
            units = tensors.apply(to_unit_balls, pending.value)
            limit = tensors.at_server(sensitivity)
            output = total.next(state, Pending(units, pending.terms, limit))
            return Output(output.state, tensors.apply(rescale, output.result), {})

        return Built(total.initialize, next_fn)


@dataclasses.dataclass(frozen=True, repr=False)
class PrivateMetrics(MetricsAggregator, PrivateAggregator):
    """A ``metrics_aggregator`` with a method ``epsilon``."""

    _sum: _NoisyMetricsSum

    def _released(
        self, finalized: OrderedDict[str, Tensor]
    ) -> OrderedDict[str, Tensor]:
        return OrderedDict(
            (name, value)
            for name, value in finalized.items()
            if name in self._sum.norms
        )

    def _costs(self) -> Costs:
        return (Gaussian(self._sum.noise_multiplier),)
