"""Turns a TFF computation into a plan, by evaluating it on slots.

A serialised computation is an expression in a small functional language: lambdas,
blocks, structures, calls, intrinsics and TensorFlow graphs. `_Tracer` interprets it,
but its values are slots, which stand for tensors that do not exist yet. Structures and
function calls are resolved on the way, and leave no trace. Each call of a graph or of
an aggregating intrinsic adds a node to the plan (`builder.py`, `intrinsics.py`).
"""

from __future__ import annotations

import hashlib
import threading
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import cachetools
import tensorflow_federated as tff
from tensorflow_federated.proto.v0.computation_pb2 import Block, Computation, Lambda

from tff_secagg.bridge.mark_types import Tag
from tff_secagg.errors import InputError, UnsupportedError
from tff_secagg.frontend import intrinsics, types
from tff_secagg.frontend.builder import Builder, Traced, flatten, nest
from tff_secagg.frontend.graphs import TypedGraph, bound_leaves, read_graph
from tff_secagg.plan import operations
from tff_secagg.plan.nodes import Call, Place, Plan, Slot


def fingerprint(computation: tff.Computation) -> str:
    """Identify a computation by content, as TFF leaves every ``cache_key`` at 0."""
    return _fingerprinted(computation)[0]


# Cached by id, since hashing a computation is the work to be saved. The cache holds the
# computation too, so that its id cannot be reused.
@cachetools.cached(cachetools.LRUCache(16), key=id, lock=threading.Lock())
def _fingerprinted(computation: tff.Computation) -> tuple[str, tff.Computation]:
    digest = hashlib.sha256(_proto(computation).SerializeToString(deterministic=True))
    digest.update(repr(computation.type_signature).encode())
    return digest.hexdigest(), computation


def lower(computation: tff.Computation, functions: Sequence[tff.Computation]) -> Plan:
    """Return the pruned plan of a computation, given those passed as its arguments."""
    proto, signature = _proto(computation), computation.type_signature
    tracer = _Tracer(functions)
    function = tracer.evaluate(proto, ChainMap())
    declared = dict(types.leaves(signature.result, ("result",)))
    argument = None
    if signature.parameter is not None:
        argument = tracer.argument(signature.parameter, ())
    results = tracer.builder.in_graph_order(
        flatten(function(argument)), declared.values()
    )
    return Plan(
        arguments=tuple(tracer.server_arguments),
        nodes=tracer.builder.finish(results),
        results=tuple(zip(map(types.path_text, declared), results, strict=True)),
        held_by_clients=frozenset(tracer.held_by_clients),
        verifies=tracer.verifies,
    )


def _proto(computation: object) -> Computation:
    if not isinstance(computation, tff.framework.ConcreteComputation):
        raise InputError(
            "Expected a TFF computation with a fixed type, such as `process.next`, "
            f"but got a {type(computation).__name__}."
        )
    return tff.framework.serialize_computation(computation)


class _Tracer:
    """An interpreter of TFF's protos whose values are slots."""

    def __init__(self, functions: Sequence[tff.Computation]) -> None:
        self._functions = list(functions)
        self.builder = Builder()
        self.server_arguments: list[Slot] = []
        self.held_by_clients: list[Slot] = []
        self.verifies: Slot | None = None
        self._client_arguments = 0
        self._graphs: dict[bytes, TypedGraph] = {}
        self._types: dict[bytes, tff.Type] = {}

    def argument(self, type_spec: tff.Type, path: types.Path) -> Traced:
        if isinstance(type_spec, tff.StructType):
            return tuple(
                self.argument(element, (*path, key))
                for key, element in types.fields(type_spec)
            )
        if isinstance(type_spec, tff.FunctionType) and self._functions:
            return self.evaluate(_proto(self._functions.pop(0)), ChainMap())
        place = Place.CLIENTS if types.is_per_client(type_spec) else Place.SERVER
        slots = [
            self.builder.slot(spec, types.name_in(leaf), place)
            for leaf, spec in types.leaves(type_spec, path)
        ]
        if place is Place.SERVER:
            self.server_arguments += slots
            if getattr(type_spec, "placement", None) is tff.CLIENTS:
                self.held_by_clients += slots
        else:
            load = operations.ClientArgument(self._client_arguments)
            self._client_arguments += 1
            outputs = dict(enumerate(slots))
            needs = dict.fromkeys(outputs, frozenset[int]())
            self.builder.nodes.append(Call(load, place, {}, outputs, needs))
        return nest(type_spec, slots)

    def evaluate(self, proto: Computation, scope: ChainMap[str, Traced]) -> Traced:
        kind = proto.WhichOneof("computation")
        body = getattr(proto, kind)
        match kind:
            case "reference":
                return scope[body.name]
            case "selection":
                return self.evaluate(body.source, scope)[body.index]
            case "struct":
                return tuple(self.evaluate(one.value, scope) for one in body.element)
            case "block":
                return self._block(body, scope)
            case "lambda":
                return partial(self._lambda, body, scope)
            case "call":
                function = self.evaluate(body.function, scope)
                if not body.HasField("argument"):
                    return function(None)
                return function(self.evaluate(body.argument, scope))
            case "intrinsic":
                signature = self._type(proto)
                return partial(intrinsics.apply, body.uri, self.builder, signature)
            case "tensorflow":
                return partial(self._tensorflow, proto)
            case "xla":
                return partial(self._xla, proto)
            case "literal":
                value = tff.framework.Literal.from_proto(proto).value
                literal = operations.Literal(value)
                return self.builder.call(literal, [], self._type(proto))
        raise UnsupportedError(f"tff_secagg cannot run a TFF `{kind}` expression.")

    def _block(self, block: Block, scope: ChainMap[str, Traced]) -> Traced:
        scope = scope.new_child()
        for local in block.local:
            value = self.evaluate(local.value, scope)
            if local.name in scope:  # Earlier closures must keep the older binding.
                scope = scope.new_child()
            scope[local.name] = value
        return self.evaluate(block.result, scope)

    def _lambda(
        self, body: Lambda, scope: ChainMap[str, Traced], given: Traced
    ) -> Traced:
        return self.evaluate(body.result, scope.new_child({body.parameter_name: given}))

    def _tensorflow(self, proto: Computation, argument: Traced) -> Traced:
        signature = self._type(proto)
        content = proto.SerializeToString(deterministic=True)
        if content not in self._graphs:
            self._graphs[content] = read_graph(proto.tensorflow, signature)
        typed = self._graphs[content]
        if typed.tags == [Tag.VERIFIES]:  # The runtime answers, in place of the graph.
            if self.verifies is None:
                slot = self.builder.slot(typed.outputs[0], place=Place.SERVER)
                self.verifies = replace(slot, tag=Tag.VERIFIES)
            return self.verifies
        return self.builder.call(
            typed.graph,
            self.builder.in_graph_order(flatten(argument), typed.inputs),
            signature.result,
            specs=typed.outputs,
            needs=typed.needs,
            marks=typed.marks,
            tags=typed.tags,
        )

    def _xla(self, proto: Computation, argument: Traced) -> Traced:
        operation = operations.Xla(
            proto.xla.hlo_module.value,
            tuple(leaf.tensor.index for leaf in bound_leaves(proto.xla.parameter)),
            tuple(leaf.tensor.index for leaf in bound_leaves(proto.xla.result)),
        )
        return self.builder.call(operation, flatten(argument), self._type(proto).result)

    def _type(self, proto: Computation) -> tff.Type:
        content = proto.type.SerializeToString()
        if content not in self._types:
            self._types[content] = tff.types.deserialize_type(proto.type)
        return self._types[content]
