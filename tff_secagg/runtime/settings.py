"""What a simulation was asked to do."""

from __future__ import annotations

import numbers
from dataclasses import dataclass

from tff_secagg.errors import InputError
from tff_secagg.network import Dropout, Hook
from tff_secagg.protocols import Protocol


@dataclass(frozen=True)
class Settings:
    protocol: Protocol
    min_clients: int
    dropout: Dropout | None
    strict: bool
    transcript: bool
    default_num_clients: int
    hooks: tuple[Hook, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.protocol, Protocol):
            raise InputError(
                f"protocol must be an object like Additive(), not {self.protocol!r}."
            )
        if not isinstance(self.dropout, Dropout | None):
            raise InputError(
                "dropout must be a Dropout, such as Dropout(0.1, seed=0), "
                f"not {self.dropout!r}."
            )
        for name in ("min_clients", "default_num_clients"):
            count = getattr(self, name)
            if (
                isinstance(count, bool)
                or not isinstance(count, numbers.Integral)
                or count < 0
            ):
                raise InputError(
                    f"{name} must be a whole number from 0 up, not {count!r}."
                )
        if not all(map(callable, self.hooks)):
            raise InputError("hooks must be a list of functions.")
