"""Lets one thread at a time build TensorFlow graphs.

Protobuf makes a Python object for a part of a message when that part is first read. A
garbage collection at that moment can free a tensor, which lets another thread run. If
that thread reads the same part, the interpreter crashes. All clients share a graph's
proto, and all of TensorFlow shares the protos that define its ops.

So whatever reads protos, traces or imports a graph on a client's thread holds this
lock. Running a graph that has been built does not need it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

_lock = threading.RLock()
_this_thread = threading.local()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Hold the lock. This can be nested, and can decorate a function."""
    with _lock:
        outer, _this_thread.holds = is_held(), True
        try:
            yield
        finally:
            _this_thread.holds = outer


def is_held() -> bool:
    """Tell whether this thread holds the lock, and so must not wait for others."""
    return getattr(_this_thread, "holds", False)
