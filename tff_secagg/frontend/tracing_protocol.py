"""Lets TensorFlow 2.14 save dictionaries beside a current typing-extensions.

TFF pins typing-extensions 4.5, which keeps Jupyter out, so we install a newer one.
Its ``Protocol`` fails on TensorFlow's tracked dictionaries, and with it any saving of
a process's state through ``tff.program``. The standard library's does not.
"""

from __future__ import annotations

from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class _SupportsTracing(Protocol):
    def __tf_tracing_type__(self, context: Any) -> Any: ...


def mend() -> None:
    from tensorflow.python.types import trace

    trace.SupportsTracingProtocol = _SupportsTracing
