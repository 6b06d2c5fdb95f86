"""What a client proves, and the parameters of the proof."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from tff_secagg.crypto.field import MODULUS, Integers, squared_norm
from tff_secagg.errors import InputError
from tff_secagg.proofs.ranges import bits_for
from tff_secagg.support import limits
from tff_secagg.support.checks import flag, store, whole_number

# The largest bound for which the field has room.
NORM_BOUND = 2**25
MOST_SIDE_BITS = 2**16
LARGEST_MAXIMUM = 2**62
_LARGEST_DIMENSION = 2**31
_INT64 = np.iinfo(np.int64)


@dataclasses.dataclass(frozen=True)
class Parameters:
    """How a statement is proven. The stated errors hold for the defaults.

    Attributes:
        checks: The number of wraparound checks.
        window: W, a power of two. By default the least one that is 8 bounds or more.
        main_proofs: How often the main circuit is proven.
        norm_width: Squares in a row of the norm circuit. By default it has 63 rows.
        main_width: Products in a row of the main circuit. By default it has 31 rows.
    """

    checks: int = 100
    window: int | None = None
    main_proofs: int = 3
    norm_width: int | None = None
    main_width: int | None = None

    def __post_init__(self) -> None:
        store(
            self,
            checks=whole_number("checks", self.checks, 1, 1024),
            main_proofs=whole_number("main_proofs", self.main_proofs, 1, 255),
        )
        for name in ("window", "norm_width", "main_width"):
            if (value := getattr(self, name)) is not None:
                store(self, **{name: whole_number(name, value, 1)})


@dataclasses.dataclass(frozen=True)
class Statement:
    """A claim about a flat vector of integers: y, then ω if weighted, then side values.

    It holds if 0 ≤ ω ≤ ``bound``, Σy² ≤ ω², and each side value lies between 0 and
    its maximum. Without a weight, ω is ``bound``.

    Attributes:
        dimension: The length of y. With 0, only ranges are proven.
        bound: The largest norm of y.
        weighted: Whether the vector has a weight ω.
        maxima: The largest that each side value may be.
        servers: How many servers hold shares.
        parameters: How it is proven.

    Raises:
        InputError: If the claim is empty or too large, or could not be proven soundly.

    Example:
        >>> from tff_secagg.proofs import Statement
        >>> statement = Statement(2, bound=10, weighted=True, maxima=[1])
        >>> statement.holds([3, -4, 5, 1]), statement.holds([3, -4, 4, 1])
        (True, False)
    """

    dimension: int
    _: dataclasses.KW_ONLY
    bound: int = NORM_BOUND
    weighted: bool = False
    maxima: Sequence[int] = ()
    servers: int = 2
    parameters: Parameters = dataclasses.field(default_factory=Parameters)

    def __post_init__(self) -> None:
        self._check_side_bits(len(self.maxima))  # Before looking at millions of them.
        store(
            self,
            dimension=whole_number("dimension", self.dimension, 0, _LARGEST_DIMENSION),
            bound=whole_number("bound", self.bound, 1),
            weighted=flag("weighted", self.weighted),
            maxima=tuple(
                whole_number("Each of maxima", maximum, 0, LARGEST_MAXIMUM)
                for maximum in self.maxima
            ),
            servers=whole_number("servers", self.servers, 2, limits.SERVERS),
        )
        self._check_side_bits(sum(map(bits_for, self.maxima)))
        if not self.size:
            raise InputError("A statement needs a dimension, a weight or side values.")
        window = self.window
        if window & (window - 1) or window < 8 * self.bound:
            raise InputError(
                f"window must be a power of two and at least 8 times bound "
                f"({self.bound}), or honest clients would fail. It is {window}."
            )
        # This also gives 4·bound² < q, so the sum of two squared norms cannot wrap.
        if 81 * window**2 > MODULUS:
            raise InputError(
                f"A bound of {self.bound} with a window of {window} could miss a norm "
                "that wraps round the field. bound can be at most 2**25, and window "
                "at most 2**28."
            )

    @staticmethod
    def _check_side_bits(bits: int) -> None:
        if bits > MOST_SIDE_BITS:
            raise InputError(
                f"The side values take {bits:,} bits or more, but at most "
                f"{MOST_SIDE_BITS:,} can be proven. Send fewer, or lower their maxima."
            )

    @property
    def window(self) -> int:
        """W: each wraparound check must lie above −W and at most at W."""
        return self.parameters.window or 1 << (8 * self.bound - 1).bit_length()

    @property
    def size(self) -> int:
        """The length of a client's vector, and of a server's output share."""
        return self.dimension + len(self.ranged)

    @functools.cached_property
    def ranged(self) -> tuple[int, ...]:
        """The maximum of each value after y."""
        if self.weighted:
            return (self.bound, *self.maxima)
        return tuple(self.maxima)

    def check_clients(self, clients: int) -> None:
        """Raise InputError if a sum over so many clients could wrap round."""
        widest = max([1, *self.ranged])
        if self.dimension:  # An element of y is summed with the bound added to it.
            widest = max(widest, 2 * self.bound)
        if clients * widest >= MODULUS:
            raise InputError(
                f"A sum over {clients:,} clients could overflow: these bounds leave "
                f"room for {(MODULUS - 1) // widest:,}. Lower the largest of them."
            )

    def integers(self, values: ArrayLike) -> Integers:
        """Return a vector as int64. Larger values saturate, and so stay invalid."""
        # NumPy would turn a list that mixes huge and negative integers into floats.
        array = values if isinstance(values, np.ndarray) else np.array(values, object)
        if array.shape != (self.size,):
            raise InputError(
                f"values must have shape ({self.size},), not {array.shape}."
            )
        if array.dtype == object and all(
            isinstance(value, int | np.integer) for value in array
        ):
            clipped = [min(max(int(v), _INT64.min), _INT64.max) for v in array]
            return np.array(clipped, np.int64)
        if array.dtype.kind not in "iu":
            raise InputError("values must all be integers.")
        if array.dtype.kind == "u" and array.itemsize == 8:
            array = np.minimum(array, np.uint64(_INT64.max))
        return array.astype(np.int64, copy=False)

    def holds(self, values: ArrayLike) -> bool:
        """Return, without any proof, whether the servers would accept this vector."""
        integers = self.integers(values)
        rest = integers[self.dimension :].tolist()
        if not all(0 <= v <= most for v, most in zip(rest, self.ranged, strict=True)):
            return False
        weight = rest[0] if self.weighted else self.bound
        # The norm is exact up to 2⁵³, far above any ω².
        return squared_norm(integers[: self.dimension]) <= weight**2
