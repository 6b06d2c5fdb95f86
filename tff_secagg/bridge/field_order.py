"""Keeps the order in which a dataset holds the named fields of its elements.

tf.data sorts the fields of a mapping, but not those of a named tuple or an attrs class,
and TFF's protos do not say which an element was. So the order is written into each
local computation while TFF still knows it, as an attribute that TensorFlow ignores.
`process_wide.py` makes TFF call `record`, and `frontend/` reads the attribute.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow_federated.proto.v0.computation_pb2 import Computation, TensorFlow

# Not through `tff.`, since TFF may trace a computation while it is being imported.
from tensorflow_federated.python.common_libs.structure import iter_elements
from tensorflow_federated.python.core.impl.types import computation_types as types

ORDER_ATTRIBUTE = "_tff_secagg_field_order"


def dataset_order(
    element_type: types.Type, *, as_mappings: bool = False
) -> tuple[int, ...]:
    """Return, for each component of a dataset, its place among the type's tensors.

    Args:
        element_type: The type of the dataset's elements.
        as_mappings: Treat every structure with names as a mapping.
    """
    places = itertools.count()

    def visit(part: types.Type) -> list[int]:
        if not isinstance(part, types.StructType):
            return [next(places)]
        fields = [(name, visit(child)) for name, child in iter_elements(part)]
        is_mapping = as_mappings or issubclass(part.python_container or dict, Mapping)
        if is_mapping and all(name for name, _ in fields):
            fields.sort()
        return [place for _, own in fields for place in own]

    return tuple(visit(element_type))


def depends_on_containers(element_type: types.Type) -> bool:
    """Tell whether a mapping and a named tuple would order these fields differently."""
    order = dataset_order(element_type, as_mappings=True)
    return list(order) != sorted(order)


def record(proto: Computation, signature: types.FunctionType) -> None:
    """Write the order of each dataset that a graph takes or returns into its proto."""
    graph = proto.tensorflow
    orders = dict(_orders(graph.parameter, signature.parameter))
    orders.update(_orders(graph.result, signature.result))
    if orders:
        graph_def = GraphDef.FromString(graph.graph_def.value)
        for node in graph_def.node:
            if node.name in orders:
                node.attr[ORDER_ATTRIBUTE].list.i.extend(orders[node.name])
        graph.graph_def.value = graph_def.SerializeToString(deterministic=True)


def _orders(
    binding: TensorFlow.Binding, type_spec: types.Type
) -> Iterator[tuple[str, tuple[int, ...]]]:
    if binding.HasField("struct"):
        for pair in zip(binding.struct.element, type_spec, strict=True):
            yield from _orders(*pair)
    elif binding.HasField("sequence") and depends_on_containers(type_spec.element):
        node = binding.sequence.variant_tensor_name.partition(":")[0]
        yield node, dataset_order(type_spec.element)
