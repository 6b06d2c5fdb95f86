"""Between parts and TFF's factories, in both directions."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Iterator
from typing import TypeAlias, get_args

import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import parts, tensors
from tff_secagg.aggregators.compose.calls import Described
from tff_secagg.aggregators.compose.parts import Known, Part, Pending, Step
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Type, Value
from tff_secagg.bridge.mark_types import RangeBinds, Tag
from tff_secagg.bridge.marks import adds_noise, marked_tensors, note_aggregator
from tff_secagg.errors import InputError

AnyFactory: TypeAlias = tff.aggregators.AggregationFactory


@dataclasses.dataclass(frozen=True, repr=False)
class UnweightedFactory(Described, tff.aggregators.UnweightedAggregationFactory):  # type: ignore[misc]
    """A ``tff.aggregators`` factory whose process is ``next(state, value)``."""

    _part: Part

    def create(self, value_type: Type) -> tff.templates.AggregationProcess:
        """Return the process for this type of value."""
        return _process(self, Known(tensors.numeric_type(value_type)))


@dataclasses.dataclass(frozen=True, repr=False)
class WeightedFactory(Described, tff.aggregators.WeightedAggregationFactory):  # type: ignore[misc]
    """A ``tff.aggregators`` factory whose process is ``next(state, value, weight)``."""

    _part: Part

    def create(
        self, value_type: Type, weight_type: Type
    ) -> tff.templates.AggregationProcess:
        """Return the process for these types of value and weight."""
        types = tensors.numeric_type(value_type), tensors.weight_type(weight_type)
        return _process(self, Known(*types))


Factory = UnweightedFactory | WeightedFactory


class BoundedFactory(tff.aggregators.UnweightedAggregationFactory):  # type: ignore[misc]
    """The base of a factory of your own that is told how large its values can be.

    Write `next`, and put the factory inside `clipping_factory`, `zeroing_factory` or
    `clip_and_zero_factory`, directly or as the ``value_sum`` of a `mean_factory`. Make
    it a dataclass, and the ``repr`` of the enclosing factory shows its settings.

    Example:
        >>> import numpy as np, tensorflow_federated as tff, tff_secagg as sa
        >>> class ShowBound(sa.BoundedFactory):
        ...     def next(self, state, value, bound):
        ...         total = sa.federated_secure_mean(value, bound=10)
        ...         return tff.templates.MeasuredProcessOutput(state, total, bound)
        >>> process = sa.clipping_factory(2.0, ShowBound()).create(np.float32)
        >>> with sa.simulate():
        ...     output = process.next(process.initialize(), [1.0, 1.0, 1.0])
        >>> print(output.measurements["inner"])
        2.0
    """

    def initialize(self, value_type: Type) -> Value:
        """Return the first state, at the server. By default it is empty."""
        return tensors.at_server(())

    @abc.abstractmethod
    def next(self, state: Value, value: Value, bound: Value) -> Output:
        """Aggregate one round. This is traced inside a federated computation.

        Args:
            state: The state, at the server.
            value: The values at the clients, already zeroed, clipped and, inside a
                weighted mean, weighted.
            bound: A float64 at the server: this round's clipping or else zeroing norm,
                times ``max_weight`` inside a weighted mean. No element of a float
                tensor is larger; after clipping, neither is the floats' L2 norm.

        Returns:
            A ``tff.templates.MeasuredProcessOutput`` of the next state, the result and
            the measurements, each one value at the server.
        """

    def create(self, value_type: Type) -> tff.templates.AggregationProcess:
        """Raise `InputError`: without an enclosing factory there is no bound."""
        raise InputError(
            f"{type(self).__name__} needs a bound. Put it inside clipping_factory or "
            "zeroing_factory with a finite norm, and with no factory of TFF's between."
        )


def as_factory(part: Part, *, weighted: bool) -> Factory:
    """Return a part as a factory that TFF can use."""
    return WeightedFactory(part) if weighted else UnweightedFactory(part)


def is_weighted(factory: AnyFactory) -> bool:
    return isinstance(factory, tff.aggregators.WeightedAggregationFactory)


def as_part(name: str, factory: AnyFactory) -> Part:
    """Return the part behind a factory of ours, or an adapter for any other."""
    # A subclass, such as a private mean, may add behaviour, so it is not unwrapped.
    if isinstance(factory, Factory) and type(factory) in get_args(Factory):
        return factory._part
    if isinstance(factory, get_args(AnyFactory)):
        return Adapted(factory)
    raise InputError(f"{name} must be a tff.aggregators factory, but is {factory!r}.")


def _wraps_a_factory(part: object) -> bool:
    if isinstance(part, Adapted):
        return True
    fields = dataclasses.fields(part) if dataclasses.is_dataclass(part) else ()
    return any(_wraps_a_factory(getattr(part, field.name, None)) for field in fields)


def _process(factory: Factory, known: Known) -> tff.templates.AggregationProcess:
    process = _traced(factory, known)
    # Exact counts around a private aggregator would be outside its budget. Other
    # factories may stand in between, so only the traced computation can tell.
    if _wraps_a_factory(factory._part) and adds_noise(process.next):
        return _traced(factory, dataclasses.replace(known, counts=False))
    return process


def _traced(factory: Factory, known: Known) -> tff.templates.AggregationProcess:
    step = factory._part.build(dataclasses.replace(known, tag=Tag.UPDATE))

    # Both computations say what made them, since a process may use just one.
    def first_state() -> Value:
        note_aggregator(repr(factory))
        return step.initialize()

    initialize = tff.federated_computation(first_state)
    types = [
        initialize.type_signature.result,
        tff.FederatedType(known.value_type, tff.CLIENTS),
    ]

    def weighted(state: Value, value: Value, weight: Value) -> Output:
        note_aggregator(repr(factory))
        output = step.next(state, Pending.of(value, weight))
        measurements = parts.zip_at_server(output.measurements)
        return Output(output.state, output.result, measurements)

    def unweighted(state: Value, value: Value) -> Output:
        return weighted(state, value, None)

    if known.weight_type is None:
        next_fn = tff.federated_computation(unweighted, *types)
    else:
        weights = tff.FederatedType(known.weight_type, tff.CLIENTS)
        next_fn = tff.federated_computation(weighted, *types, weights)
    return tff.templates.AggregationProcess(initialize, next_fn)


@dataclasses.dataclass(frozen=True)
class Adapted:
    """Any TFF factory as a part: the pending terms are applied before it runs."""

    factory: AnyFactory

    def build(self, known: Known) -> Step:
        weighs = known.max_weight is not None
        dtypes = tensors.dtypes(known.value_type)
        if weighs:  # A weighted value may not fit a float16 or an integer.
            dtypes = [
                tf.float32 if dtype.is_floating and dtype.size <= 4 else tf.float64
                for dtype in dtypes
            ]
        value_type = _retyped(known.value_type, iter(dtypes))
        weight_types = [] if known.weight_type is None else [known.weight_type]
        bounded = isinstance(self.factory, BoundedFactory) and known.limited_by
        process = self.factory
        if not bounded:
            process = self.factory.create(value_type, *weight_types)

        def settle(value: Struct, terms: Struct) -> object:
            factor = terms.scale * (terms.weight if weighs else 1)
            settled = []
            for tensor, dtype in zip(tensors.leaves(value), dtypes, strict=True):
                if tensor.dtype.is_floating:
                    scaled = tensors.times(tensor, factor)
                    settled.append(tensors.cast_towards_zero(scaled, dtype))
                    continue
                kept = tf.where(terms.scale > 0, tensor, tf.zeros_like(tensor))
                settled.append(tensors.times(kept, terms.weight) if weighs else kept)
            if known.limited_by == "clipping":
                settled = marked_tensors(settled, RangeBinds(False))
            return tensors.pack(known.value_type, settled)

        def settle_weight(terms: Struct) -> Tensor:
            weight = tf.where(terms.kept, terms.weight, tensors.double(0))
            return tf.cast(weight, tensors.dtypes(known.weight_type)[0])

        def bound(limit: Tensor) -> Tensor:
            return tensors.double(limit) * known.reach

        def initialize() -> Value:
            return process.initialize(value_type) if bounded else process.initialize()

        def next_fn(state: Value, pending: Pending) -> Output:
            inputs = [tensors.apply(settle, pending.value, pending.terms)]
            if weight_types:
                inputs.append(tensors.apply(settle_weight, pending.terms))
            if bounded:
                inputs.append(tensors.apply(bound, pending.limit))
            output = process.next(state, *inputs)
            return Output(output.state, output.result, {"inner": output.measurements})

        return Step(initialize, next_fn)


def _retyped(type_: Type, dtypes: Iterator[tf.DType]) -> Type:
    if isinstance(type_, tff.TensorType):
        return tff.TensorType(next(dtypes).as_numpy_dtype, type_.shape)
    elements = [(n, _retyped(t, dtypes)) for n, t in tff.structure.iter_elements(type_)]
    if type_.python_container is None:
        return tff.StructType(elements)
    return tff.StructWithPythonType(elements, type_.python_container)
