"""Puts flat results back into the Python containers of their TFF type."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

import attrs
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.frontend import types

# Gives a leaf's tensor at the client with that position, or for None at the server.
Leaf = Callable[[int | None], tf.Tensor]


def per_client_leaves(type_spec: tff.Type) -> list[bool]:
    """Tell for each leaf of a result whether every client has one of its own."""
    if isinstance(type_spec, tff.StructType):
        return [flag for element in type_spec for flag in per_client_leaves(element)]
    return [types.is_per_client(type_spec) for _ in types.typed_leaves(type_spec)]


def to_python(
    type_spec: tff.Type, leaves: Sequence[Leaf], clients: int, finished: Container[int]
) -> object:
    """Return a call's result. A client that has not ``finished`` gets None."""

    def build(
        type_spec: tff.Type, leaves: Iterator[Leaf], client: int | None
    ) -> object:
        if types.is_per_client(type_spec):
            own = [next(leaves) for _ in types.typed_leaves(type_spec)]
            members: list[object] = [None] * clients
            for at in range(clients):
                if at in finished:
                    members[at] = build(type_spec.member, iter(own), at)
            return members
        if isinstance(type_spec, tff.FederatedType):
            return build(type_spec.member, leaves, client)
        if isinstance(type_spec, tff.StructType):
            return _contain(type_spec, [build(t, leaves, client) for t in type_spec])
        tensor = next(leaves)(client)
        if isinstance(type_spec, tff.SequenceType):
            structure = _element_spec(type_spec.element)
            return tf.data.experimental.from_variant(tensor, structure)
        return tensor.numpy()

    return build(type_spec, iter(leaves), None)


def flags_like(type_spec: tff.Type, flagged: Container[int]) -> object:
    """Return a result's containers, with True for the leaves at these positions."""
    positions = itertools.count()

    def build(type_spec: tff.Type) -> object:
        if isinstance(type_spec, tff.FederatedType):
            return build(type_spec.member)
        if isinstance(type_spec, tff.StructType):
            inner = [build(element) for element in type_spec]
            if type_spec.python_container in (tf.SparseTensor, tf.RaggedTensor):
                return any(tf.nest.flatten(inner))
            return _contain(type_spec, inner)
        return next(positions) in flagged

    return build(type_spec)


def _contain(struct_type: tff.StructType, values: list[object]) -> object:
    names = [name for name, _ in tff.structure.iter_elements(struct_type)]
    container = struct_type.python_container
    if any(names) and not all(names):
        return tff.structure.Struct(zip(names, values, strict=True))
    if container is None:
        container = collections.OrderedDict if any(names) else tuple
    if container is tf.SparseTensor:
        return tf.SparseTensor(*values)
    if container is tf.RaggedTensor:
        return tf.RaggedTensor.from_nested_row_splits(*values)
    if hasattr(container, "_fields") or attrs.has(container):
        return container(**dict(zip(names, values, strict=True)))
    if issubclass(container, Mapping):
        return container(zip(names, values, strict=True))
    return container(values)


def _element_spec(type_spec: tff.Type) -> object:
    if isinstance(type_spec, tff.TensorType):
        spec = types.tensor_spec(type_spec)
        return tf.TensorSpec(spec.shape, spec.dtype)
    contained = _contain(type_spec, [_element_spec(element) for element in type_spec])
    if isinstance(contained, list):  # tf.data would take a list for one tensor.
        return tuple(contained)
    return contained
