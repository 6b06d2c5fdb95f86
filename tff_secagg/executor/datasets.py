"""TFF's sequences at run time: variant tensors that hold a ``tf.data`` dataset.

A graph takes and returns a dataset as one opaque tensor of dtype ``variant``. This file
makes, reads and copies such tensors. Two things make that harder than it sounds.

A dataset's element is a flat list of *components*, whose order may differ from that of
the *leaves* of its TFF type, because tf.data sorts a mapping's fields. A `SequenceSpec`
relates the two orders.

A dataset can also have state. A seeded shuffle gives each new iterator another order,
and caches are named resources of the process. TFF serialises a dataset for each reader,
which resets that state. We mostly skip the serialising, and so must make a fresh copy
wherever the state would show.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import cast

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.python.data.ops.dataset_ops import _VariantDataset

from tff_secagg.executor import building, protos
from tff_secagg.plan.nodes import SequenceSpec

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_IGNORE_EXTERNAL_STATE = 1
# A dataset that is made from a list keeps it in this attribute, since starting an
# iterator takes milliseconds.
_LISTED = "_tff_secagg_elements"
_RESHUFFLING_OPS = {"ShuffleDataset", "ShuffleDatasetV3", "RandomDatasetV2"}
# The last input of each key's op names a resource of the process. If it is given the
# output of the value's op instead, it makes a new resource.
_NEW_RESOURCE = {
    "ShuffleDatasetV3": "DummySeedGenerator",
    "RandomDatasetV2": "DummySeedGenerator",
    "CacheDatasetV2": "DummyMemoryCache",
}


def _components(spec: SequenceSpec) -> tuple[tf.TensorSpec, ...]:
    leaves = (spec.leaves[at] for at in spec.known_order)
    return tuple(tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in leaves)


def _signature(spec: SequenceSpec) -> dict[str, list[object]]:
    """Return the attributes by which a dataset op declares its elements."""
    components = _components(spec)
    return {
        "output_types": [component.dtype for component in components],
        "output_shapes": [component.shape for component in components],
    }


def structure_key(element_spec: object) -> Hashable:
    """Return a key for a dataset's ``element_spec``, with its containers and order."""
    if isinstance(element_spec, tf.TensorSpec):
        return element_spec.dtype, element_spec.shape._dims
    if isinstance(element_spec, dict):
        parts = [*element_spec, *map(structure_key, element_spec.values())]
    elif isinstance(element_spec, tuple):
        parts = list(map(structure_key, element_spec))
    else:
        return object()  # It equals no other key.
    return cast(Hashable, (type(element_spec), *parts))


def elements(variant: tf.Tensor, spec: SequenceSpec) -> Iterator[list[tf.Tensor]]:
    """Yield each element as its leaves, in the order of the TFF type."""
    listed_spec, rows = getattr(variant, _LISTED, (None, ()))
    if listed_spec == spec:
        yield from map(list, rows)
        return
    positions = np.argsort(spec.known_order)
    for element in tf.data.experimental.from_variant(variant, _components(spec)):
        yield [element[at] for at in positions]


def from_elements(rows: Sequence[Sequence[tf.Tensor]], spec: SequenceSpec) -> tf.Tensor:
    """Undo ``elements``."""
    if rows:
        tensors = [row[at] for row in rows for at in spec.known_order]
        variant = tf.raw_ops.ListDataset(tensors=tensors, **_signature(spec))
        setattr(variant, _LISTED, (spec, rows))
        return variant
    # ListDataset needs at least one element, so make one and take none.
    filler = [tf.zeros(leaf.smallest_shape, leaf.dtype) for leaf in spec.leaves]
    one = from_elements([filler], spec)
    return tf.raw_ops.TakeDataset(input_dataset=one, count=0, **_signature(spec))


def reorder(
    variant: tf.Tensor, source: SequenceSpec, result: SequenceSpec
) -> tf.Tensor:
    """Return the same elements, with their components in the order of ``result``."""
    return tf.raw_ops.MapDataset(
        input_dataset=variant,
        other_arguments=[],
        f=_permutation(source, result.known_order),
        preserve_cardinality=True,
        **_signature(result),
    )


@functools.cache
@building.alone()
def _permutation(
    source: SequenceSpec, order: tuple[int, ...]
) -> tf.types.experimental.ConcreteFunction:
    def permute(*components: tf.Tensor) -> list[tf.Tensor]:
        return [components[source.known_order.index(leaf)] for leaf in order]

    traced = tf.function(permute, autograph=False)
    function = traced.get_concrete_function(*_components(source))
    function.add_to_graph()
    return function


def to_graph(variant: tf.Tensor) -> tf.Tensor:
    """Return a string tensor with a graph that builds the dataset, data included."""
    return tf.raw_ops.DatasetToGraphV2(
        input_dataset=variant, external_state_policy=_IGNORE_EXTERNAL_STATE
    )


def serialize(variant: tf.Tensor) -> bytes:
    return bytes(to_graph(variant).numpy())


def parse(serialized: bytes) -> tf.Tensor:
    return tf.raw_ops.DatasetFromGraph(graph_def=serialized)


def as_new(dataset: tf.data.Dataset) -> tf.Tensor:
    """Return the variant of a user's dataset, as if nobody had iterated it yet."""
    variant = tf.data.experimental.to_variant(dataset)
    return fresh_copy(variant) if _may_reshuffle(dataset) else variant


def fresh_copy(variant: tf.Tensor) -> tf.Tensor:
    """Return a dataset whose next order is the first order of ``variant``.

    A seeded shuffle gives a new order to each iterator, so a shared one would depend on
    earlier calls and on the order of threads. TFF sends each reader a copy.
    """
    try:
        graph_def = GraphDef.FromString(serialize(variant))
    except tf.errors.OpError:  # It cannot be copied, and TFF would refuse it.
        return variant
    if not any(node.op in _RESHUFFLING_OPS for node in graph_def.node):
        return variant
    _renew_resources(graph_def, _RESHUFFLING_OPS)
    return parse(graph_def.SerializeToString())


def for_another_process(variant: tf.Tensor) -> bytes:
    """Serialise a dataset without the names of its caches and seed generators.

    Each process numbers those from 0, so elsewhere a name means another dataset's.

    Raises:
        TypeError: The dataset works only in this process.
    """
    graph_def = GraphDef.FromString(serialize(variant))
    if any(node.op in _PYTHON_OPS for node in protos.all_nodes(graph_def)):
        raise TypeError("a dataset calls Python code, as from_generator's do")
    _renew_resources(graph_def, _NEW_RESOURCE)
    return bytes(graph_def.SerializeToString())


def _renew_resources(graph_def: GraphDef, of_ops: Collection[str]) -> None:
    """Make these ops start with resources of their own."""
    for node in list(graph_def.node):
        if node.op in of_ops and node.op in _NEW_RESOURCE:
            maker = protos.make_node(f"{node.name}/resource", _NEW_RESOURCE[node.op])
            node.input[-1] = maker.name
            graph_def.node.append(maker)


def _may_reshuffle(dataset: tf.data.Dataset) -> bool:
    """Tell, without serialising it, whether a dataset may hold a seeded shuffle."""
    if isinstance(dataset, _VariantDataset):  # Its parts are hidden from Python.
        return True
    if hasattr(dataset, "_seed2") and (int(dataset._seed) or int(dataset._seed2)):
        return True
    return any(map(_may_reshuffle, dataset._inputs()))
