"""Options as Python's keyword arguments: their values, and their names in messages.

A value is checked by the function that reads its flag's text, so that `train` and the
command accept the same.
"""

from __future__ import annotations

import difflib
import enum
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from tff_secagg.errors import InputError
from tff_secagg.support import checks
from tff_secagg.training.options import resolve, values
from tff_secagg.training.options.option import Option
from tff_secagg.training.options.table import Options

_FLAG = re.compile(r"(?<![\w/-])--(?P<name>[a-z-]*[a-z])(?: (?P<word>[a-z]+)\b)?")


def given_in(keywords: Mapping[str, object]) -> dict[str, object]:
    """Return the checked values by their options' names. None is the default."""
    entries = resolve.entries()
    alternatives = {
        _keyword(entry.alternative.flag): (name, entry.alternative.parse)
        for name, entry in entries.items()
        if entry.alternative
    }
    given: dict[str, object] = {}
    for keyword, value in keywords.items():
        if keyword not in entries and keyword not in alternatives:
            raise _unknown(keyword, [*entries, *alternatives])
        if value is None:
            continue
        if keyword in entries:
            given[keyword] = _checked(keyword, entries[keyword], value)
            continue
        name, parse = alternatives[keyword]
        if keywords.get(name) is not None:
            raise InputError(f"Give {name} or {keyword}, not both.")
        given[name] = _parsed(keyword, parse, value)
    return given


def in_terms_of_keywords(message: str) -> str:
    """Respell "--min-clients" as `min_clients=`, and "--task regression" likewise."""
    entries = resolve.entries()

    def as_keyword(match: re.Match[str]) -> str:
        name, word = _keyword(match["name"]), match["word"]
        if name.removesuffix("_quantile") not in entries:
            return match[0]
        choices = entries[name].choices if name in entries else None
        if word in ("off", *(choices or ())):
            return f'`{name}="{word}"`'
        return f"`{name}=` {word or ''}".rstrip()

    return _FLAG.sub(as_keyword, message)


def _keyword(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _unknown(keyword: str, known: list[str]) -> InputError:
    advice = "`tff-secagg train --help` lists them."
    if close := difflib.get_close_matches(keyword, known):
        advice = f"Did you mean {' or '.join(close)}?"
    return InputError(f"train has no option {keyword!r}. {advice}")


def _checked(name: str, entry: Option[Options], value: object) -> object:
    if entry.takes_objects and not isinstance(value, str):
        return value
    if entry.parse is None:
        return checks.flag(name, value) or None
    if entry.parse is values.class_weights and isinstance(value, Mapping):
        return {
            _text(name, label): _parsed(name, values.positive, weight)
            for label, weight in value.items()
        }
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    items = list(value) if is_several and isinstance(value, Iterable) else [value]
    if entry.repeatable:
        return [_parsed(name, entry.parse, item) for item in items]
    if entry.parse is values.factors:
        value = ",".join(_text(name, item) for item in items)
    parsed = _parsed(name, entry.parse, value)
    if entry.choices and parsed not in entry.choices:
        choices = ", ".join(map(repr, entry.choices))
        raise InputError(f"{name} must be one of {choices}, not {value!r}.")
    return parsed


def _parsed(name: str, parse: Callable[[str], object], value: object) -> object:
    text = _text(name, value)
    try:
        return parse(text)
    except InputError as error:
        raise InputError(f"{name}: {error}.") from None


def _text(name: str, value: object) -> str:
    """Spell a value as it would be typed after its flag."""
    if isinstance(value, enum.Enum):  # Such as TFF's ClientWeighting.
        return value.name
    if isinstance(value, float | np.floating) and value % 1 == 0:
        return str(int(value))
    if isinstance(value, str | numbers.Real | np.bool_ | os.PathLike):
        return str(value)
    raise InputError(
        f"{name} takes text or a number, as its flag does, not a "
        f"{type(value).__name__}."
    )
