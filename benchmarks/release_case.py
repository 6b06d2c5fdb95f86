"""Times one work with the package in a given folder. Prints a line of JSON."""

import json
import sys
import tempfile
import time
from collections import defaultdict

import numpy as np


def demo() -> float:
    """The mean time from one round to the next, evaluation and checkpoints included."""
    import tff_secagg as sa
    from tff_secagg.cli import main
    from tff_secagg.runtime.simulation import Simulation

    starts, invoke = defaultdict(list), Simulation.invoke

    def timed(simulation, computation, argument):
        starts[id(computation)].append(time.perf_counter())
        return invoke(simulation, computation, argument)

    Simulation.invoke = timed
    with tempfile.TemporaryDirectory() as folder:
        assert main(["train", "--quiet", "--out", f"{folder}/run"]) == 0
        assert sa.load_history(f"{folder}/run")["test_accuracy"].iloc[-1] > 0.95
    rounds = max(starts.values(), key=len)[1:]
    return (rounds[-1] - rounds[0]) / (len(rounds) - 1)


def build() -> float:
    import tensorflow_federated as tff

    import tff_secagg as sa

    robust_mean, simulate = sa.robust_mean, sa.simulate  # Importing is not timed.
    layers = [np.full(shape, 1e-3, np.float32) for shape in [(32, 32), (32,)] * 50]
    value_type = tff.to_type([(np.float32, layer.shape) for layer in layers])
    start = time.perf_counter()
    process = robust_mean().create(value_type, tff.TensorType(np.float32))
    with simulate():
        mean = process.next(process.initialize(), [layers] * 10, [1.0] * 10).result
    seconds = time.perf_counter() - start
    for result, layer in zip(mean, layers, strict=True):
        np.testing.assert_allclose(result, layer, rtol=0, atol=1e-6)
    return seconds


if __name__ == "__main__":
    work, tree = sys.argv[1:]
    sys.path.insert(0, tree)
    print(json.dumps({"seconds": {"demo": demo, "build": build}[work]()}))
