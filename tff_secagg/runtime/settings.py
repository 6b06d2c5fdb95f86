"""The arguments of `simulate` as one frozen object, which every layer below reads."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tff_secagg.errors import InputError
from tff_secagg.network import RoundSettings
from tff_secagg.network.attack import Attack
from tff_secagg.support import checks, limits


@dataclass(frozen=True, kw_only=True)
class Settings(RoundSettings):
    """The arguments of `simulate`, checked. They can be sent to a worker."""

    strict: bool
    default_num_clients: int
    optimize: bool
    attack: Attack | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.attack, Attack | None):
            raise InputError(
                "attack must be an Attack, such as Attack(fraction=0.1, scale=-100), "
                f"not {self.attack!r}."
            )
        checks.store(
            self,
            default_num_clients=checks.whole_number(
                "default_num_clients", self.default_num_clients, 0, limits.CLIENTS
            ),
            optimize=checks.flag("optimize", self.optimize),
        )

    @property
    def in_order(self) -> bool:
        """Whether hooks or a transcript see the messages, so clients go one by one."""
        return bool(self.hooks) or self.transcript

    def for_other_clients(self) -> Settings:
        """Return the settings for calls on other clients than those who train.

        Evaluation uses such clients, so the attack, the network and dropout rates given
        by client do not apply to it.
        """
        by_client = self.dropout is not None and isinstance(self.dropout.rate, Iterable)
        dropout = None if by_client else self.dropout
        return replace(self, attack=None, network=None, dropout=dropout)
