"""The elementwise ops that a fused encoding can be made of.

`fused_encoding.py` finds them in a graph, and `encoding_kernel.py` runs them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.eager import context, execute

from tff_secagg.executor.protos import INT64

_FLOAT, _DOUBLE = tf.float32.as_datatype_enum, tf.float64.as_datatype_enum
_ON_DOUBLES = ("Mul", "MulNoNan", "AddV2", "Sub", "Round", "Rint")
_LIMITING = ("ClipByValue", "Minimum", "Maximum")
# By name, input dtype and output dtype. Each is exact or rounded by IEEE 754's rule, so
# a kernel of ours gives the same bits as TensorFlow's.
_FUSIBLE = {
    ("Cast", _FLOAT, _DOUBLE),
    ("Cast", _DOUBLE, INT64),
    ("Bitcast", _DOUBLE, INT64),
    *((name, _DOUBLE, _DOUBLE) for name in _ON_DOUBLES),
    *((name, INT64, INT64) for name in ("AddV2", "Sub")),
    *((name, t, t) for name in _LIMITING for t in (_FLOAT, _DOUBLE, INT64)),
}
# The attributes that hold an op's input and output dtype, where "T" is not both.
_DTYPE_ATTRIBUTES = {"Cast": ("SrcT", "DstT"), "Bitcast": ("T", "type")}


class EncodingOp(NamedTuple):
    """An op whose first input is the tensor being encoded, and whose rest are scalars.

    Attributes:
        name: TensorFlow's name for the op.
        takes: The `DataType` of its inputs.
        gives: The `DataType` of its output.
        scalars: How many scalar inputs it has.
    """

    name: str
    takes: int
    gives: int
    scalars: int

    @classmethod
    def of_node(cls, node: NodeDef) -> EncodingOp | None:
        """Return the op of a node, or None if it cannot be fused."""
        attributes = _DTYPE_ATTRIBUTES.get(node.op, ("T", "T"))
        if not node.input or not all(key in node.attr for key in attributes):
            return None
        takes, gives = (node.attr[key].type for key in attributes)
        if (node.op, takes, gives) not in _FUSIBLE:
            return None
        return cls(node.op, takes, gives, len(node.input) - 1)

    def in_tensorflow(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        """Run the op eagerly, as its graph would have."""
        attrs = {
            "Cast": ("SrcT", self.takes, "DstT", self.gives, "Truncate", False),
            "Bitcast": ("T", self.takes, "type", self.gives),
        }.get(self.name, ("T", self.takes))
        return execute.execute(self.name, 1, inputs, attrs, context.context())[0]
