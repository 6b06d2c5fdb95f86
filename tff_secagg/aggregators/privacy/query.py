"""Any ``tensorflow_privacy`` sum query, over the secure sum.

TFF's ``DifferentiallyPrivateFactory`` runs the query, with our chain as the sum of its
records. The query adds the noise in its own code, so its cost is found by running it on
an empty sum and reading the event that it reports. `query_checks.py` then looks for
reasons to doubt that event.
"""

from __future__ import annotations

import math

import attrs
import dp_accounting
import tensorflow as tf
import tensorflow_federated as tff
import tensorflow_privacy as tfp
import wrapt

from tff_secagg.accounting.costs import Costs, Gaussian, of_event, to_text
from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.adapters import UnweightedFactory
from tff_secagg.aggregators.compose.calls import described
from tff_secagg.aggregators.compose.chain import (
    Chain,
    Known,
)
from tff_secagg.aggregators.compose.tensors import Output, Type, Value
from tff_secagg.aggregators.norms.screen import EnsureFinite
from tff_secagg.aggregators.privacy import query_checks
from tff_secagg.aggregators.privacy.accounting import PrivateAggregator
from tff_secagg.aggregators.privacy.release import Uncounted, WithinSensitivity
from tff_secagg.aggregators.sums.encoding import Rounding
from tff_secagg.aggregators.sums.fixed_point import FixedPointSum
from tff_secagg.bridge.mark_types import Declaration, SecretNormals, SecretState
from tff_secagg.bridge.marks import marked, marked_tensors
from tff_secagg.errors import InputError


@described
def private_query(
    query: tfp.SumAggregationDPQuery,
    *,
    bound: float | None = None,
    bits: int | None = None,
) -> QueryFactory:
    """Return an unweighted factory that runs a query with its records summed securely.

    A record that is not finite becomes zeros. Nothing is counted, since counts would
    be outside the query's budget. If the query has no ε, as a tree's has not, its
    state may give the exact sums away, and must stay secret.

    Args:
        query: A ``tensorflow_privacy.SumAggregationDPQuery``.
        bound: No element of a record is larger; by default 2²⁰. Stating it saves bits.
        bits: Bits for each float, if there is a ``bound``.

    Returns:
        An unweighted factory that is a `PrivateAggregator` too.

    Raises:
        InputError: The query is no sum query, or ``bound`` is not one number.

    Example:
        >>> import tensorflow_privacy as tfp, tff_secagg as sa
        >>> total = sa.private_query(tfp.GaussianSumQuery(1.0, stddev=2.0), bound=1)
        >>> total.epsilon(10, 1e-5) == sa.private_mean(2.0, 50).epsilon(10, 1e-5)
        True
    """
    if not isinstance(query, tfp.SumAggregationDPQuery):
        raise InputError(
            f"query must be a tensorflow_privacy sum query, but is {query!r}."
        )
    if isinstance(bound, tff.templates.EstimationProcess) or tf.nest.is_nested(bound):
        raise InputError("A query's bound must be one fixed number.")
    # Rounding towards zero never lengthens a record, so the query's sensitivity holds.
    total = FixedPointSum(bound, bits=bits, rounding=Rounding.TOWARDS_ZERO)
    total.check_has_range(Known(tff.StructType([])))
    return QueryFactory(query, total)


class _WithSecretNormals(wrapt.ObjectProxy):  # type: ignore[misc]
    """A query whose ``tf.random.normal`` the runtime swaps for its own sampler."""

    def get_noised_result(self, total: object, state: object) -> tuple[object, ...]:
        total = marked_tensors(total, SecretNormals())
        return tuple(self.__wrapped__.get_noised_result(total, state))


class QueryFactory(tff.aggregators.DifferentiallyPrivateFactory, PrivateAggregator):  # type: ignore[misc]
    """TFF's factory for queries, with a method ``epsilon``."""

    def __init__(self, query: tfp.SumAggregationDPQuery, total: FixedPointSum) -> None:
        steps = Uncounted(), WithinSensitivity(), EnsureFinite()
        inner = UnweightedFactory(Chain(steps, total))
        super().__init__(_WithSecretNormals(query), inner)
        self._accounted_query = query
        self._value_type: Type | None = None

    def create(self, value_type: Type) -> tff.templates.AggregationProcess:
        """Return the ``tff.templates.AggregationProcess`` for this type of value."""
        checked = tensors.numeric_type(value_type)
        try:
            process = super().create(checked)
        except RuntimeError as error:
            if "determinism" not in str(error):
                raise
            # TensorFlow advises a seed, which would repeat the noise in every round.
            raise InputError(
                "This query draws unseeded noise, which TensorFlow forbids after "
                "enable_op_determinism(). Leave that call out, or use private_mean."
            ) from None
        # A nested query gives its event only for records of the right structure.
        self._value_type = checked
        try:
            costs = self._costs()
        except InputError:
            return _declaring(process, None)
        return _declaring(process, costs)

    def _costs(self) -> Costs:
        query = self._accounted_query
        try:
            specs = tf.TensorSpec([])
            if self._value_type is not None:
                specs = tff.types.type_to_tf_tensor_specs(self._value_type)
            empty = query.initial_sample_state(specs)
            _, state, first = query.get_noised_result(
                empty, query.initial_global_state()
            )
        except (TypeError, ValueError) as error:
            if self._value_type is not None:
                raise InputError(f"This query's cost is unknown: {error}") from error
            raise InputError(
                "This query's cost depends on the structure of its records. Call "
                "create, or build the learning process, before asking for ε."
            ) from error
        _, _, second = query.get_noised_result(empty, state)
        first, second = _with_python_numbers([first, second])
        if not _alike(first, second):
            raise InputError(
                f"This query's cost changes from round to round, from {first} to "
                f"{second}. Compose each round's event with dp_accounting instead."
            )
        costs = of_event(first)
        if costs and Gaussian(0.0) not in costs:
            query_checks.check(query, empty, state)
        return costs


def _declaring(
    process: tff.templates.AggregationProcess, costs: Costs | None
) -> tff.templates.AggregationProcess:
    """Mark all that a process gives as noised, or else its state as secret."""

    def next_fn(state: Value, value: Value) -> Output:
        output = process.next(state, value)
        if not costs:
            secret = marked(output.state, SecretState())
            return Output(secret, output.result, output.measurements)
        whole = tff.federated_zip([output.state, output.result, output.measurements])
        return Output(*marked(whole, Declaration(costs=to_text(costs))))

    types = process.next.type_signature.parameter
    return tff.templates.AggregationProcess(
        process.initialize, tff.federated_computation(next_fn, *types)
    )


def _alike(first: dp_accounting.DpEvent, second: dp_accounting.DpEvent) -> bool:
    """Whether two events differ by no more than float32's rounding."""
    ours, theirs = (tf.nest.flatten(event) for event in (first, second))
    return len(ours) == len(theirs) and all(
        math.isclose(a, b, rel_tol=1e-6) for a, b in zip(ours, theirs, strict=True)
    )


def _with_python_numbers(event: dp_accounting.DpEvent) -> dp_accounting.DpEvent:
    if isinstance(event, list | tuple):
        return [_with_python_numbers(inner) for inner in event]
    if tf.is_tensor(event):
        return event.numpy().item()
    if not attrs.has(type(event)):
        return event
    fields = attrs.asdict(event, recurse=False)
    return type(event)(**{k: _with_python_numbers(v) for k, v in fields.items()})
