"""What each TFF intrinsic adds to a plan.

Broadcasts and zips add nothing, since a plan has no structures and its clients may read
the server's slots. A map runs its function at a place. Only aggregations, selects and
the sequence operations become nodes of their own.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import tensorflow_federated as tff

from tff_secagg.errors import UnsupportedError
from tff_secagg.frontend import types
from tff_secagg.frontend.builder import Builder, Traced, flatten, nest
from tff_secagg.plan import operations
from tff_secagg.plan.nodes import (
    Fold,
    Intrinsic,
    Place,
    Reduction,
    SecureSelect,
    Select,
    Slot,
    Term,
)


def apply(
    uri: str, builder: Builder, signature: tff.FunctionType, argument: Traced
) -> Traced:
    """Trace a call of the intrinsic ``uri``, whose type here is ``signature``."""
    if uri not in _INTRINSICS:
        raise UnsupportedError(f"tff_secagg does not know the intrinsic {uri}.")
    return _INTRINSICS[uri](builder, signature, argument)


def _unchanged(
    builder: Builder, signature: tff.FunctionType, argument: Traced
) -> Traced:
    return argument


def _map(
    place: Place, builder: Builder, signature: tff.FunctionType, argument: Traced
) -> Traced:
    function, value = argument
    with builder.at(place):
        return function(value)


def _eval(
    place: Place, builder: Builder, signature: tff.FunctionType, function: Traced
) -> Traced:
    with builder.at(place):
        return function(None)


def _named(value: Traced, value_type: tff.Type) -> tuple[tuple[str, Slot], ...]:
    """Give each tensor of an aggregation the best name there is for reports."""
    paths = [path for path, _ in types.leaves(value_type)]
    return tuple(
        (types.name_in(path) or slot.name or types.path_text(("value", *path)), slot)
        for path, slot in zip(paths, flatten(value), strict=True)
    )


def _reduce(
    intrinsic: Intrinsic,
    builder: Builder,
    signature: tff.FunctionType,
    value: Traced,
    bound: Traced = None,
    weight: Slot | None = None,
) -> Traced:
    sent = _named(value, signature.result)
    specs = [spec for _, spec in types.leaves(signature.result)]
    terms = tuple(
        Term(name, slot, builder.slot(spec, name), own_bound)
        for (name, slot), spec, own_bound in zip(
            sent, specs, _spread(bound, value), strict=True
        )
    )
    builder.nodes.append(Reduction(intrinsic, terms, weight))
    return nest(signature.result, (term.result for term in terms))


def _spread(bound: Traced, value: Traced) -> list[Slot | None]:
    """Give each tensor its bound; one bound may stand for a whole structure."""
    if not isinstance(bound, tuple):
        return [bound] * len(flatten(value))
    pairs = zip(bound, value, strict=True)
    return [slot for pair in pairs for slot in _spread(*pair)]


def _secure_sum(
    intrinsic: Intrinsic,
    builder: Builder,
    signature: tff.FunctionType,
    argument: Traced,
) -> Traced:
    value, bound = argument
    return _reduce(intrinsic, builder, signature, value, bound=bound)


def _weighted_mean(
    builder: Builder, signature: tff.FunctionType, argument: Traced
) -> Traced:
    value, weight = argument
    return _reduce(Intrinsic.MEAN, builder, signature, value, weight=weight)


def _aggregate(
    builder: Builder, signature: tff.FunctionType, argument: Traced
) -> Traced:
    value, zero, accumulate, merge, report = argument
    value_type, _, accumulate_type, merge_type, _ = signature.parameter
    state_type = accumulate_type.parameter[0]
    fold = Fold(
        sent=_named(builder.in_type_order(value, value_type), value_type),
        zero=tuple(builder.in_type_order(zero, state_type)),
        accumulate=builder.routine(accumulate, accumulate_type.parameter, state_type),
        merge=builder.routine(merge, merge_type.parameter, state_type),
        writes=tuple(builder.slots(state_type)),
    )
    builder.nodes.append(fold)
    return report(nest(state_type, fold.writes))


def _select(
    kind: type[Select], builder: Builder, signature: tff.FunctionType, argument: Traced
) -> Traced:
    keys, max_key, table, select = argument
    *_, select_type = signature.parameter
    parameter, element = select_type.parameter, signature.result.member.element
    routine = builder.routine(select, parameter, element)
    secure = kind is SecureSelect
    inputs = [keys, *builder.in_type_order(table, parameter[0]), *routine.captures]
    if secure:
        inputs.append(max_key)
    operation = operations.Slices(types.sequence_spec(element), routine, keys, secure)
    with builder.at(Place.CLIENTS):
        return builder.call(operation, inputs, signature.result, kind=kind)


def _sequence_map(
    builder: Builder, signature: tff.FunctionType, argument: Traced
) -> Traced:
    function, sequence = argument
    _, sequence_type = signature.parameter
    source, result = sequence_type.element, signature.result.element
    routine = builder.routine(function, source, result)
    operation = operations.SequenceMap(
        builder.readable(sequence), types.sequence_spec(result), routine
    )
    return builder.call(operation, [sequence, *routine.captures], signature.result)


def _sequence_reduce(
    builder: Builder, signature: tff.FunctionType, argument: Traced
) -> Traced:
    sequence, zero, function = argument
    *_, function_type = signature.parameter
    parameter = function_type.parameter
    state_type = parameter[0]
    routine = builder.routine(function, parameter, state_type)
    inputs = [sequence, *builder.in_type_order(zero, state_type), *routine.captures]
    operation = operations.SequenceReduce(builder.readable(sequence), routine)
    return builder.call(operation, inputs, state_type)


def _sequence_sum(
    builder: Builder, signature: tff.FunctionType, sequence: Traced
) -> Traced:
    operation = operations.SequenceSum(builder.readable(sequence))
    return builder.call(operation, [sequence], signature.result)


_INTRINSICS: dict[str, Callable[[Builder, tff.FunctionType, Traced], Traced]] = {
    "federated_broadcast": _unchanged,
    "federated_value_at_clients": _unchanged,
    "federated_value_at_server": _unchanged,
    "federated_zip_at_clients": _unchanged,
    "federated_zip_at_server": _unchanged,
    "federated_apply": partial(_map, Place.SERVER),
    "federated_map": partial(_map, Place.CLIENTS),
    "federated_map_all_equal": partial(_map, Place.SERVER),
    "federated_eval_at_clients": partial(_eval, Place.CLIENTS),
    "federated_eval_at_server": partial(_eval, Place.SERVER),
    "federated_sum": partial(_reduce, Intrinsic.SUM),
    "federated_mean": partial(_reduce, Intrinsic.MEAN),
    "federated_min": partial(_reduce, Intrinsic.MIN),
    "federated_max": partial(_reduce, Intrinsic.MAX),
    "federated_weighted_mean": _weighted_mean,
    "federated_aggregate": _aggregate,
    "federated_select": partial(_select, Select),
    "federated_secure_select": partial(_select, SecureSelect),
    "sequence_map": _sequence_map,
    "sequence_reduce": _sequence_reduce,
    "sequence_sum": _sequence_sum,
    **{kind.value: partial(_secure_sum, kind) for kind in Intrinsic if kind.secure},
}
