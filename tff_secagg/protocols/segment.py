"""One tensor of a secure sum, and the checks on a client's value for it."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math

import numpy as np

from tff_secagg.crypto.arrays import Array
from tff_secagg.crypto.ring import all_within, remainder
from tff_secagg.errors import InputError
from tff_secagg.support.checks import store, whole_number


class Role(enum.Enum):
    """A tensor's part in the claim that an update y has a norm of at most ω ≤ B.

    Attributes:
        UPDATE: A piece of y, sent as y + B with a ``max_input`` of 2B.
        WEIGHT: The scalar ω, with a ``max_input`` of B. Without one, ω is B.
    """

    UPDATE = "update"
    WEIGHT = "weight"


@dataclasses.dataclass(frozen=True)
class Segment:
    """A tensor to sum, of bounded values or modulo a number.

    Args:
        name: What reports and errors call it.
        shape: Its shape.
        max_input: Values lie from 0 to this, at most 2⁶⁴, and the sum is exact.
        modulus: Instead of ``max_input``: sum modulo this, from 1 to 2⁶⁴.
        hide_carries: Demand that a modular sum reveal nothing but its remainder.
        clear_bytes: The size of one element when it is sent without a protocol.
        role: Its part in a norm bound, for a protocol that verifies. A tensor without
            one is proven to be within its range. Other protocols ignore it.

    Raises:
        InputError: Both or neither of ``max_input`` and ``modulus`` are given, or a
            number is out of range.

    Example:
        >>> from tff_secagg.protocols import Additive, Segment
        >>> segment = Segment("counts", (2, 3), max_input=255)
        >>> segment.size, Additive().moduli(segment, clients=4)
        (6, (1024,))
    """

    name: str
    shape: tuple[int, ...]
    max_input: int | None = None
    modulus: int | None = None
    hide_carries: bool = False
    clear_bytes: float | None = None
    role: Role | None = None

    def __post_init__(self) -> None:
        if (self.max_input is None) == (self.modulus is None):
            raise InputError(f"Give {self.name!r} either max_input or modulus.")
        if not isinstance(self.role, Role | None):
            raise InputError(f"The role of {self.name!r} must be a Role or None.")
        store(self, shape=tuple(whole_number("A dimension", n, 0) for n in self.shape))
        if self.modulus is None:
            name = f"max_input of {self.name!r}"
            store(self, max_input=whole_number(name, self.max_input, 0, 2**64))
        else:
            name = f"The modulus of {self.name!r}"
            store(self, modulus=whole_number(name, self.modulus, 1, 2**64))

    @functools.cached_property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @functools.cached_property
    def largest(self) -> int:
        """The largest value that one client can contribute."""
        if self.modulus:
            return self.modulus - 1
        return self.max_input or 0

    def packed_bytes(self, moduli: tuple[int, ...]) -> int:
        """Return the bytes that this tensor takes on its own, summed in ``moduli``."""
        return sum((self.size * (m - 1).bit_length() + 7) // 8 for m in moduli)

    def _flattened(self, client: int, value: Array) -> Array:
        """Return a client's integers flat, whatever their range."""
        value = np.asarray(value)
        if value.shape != self.shape:
            raise InputError(
                f"Client {client} sent {self.name!r} with shape {value.shape}, but "
                f"the sum has shape {self.shape}."
            )
        flat = value.ravel()
        if self.size and flat.dtype.kind not in "iub":
            raise InputError(
                f"Client {client} sent {self.name!r} as {flat.dtype}, but a secure "
                "sum takes integers of at most 64 bits. Quantise it first."
            )
        return flat

    def checked(self, client: int, value: Array) -> Array:
        """Return a client's value flat and within range. No error shows a value."""
        flat = self._flattened(client, value)
        if not self.size:
            return flat
        if self.size == 1:
            fits = 0 <= flat.item() <= self.largest
        else:
            fits = all_within(flat, self.largest)
        if fits:
            return flat
        if self.modulus:
            return remainder(flat, self.modulus)
        raise InputError(
            f"Client {client} sent {self.name!r} with a value outside the range "
            f"[0, {self.largest}]. Clip it, or raise the sum's max_input or bit width."
        )

    def _checked_rows(self, values: Array) -> Array | None:
        """Return many clients' values as rows, or None if ``checked`` would raise."""
        if values.shape[1:] != self.shape or values.dtype.kind not in "iub":
            return None
        rows = values.reshape(len(values), self.size)
        if not rows.size or all_within(rows, self.largest):
            return rows
        if self.modulus:
            return remainder(rows, self.modulus)
        return None
