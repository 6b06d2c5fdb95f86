"""Times this machine's cryptography. Only ``Network.calibrated`` does so."""

from __future__ import annotations

import time
import timeit
from collections.abc import Callable

import numpy as np

from tff_secagg import proofs
from tff_secagg.crypto.keys import KeyPair
from tff_secagg.crypto.prg import Prg, new_seed
from tff_secagg.crypto.ring import Ring

_VALUES = 100_000


def _fastest(step: Callable[[], object], calls: int) -> float:
    return min(timeit.Timer(step, timer=time.perf_counter).repeat(3, calls)) / calls


def byte_seconds() -> float:
    """Return the time to mask one byte."""
    ring, total = Ring(2**32), np.zeros(_VALUES, np.uint32)
    masks = [(True, Prg(new_seed()))]
    return _fastest(lambda: ring.apply_masks(total, masks), 20) / total.nbytes


def agreement_seconds() -> float:
    """Return the time for one key agreement."""
    own, other = KeyPair(new_seed()), KeyPair(new_seed())
    return _fastest(lambda: own.agree(other.public), 20)


def proof_seconds() -> float:
    """Return the time to prove one value of an update. Verifying takes as long."""
    statement, values = proofs.Statement(_VALUES), np.ones(_VALUES, np.int64)
    nonce = bytes(proofs.NONCE_BYTES)
    return _fastest(lambda: proofs.shard(statement, values, nonce), 1) / _VALUES
