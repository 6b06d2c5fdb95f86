"""The package's errors."""

from __future__ import annotations

from typing import Any


class SecAggError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(SecAggError, ValueError):
    """A value, setting or file given to the package cannot be used."""


class RoundAborted(SecAggError):
    """Too few parties were left to finish, so the sum was not released.

    ``report`` describes what was sent up to that point.
    """

    report: Any = None
