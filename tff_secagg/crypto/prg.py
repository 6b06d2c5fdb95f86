"""The pseudorandom generator behind every mask and share: AES-256 in counter mode.

A party that holds a 32-byte seed can expand it into a mask of any length, so protocols
send seeds where they would otherwise send vectors. A mask is never made whole: each
chunk is added to the total while it is still in the CPU's cache.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from tff_secagg.crypto.arrays import Array
from tff_secagg.crypto.compiled import kernels_for

SEED_BYTES = 32
# Encrypting zeros gives the keystream. The system backs unwritten memory with a single
# page of zeros, which stays in the CPU's cache.
_ZEROS = memoryview(mmap.mmap(-1, 1 << 20, access=mmap.ACCESS_COPY))
_FROM_ZERO = modes.CTR(bytes(16))
_CHUNK_BYTES = 86 << 10  # A vector's chunk and four masks fit in the CPU's cache.
_LINE_BYTES = 64  # A mask that starts on a cache line is read faster.


def new_seed() -> bytes:
    """Return 256 bits of operating-system entropy."""
    return os.urandom(SEED_BYTES)


class Keystream:
    """The keystream of a cipher in counter mode, read from front to back."""

    def __init__(
        self, key: algorithms.AES128 | algorithms.AES256, start: modes.CTR
    ) -> None:
        self._encrypt_into = Cipher(key, start).encryptor().update_into

    def fill(self, out: Array) -> None:
        """Overwrite a contiguous, flat array with the next bytes of the stream."""
        rest = out.data.cast("B")
        while len(rest) > len(_ZEROS):
            self._encrypt_into(_ZEROS, rest)
            rest = rest[len(_ZEROS) :]
        self._encrypt_into(_ZEROS[: len(rest)], rest)


class Prg(Keystream):
    """The AES-256-CTR keystream of a seed."""

    def __init__(self, seed: bytes) -> None:
        super().__init__(algorithms.AES256(seed), _FROM_ZERO)


def fill_rows(streams: Sequence[Prg], out: Array) -> None:
    """Do ``fill`` for each stream and its row, of at most a mebibyte."""
    size, rest = out[0].nbytes, out.data.cast("B")
    if size > len(_ZEROS):
        raise ValueError(f"a row of {size} bytes is too long to fill in one step")
    zeros = _ZEROS[:size]
    for prg, start in zip(streams, range(0, len(rest), size), strict=True):
        prg._encrypt_into(zeros, rest[start:])


def add_streams(
    total: Array, streams: Sequence[tuple[bool, Prg]], part_of: int = 0
) -> None:
    """Add each stream to ``total`` if its flag is True, and subtract it if not.

    ``part_of`` is as for ``kernels_for``.
    """
    step = _CHUNK_BYTES // total.itemsize
    if len(streams) >= 4 and (kernels := kernels_for(total, part_of=part_of)):
        cut = len(streams) // 4 * 4
        _add_by_fours(total, streams[:cut], step, kernels.add_four)
        streams = streams[cut:]
    scratch = np.empty(min(step, len(total)), total.dtype)
    for start in range(0, len(total), step):
        part = total[start : start + step]
        mask = scratch[: len(part)]
        zeros, mask_bytes = _ZEROS[: mask.nbytes], mask.data.cast("B")
        for added, prg in streams:
            prg._encrypt_into(zeros, mask_bytes)
            if added:
                np.add(part, mask, part)
            else:
                np.subtract(part, mask, part)


def _add_by_fours(
    total: Array,
    streams: Sequence[tuple[bool, Prg]],
    step: int,
    add_four: Callable[[Array, Array, Array], None],
) -> None:
    """Add four masks at a time, to read and write the total a quarter as often."""
    room = np.empty(4 * _CHUNK_BYTES + _LINE_BYTES, np.uint8)
    rows = room[-room.ctypes.data % _LINE_BYTES :][: 4 * _CHUNK_BYTES].reshape(4, -1)
    masks, outs = rows.view(total.dtype), [row.data for row in rows]
    # All ones for a mask that is subtracted, and zero for one that is added.
    flips = np.array([added - 1 for added, _ in streams]).astype(total.dtype)
    writers = [prg._encrypt_into for _, prg in streams]
    fours = [(writers[at : at + 4], flips[at:]) for at in range(0, len(streams), 4)]
    for start in range(0, len(total), step):
        part = total[start : start + step]
        zeros = _ZEROS[: part.nbytes]
        for (first, second, third, fourth), their_flips in fours:
            first(zeros, outs[0])
            second(zeros, outs[1])
            third(zeros, outs[2])
            fourth(zeros, outs[3])
            add_four(part, masks, their_flips)
