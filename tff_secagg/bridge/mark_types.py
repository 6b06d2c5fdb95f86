"""What a computation can tell the runtime, and how that is written in a graph.

Aggregators emit only standard TFF, so that they run on any TFF runtime. Yet ours needs
to know more than TFF's intrinsics say: that a sum must not be unmasked for too few
clients, or that it has noise. Two things carry such facts, and neither changes a
number.

A *mark* is about all the outputs of a graph. It travels as a string constant that
starts with ``tff_secagg.mark/``. All that an aggregator says about a secure sum is in
one mark, the `Declaration`. `read_marks` is the one reader.

A *tag* is about one tensor, and travels as the name of an identity op.

`marks.py` attaches both. This module needs no TensorFlow, so that plans can hold them.
Their text is stored in serialised computations, so it never changes.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
from collections.abc import Iterable
from typing import ClassVar, TypeVar

from tff_secagg.errors import UnsupportedError

MARK_PREFIX = "tff_secagg.mark/"
# Random ops with this in their names are run by cryptographic samplers.
SECRET_DRAW = "tff_secagg_secret_draw"
_TAG_PREFIX = "tff_secagg.tag."


@dataclasses.dataclass(frozen=True)
class Mark:
    """A statement about a graph's outputs. Its one field is a JSON value."""

    name: ClassVar[str]

    def encode(self) -> list[bytes]:
        """Return the string constants that stand for this mark."""
        (value,) = dataclasses.astuple(self)
        return [f"{MARK_PREFIX}{self.name}={json.dumps(value)}".encode()]


# The text of each flag of a `Declaration`, and the name of each of its other fields.
_FLAG_TEXTS = {
    "norm_bounded": "norm_bounded=",
    "range_binds": "range_binds=true",
    "needs_norm": "range_binds=false",
    "within_sensitivity": "bounded=true",
    "votes": "votes=true",
    "hide_carries": "hide_carries=true",
}
_FIELD_NAMES = {
    "min_contributors": "min_contributors",
    "corrupt_clients": "corrupt_clients",
    "costs": "noised",
    "clear_bytes": "clear_bytes",
}


@dataclasses.dataclass(frozen=True)
class Declaration(Mark):
    """What an aggregator says about a secure sum: its bound, role, minimum and cost.

    A sum has the declarations of all the clients' graphs that lead to it, joined with
    ``|``. Only the cost of the server's noise is declared after the sum, on the result.

    Attributes:
        norm_bounded: The integers are tagged `Tag.BOUNDED`, so that their norm can be
            proven. If a compiler has lost the tags, it cannot.
        range_binds: The user bounded each element, so a proof of the ranges binds a
            cheater as promised.
        needs_norm: A proof of the ranges would not, because the aggregator clips or
            weights, or its range is merely wide enough.
        within_sensitivity: The value is within the sensitivity that its noise assumes.
        votes: It sums votes on a quantile, which an attack on updates leaves alone.
        min_contributors: The parties unmask no sum with fewer contributors.
        hide_carries: A modular sum must run in exactly its own ring.
        corrupt_clients: The clients' noise suffices if at most this many withhold
            theirs.
        costs: The value has noise with these costs, as `accounting.costs` writes them.
        clear_bytes: The tensor is a compressed form of values that take so many bytes.
    """

    name = "declaration"
    _: dataclasses.KW_ONLY
    norm_bounded: bool = False
    range_binds: bool = False
    needs_norm: bool = False
    within_sensitivity: bool = False
    votes: bool = False
    min_contributors: int = 0
    hide_carries: bool = False
    corrupt_clients: int | None = None
    costs: str | None = None
    clear_bytes: int = 0

    def __or__(self, other: Declaration) -> Declaration:
        """Return both declarations as one, with the stricter of two numbers."""
        flags = {f: getattr(self, f) or getattr(other, f) for f in _FLAG_TEXTS}
        corrupt = [
            n for n in (self.corrupt_clients, other.corrupt_clients) if n is not None
        ]
        return Declaration(
            min_contributors=max(self.min_contributors, other.min_contributors),
            corrupt_clients=min(corrupt, default=None),
            costs=self.costs or other.costs,
            clear_bytes=max(self.clear_bytes, other.clear_bytes),
            **flags,
        )

    def encode(self) -> list[bytes]:
        texts = [text for flag, text in _FLAG_TEXTS.items() if getattr(self, flag)]
        for field, name in _FIELD_NAMES.items():
            if getattr(self, field) != getattr(Declaration, field):
                texts.append(f"{name}={json.dumps(getattr(self, field))}")
        return [f"{MARK_PREFIX}{text}".encode() for text in texts]


