"""A statement as two circuits, whose outputs are zero if the statement holds.

The witness is y followed by bits: of v = Σy², of ω² − v, of the values after y, and
last of each wraparound check and whether it succeeded. The norm circuit ties v to y.
The main circuit checks all the rest. Without a y, it only checks that bits are bits.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from tff_secagg.crypto import field
from tff_secagg.crypto.field import MODULUS, Elements, Integers
from tff_secagg.proofs.polynomials import Table
from tff_secagg.proofs.ranges import Ranges
from tff_secagg.proofs.statement import Statement

# With the random row, and the main circuit's two others, these make 64 and 32 rows.
_NORM_ROWS = 63
_BIT_ROWS = 29


class Challenge(NamedTuple):
    """Random elements whose powers fold many conditions into one output."""

    bits: int
    checks: int
    terms: int


class Reading(NamedTuple):
    """A witness with its bits recombined, or one server's share of that."""

    y: Elements
    bits: Elements
    norms: Elements  # v and ω² − v.
    ranged: Elements
    errors: Elements  # How far each check's claim is from the true dot product.
    successes: Elements
    one: int  # This party's share of the constant 1.


class Circuits:
    """The layout of a statement's witness, and the circuits over it."""

    def __init__(self, statement: Statement) -> None:
        self.statement, parameters = statement, statement.parameters
        dimension = statement.dimension
        self.main_proofs = parameters.main_proofs
        self.norm_proofs = self.checks = self._norms = 0
        if dimension:  # Without a y there is no norm to prove.
            self.norm_proofs, self.checks = 1, parameters.checks
            self._norms = 2  # v and ω² − v.
        self._squares_weight = statement.weighted and dimension > 0
        norm = (1 << (statement.bound**2).bit_length()) - 1
        self._value_ranges = Ranges((norm,) * self._norms + statement.ranged)
        self._check_ranges = Ranges((2 * statement.window - 1, 1) * self.checks)
        # The head is what a client must fix before it learns the wraparound checks.
        self.head_size = dimension + self._value_ranges.bits
        self.witness_size = self.head_size + self._check_ranges.bits

        width = parameters.norm_width or max(math.ceil(dimension / _NORM_ROWS), 1)
        self.norm = Table(math.ceil(dimension / width), width, paired=False)
        bits = self.witness_size - dimension
        width = parameters.main_width or max(math.ceil(bits / _BIT_ROWS), self.checks)
        self._bit_rows = math.ceil(bits / width)
        self._check_rows = math.ceil(self.checks / width)
        rows = self._bit_rows + self._check_rows
        if self._squares_weight:
            rows += 1
        self.main = Table(rows, 2 * width, paired=True)
        # One table for each proof.
        self.tables = [self.norm] * self.norm_proofs + [self.main] * self.main_proofs
        self.proofs_size = sum(table.proof_size for table in self.tables)
        self.answers_size = sum(table.answer_size for table in self.tables)

    def encode_head(self, values: Integers) -> Elements:
        """Return the witness up to the wraparound checks, valid or not."""
        statement, elements = self.statement, field.from_signed(values)
        y, ranged = np.split(elements, [statement.dimension])
        if statement.dimension:
            norm = field.squared_norm(values[: statement.dimension])
            if norm >= field.EXACT_FLOATS:
                norm = field.total(field.multiply(y, y))
            weight = int(ranged[0]) if statement.weighted else statement.bound
            ranged = np.concatenate([field.elements(norm, weight**2 - norm), ranged])
        return np.concatenate([y, self._value_ranges.encode(ranged)])

    def encode_checks(self, dots: Elements) -> Elements:
        """Return the rest of the witness. It claims that every check succeeded."""
        claims = field.add(dots, field.elements(self.statement.window - 1))
        pairs = np.column_stack([claims, np.ones_like(claims)])
        return self._check_ranges.encode(pairs.ravel())

    def read(self, witness: Elements, dots: Elements, shares: int) -> Reading:
        """Read one of ``shares`` shares of a witness and of its dot products."""
        one, dimension = pow(shares, -1, MODULUS), self.statement.dimension
        values = self._value_ranges.decode(witness[dimension : self.head_size])
        checks = self._check_ranges.decode(witness[self.head_size :])
        shifted = field.add(dots, field.elements((self.statement.window - 1) * one))
        return Reading(
            y=witness[:dimension],
            bits=witness[dimension:],
            norms=values[: self._norms],
            ranged=values[self._norms :],
            errors=field.subtract(shifted, checks[0::2]),
            successes=checks[1::2],
            one=one,
        )

    def output(self, witness: Elements) -> Elements:
        """Return the client's vector from a witness, or a share from a share."""
        dimension = self.statement.dimension
        values = self._value_ranges.decode(witness[dimension : self.head_size])
        return np.concatenate([witness[:dimension], values[self._norms :]])

    def norm_output(self, reading: Reading, row_sums: Elements) -> int:
        """Return v − Σy²."""
        return int(reading.norms[0]) - field.total(row_sums)

    def main_cells(self, reading: Reading, challenge: Challenge) -> Elements:
        """Return the pairs that the main circuit multiplies, row by row."""
        bits, errors = reading.bits, reading.errors
        less_one = field.subtract(bits, field.elements(reading.one))
        groups = [
            (field.multiply(field.powers(challenge.bits, len(bits)), bits), less_one),
            (
                field.multiply(field.powers(challenge.checks, len(errors)), errors),
                reading.successes,
            ),
        ]
        if self._squares_weight:
            groups.append((reading.ranged[:1], reading.ranged[:1]))
        cells = []
        for group in groups:  # Each starts a new row.
            pairs = np.column_stack(group).ravel()
            cells += [pairs, np.zeros(-len(pairs) % self.main.columns, np.uint64)]
        return np.concatenate(cells)

    def main_output(
        self, reading: Reading, challenge: Challenge, row_sums: Elements
    ) -> int:
        """Return a random combination of four terms that must each be zero."""
        bit_rows, check_rows, weight_row = np.split(
            row_sums, [self._bit_rows, self._bit_rows + self._check_rows]
        )
        if not self.statement.dimension:
            return field.total(bit_rows)
        if self._squares_weight:
            allowed = field.total(weight_row)
        else:
            allowed = self.statement.bound**2 * reading.one
        terms = (
            field.total(bit_rows),
            field.total(reading.norms) - allowed,
            field.total(check_rows),
            field.total(reading.successes) - self.checks * reading.one,
        )
        return sum(term * challenge.terms**power for power, term in enumerate(terms))


@functools.lru_cache(maxsize=16)
def circuits_of(statement: Statement) -> Circuits:
    """Return a statement's circuits, which all the clients of a round share."""
    return Circuits(statement)
