"""Spares clients the page faults of fresh memory, which can outweigh their work.

These are hints to Linux and glibc, and do nothing elsewhere.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys

import numpy as np

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
LARGEST_REUSED_BYTES = 32 << 20  # The most that glibc allows.


@functools.cache
def keep_freed_blocks() -> None:
    """Let one client's memory serve the next, instead of going back to the system.

    These are the highest limits that glibc reaches by itself. Dask's workers start with
    far lower ones, fixed.
    """
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, LARGEST_REUSED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * LARGEST_REUSED_BYTES)


def ask_for_huge_pages(buffer: memoryview) -> None:
    """Do for an untouched buffer what NumPy does for its own large arrays."""
    if _LIBC is not None and (advice := getattr(mmap, "MADV_HUGEPAGE", None)):
        start = np.frombuffer(buffer, np.uint8).ctypes.data
        skipped = -start % mmap.PAGESIZE
        length = ctypes.c_size_t(max(len(buffer) - skipped, 0))
        _LIBC.madvise(ctypes.c_void_p(start + skipped), length, advice)
