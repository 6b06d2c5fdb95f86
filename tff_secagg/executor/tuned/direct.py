"""Calls a function on TensorFlow's own threads, on the CPU and with our settings.

The public way to call a function checks and converts each input in Python, which costs
a small client more than its work. Our inputs are tensors of the right types already, so
this goes straight to TensorFlow's C++ entry point.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core

from tff_secagg.executor import arithmetic
from tff_secagg.executor.tensors import CPU, Value, to_tensor

_CONFIG = arithmetic.configuration().SerializeToString()
# Not the single-threaded executor: it blocks a pool thread while a nested function
# waits for one, which deadlocks when several clients run at once.
_ATTRS = ("executor_type", "", "config_proto", _CONFIG)


def call(name: str, inputs: list[tf.Tensor], outputs: int) -> Sequence[tf.Tensor]:
    """Return the function's results, of which there are ``outputs``."""
    try:  # TensorFlow's wrapper of this call would convert every input again.
        results: Sequence[tf.Tensor] = pywrap_tfe.TFE_Py_Execute(
            context.context()._handle, CPU, name, inputs, _ATTRS, outputs
        )
    except core._NotOkStatusException as error:
        raise core._status_to_exception(error) from None
    return results


class PooledFunction:
    """The last function of ``library``, whose names must be unique in the process.

    TensorFlow knows the functions until this object is freed.
    """

    def __init__(self, library: Sequence[FunctionDef]) -> None:
        for function in library:
            context.context().add_function_def(function)
        names = [function.signature.name for function in library]
        weakref.finalize(self, _unregister, names).atexit = False
        self._name, self._outputs = names[-1], len(library[-1].signature.output_arg)

    def __call__(self, inputs: Sequence[Value]) -> Sequence[Value]:
        return call(self._name, list(map(to_tensor, inputs)), self._outputs)


def _unregister(names: list[str]) -> None:
    for name in names:
        context.remove_function(name)
