"""Turns the options that a user gave into the complete options of a run.

Each step returns new `Options`, in this order: `from_given`, `resumed` if the run is
stored, `with_defaults`, and once the data is loaded `with_defaults_from_data`. Until
the last step, an option that is not settled yet is None, whatever its type says.
"""

from __future__ import annotations

import dataclasses
import os
import typing
from collections.abc import Mapping

from tff_secagg.errors import InputError
from tff_secagg.experiments.store.manifest import Manifest
from tff_secagg.support.checks import whole_number
from tff_secagg.training.options.option import DataFacts, Option, flag_of
from tff_secagg.training.options.table import Options


def entries() -> dict[str, Option[Options]]:
    """Return each option's entry by name, in the order of the table."""
    return {
        field.name: typing.get_args(field.type)[1]  # From Annotated[type, entry].
        for field in dataclasses.fields(Options)
    }


def from_given(given: Mapping[str, object]) -> Options:
    """Return the options that were given, with None for the others."""
    values = dict.fromkeys(entries()) | dict(given)
    for name, entry in entries().items():
        if entry.most and values[name]:
            whole_number(flag_of(name), values[name], 1, entry.most)
    # Paths are stored whole, so that --resume works from any folder.
    for name in "data", "public":
        if values[name] is not None:
            values[name] = _whole_path(str(values[name]))
    source, colon, function = str(values["model"]).partition(":")
    if source.endswith(".py"):
        values["model"] = _whole_path(source) + colon + function
    return Options(**values)  # type: ignore[arg-type]


def resumed(options: Options, stored: Manifest) -> Options:
    """Add the values of a stored run, which the settings that were given must equal."""
    kept = {name: entry for name, entry in entries().items() if entry.stored_as}
    had = {name: entry.in_older_runs for name, entry in kept.items()}
    had |= stored.notes | stored.settings
    settings = _stored_as("setting", options)
    given = {name: value for name, value in settings.items() if value is not None}
    stored.check_unchanged(had, given)
    taken_up = {name: had[name] for name in kept if getattr(options, name) is None}
    return _with(options, taken_up)


def with_defaults(options: Options, *, is_resumed: bool) -> Options:
    """Fill in defaults, and refuse the options that do not apply."""
    for name, entry in _unsettled(is_resumed).items():
        if entry.default_from_data is None and _needs_default(options, name, entry):
            default: object = entry.default
            if callable(entry.default):
                default = entry.default(options)
            options = _with(options, {name: default})
    return options


def with_defaults_from_data(
    options: Options, data: DataFacts, *, is_resumed: bool
) -> Options:
    """Do the same for the options that depend on the data."""
    for name, entry in _unsettled(is_resumed).items():
        if entry.default_from_data and _needs_default(options, name, entry):
            options = _with(options, {name: entry.default_from_data(options, data)})
    return options


def settings_of(options: Options, stored: Manifest | None) -> dict[str, object]:
    """Return what must not change on resuming. A stored run gains no newer options."""
    settings = _stored_as("setting", options)
    if stored:
        settings = {k: value for k, value in settings.items() if k in stored.settings}
    # The number of rounds sets the noise for a target ε, and any correlated noise.
    if options.epsilon or options.is_correlated:
        settings["rounds"] = options.rounds
    return settings


def notes_of(options: Options) -> dict[str, object]:
    """Return the other options that a resumed run takes up."""
    return _stored_as("note", options)


def _unsettled(is_resumed: bool) -> dict[str, Option[Options]]:
    """A stored run's settings stay as they are, even if today's rules refuse them."""
    return {
        name: entry
        for name, entry in entries().items()
        if not (is_resumed and entry.stored_as == "setting")
    }


def _needs_default(options: Options, name: str, entry: Option[Options]) -> bool:
    """Refuse an option that breaks a rule, or else tell if it is to get its default."""
    value = getattr(options, name)
    broken = next((rule for rule in entry.rules if not rule.holds(options)), None)
    if broken is None:
        return value is None
    # A default of zero or nothing, as in --dropout 0, is harmless even here.
    has_empty_default = not (entry.default or entry.default_from_data)
    if value is None:
        return has_empty_default
    if has_empty_default and value == entry.default:
        return False
    raise InputError(broken.refusal.format(flag_of(name)))


def _with(options: Options, values: Mapping[str, object]) -> Options:
    return dataclasses.replace(options, **values)  # type: ignore[arg-type]


def _stored_as(kind: str, options: Options) -> dict[str, object]:
    return {
        name: getattr(options, name)
        for name, entry in entries().items()
        if entry.stored_as == kind
    }


def _whole_path(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
