"""Between chains and TFF's factories, in both directions.

`as_factory` gives a chain the interface of ``tff.aggregators``. `as_chain` goes the
other way. It unwraps a factory of ours, so that nested factories become one chain, and
turns any other factory into the sum at a chain's end.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Iterator
from typing import TypeAlias, get_args

import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import chain, tensors
from tff_secagg.aggregators.compose.calls import Described
from tff_secagg.aggregators.compose.chain import (
    Built,
    Chain,
    Known,
    Pending,
    Sum,
)
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Type, Value
from tff_secagg.bridge.mark_types import Declaration, Tag
from tff_secagg.bridge.marks import adds_noise, marked_tensors, note_aggregator
from tff_secagg.errors import InputError

AnyFactory: TypeAlias = tff.aggregators.AggregationFactory


@dataclasses.dataclass(frozen=True, repr=False)
class UnweightedFactory(Described, tff.aggregators.UnweightedAggregationFactory):  # type: ignore[misc]
    """A ``tff.aggregators`` factory whose process is ``next(state, value)``."""

    _chain: Chain

    def create(self, value_type: Type) -> tff.templates.AggregationProcess:
        """Return the process for this type of value."""
        return _process(self, Known(tensors.numeric_type(value_type)))


@dataclasses.dataclass(frozen=True, repr=False)
class WeightedFactory(Described, tff.aggregators.WeightedAggregationFactory):  # type: ignore[misc]
    """A ``tff.aggregators`` factory whose process is ``next(state, value, weight)``."""

    _chain: Chain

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


def as_factory(steps: Chain, *, weighted: bool) -> Factory:
    """Return a chain as a factory that TFF can use."""
    if weighted:
        return WeightedFactory(steps)
    return UnweightedFactory(steps)


def is_weighted(factory: AnyFactory) -> bool:
    return isinstance(factory, tff.aggregators.WeightedAggregationFactory)


def as_chain(name: str, factory: AnyFactory) -> Chain:
    """Return the chain behind a factory of ours, or one that ends in any other."""
    # A subclass, such as a private mean, may add behaviour, so it is not unwrapped.
    if isinstance(factory, Factory) and type(factory) in get_args(Factory):
        return factory._chain
    if isinstance(factory, get_args(AnyFactory)):
        return Chain((), FactorySum(factory))
    raise InputError(f"{name} must be a tff.aggregators factory, but is {factory!r}.")


def _holds_a_factory(steps: Chain) -> bool:
    """Tell whether a chain's sum, or the weight sum of its mean, is a `FactorySum`."""
    held = [setting for step in steps.steps for setting in vars(step).values()]
    return any(isinstance(one, FactorySum) for one in (steps.sum, *held))


def _process(factory: Factory, known: Known) -> tff.templates.AggregationProcess:
    process = _traced(factory, known)
    # Exact counts around a private aggregator would be outside its budget. Other
    # factories may stand in between, so only the traced computation can tell.
    if _holds_a_factory(factory._chain) and adds_noise(process.next):
        return _traced(factory, dataclasses.replace(known, counts=False))
    return process


def _traced(factory: Factory, known: Known) -> tff.templates.AggregationProcess:
    built = factory._chain.build(dataclasses.replace(known, tag=Tag.UPDATE))

    # Both computations say what made them, since a process may use just one.
    def first_state() -> Value:
        note_aggregator(repr(factory))
        return built.initialize()

    initialize = tff.federated_computation(first_state)
    types = [
        initialize.type_signature.result,
        tff.FederatedType(known.value_type, tff.CLIENTS),
    ]

    def weighted(state: Value, value: Value, weight: Value) -> Output:
        note_aggregator(repr(factory))
        output = built.next(state, Pending.of(value, weight))
        measurements = chain.zip_at_server(output.measurements)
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
class FactorySum(Sum):
    """Any TFF factory as a chain's sum. It gets values that are scaled and weighted."""

    factory: AnyFactory

    def build(self, known: Known) -> Built:
        dtypes = tensors.dtypes(known.value_type)
        if known.max_weight is not None:
            dtypes = list(map(_dtype_when_weighted, dtypes))
        value_type = _retyped(known.value_type, iter(dtypes))
        takes_bound = isinstance(self.factory, BoundedFactory) and known.limited_by
        if takes_bound:
            process = self.factory
            initialize = functools.partial(process.initialize, value_type)
        else:
            types = [value_type]
            if known.weight_type is not None:
                types.append(known.weight_type)
            process = self.factory.create(*types)
            initialize = process.initialize

        def scaled_value(value: Struct, terms: Struct) -> object:
            leaves = [
                _scaled(tensor, terms, dtype, weighs=known.max_weight is not None)
                for tensor, dtype in zip(tensors.leaves(value), dtypes, strict=True)
            ]
            if known.limited_by == "clipping":
                leaves = marked_tensors(leaves, Declaration(needs_norm=True))
            return tensors.pack(known.value_type, leaves)

        def kept_weight(terms: Struct) -> Tensor:
            weight = tf.where(terms.kept, terms.weight, tensors.double(0))
            return tf.cast(weight, tensors.dtypes(known.weight_type)[0])

        def bound(limit: Tensor) -> Tensor:
            return tensors.double(limit) * known.limit_factor

        def next_fn(state: Value, pending: Pending) -> Output:
            inputs = [tensors.apply(scaled_value, pending.value, pending.terms)]
            if known.weight_type is not None:
                inputs.append(tensors.apply(kept_weight, pending.terms))
            if takes_bound:
                inputs.append(tensors.apply(bound, pending.limit))
            output = process.next(state, *inputs)
            return Output(output.state, output.result, {"inner": output.measurements})

        return Built(initialize, next_fn)


def _dtype_when_weighted(dtype: tf.DType) -> tf.DType:
    """A weighted value may not fit a float16 or an integer."""
    if dtype.is_floating and dtype.size <= 4:
        return tf.float32
    return tf.float64


def _scaled(tensor: Tensor, terms: Struct, dtype: tf.DType, *, weighs: bool) -> Tensor:
    """Apply a client's pending terms to one tensor."""
    if tensor.dtype.is_floating:
        factor = terms.scale
        if weighs:
            factor *= terms.weight
        return tensors.cast_towards_zero(tensors.times(tensor, factor), dtype)
    kept = tf.where(terms.scale > 0, tensor, tf.zeros_like(tensor))
    if weighs:
        return tensors.times(kept, terms.weight)
    return kept


def _retyped(type_: Type, dtypes: Iterator[tf.DType]) -> Type:
    if isinstance(type_, tff.TensorType):
        return tff.TensorType(next(dtypes).as_numpy_dtype, type_.shape)
    elements = [(n, _retyped(t, dtypes)) for n, t in tff.structure.iter_elements(type_)]
    if type_.python_container is None:
        return tff.StructType(elements)
    return tff.StructWithPythonType(elements, type_.python_container)
