"""Lets a graph raise this package's errors.

An aggregator that must not give a result fails an assertion, which stops the round on
any TFF runtime. The assertion's message starts with the name of an error, and our own
runtime raises that error with the rest of the message.
"""

from __future__ import annotations

from urllib.parse import quote, unquote

from tff_secagg.errors import InputError, RoundAborted, SecAggError

_KINDS = {kind.__name__: kind for kind in (InputError, RoundAborted)}
_START = "tff_secagg "
# TensorFlow puts an assertion's message in square brackets, and escapes quotes,
# backslashes and all that is not ASCII. Only those are percent-encoded, so that the
# message stays readable on another runtime.
_UNESCAPED = " !#$&()*+,/:;<=>?@^`{|}"


def to_message(error: InputError | RoundAborted) -> str:
    """Return the message of the assertion that stands for an error."""
    return f"{_START}{type(error).__name__}: {quote(str(error), safe=_UNESCAPED)}"


def read(message: str) -> SecAggError | None:
    """Return the error that a message of TensorFlow's stands for, if there is one."""
    _, _, ours = message.partition(f"[{_START}")
    kind, _, rest = ours.partition(": ")
    if kind not in _KINDS:
        return None
    text, _, _ = rest.partition("]")
    return _KINDS[kind](unquote(text))
