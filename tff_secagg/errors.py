"""The package's errors."""

from __future__ import annotations

from typing import Any


class SecAggError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(SecAggError, ValueError):
    """A value, setting or file given to the package cannot be used.

    It is also a ``ValueError``.
    """


class RoundAborted(SecAggError):
    """Too few parties were left to finish a round, so it gave no result.

    Attributes:
        may_be_known: Whether some party or coalition could finish the round all the
            same, from what it holds. If so, count the round against a privacy budget.
            It is False only where that is ruled out: before any upload, or when honest
            parties refused to unmask, as they do for too few contributors.
        report: A ``Report`` of what was sent up to that point, or None.
        released_stages: How many earlier stages of the same call had been released.
    """

    # Every module imports this one, so naming `Report` here would close a circle.
    report: Any = None
    may_be_known: bool = True
    released_stages: int = 0


class UnsupportedError(SecAggError):
    """The computation, or the request, needs something that this package cannot do."""


class ExecutionError(SecAggError):
    """A computation failed while it ran, in TensorFlow or on a worker."""


class LeakError(SecAggError):
    """A computation was refused, since it bypasses its secure sums."""
