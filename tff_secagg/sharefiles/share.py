"""One server's share of some clients' models, and the header that describes it."""

from __future__ import annotations

import dataclasses
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tff_secagg.errors import InputError
from tff_secagg.sharefiles.encoding import Encoding, Layer
from tff_secagg.sharefiles.models import Array
from tff_secagg.support import checks

FORMAT_VERSION = 2
SERVER_NAMES = string.ascii_uppercase
MAX_CLIENTS = 2**20


@dataclasses.dataclass(frozen=True)
class Run:
    """What all sites and servers must agree on."""

    name: str
    servers: int
    clients: int
    encoding: Encoding

    def __post_init__(self) -> None:
        checks.store(
            self,
            servers=checks.whole_number("servers", self.servers, 2, len(SERVER_NAMES)),
            clients=checks.whole_number("clients", self.clients, 1, MAX_CLIENTS),
        )

    def lane(self, layer: Layer) -> np.dtype[np.generic]:
        """Return the integer type whose wrap-around is this layer's modulus."""
        if self.encoding.scale is None:
            return np.dtype("<i8")  # A wide number takes two, the fraction first.
        fits = self.clients * self.encoding.limit(layer) < 2**31
        return np.dtype("<i4" if fits else "<i8")


@dataclasses.dataclass(frozen=True, eq=False)
class Share:
    """A share in memory. Text from other tools leaves some facts unknown, as None.

    Attributes:
        splits: For each client in it, the random name of the split that made its
            shares. Only shares of one split cancel.
    """

    path: Path
    text: bool
    run: Run | None
    server: str | None
    splits: Mapping[int, str | None]
    values: Array = dataclasses.field(repr=False)

    @property
    def version(self) -> int:
        """The earliest version of the format that can hold it. Wide numbers need 2."""
        return 2 if self.run and self.run.encoding.scale is None else 1

    def header(self) -> dict[str, object]:
        return {
            "format": self.version,
            "run": self.run and dataclasses.asdict(self.run),
            "server": self.server,
            "splits": {str(client): name for client, name in self.splits.items()},
            "values": len(self.values),
        }


def check_version(path: Path, version: object) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has version {version} of the share format, and this tff_secagg "
            f"reads up to version {FORMAT_VERSION}. Upgrade it."
        )


def share_from_header(
    path: Path, text: bool, header: dict[str, Any], values: Array
) -> Share:
    """Undo ``Share.header``."""
    try:
        run = header["run"] and _run_from_header(header["run"])
        splits = {int(client): name for client, name in header["splits"].items()}
        return Share(path, text, run, header["server"], splits, values)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} has a damaged header.") from None


def _run_from_header(run: dict[str, Any]) -> Run:
    encoding = run["encoding"]
    layout = tuple(
        Layer(layer["name"], tuple(layer["shape"]), layer["integer"])
        for layer in encoding["layout"]
    )
    decoded = Encoding(layout, encoding["scale"], encoding["clamp"])
    return Run(run["name"], run["servers"], run["clients"], decoded)
