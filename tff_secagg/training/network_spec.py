"""Reads the text of ``--network``, such as "phones,deadline=20"."""

from __future__ import annotations

import dataclasses

from tff_secagg.errors import InputError
from tff_secagg.network import Network
from tff_secagg.network.clock.links import PRESETS

NETWORK_HELP = (
    f"time rounds on a simulated network: {' or '.join(PRESETS)} (both illustrative), "
    "figures in bytes a second and seconds, or both, as in phones,deadline=20 or "
    "uplink=1e6,latency=0.05"
)
_FIGURES = [field.name for field in dataclasses.fields(Network)]


def parse_network(text: str) -> Network:
    """Return the network of a preset's name, of figures, or of both."""
    parts = [part.strip().lower() for part in text.split(",")]
    preset = parts.pop(0) if parts[0] in PRESETS else None
    figures: dict[str, float] = {}
    for part in parts:
        name, _, value = part.partition("=")
        name = name.strip().replace("-", "_")
        if name not in _FIGURES:
            raise InputError(
                f"--network cannot read {part!r}. It may start with "
                f"{' or '.join(PRESETS)}, and then takes NAME=NUMBER for "
                f"{', '.join(_FIGURES)}."
            )
        if name in figures:
            raise InputError(f"--network gives {name} twice.")
        try:
            figures[name] = int(value) if value.isdecimal() else float(value)
        except ValueError:
            raise InputError(
                f"--network needs a number for {name}, not {value!r}."
            ) from None
    try:
        if preset:
            return Network.preset(preset, **figures)
        return Network(**figures)  # type: ignore[arg-type]
    except InputError as error:
        raise InputError(f"--network: {error}") from None
