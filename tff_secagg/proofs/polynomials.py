"""A proof of each row's sum of products in a table that the servers hold in shares.

Servers can add secret shares, but they cannot multiply them, and the circuits need
products. So the client computes the products, and proves that it did so rightly. This
is a *fully linear proof*: all that a server does with its shares is linear.

Row k of the table sits at gᵏ, for a root of unity g, which makes each column a
polynomial. The proof is row 0, which is random and hides the others, and the polynomial
p that sums the products of the columns. Servers read each row's sum from p. To check p,
they open the columns and p at one random point, and do the multiplication there.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from tff_secagg.crypto import compiled, field
from tff_secagg.crypto.field import MODULUS, Elements


@dataclasses.dataclass(frozen=True)
class Table:
    """The shape of a table, whose cells are squared or else multiplied in pairs."""

    rows: int  # Not counting the random one.
    columns: int
    paired: bool

    @property
    def points(self) -> int:
        """How many roots of unity the rows are spread over."""
        return 1 << self.rows.bit_length()

    @property
    def proof_size(self) -> int:
        """The elements in a proof: the random row, then the coefficients."""
        return self.columns + 2 * self.points - 1

    @property
    def answer_size(self) -> int:
        """The elements in an answer: an output, the columns and the polynomial."""
        return self.columns + 2

    def _stack(self, random_row: Elements, cells: Elements) -> Elements:
        gap = np.zeros(self.rows * self.columns - len(cells), np.uint64)
        flat: Elements = np.concatenate([random_row, cells, gap])
        return flat.reshape(-1, self.columns)

    def prove(self, cells: Elements, random_row: Elements) -> Elements:
        """Return the proof for these cells, given row by row."""
        table = self._stack(random_row, cells)
        if self.paired:
            gram = field.matmul(table[:, 0::2], table[:, 1::2].T)
        else:
            gram = _gram(table)
        # Entry (i, j) sums one factor's coefficient i times the other's coefficient j.
        basis = _lagrange_basis(self.points)[: len(table)]
        products = field.matmul(basis.T, field.matmul(gram, basis))
        degrees = np.add.outer(np.arange(self.points), np.arange(self.points)).ravel()
        low, high = (
            np.bincount(degrees, half.ravel()).astype(np.int64)
            for half in field.halves(products)
        )
        return np.concatenate([random_row, field.from_halves(low, high)])

    def row_sums(self, proof: Elements) -> Elements:
        """Return what a proof claims for each row's sum of products."""
        at_rows = _root_powers(self.points)[1 : self.rows + 1]
        return field.matmul(at_rows, proof[self.columns :, None]).ravel()

    def answer(
        self, output: int, cells: Elements, proof: Elements, point: int
    ) -> Elements:
        """Return a circuit's output, then the columns and polynomial at a point."""
        powers = field.powers(point, 2 * self.points - 1)
        basis = _lagrange_basis(self.points)[: self.rows + 1]
        weights = field.matmul(basis, powers[: self.points, None]).T
        # The full rows are read where they lie, as they may be very long.
        full, rest = divmod(len(cells), self.columns)
        others = np.zeros((2, self.columns), np.uint64)
        others[0], others[1, :rest] = proof[: self.columns], cells[len(cells) - rest :]
        rows = cells[: len(cells) - rest].reshape(full, self.columns)
        columns = field.add(
            field.matmul(weights[:, 1 : full + 1], rows),
            field.matmul(weights[:, [0, min(full + 1, self.rows)]], others),
        ).ravel()
        claimed = field.total(field.multiply(powers, proof[self.columns :]))
        return np.concatenate(
            [field.elements(output), columns, field.elements(claimed)]
        )

    def accepts(self, answer: Elements) -> bool:
        """Return whether the sum of all the servers' answers shows a valid input."""
        output, columns, claimed = int(answer[0]), answer[1:-1], int(answer[-1])
        if self.paired:
            products = field.multiply(columns[0::2], columns[1::2])
        else:
            products = field.multiply(columns, columns)
        return output == 0 and field.total(products) == claimed


def _gram(table: Elements) -> Elements:
    """Return the table times its transpose, quickly if all rows but one are small."""
    small = field.to_signed(table[1:].ravel())
    # By Cauchy–Schwarz, no partial sum anywhere exceeds the sum of all the squares.
    if field.squared_norm(small) >= field.EXACT_FLOATS:
        return field.matmul(table, table.T)
    rows = small.reshape(-1, table.shape[1])
    if kernels := compiled.kernels():
        kernels.add_gram(rows, products := np.zeros((len(rows), len(rows)), np.int64))
    else:
        floats = rows.astype(np.float64)
        products = (floats @ floats.T).astype(np.int64)
    gram = np.empty((len(table), len(table)), np.uint64)
    gram[1:, 1:] = field.from_signed(products)
    gram[0] = gram[:, 0] = field.matmul(table, table[0, :, None]).ravel()
    return gram


@functools.lru_cache(maxsize=16)
def _root_powers(points: int) -> Elements:
    """Return g to the power of k·j in row k, for each degree j of a product."""
    exponents = np.outer(np.arange(points), np.arange(2 * points - 1)) % points
    table: Elements = field.powers(field.root_of_unity(points), points)[exponents]
    return table


@functools.lru_cache(maxsize=16)
def _lagrange_basis(points: int) -> Elements:
    """Return in row k the polynomial that is 1 at gᵏ and 0 at the other roots."""
    inverses = _root_powers(points)[-np.arange(points), :points]
    return field.multiply(inverses, field.elements(pow(points, -1, MODULUS)))
