"""Calls a function that TensorFlow knows by name, on the CPU and with our settings.

The public way to call a function checks and converts each input in Python, which costs
a small client more than its work. Our inputs are tensors of the right types already, so
this goes straight to TensorFlow's C++ entry point.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core

from tff_secagg.executor import arithmetic

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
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
