"""Runs a client's function on the thread that calls it, one op after another.

TensorFlow hands each op to one pool of threads, and splits a large op among another.
When every core already has a client of its own, that only adds hand-overs and spinning,
which take up to half of a client's time. A session can be told to run in the caller's
thread, and two switches in TensorFlow's C++ library do the rest:

- A device that is made while `_SHARES_THREADS` is off gets the threads that its session
  asks for, here one, and not those of the whole process.
- TensorFlow's own threads read a subnormal float as zero. Ours must too, or results
  would depend on the path.

Python has no other way to reach either. If a build lacks one, no step runs inline.
A session takes and returns NumPy arrays, so no dataset can pass.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from tff_secagg.executor import arithmetic, protos
from tff_secagg.executor.tensors import Value, as_array
from tff_secagg.plan.nodes import SequenceSpec, Slot, TensorSpec
from tff_secagg.support.memory import LARGEST_REUSED_BYTES

_SHARES_THREADS = "_ZN10tensorflow11LocalDevice22use_global_threadpool_E"
_GET_DENORMALS = "_ZN3tsl4port16GetDenormalStateEv"
_SET_DENORMALS = "_ZN3tsl4port16SetDenormalStateERKNS0_13DenormalStateE"
_CALLERS_THREAD = -1


class _DenormalState(ctypes.Structure):
    _fields_ = (("flush_to_zero", ctypes.c_bool), ("denormals_are_zero", ctypes.c_bool))


class _Switches:
    def __init__(self, path: Path) -> None:
        library = ctypes.PyDLL(str(path))
        self.shares_threads = ctypes.c_bool.in_dll(library, _SHARES_THREADS)
        self.get_denormals = library[_GET_DENORMALS]
        self.get_denormals.restype = _DenormalState
        self.set_denormals = library[_SET_DENORMALS]
        self.set_denormals.argtypes = [ctypes.POINTER(_DenormalState)]


_FLUSHED = _DenormalState(True, True)


@functools.cache
def _switches() -> _Switches | None:
    try:
        (path,) = Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*2*")
        return _Switches(path)
    except (AttributeError, OSError, ValueError):
        return None


def suits(inputs: Sequence[Slot], outputs: Sequence[Slot]) -> bool:
    """Tell whether a step can run inline, and would gain by it."""
    if any(isinstance(slot.spec, SequenceSpec) for slot in outputs):
        return False
    for spec in (slot.spec for slot in inputs):
        # A session copies its results, which is slow if that takes fresh memory.
        if isinstance(spec, TensorSpec) and (
            math.prod(spec.smallest_shape) * spec.dtype.itemsize > LARGEST_REUSED_BYTES
        ):
            return False
    return _switches() is not None


class InlineFunction:
    """The last function of ``library``. Any number of threads may call it at once."""

    def __init__(self, library: Sequence[FunctionDef]) -> None:
        switches, signature = _switches(), library[-1].signature
        assert switches is not None
        self._switches = switches
        feeds = []
        for at, parameter in enumerate(signature.input_arg):
            dtype = {"type": parameter.type}
            feeds.append(protos.make_node(parameter.name, "Placeholder", dtype=dtype))
            for shape in library[-1].arg_attr[at].attr["_output_shapes"].list.shape:
                feeds[-1].attr["shape"].shape.CopyFrom(shape)
        call = protos.call_node("call", library[-1], [feed.name for feed in feeds])
        arithmetic.configure_calls([call])
        done = protos.make_node("done", "NoOp", ["^call"])  # It lets `call` be inlined.
        graph_def = GraphDef(node=[*feeds, call, done], library={"function": library})
        graph_def.versions.producer = tf.version.GRAPH_DEF_VERSION
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(graph_def, name="")

        config = arithmetic.configuration()
        config.intra_op_parallelism_threads = 1
        shared, switches.shares_threads.value = switches.shares_threads.value, False
        try:
            session = tf.compat.v1.Session(graph=graph, config=config)
        finally:
            switches.shares_threads.value = shared
        options = CallableOptions(
            feed=[f"{feed.name}:0" for feed in feeds],
            fetch=[f"call:{at}" for at in range(len(signature.output_arg))],
            target=[done.name],
            run_options={"inter_op_thread_pool": _CALLERS_THREAD},
        )
        self._run = session._make_callable_from_options(options)

    def __call__(self, inputs: Sequence[Value]) -> Sequence[Value]:
        arrays, switches = list(map(as_array, inputs)), self._switches
        before = switches.get_denormals()
        switches.set_denormals(_FLUSHED)
        try:
            results: Sequence[Value] = self._run(*arrays)
        finally:
            switches.set_denormals(before)
        return results
