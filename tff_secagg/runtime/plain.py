"""Aggregations that the server does in the clear, outside any secure sum.

These are ``federated_sum``, ``federated_mean``, ``federated_min``, ``federated_max``
and ``federated_aggregate``. Clients are streamed, perhaps on several workers, so each
aggregation has three methods over a partial result: ``add`` takes in one client,
``merge`` joins two workers' partial results, and ``finish`` gives the final tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tff_secagg.errors import InputError
from tff_secagg.executor.program import Function, Values
from tff_secagg.executor.runner import Runner
from tff_secagg.executor.tensors import Array, as_array, as_tensor
from tff_secagg.plan.nodes import (
    Aggregation,
    DType,
    Fold,
    Intrinsic,
    Reduction,
    TensorSpec,
)

# The partial result over some clients, as tensors or arrays; None before the first.
State: TypeAlias = list[tf.Tensor] | None

_COMBINE: dict[Intrinsic, np.ufunc] = {
    Intrinsic.SUM: np.add,
    Intrinsic.MEAN: np.add,
    Intrinsic.MIN: np.minimum,
    Intrinsic.MAX: np.maximum,
}


class _Reducer:
    """A sum, mean, minimum or maximum of each tensor.

    Floats are added in double precision, so that the split among workers hardly
    matters. A mean's partial result ends with the total weight.
    """

    def __init__(self, node: Reduction) -> None:
        self._node = node
        self._is_mean = node.intrinsic is Intrinsic.MEAN
        self._names = [term.name for term in node.terms]
        if self._is_mean:
            self._names.append("weight")

    def add(
        self, state: State, sent: Sequence[tf.Tensor], server: Values, runner: Runner
    ) -> State:
        arrays = [as_array(tensor) for tensor in sent]
        arrays = [array.astype(_widened(array.dtype)) for array in arrays]
        if self._node.weight is not None:
            *values, weight = arrays
            with np.errstate(all="ignore"):
                for array in values:
                    np.multiply(array, weight, out=array)
            arrays = [*values, weight.astype(np.result_type(weight, np.float64))]
        elif self._is_mean:
            arrays.append(np.ones(()))
        return self.merge(state, arrays, server, runner)

    def merge(
        self, state: State, other: State, server: Values, runner: Runner
    ) -> State:
        if state is None:
            return other
        if other is None:
            return state
        for name, total, part in zip(self._names, state, other, strict=True):
            if total.shape != part.shape:
                raise InputError(
                    f"`{name}` has shape {part.shape} at {runner}, but {total.shape} "
                    "at the clients before."
                )
            with np.errstate(all="ignore"):
                _COMBINE[self._node.intrinsic](total, part, out=total)
        return state

    def finish(self, state: State, server: Values) -> list[tf.Tensor]:
        specs = [term.result.tensor for term in self._node.terms]
        if state is None:
            state = [self._over_nobody(spec) for spec in specs]
            if self._is_mean:
                state.append(np.zeros(()))
        with np.errstate(all="ignore"):
            if self._is_mean:
                *totals, weight = state
                state = [total / weight for total in totals]
            return [
                as_tensor(total.astype(spec.dtype), spec)
                for total, spec in zip(state, specs, strict=True)
            ]

    def _over_nobody(self, spec: TensorSpec) -> Array:
        """Return the result for an empty cohort."""
        if _COMBINE[self._node.intrinsic] is np.add:
            return np.zeros(spec.smallest_shape, _widened(spec.dtype))
        dtype = tf.as_dtype(spec.dtype)
        extreme = dtype.max if self._node.intrinsic is Intrinsic.MIN else dtype.min
        return np.full(spec.smallest_shape, extreme, spec.dtype)


def _widened(dtype: DType) -> DType:
    wide = {"f": "float64", "V": "float64", "c": "complex128"}  # "V" is bfloat16.
    return np.dtype(wide.get(dtype.kind, dtype))


class _Folder:
    """``federated_aggregate``, with the user's own functions."""

    def __init__(self, node: Fold, optimize: bool) -> None:
        self._node = node
        self._accumulate = Function(node.accumulate, optimize)
        self._merge = Function(node.merge, optimize)

    def add(
        self, state: State, sent: Sequence[tf.Tensor], server: Values, runner: Runner
    ) -> State:
        captures = [server[slot.id] for slot in self._node.accumulate.captures]
        so_far = self.finish(state, server)  # The zero, before the first client.
        return self._accumulate([*so_far, *sent, *captures], runner)

    def merge(
        self, state: State, other: State, server: Values, runner: Runner
    ) -> State:
        if state is None:
            return other
        if other is None:
            return state
        captures = [server[slot.id] for slot in self._node.merge.captures]
        return self._merge([*state, *other, *captures], runner)

    def finish(self, state: State, server: Values) -> list[tf.Tensor]:
        return [server[slot.id] for slot in self._node.zero] if state is None else state


def aggregator(node: Aggregation, optimize: bool) -> _Reducer | _Folder:
    return _Folder(node, optimize) if isinstance(node, Fold) else _Reducer(node)
