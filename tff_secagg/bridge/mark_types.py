"""What a computation can tell the runtime, and how that is spelled in a graph.

`marks.py` attaches these to values. This module needs no TensorFlow, so that plans can
hold them. A mark's spelling is stored in serialised computations, so it never changes.
"""

from __future__ import annotations

import dataclasses
import enum
import json
from collections.abc import Iterable
from typing import ClassVar, TypeVar

from tff_secagg.errors import UnsupportedError

_PREFIX = b"tff_secagg.mark/"
# Random ops with this in their names are run by cryptographic samplers.
SECRET_DRAW = "tff_secagg_secret_draw"
_TAG_PREFIX = "tff_secagg.tag."


@dataclasses.dataclass(frozen=True)
class Mark:
    """A statement about a graph's outputs. Its fields are JSON numbers or strings."""

    name: ClassVar[str]

    @classmethod
    def prefix(cls) -> bytes:
        return _PREFIX + f"{cls.name}=".encode()

    def encode(self) -> bytes:
        return self.prefix() + json.dumps(dataclasses.astuple(self))[1:-1].encode()


@dataclasses.dataclass(frozen=True)
class MinContributors(Mark):
    """The parties unmask no sum of this value with fewer contributors."""

    name = "min_contributors"
    count: int


@dataclasses.dataclass(frozen=True)
class CorruptClients(Mark):
    """The clients' noise suffices if at most this many of them withhold theirs."""

    name = "corrupt_clients"
    count: int


@dataclasses.dataclass(frozen=True)
class HideCarries(Mark):
    """A modular sum of this value must run in exactly its own ring."""

    name = "hide_carries"
    required: bool = True


@dataclasses.dataclass(frozen=True)
class ClientState(Mark):
    """This result goes back to its owners and nobody else.

    Unless ``optional``, the computation makes no sense if a client drops out.
    """

    name = "client_state"
    optional: bool = True


@dataclasses.dataclass(frozen=True)
class NormBounded(Mark):
    """This graph promises a norm bound. If its tags are lost, that cannot be proven."""

    name = "norm_bounded"


@dataclasses.dataclass(frozen=True)
class RangeBinds(Mark):
    """Whether a proof of this sum's ranges binds a cheater as the aggregator promises.

    It does for a fixed bound on each element. It does not for a clipping norm, a
    weighted mean, or a range that is merely wide enough.
    """

    name = "range_binds"
    holds: bool


class Tag(enum.Enum):
    """A mark on one tensor, which travels as the name of an identity op.

    The first five are places where a simulated attacker may step in. The others are on
    integers that go straight into a secure sum.

    Attributes:
        UPDATE: A tensor of a client's value, past its range checks.
        SCALE: What the floats tagged UPDATE will still be multiplied by.
        NORM: The clipping norm.
        WEIGHT: The client's weight, past its cap.
        VOTE: 1 if the client's norm is at most a quantile's estimate, and -1 if above.
        BOUNDED: A piece of a vector y whose norm is at most B, sent as y + B.
        BOUNDED_BY: A scalar from 0 to B that is a tighter bound on that norm.
        ONE: A constant 1, whose sum must be the number of contributors.
        MINIMUM: A constant 1, for whose sum the runtime gives ``min_clients``.
        COUNT: A flag that a client gives of itself, which attackers leave alone.
    """

    UPDATE = "update"
    SCALE = "scale"
    NORM = "norm"
    WEIGHT = "weight"
    VOTE = "vote"
    BOUNDED = "bounded"
    BOUNDED_BY = "bounded-by"
    ONE = "one"
    MINIMUM = "minimum"
    COUNT = "count"

    @property
    def node_name(self) -> str:
        return _TAG_PREFIX + self.value

    @classmethod
    def of_node(cls, name: str) -> Tag | None:
        """Read a node's tag. One merged into a larger graph has a prefix, and none."""
        if not name.startswith(_TAG_PREFIX):
            return None
        # TensorFlow numbers repeated names as name_1, name_2 and so on.
        return cls(name.removeprefix(_TAG_PREFIX).partition("_")[0])


@dataclasses.dataclass(frozen=True)
class Bounded(Mark):
    """This value is within the sensitivity that the noise on its sum is sized for."""

    name = "bounded"
    declared: bool = True


@dataclasses.dataclass(frozen=True)
class Noised(Mark):
    """This value has a mechanism's noise, whose costs `accounting.costs` spells."""

    name = "noised"
    costs: str


@dataclasses.dataclass(frozen=True)
class SecretState(Mark):
    """Whoever sees this value may be able to take the noise off a result."""

    name = "secret_state"
    declared: bool = True


@dataclasses.dataclass(frozen=True)
class SecretNormals(Mark):
    """Privacy rests on every ``tf.random.normal`` in this graph."""

    name = "secret_normals"
    declared: bool = True


@dataclasses.dataclass(frozen=True)
class Aggregator(Mark):
    """This computation holds the aggregator that ``call`` makes, for run folders."""

    name = "aggregator"
    call: str


_MarkT = TypeVar("_MarkT", bound=Mark)


def of_kind(kind: type[_MarkT], marks: Iterable[Mark]) -> list[_MarkT]:
    return [mark for mark in marks if isinstance(mark, kind)]


def read_marks(constants: Iterable[bytes]) -> frozenset[Mark]:
    """Return the marks among a graph's string constants."""
    kinds = {kind.name: kind for kind in Mark.__subclasses__()}
    found = set()
    for constant in constants:
        if constant.startswith(_PREFIX):
            name, _, fields = constant.removeprefix(_PREFIX).decode().partition("=")
            if name not in kinds:
                raise UnsupportedError(
                    f"This computation has the mark {name!r}, which only a later "
                    "tff_secagg can honour. Upgrade tff_secagg."
                )
            found.add(kinds[name](*json.loads(f"[{fields}]")))
    return frozenset(found)
