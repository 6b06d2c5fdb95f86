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

_IN_MEMORY = "<in memory>"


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
        values[name] = _with_whole_paths(values[name])
    if isinstance(values["model"], str | os.PathLike):
        source, colon, function = os.fspath(values["model"]).partition(":")
        if source.endswith(".py"):
            source = _whole_path(source)
        values["model"] = source + colon + function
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
    for name, value in taken_up.items():
        if value == _IN_MEMORY:
            raise InputError(
                f"This run's {name} was a Python object, which its folder does not "
                f"hold. Give {flag_of(name)} again."
            )
    return _with(options, taken_up)


def only_for_clients(given: Options) -> str | None:
    """Return an option that was given, and that an ε for rows would refuse."""
    rows = _with(given, {"privacy_unit": "row"})
    for name, entry in entries().items():
        refused = any(
            rule.holds(given) and not rule.holds(rows) for rule in entry.rules
        )
        if refused and getattr(given, name) is not None:
            return name
    return None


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
    if has_empty_default and not entry.takes_objects and value == entry.default:
        return False
    raise InputError(broken.refusal.format(flag_of(name)))


def _with(options: Options, values: Mapping[str, object]) -> Options:
    return dataclasses.replace(options, **values)  # type: ignore[arg-type]


def _stored_as(kind: str, options: Options) -> dict[str, object]:
    stored = {}
    for name, entry in entries().items():
        if entry.stored_as == kind:
            stored[name] = getattr(options, name)
            if entry.takes_objects and not _is_text(stored[name]):
                stored[name] = _IN_MEMORY
    return stored


def _with_whole_paths(source: object) -> object:
    if isinstance(source, str | os.PathLike):
        return _whole_path(source)
    if isinstance(source, Mapping):
        return {site: _with_whole_paths(one) for site, one in source.items()}
    if isinstance(source, list):
        sites = list(map(_with_whole_paths, source))
        return sites[0] if len(sites) == 1 else sites
    return source


def _is_text(source: object) -> bool:
    """Tell whether JSON keeps it as it is, as it does a path or sites' paths."""
    if isinstance(source, dict):
        source = [*source, *source.values()]
    if isinstance(source, list):
        return all(isinstance(one, str) for one in source)
    return source is None or isinstance(source, str)


def _whole_path(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))
