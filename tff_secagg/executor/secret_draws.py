"""Swaps the random ops that privacy rests on for cryptographic samplers.

TensorFlow's generator can be predicted, and its Gaussian puts one pair of draws in 10⁷
on a circle, which gives the true sum away. Each such op becomes a ``PyFunc``. That op
is stateful, so it is never folded or shared. The samplers call NumPy alone, and never
TensorFlow, so the thread that runs one waits for no other.
"""

from __future__ import annotations

import math
from collections.abc import MutableSequence

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.ops import script_ops

from tff_secagg.bridge.mark_types import SECRET_DRAW
from tff_secagg.bridge.noise_additions import NoiseAddition, noise_additions
from tff_secagg.crypto import noise
from tff_secagg.executor import protos

_Ints = NDArray[np.int64]
_Floats = NDArray[np.float64]
_ADD_NORMAL = f"{SECRET_DRAW}/add_normal"
_DOUBLE = tf.float64.as_datatype_enum


def _normal(shape: _Ints) -> NDArray[np.float64]:
    return noise.gaussian(math.prod(shape.tolist())).reshape(shape)


def _add_normal(total: _Floats, stddev: _Floats) -> _Floats:
    """Add noise and round to σ/1024, as our own aggregators do in their graphs."""
    total, step = np.broadcast_arrays(total, np.abs(stddev) / 1024)
    draw = _normal(np.array(total.shape, np.int64))
    with np.errstate(all="ignore"):
        return np.where(step > 0, np.rint(total / step + draw * 1024) * step, total)


def _poisson(shape: _Ints, rate: NDArray[np.float64]) -> _Ints:
    return noise.poisson(math.prod(shape.tolist()), float(rate)).reshape(shape)


def _integers(shape: _Ints, limit: _Ints) -> _Ints:
    return noise.integers(math.prod(shape.tolist()), int(limit)).reshape(shape)


# For each op: its sampler, and the inputs that it takes, with their types' attributes.
_SAMPLERS = {
    "RandomStandardNormal": (_normal, {0: "T"}),
    "StatelessRandomNormal": (_normal, {0: "T"}),
    "StatelessRandomPoisson": (_poisson, {0: "T", 2: "Rtype"}),
    "StatelessRandomUniformInt": (_integers, {0: "T", 3: "dtype"}),
}
# TensorFlow would number its tokens as they come. Ours are the same in every process,
# so a graph can be sent to a worker.
script_ops._py_funcs._funcs.update(
    {f"{SECRET_DRAW}/{op}": sampler for op, (sampler, _) in _SAMPLERS.items()}
)
script_ops._py_funcs._funcs[_ADD_NORMAL] = _add_normal


def swap(graph_def: GraphDef, *, every_normal: bool) -> None:
    """Swap the ops named as secret draws, and perhaps ``tf.random.normal``'s too."""
    # A node's output is "name:0" in a graph, and "name:output:0" in a function.
    bodies = [(graph_def.node, ":0")]
    bodies += [(f.node_def, ":output:0") for f in graph_def.library.function]
    for body, output in bodies:
        additions = noise_additions(body) if every_normal else {}
        for node in list(body):
            if node.op in _SAMPLERS and SECRET_DRAW in node.name:
                node.CopyFrom(_sampling(node, node.name, node.attr["dtype"].type))
            elif addition := additions.get(node.name):
                _noise_at_addition(body, node, addition, output)
            elif node.name in additions:
                wide = _sampling(node, f"{node.name}/wide", _DOUBLE)
                _replace_by_narrowed(body, node, wide, node.attr["dtype"].type, output)


def _noise_at_addition(
    body: MutableSequence[NodeDef], draw: NodeDef, addition: NoiseAddition, output: str
) -> None:
    """Draw the noise where it is added, so that the result can be rounded.

    The draw becomes ones. What was the noise is then its standard deviation.
    """
    dtype = draw.attr["dtype"].type
    one = protos.constant(f"{draw.name}/one", 1, tf.as_dtype(dtype))
    ones = protos.make_node(
        draw.name,
        "Fill",
        [draw.input[0], one.name + output],
        T={"type": dtype},
        index_type={"type": _type_attribute(draw, "T")},
    )
    draw.CopyFrom(ones)
    add, at = addition
    dtype = add.attr["T"].type
    total = _cast(f"{add.name}/total", add.input[1 - at], dtype, _DOUBLE)
    stddev = _cast(f"{add.name}/stddev", add.input[at], dtype, _DOUBLE)
    body.extend([one, total, stddev])
    noisy = protos.make_node(
        f"{add.name}/wide",
        "PyFunc",
        [cast.name + _cast_output(output) for cast in (total, stddev)],
        token={"s": _ADD_NORMAL.encode()},
        Tin=protos.type_list([_DOUBLE, _DOUBLE]),
        Tout=protos.type_list([_DOUBLE]),
    )
    narrow = _cast(f"{add.name}/narrow", noisy.name + output, _DOUBLE, dtype)
    zero = protos.constant(f"{add.name}/zero", 0, tf.as_dtype(dtype))
    zeros = protos.make_node(
        f"{add.name}/zeros",
        "Mul",
        [add.input[at], zero.name + output],
        T={"type": dtype},
    )
    body.extend([noisy, narrow, zero, zeros])
    # Inside a function, readers refer to an output by a name that depends on the op.
    # So the addition stays in place, and adds zeros to the noisy total.
    add.input[1 - at] = narrow.name + _cast_output(output)
    add.input[at] = zeros.name + output.replace("output", "z")


def _replace_by_narrowed(
    body: MutableSequence[NodeDef],
    node: NodeDef,
    wide: NodeDef,
    dtype: int,
    output: str,
) -> None:
    narrow = _cast(f"{node.name}/narrow", wide.name + output, _DOUBLE, dtype)
    body.extend([wide, narrow])
    # An identity's output has the same name as the draw's, and a cast's has not.
    source = narrow.name + _cast_output(output)
    node.CopyFrom(protos.make_node(node.name, "Identity", [source], T={"type": dtype}))


def _cast(name: str, source: str, before: int, after: int) -> NodeDef:
    return protos.make_node(
        name, "Cast", [source], SrcT={"type": before}, DstT={"type": after}
    )


def _cast_output(output: str) -> str:
    """Inside a function, the output of a ``Cast`` is called y."""
    return output.replace("output", "y")


def _type_attribute(node: NodeDef, key: str) -> int:
    # An attribute that has its default is left out, and only a shape's type has one.
    if key in node.attr:
        return int(node.attr[key].type)
    return int(tf.int32.as_datatype_enum)


def _sampling(node: NodeDef, name: str, dtype: int) -> NodeDef:
    _, taken = _SAMPLERS[node.op]
    controls = [source for source in node.input if source.startswith("^")]
    types = [_type_attribute(node, key) for key in taken.values()]
    return protos.make_node(
        name,
        "PyFunc",
        [*(node.input[at] for at in taken), *controls],
        token={"s": f"{SECRET_DRAW}/{node.op}".encode()},
        Tin=protos.type_list(types),
        Tout=protos.type_list([dtype]),
    )
