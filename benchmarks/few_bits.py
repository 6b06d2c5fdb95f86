"""Accuracy against the bytes of an upload, on Fashion-MNIST with 100 clients.

Run `python -m benchmarks.few_bits FOLDER [SETTING...]`, with the four IDX files in the
folder. Each run is `train` with its defaults: 50 rounds of all clients, Dirichlet(0.5)
label skew, and 101,770 parameters. Accuracy is on the 10,000 test images.
"""

import contextlib
import io
import sys
import tempfile

import numpy as np

import tff_secagg as sa

PARAMETERS = 101_770
SEEDS, SEEDS_WITH_NOISE = 3, 10
PRIVATE = {"epsilon": 8, "privacy_unit": "client"}
SETTINGS = {
    "default": {},
    "8": {"wire_bits": 8},
    "2": {"wire_bits": 2},
    "1": {"wire_bits": 1},
    "private": PRIVATE,
    "private-1": PRIVATE | {"wire_bits": 1},
    "wide": {"bits": 42},
}


def history(folder, seed, options):
    with (
        tempfile.TemporaryDirectory() as out,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        return sa.train(
            folder, clients=100, seed=seed, out=out, quiet=True, **options
        ).history


def main(folder, *names):
    for name in names or SETTINGS:
        seeds = SEEDS_WITH_NOISE if "epsilon" in SETTINGS[name] else SEEDS
        runs = [history(folder, seed, SETTINGS[name]) for seed in range(seeds)]
        final = [run["test_accuracy"].iloc[-1] for run in runs]
        late = np.mean([run["test_accuracy"].tail(10) for run in runs])
        bits = 8 * np.mean([run["upload_bytes"] for run in runs]) / PARAMETERS
        empty = [run.filter(["withheld", "wrapped"]).any(axis=1).sum() for run in runs]
        print(
            f"{name}: {bits:.2f} bits; accuracy {np.mean(final):.2%}",
            f"({', '.join(f'{one:.2%}' for one in final)}),",
            f"{late:.2%} over the last ten rounds; {sum(empty)} rounds without update",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
