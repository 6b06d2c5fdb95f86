"""Tells whether a traced computation can return its argument without adding noise.

`build_fed_avg` must refuse training metrics that lie outside the privacy budget. It
cannot ask the metrics aggregator, which may be any function wrapped around ours. Nor is
it enough that there is noise somewhere, since exact sums may stand beside noised ones.

So this follows the data. It evaluates the computation's proto on flags in the place of
values, where True means *exposed*: computed from the argument, with no noise since. A
graph that carries a private aggregator's mark gives results that are not exposed, and
everything else passes exposure on.

This is an early check for builders, which know nothing of plans. The full one, which
also asks whether the noise suffices, is `plan/coverage.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import tensorflow_federated as tff
from tensorflow_federated.proto.v0.computation_pb2 import Computation

from tff_secagg.bridge.marks import adds_noise

# One flag for a whole value, a list for a structure's fields, or a function on flags.
_Flags: TypeAlias = "bool | list[_Flags] | Callable[[_Flags], _Flags]"

_MAPS = ("federated_map", "federated_map_all_equal", "federated_apply")


def exposes_its_argument(computation: tff.Computation) -> bool:
    """Tell whether some part of the result depends on the argument without noise."""
    function = _evaluate(tff.framework.serialize_computation(computation), {})
    return _any_exposed(_call(function, True))


def _evaluate(proto: Computation, scope: Mapping[str, _Flags]) -> _Flags:
    match proto.WhichOneof("computation"):
        case "reference":
            return scope[proto.reference.name]
        case "struct":
            return [_evaluate(field.value, scope) for field in proto.struct.element]
        case "selection":
            return _field(
                _evaluate(proto.selection.source, scope), proto.selection.index
            )
        case "block":
            for local in proto.block.local:
                scope = {**scope, local.name: _evaluate(local.value, scope)}
            return _evaluate(proto.block.result, scope)
        case "lambda":
            function = getattr(proto, "lambda")
            return lambda argument: _evaluate(
                function.result, {**scope, function.parameter_name: argument}
            )
        case "call":
            function = _evaluate(proto.call.function, scope)
            return _call(function, _evaluate(proto.call.argument, scope))
        case "intrinsic" if proto.intrinsic.uri in _MAPS:
            return lambda pair: _call(_field(pair, 0), _field(pair, 1))
        case "intrinsic" if proto.intrinsic.uri.startswith("federated_zip"):
            return lambda fields: fields
        case "tensorflow" if adds_noise(tff.framework.deserialize_computation(proto)):
            return lambda argument: False
        case "intrinsic" | "tensorflow" | "xla":
            return _any_exposed
    return False  # A constant, or the argument of a call that has none.


def _field(flags: _Flags, index: int) -> _Flags:
    return flags[index] if isinstance(flags, list) else flags


def _call(function: _Flags, argument: _Flags) -> _Flags:
    assert callable(function)  # TFF has checked the types.
    return function(argument)


def _any_exposed(flags: _Flags) -> bool:
    if isinstance(flags, list):
        return any(map(_any_exposed, flags))
    if callable(flags):  # A function may have captured an exposed value.
        return _any_exposed(flags(False))
    return flags
