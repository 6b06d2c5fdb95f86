"""Runs ``tff.jax.computation``s with JAX's own CPU back end.

Such a computation holds an XLA program in the place of a TensorFlow graph. It is
compiled once, and run in the same way whether or not a simulation optimises.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tff_secagg.bridge import extras
from tff_secagg.executor.tensors import as_array
from tff_secagg.plan.operations import Xla


def compile_call(operation: Xla) -> Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]:
    extras.require("jax", "tff.jax.computation")
    from jax.extend import backend

    # JAX 0.6, the last for Python 3.10, has no public name for this.
    mlir = importlib.import_module("jaxlib._jax").mlir

    cpu = backend.get_backend("cpu")
    module = mlir.hlo_to_stablehlo(operation.hlo_module)
    executable = cpu.compile_and_load(module, cpu.devices()[:1])
    order = np.argsort(operation.parameters)

    def run(inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        import jax

        arrays = [as_array(inputs[at]) for at in order]
        results = executable.execute(jax.device_put(arrays, cpu.devices()[0]))
        return [tf.constant(np.asarray(results[at])) for at in operation.results]

    return run
