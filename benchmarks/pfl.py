"""Stock secure FedAvg on `Additive` beside pfl-research, which adds in the clear.

    python -m benchmarks.pfl

The two take turns from the same weights on the same data, and their first rounds must
give the same loss. pfl and PyTorch are installed into .venv-pfl on first use.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import time
import warnings

import numpy as np

from benchmarks.measure import ROOT, peer_python, save

CLIENTS, ROUNDS = 50, 201


def main() -> None:
    import tff_secagg as sa
    from benchmarks.learning import WORKS

    warnings.simplefilter("ignore", sa.LeakWarning)
    python = peer_python("pfl", "torch==2.13.0", "pfl[pytorch]==0.6.0")
    # With more threads than one, pfl is slower here, and stalls on a busy machine.
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    command = [python, "-m", "benchmarks.pfl_peer", str(CLIENTS)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ours, theirs = [], []
    with (
        sa.simulate(strict=False),
        subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as peer,
    ):
        process, state = WORKS["fedavg"].start()
        for number in range(1 + ROUNDS):
            print(number, file=peer.stdin, flush=True)
            seconds, loss = json.loads(peer.stdout.readline())
            theirs.append(seconds)
            data = WORKS["fedavg"].data(CLIENTS, number)
            start = time.perf_counter()
            output = process.next(state, data)
            ours.append(time.perf_counter() - start)
            if number == 0:
                own_loss = output.metrics["client_work"]["train"]["loss"]
                np.testing.assert_allclose(own_loss, loss, rtol=1e-5)
    own, other = statistics.median(ours[1:]), statistics.median(theirs[1:])
    low, high = np.percentile(np.divide(theirs[1:], ours[1:]), [10, 90])
    save("pfl", {"ours": own, "peer": other})
    print("| Work | Ours | pfl | Faster by | Middle 80% |\n|---|--:|--:|--:|--:|")
    print(
        f"| Stock secure FedAvg, {CLIENTS} clients | {own:.3f} s | {other:.3f} s "
        f"| {other / own:.2f}× | {low:.2f} to {high:.2f} |"
    )


if __name__ == "__main__":
    main()
