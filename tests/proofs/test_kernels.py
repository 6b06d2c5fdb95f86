"""The fast arithmetic under the proofs against Python's integers."""

import itertools

import numpy as np
import pytest

from tff_secagg.crypto import field
from tff_secagg.crypto.field import MODULUS as Q
from tff_secagg.proofs import Statement, wraparound, xof
from tff_secagg.proofs.circuits import circuits_of
from tff_secagg.proofs.polynomials import Table
from tff_secagg.proofs.randomness import Randomness
from tff_secagg.proofs.ranges import Ranges
from tff_secagg.proofs.xof import Usage, Xof


def uniform(seed, count):
    return np.random.default_rng(seed).integers(Q, size=count, dtype=np.uint64)


def codes():
    return Xof(bytes(32), Usage.WRAPAROUND_CODES)


def plain_dot_products(vector, stream, checks):
    dots = []
    for _ in range(checks):
        stream.fill(packed := np.empty(-(-len(vector) // 4), np.uint8))
        low, high = np.unpackbits(packed, bitorder="little").reshape(-1, 2).T
        ones = (low + high)[: len(vector)]
        added, taken = vector[ones == 2].tolist(), vector[ones == 0].tolist()
        dots.append((sum(added) - sum(taken)) % Q)
    return dots


@pytest.mark.parametrize("way", ["buckets", "written out"])
@pytest.mark.parametrize(
    ("length", "checks"), [(1, 1), (5, 8), (32, 9), (33, 100), (1001, 17), (2**14, 3)]
)
def test_dot_products(monkeypatch, way, length, checks):
    if way == "written out":
        monkeypatch.setattr(wraparound.compiled, "kernels", lambda: None)
    small = np.random.default_rng(0).integers(1 - 2**32, 2**32, length)
    one_large = np.append(small[1:], -(2**62) - 1)
    for vector in (uniform(1, length), *map(field.from_signed, (small, one_large))):
        dots = wraparound.dot_products(vector, codes(), checks)
        assert dots.tolist() == plain_dot_products(vector, codes(), checks)


@pytest.mark.parametrize("length", [5, 16, 1001])
def test_dot_products_without_numba(monkeypatch, length):
    monkeypatch.setattr(wraparound.compiled, "kernels", lambda: None)
    monkeypatch.setattr(wraparound, "_SHORT", 0)
    monkeypatch.setattr(wraparound, "_PIECE", 8)
    vector = uniform(1, length)
    dots = wraparound.dot_products(vector, codes(), 9)
    assert dots.tolist() == plain_dot_products(vector, codes(), 9)


class Constant:
    """Codes that put every element into one bucket, the worst case for its sums."""

    def __init__(self, byte):
        self._byte = byte

    def fill(self, out):
        out[:] = self._byte


@pytest.mark.parametrize("block", [wraparound._BLOCK, 2**13 + 4])
def test_dot_products_beyond_one_tile_and_one_block(monkeypatch, block):
    monkeypatch.setattr(wraparound, "_BLOCK", block)
    length = 2**15 + 3
    vector = uniform(2, length)
    dots = wraparound.dot_products(vector, codes(), 2)
    assert dots.tolist() == plain_dot_products(vector, codes(), 2)
    for value, byte, sign in [(Q - 2**32 - 2, 0xFF, 1), (2**32 - 1, 0, -1)]:
        vector[:] = value
        dots = wraparound.dot_products(vector, Constant(byte), 1)
        assert dots.tolist() == [sign * length * value % Q]


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("largest", [2**25, 2**26, 2**27, 2**62])
def test_a_proof_is_the_sum_of_the_columns_products(paired, largest):
    table, point = Table(rows=5, columns=4, paired=paired), 123456789
    cells = field.from_signed(np.random.default_rng(3).integers(-largest, largest, 18))
    proof = table.prove(cells, random_row := uniform(4, 4))
    rows = np.array([*random_row.tolist(), *cells.tolist(), *[0] * 10], object)
    roots = [pow(7, (Q - 1) // 8 * k, Q) for k in range(8)]
    weights = [
        np.prod(
            [(point - s) * pow(r - s, -1, Q) for s in roots if s != r], dtype=object
        )
        for r in roots
    ]

    def products(row):
        return (row[0::2] @ row[1::2] if paired else row @ row) % Q

    rows = rows.reshape(8, 4)
    columns = np.array(weights, object) @ rows % Q
    assert table.row_sums(proof).tolist() == [products(row) for row in rows[1:6]]
    answer = table.answer(-1, cells, proof, point)
    assert answer.tolist() == [Q - 1, *columns, products(columns)]


@pytest.mark.parametrize("maximum", [*range(18), 100])
def test_bits_reach_every_value_in_range_and_no_other(maximum):
    ranges = Ranges([maximum])
    patterns = list(itertools.product([0, 1], repeat=ranges.bits))
    reached = Ranges([maximum] * len(patterns)).decode(
        np.array(patterns, np.uint64).ravel()
    )
    assert set(reached.tolist()) == set(range(maximum + 1))
    every = Ranges([maximum] * (maximum + 1))
    bits = every.encode(np.arange(maximum + 1, dtype=np.uint64))
    assert bits.max() <= 1
    assert every.decode(bits).tolist() == list(range(maximum + 1))


def test_words_outside_the_field_are_skipped(monkeypatch):
    words = np.empty(64, np.uint64)
    codes().fill(words.view(np.uint8))
    monkeypatch.setattr(xof, "MODULUS", 2**63)  # Half of all words are then outside.
    stream = codes()
    drawn = stream.elements(7).tolist() + stream.elements(5).tolist()
    assert drawn == [word for word in words.tolist() if word < 2**63][:12]


def test_a_root_of_unity_is_never_a_query_point(monkeypatch):
    draws = iter([field.root_of_unity(64), 2, 1, Q - 1, 3, 4, 5])
    monkeypatch.setattr(Xof, "elements", lambda *_: field.elements(next(draws)))
    derive = Randomness(circuits_of(Statement(63)), bytes(16))
    assert derive.query_points(bytes(32)) == [2, 3, 4, 5]
