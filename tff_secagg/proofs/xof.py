"""Streams of bytes and field elements from a seed: HMAC-SHA-256 keying AES-128-CTR."""

from __future__ import annotations

import enum
import hmac

import numpy as np
from cryptography.hazmat.primitives.ciphers import algorithms, modes

from tff_secagg.crypto.field import ELEMENT_BYTES, MODULUS, Elements
from tff_secagg.crypto.prg import Keystream

SEED_BYTES = 32
# The length of the tag, PINE's format version, and its code for this field and XOF.
_TAG = bytes.fromhex("07 01 ffff1004")


class Usage(enum.IntEnum):
    """What a stream is for. The numbers are part of the format."""

    INPUT_SHARE = 1
    PROOF_SHARE = 2
    CHALLENGES = 3
    RANDOM_ROWS = 4
    QUERY_POINTS = 5
    MAIN_SEED = 6
    MAIN_PART = 7
    WRAPAROUND_CODES = 8
    WRAPAROUND_SEED = 9
    WRAPAROUND_PART = 10


class Xof(Keystream):
    """The stream of a seed, a usage and further bytes, read from front to back."""

    def __init__(self, seed: bytes, usage: Usage, *binder: bytes | memoryview) -> None:
        mac = hmac.new(seed, _TAG + usage.to_bytes(2, "big"), "sha256")
        for part in binder:
            mac.update(part)
        digest = mac.digest()
        super().__init__(algorithms.AES128(digest[:16]), modes.CTR(digest[16:]))

    def seed(self) -> bytes:
        """Return the next 32 bytes."""
        self.fill(out := np.empty(SEED_BYTES, np.uint8))
        return out.tobytes()

    def elements(self, count: int) -> Elements:
        """Return the next uniform elements, skipping words outside the field."""
        self.fill(out := np.empty(ELEMENT_BYTES * count, np.uint8))
        words: Elements = out.view("<u8")
        if int(words.max(initial=0)) < MODULUS:
            return words
        kept = words[words < np.uint64(MODULUS)]
        return np.concatenate([kept, self.elements(count - len(kept))])