@dataclasses.dataclass(frozen=True)
class ClientState(Mark):
    """This result goes back to its owners and nobody else.

    Unless ``optional``, the computation makes no sense if a client drops out.
    """

    name = "client_state"
    optional: bool = True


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


_KINDS = {k.name: k for k in (ClientState, SecretState, SecretNormals, Aggregator)}
_FLAGS = {text: flag for flag, text in _FLAG_TEXTS.items()}
_FIELDS = {name: field for field, name in _FIELD_NAMES.items()}
_MarkT = TypeVar("_MarkT", bound=Mark)


def read_marks(constants: Iterable[bytes]) -> list[Mark]:
    """Return the marks among string constants, in their order."""
    prefix = MARK_PREFIX.encode()
    return [
        _read(constant.removeprefix(prefix).decode())
        for constant in constants
        if constant.startswith(prefix)
    ]


def _read(text: str) -> Mark:
    name, _, value = text.partition("=")
    if text in _FLAGS:
        return Declaration(**{_FLAGS[text]: True})  # type: ignore[arg-type]
    if name in _FIELDS:
        return Declaration(**{_FIELDS[name]: json.loads(value)})
    if name in _KINDS:
        return _KINDS[name](json.loads(value))
    raise UnsupportedError(
        f"This computation has the mark {name!r}, which only a later tff_secagg can "
        "honour. Upgrade tff_secagg."
    )


def of_kind(kind: type[_MarkT], marks: Iterable[Mark]) -> list[_MarkT]:
    return [mark for mark in marks if isinstance(mark, kind)]


def declaration_in(marks: Iterable[Mark]) -> Declaration:
    """Return all that these marks declare, which may be nothing."""
    return functools.reduce(
        Declaration.__or__, of_kind(Declaration, marks), Declaration()
    )


class Tag(enum.Enum):
    """What one tensor is. It travels as the name of an identity op.

    The first six are attack points, where a simulated attacker may step in. The next
    five are on integers that go straight into a secure sum.

    Attributes:
        UPDATE: A tensor of a client's value, past its range checks.
        SCALE: What the floats tagged UPDATE will still be multiplied by.
        NORM: The clipping norm.
        WEIGHT: The client's weight, past its cap.
        VOTE: 1 if the client's norm is at most a quantile's estimate, and -1 if above.
        HONEST: A constant 1 that makes the client enforce later bounds. It is 0 at an
            attacker.
        BOUNDED: A piece of a vector y whose norm is at most B, sent as y + B.
        BOUNDED_BY: A scalar from 0 to B that is a tighter bound on that norm.
        ONE: A constant 1, whose sum must be the number of contributors.
        MINIMUM: A constant 1, for whose sum the runtime gives ``min_clients``.
        COUNT: A flag that a client gives of itself, which attackers leave alone.
        VERIFIES: A constant False, for which the runtime gives whether its protocol
            checks uploads.
    """

    UPDATE = "update"
    SCALE = "scale"
    NORM = "norm"
    WEIGHT = "weight"
    VOTE = "vote"
    HONEST = "honest"
    BOUNDED = "bounded"
    BOUNDED_BY = "bounded-by"
    ONE = "one"
    MINIMUM = "minimum"
    COUNT = "count"
    VERIFIES = "verifies"

    @property
    def node_name(self) -> str:
        return _TAG_PREFIX + self.value

    @classmethod
    def of_node(cls, name: str) -> Tag | None:
        """Read a node's tag. Merging graphs prefixes their names, and so loses tags."""
        if not name.startswith(_TAG_PREFIX):
            return None
        # TensorFlow numbers repeated names as name_1, name_2 and so on.
        return cls(name.removeprefix(_TAG_PREFIX).partition("_")[0])
