"""FedAvg on `Additive` beside pfl-research, which adds in the clear.

    python -m benchmarks.pfl

Ours runs twice: as stock secure FedAvg in TensorFlow, and as `build_numpy_fed_avg` with
pfl's PyTorch code. All take turns from the same weights on the same data, and their
first rounds must give the same loss. pfl and PyTorch are installed into .venv-pfl on
first use, and this process borrows PyTorch from there if its Python is the same.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections import defaultdict

import numpy as np

import tff_secagg as sa
from benchmarks.measure import ROOT, peer_python, save
from benchmarks.updates import examples

CLIENTS, ROUNDS = 50, 201
STOCK, IN_PYTORCH = "Stock secure FedAvg", "`build_numpy_fed_avg` on PyTorch"


def in_tensorflow():
    """Return the process, its first state, a round's data, and where its loss is."""
    from benchmarks.learning import WORKS

    work = WORKS["fedavg"]
    return *work.start(), work.data, lambda metrics: metrics["client_work"]["train"]


def in_pytorch():
    import torch

    from benchmarks import torch_network

    def data(clients, number):
        return [tuple(map(torch.from_numpy, own)) for own in examples(clients, number)]

    torch.set_num_threads(1)
    first = torch_network.Network().arrays()
    process = sa.build_numpy_fed_avg(torch_network.fit, first)
    return process, process.initialize(), data, lambda metrics: metrics["training"]


def main() -> None:
    warnings.simplefilter("ignore", sa.LeakWarning)
    python = peer_python("pfl", "torch==2.13.0", "pfl[pytorch]==0.6.0")
    version = "python{}.{}".format(*sys.version_info)
    packages = python.parent.parent / "lib" / version / "site-packages"
    # With more threads than one, pfl is slower here, and stalls on a busy machine.
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    command = [python, "-m", "benchmarks.pfl_peer", str(CLIENTS)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ours, theirs = defaultdict(list), []
    with (
        sa.simulate(strict=False),
        subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as peer,
    ):
        works = {STOCK: in_tensorflow()}
        if packages.exists():
            sys.path.append(str(packages))
            works[IN_PYTORCH] = in_pytorch()
        for number in range(1 + ROUNDS):
            print(number, file=peer.stdin, flush=True)
            seconds, loss = json.loads(peer.stdout.readline())
            theirs.append(seconds)
            for name, (process, state, data_for, training) in works.items():
                data = data_for(CLIENTS, number)
                start = time.perf_counter()
                output = process.next(state, data)
                ours[name].append(time.perf_counter() - start)
                if number == 0:
                    own_loss = training(output.metrics)["loss"]
                    np.testing.assert_allclose(own_loss, loss, rtol=1e-5)
    other = statistics.median(theirs[1:])
    medians = {name: statistics.median(times[1:]) for name, times in ours.items()}
    save("pfl", {"ours": medians, "peer": other})
    print("| Work | Ours | pfl | Faster by | Middle 80% |\n|---|--:|--:|--:|--:|")
    for name, times in ours.items():
        own = medians[name]
        low, high = np.percentile(np.divide(theirs[1:], times[1:]), [10, 90])
        print(
            f"| {name}, {CLIENTS} clients | {own:.3f} s | {other:.3f} s "
            f"| {other / own:.2f}× | {low:.2f} to {high:.2f} |"
        )


if __name__ == "__main__":
    main()
