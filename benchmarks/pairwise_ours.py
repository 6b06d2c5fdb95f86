"""Times Pairwise, and the bare cryptography in it. ``benchmarks.pairwise`` runs it."""

from __future__ import annotations

import os
import time
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

import tff_secagg as sa
from benchmarks.pairwise_case import Case, serve

MAX_INPUT = 2**22 - 1
STEP = 16 / MAX_INPUT
CHUNK_BYTES = 1 << 17


class Inputs:
    """Makes each client's integers on demand, and times that apart."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.cpu = 0.0

    def __len__(self) -> int:
        return self.case.clients

    def __getitem__(self, client: int) -> NDArray[Any]:
        started = time.process_time()
        values = np.rint((self.case.vector(client) + 8) / STEP).astype(np.int32)
        self.cpu += time.process_time() - started
        return values


def bare_work(case: Case) -> float:
    """CPU seconds for the round's X25519 and AES-CTR alone: no mask is even added."""
    n, k, dropped = case.clients, case.neighbours, case.dropouts
    survivors = n - dropped
    repaired = round(dropped * k * survivors / (n - 1))
    zeros, out = memoryview(bytes(CHUNK_BYTES)), bytearray(CHUNK_BYTES)
    started = time.process_time()
    for _ in range(2 * n + dropped):
        key = X25519PrivateKey.generate()
        public = key.public_key()
    for _ in range(2 * n * k + repaired):
        key.exchange(public)
    for _ in range(survivors * (k + 2) + repaired):
        stream = Cipher(algorithms.AES256(os.urandom(32)), modes.CTR(bytes(16)))
        encryptor = stream.encryptor()
        for left in range(4 * case.length, 0, -CHUNK_BYTES):
            encryptor.update_into(zeros[:left], out)
    return time.process_time() - started


def measure(case: Case) -> dict[str, float]:
    inputs = Inputs(case)
    protocol = sa.Pairwise(neighbours=case.neighbours, threshold=case.threshold)
    dropout = sa.Dropout(clients=case.dropped, phase="deliver")
    started = time.process_time()
    report = sa.secure_sum(
        inputs, max_input=MAX_INPUT, protocol=protocol, dropout=dropout
    )
    cpu = time.process_time() - started - inputs.cpu
    case.check_mean(report.total * STEP / len(report.contributors) - 8)
    return {"cpu": cpu, "upload": max(report.traffic.uploaded), "bare": bare_work(case)}


if __name__ == "__main__":
    serve(measure)
