"""Asks Linux for huge pages under a large new buffer. Elsewhere it does nothing.

Writing to fresh memory costs a page fault for every 4 kB, which for a long upload can
take longer than the cryptography.
"""

from __future__ import annotations

import ctypes
import mmap
import sys

import numpy as np

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
LARGEST_REUSED_BYTES = 32 << 20  # glibc maps any larger block afresh each time.


def ask_for_huge_pages(buffer: memoryview) -> None:
    """Ask for a new buffer to be mapped in large pages, as NumPy does for arrays."""
    if _LIBC is not None and (advice := getattr(mmap, "MADV_HUGEPAGE", None)):
        start = np.frombuffer(buffer, np.uint8).ctypes.data
        skipped = -start % mmap.PAGESIZE
        length = ctypes.c_size_t(max(len(buffer) - skipped, 0))
        _LIBC.madvise(ctypes.c_void_p(start + skipped), length, advice)
