import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tff_secagg.crypto.prg import Prg
from tff_secagg.crypto.ring import (
    MixedRing,
    Ring,
    SplitRing,
    fastest_ring,
    from_residues,
    remainder,
)

seeded = settings(derandomize=True, deadline=None, max_examples=150)
moduli = st.one_of(
    st.integers(1, 2**64),
    st.builds(
        lambda w, d: min(2**w + d, 2**64), st.integers(1, 64), st.integers(-1, 1)
    ),
)


def packed(ring, values):
    return memoryview(b"".join(ring.pack(values)))


@seeded
@given(moduli, st.data())
def test_arithmetic_equals_pythons(modulus, data):
    ring = Ring(modulus)
    elements = st.lists(st.integers(0, modulus - 1), min_size=4, max_size=4)
    a = [0, 0, modulus - 1, modulus - 1, *data.draw(elements)]
    b = [0, modulus - 1, 0, modulus - 1, *data.draw(elements)]
    for operation, sign in (ring.add, 1), (ring.subtract, -1):
        total = np.array(a, ring.dtype)
        operation(total, np.array(b, ring.dtype))
        expected = [(x + sign * y) % modulus for x, y in zip(a, b, strict=True)]
        assert ring.reduce(total).tolist() == expected


@pytest.mark.parametrize("count", [0, 1, 7, 8, 64, 65, 1024, 2115])
def test_every_width_packs_tightly_and_drops_the_garbage_above_it(count):
    for width in range(65):
        ring = Ring(2**width)
        raw = np.random.default_rng(width).bytes(count * ring.dtype.itemsize)
        values = np.frombuffer(raw, ring.dtype)
        data = packed(ring, values)
        assert len(data) == math.ceil(count * width / 8)
        out = np.full(count, 0xFFFFFFFF, ring.dtype)
        ring.unpack(data, out)
        assert out.tolist() == [value % 2**width for value in values.tolist()]
        ring.add_packed(out, data)
        assert ring.reduce(out).tolist() == [2 * v % 2**width for v in values.tolist()]


@pytest.mark.parametrize("count", [25, 64, 2115])
@pytest.mark.parametrize("width", SplitRing.WIDTHS)
def test_split_lanes_carry_borrow_and_pack(width, count):
    ring, modulus = SplitRing(width), 2**width
    edges = [0, 1, 2**32 - 1, 2**32, modulus - 1]
    a, b = np.random.default_rng(width).integers(0, modulus, (2, count))
    a[:25], b[:25] = np.repeat(edges, 5), np.tile(edges, 5)
    total, other, out = (ring.empty(count) for _ in range(3))
    for operation, sign in (ring.add, 1), (ring.subtract, -1):
        ring.store(total, slice(None), a, modulus - 1)
        ring.store(other, slice(None), b, modulus - 1)
        operation(total, other)
        data = packed(ring, total)
        assert len(data) == math.ceil(count * width / 8)
        ring.unpack(data, out)
        assert ring.reduce(out).tolist() == ((a + sign * b) % modulus).tolist()
        ring.add_packed(other, data)
        assert ring.reduce(other).tolist() == ((a + sign * b + b) % modulus).tolist()


@pytest.mark.parametrize("count", [1, 17, 70_001])
@pytest.mark.parametrize("modulus", [2**28, 2**38, 2**48, 2**64, 1001])
def test_masks_are_the_same_however_they_are_applied(modulus, count):
    ring, seeds = fastest_ring(modulus, count), [bytes(32), b"\1" * 32]
    total, samples = np.zeros_like(ring.empty(count)), []
    ring.apply_masks(total, [(True, Prg(seeds[0])), (False, Prg(seeds[1]))])
    for seed in seeds:
        ring.sample(Prg(seed), sample := ring.empty(count))
        samples.append(ring.reduce(sample).astype(object))
    assert (
        ring.reduce(total).astype(object) == (samples[0] - samples[1]) % modulus
    ).all()


@seeded
@given(st.lists(st.integers(1, 64), min_size=1, max_size=20))
def test_mixed_ring_gives_each_element_its_own_width(widths):
    ring = MixedRing(widths)
    values = np.random.default_rng(0).integers(0, 2**64, len(widths), np.uint64)
    data, out = packed(ring, values), np.empty_like(values)
    ring.unpack(data, out)
    assert len(data) == math.ceil(sum(widths) / 8)
    assert out.tolist() == [int(v) % 2**w for v, w in zip(values, widths, strict=True)]


# Taking a 32- or 64-bit word modulo these would favour the lowest values twofold.
@pytest.mark.parametrize("modulus", [3, 5, 2**8 + 1, 3 * 2**30, 3 * 2**62, 2**40])
def test_samples_are_uniform(modulus):
    ring = fastest_ring(modulus, 60_000)
    values = ring.empty(60_000)
    ring.sample(Prg(bytes(32)), values)
    bins = min(modulus, 768)
    counts = np.bincount([v * bins // modulus for v in ring.reduce(values).tolist()])
    assert len(counts) == bins
    assert stats.chisquare(counts).pvalue > 1e-3


def test_random_never_repeats():
    assert Ring(2**64).random(2).tolist() != Ring(2**64).random(2).tolist()


@seeded
@given(moduli, st.sampled_from(["i1", "u1", "i4", "u4", "i8", "u8", ">i4"]))
def test_remainder_equals_pythons(modulus, dtype):
    limits = np.iinfo(dtype)
    values = [limits.min, limits.min // 3, 0, 1, limits.max // 3, limits.max]
    assert remainder(np.array(values, dtype), modulus).tolist() == [
        value % modulus for value in values
    ]


@pytest.mark.parametrize(
    "parts",
    [(7,), (2**32 - 5, 2**32 - 17), (2**64, 127), (251, 241, 2**31 - 1, 65521, 13)],
)
def test_residues_give_the_number_back(parts):
    product = math.prod(parts)
    numbers = [0, 1, product // 3, product - 1]
    residues = [np.array([n % m for n in numbers], np.uint64) for m in parts]
    assert from_residues(residues, parts).tolist() == numbers
