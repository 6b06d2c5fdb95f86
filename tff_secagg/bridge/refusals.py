"""Lets a graph raise this package's errors.

An aggregator that must not give a result fails an assertion, which stops the round on
any TFF runtime. The assertion's message starts with the name of an error, and our own
runtime raises that error with the rest of the message.
"""

from __future__ import annotations

import re

from tff_secagg.errors import InputError, RoundAborted, SecAggError

_KINDS = {kind.__name__: kind for kind in (InputError, RoundAborted)}
# TensorFlow quotes an assertion's message in square brackets.
_QUOTED = re.compile(r"\[tff_secagg (\w+): ([^\]]*)\]")


def spell(error: InputError | RoundAborted) -> str:
    """Return the assertion's message. TensorFlow would escape quotes and non-ASCII."""
    return f"tff_secagg {type(error).__name__}: {error}"


def read(message: str) -> SecAggError | None:
    """Return the error that a message of TensorFlow's stands for, if there is one."""
    found = _QUOTED.search(message)
    return _KINDS[found[1]](found[2]) if found else None
