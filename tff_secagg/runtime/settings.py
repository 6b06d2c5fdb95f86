"""The arguments of `simulate` as one frozen object, which every layer below reads."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from tff_secagg.errors import InputError
from tff_secagg.network import RoundSettings
from tff_secagg.network.attack import Attack
from tff_secagg.support import checks, limits

# The arguments that may differ by client.
_BY_CLIENT = {
    "dropout": ("rate",),
    "network": ("uplink", "downlink", "latency", "compute"),
}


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

    def by_id(self, population: Sequence[Hashable] | None) -> Settings:
        """Tie sequences of numbers to clients, since their places in a cohort change.

        A sequence is in the order of the population. Without one, ids are its indices.
        """
        changed = {}
        for name, arguments in _BY_CLIENT.items():
            setting = getattr(self, name)
            mappings = {
                argument: _by_id(f"The {name}'s {argument}", numbers, population)
                for argument in arguments
                if isinstance(numbers := getattr(setting, argument, None), tuple)
            }
            if mappings:
                changed[name] = replace(setting, **mappings)
        return replace(self, **changed)

    def for_other_clients(self) -> Settings:
        """Return the settings for calls on other clients than those who train.

        Evaluation uses such clients, so the attack, the network and dropout rates given
        by client do not apply to it.
        """
        by_client = self.dropout is not None and isinstance(self.dropout.rate, Iterable)
        dropout = None if by_client else self.dropout
        return replace(self, attack=None, network=None, dropout=dropout)


def _by_id(
    name: str, numbers: tuple[float, ...], population: Sequence[Hashable] | None
) -> dict[Hashable, float]:
    if population is None:
        return dict(enumerate(numbers))
    if len(numbers) != len(population):
        raise InputError(
            f"{name} has {len(numbers)} entries, but a run needs one for each of its "
            f"{len(population):,} clients, in their order."
        )
    return dict(zip(population, numbers, strict=True))
