"""Each compiled kernel against its NumPy twin, and when kernels are loaded."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest

import tff_secagg as sa
from tff_secagg import proofs
from tff_secagg.crypto import compiled, field, packing, ring, shamir
from tff_secagg.crypto.prg import Prg
from tff_secagg.network import RoundSettings, Session
from tff_secagg.protocols import Segment, layout

pytestmark = pytest.mark.slow

EDGES = [0, 1, 2**32 - 1, 2**32, 2**63 - 1, 2**63, field.MODULUS - 1]


@pytest.fixture
def agree(monkeypatch):
    """Runs a function with NumPy and with kernels, and returns their one answer."""
    kernels, used = compiled.kernels(), set()

    class Watched:
        def __getattr__(self, name):
            used.add(name)
            return getattr(kernels, name)

    monkeypatch.setattr(compiled, "_VALUES_BEFORE_LOADING", 0)
    monkeypatch.setattr(compiled, "_LONG", 1)
    monkeypatch.setattr(packing, "_WORTH_A_KERNEL", 1)

    def run(function, *expected):
        used.clear()
        monkeypatch.setattr(compiled, "kernels", lambda: None)
        plain = function()
        assert not used
        monkeypatch.setattr(compiled, "kernels", Watched)
        np.testing.assert_equal(function(), plain)
        assert used >= set(expected)
        return plain

    return run


def noise(count, dtype, seed=0):
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(size), dtype).copy()


def elements(count, seed):
    values = np.random.default_rng(seed).integers(field.MODULUS, size=count, dtype="u8")
    edges = (np.repeat if seed % 2 else np.tile)(np.array(EDGES, "u8"), len(EDGES))
    values[: len(edges)] = edges[:count]
    return values


@pytest.mark.parametrize("count", [64, 2115, 4160])
def test_every_width_packs_and_adds_alike(agree, count):
    rings = [ring.Ring(2**width) for width in range(1, 65)]
    for one in (*rings, *map(ring.SplitRing, ring.SplitRing.WIDTHS)):

        def round_trip(one=one):
            room = one.empty(count)
            total, other = (noise(len(room), room.dtype, seed) for seed in (0, 1))
            data = b"".join(one.pack(other))
            one.add_packed(total, memoryview(b"x" + data)[1:])
            one.add(total, other)
            one.subtract(other, total)
            return data, one.reduce(total), one.reduce(other)

        agree(round_trip, "move_bits")


@pytest.mark.parametrize("modulus", [3, 2**31 - 1, 2**32 - 5, 2**40 + 1, field.MODULUS])
def test_other_moduli_add_alike(agree, modulus):
    one = ring.Ring(modulus)
    a, b = ((elements(77, s) % np.uint64(modulus)).astype(one.dtype) for s in (0, 1))
    a[-2:], b[-3:-1] = modulus - 1, modulus - 1

    def both_ways():
        one.add(total := a.copy(), b)
        one.subtract(difference := a.copy(), b)
        return total, difference

    agree(both_ways, "combine")


@pytest.mark.parametrize("modulus", [2**28, 2**60])
@pytest.mark.parametrize(
    ("count", "masks"), [(1, 4), (86 * 256, 5), (86 * 256 + 7, 11)]
)
def test_many_masks_add_alike(agree, modulus, count, masks):
    def masked():
        total = noise(count, ring.Ring(modulus).dtype)
        streams = [(n % 3 == 0, Prg(bytes([n]) * 32)) for n in range(masks)]
        ring.Ring(modulus).apply_masks(total, streams)
        return total

    agree(masked, "add_four")


@pytest.mark.parametrize("width", ring.SplitRing.WIDTHS)
def test_an_upload_in_one_pass_equals_one_in_steps(agree, monkeypatch, width):
    monkeypatch.setattr(layout, "_BLOCK_VALUES", 4096)
    largest, sizes = 2**width - 1, [4095, 2, 4095, 71]
    segments = [Segment(str(at), (size,), largest) for at, size in enumerate(sizes)]
    space = sa.Additive().layout([*segments, Segment("few", (3,), 7)], clients=1)
    values = [noise(n, "i8", n) & largest for n in sizes] + [np.arange(3)]
    values[1][:], values[3] = [0, largest], noise(71, "i4") & 2**31 - 1
    masks = space.expand(bytes(32)) + space.expand(b"\1" * 32)

    def packed():
        out = np.empty(space.packed_size, np.uint8)
        (space.encode_lazily(0, values) - masks)._pack_into(out)
        return out.tobytes(), b"".join((space.encode(0, values) - masks).pack())

    fused, in_steps = agree(packed, "split_minus", "split", "combine_split")
    assert fused == in_steps
    back = space.decode(space.unpack(memoryview(fused)) + masks)
    np.testing.assert_equal(back, values)


@pytest.mark.parametrize("protocol", [sa.Additive(), sa.Plaintext()], ids=repr)
@pytest.mark.parametrize("at", [0, 4096, 8200])
@pytest.mark.parametrize(
    ("bad", "dtype"), [(2**31 + 1, "i8"), (-1, "i8"), (-1, "i4"), (2**40, ">i8")]
)
def test_a_range_checked_on_the_way_sends_nothing(agree, protocol, at, bad, dtype):
    def refused():
        settings = RoundSettings(protocol, 1, transcript=True)
        session = Session(settings, [Segment("x", (8201,), 2**31)], range(9))
        group, values = session.group([4]), np.zeros(8201, dtype)
        values[at] = bad
        with pytest.raises(sa.InputError, match="Client 4 sent 'x' with a value out"):
            group.upload(4, [values])
        return group.finish().record.messages

    assert agree(refused) == []


@pytest.mark.parametrize("prime", [1009, 2**31 - 1, 2**32 - 5])
@pytest.mark.parametrize(("holders", "threshold"), [(2, 2), (5, 3), (1000, 4)])
def test_shamir_shares_alike(agree, monkeypatch, prime, holders, threshold):
    monkeypatch.setattr(ring, "new_seed", lambda: bytes(32))
    secrets = noise(2051, "u4") % np.uint32(prime)
    secrets[:2] = 0, prime - 1
    agree(lambda: shamir.split(secrets, holders, threshold, prime), "evaluate")


def test_the_field_computes_alike(agree):
    a, b = elements(600, 0), elements(600, 1)

    def results():
        totals = [a.copy() for _ in range(3)]
        field.accumulate(totals[0], b)
        field.accumulate(totals[1], b, added=False)
        field.accumulate(totals[2], b[-1:])
        top = np.full((1, 600), field.MODULUS - 1, np.uint64)
        products = [
            field.matmul(a[None, :50], b.reshape(50, 12)),
            field.matmul(a.reshape(12, 50), b[:50, None]),
            field.matmul(top, top.T),
            field.matmul(a.reshape(12, 50), b.reshape(12, 50).T),
            field.multiply(a, b),
            field.powers(-12345, 600),
        ]
        return totals, products, field.to_signed(a), field.from_signed(a.view("i8"))

    products = "multiply", "multiply_matrices", "powers"
    agree(results, "combine", "shift_upper_half", *products)


@pytest.mark.parametrize("scale", [1, 2**40], ids=["honest", "cheating"])
@pytest.mark.parametrize("dimension", [1, 650, 9610, 63 * 2048 + 1])
def test_a_proof_has_the_same_bytes(agree, dimension, scale):
    statement = proofs.Statement(dimension, weighted=True, maxima=[1, 1000])
    update = np.random.default_rng(0).integers(-(2**16), 2**16, dimension) * scale
    values, key, nonce = np.append(update, [2**25, 1, 7]), bytes(32), bytes(16)

    def messages():
        secrets = random.Random(0).randbytes
        upload = proofs.shard(
            statement, values, nonce, cheat=True, random_bytes=secrets
        )
        answers = [
            proofs.verify(statement, server, key, nonce, upload.public, share).message
            for server, share in enumerate(upload.shares)
        ]
        assert proofs.decide(statement, answers) == (scale == 1)
        return upload.public, upload.shares, answers

    expected = ["add_to_buckets", "fold_buckets", "multiply_matrices"]
    if scale == 1:
        expected.append("add_gram")
    agree(messages, *expected)


def run_python(code, **variables):
    command, environment = [sys.executable, "-c", code], os.environ | variables
    subprocess.run(command, env=environment, check=True, timeout=120)


def test_numba_is_loaded_only_for_long_vectors():
    run_python("""
import sys, numpy as np, tff_secagg as sa
sa.secure_sum(np.ones((3, 16_000), int), max_input=2**40)
sa.secure_sum(np.ones((3, 16_000), int), max_input=2**30)
sa.secure_sum(np.ones((100, 1000), int), max_input=2**40)
assert "numba" not in sys.modules
sa.secure_sum([np.ones(2**14, int)] * 3, max_input=2**40)
assert "numba" in sys.modules
""")


def test_the_choice_of_kernels_does_not_depend_on_earlier_work():
    short, long = np.zeros(5000, "u4"), np.zeros(2**14, "u4")
    assert compiled.kernels_for(short) is None
    assert all(compiled.kernels_for(long) for _ in range(300))
    assert compiled.kernels_for(short) is None
    assert compiled.kernels_for(short, part_of=len(long))


def test_kernels_work_with_nowhere_to_cache_them():
    # The only place that numba may now try is one that does not apply to a file.
    run_python(
        """
import numpy as np
from tff_secagg.crypto import kernels
kernels.combine(total := np.array([5], "u4"), total.copy(), np.uint32(7), True)
assert total == 3 and kernels.combine.stats.cache_path is None
""",
        NUMBA_CACHE_LOCATOR_CLASSES="IPythonCacheLocator",
    )


SUM_WITH_A_KERNEL = """
import numpy as np
from tff_secagg.crypto import kernels
kernels.combine(total := np.array([5], "u4"), total.copy(), np.uint32(7), True)
assert total == 3
"""


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_truncated_cache_is_made_anew(tmp_path, suffix):
    run_python(SUM_WITH_A_KERNEL, NUMBA_CACHE_DIR=str(tmp_path))
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:40])
    run_python(SUM_WITH_A_KERNEL, NUMBA_CACHE_DIR=str(tmp_path))
    check = "assert kernels.combine.stats.cache_hits"
    run_python(SUM_WITH_A_KERNEL + check, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize(
    "broken", ["numba.core.caching.IndexDataCacheFile._open_for_write", "fcntl.flock"]
)
def test_kernels_work_when_their_cache_is_full_or_cannot_be_locked(tmp_path, broken):
    patch = f"""
from unittest import mock
failing = mock.patch("{broken}", side_effect=OSError(28, "No space left")).start()
"""
    code = patch + SUM_WITH_A_KERNEL + "assert failing.called"
    run_python(code, NUMBA_CACHE_DIR=str(tmp_path))


def test_sums_work_with_numba_turned_off():
    run_python(
        """
import numpy as np, tff_secagg as sa
vectors = [np.arange(10**6)] * 8
assert (sa.secure_sum(vectors, max_input=2**40).total == 8 * vectors[0]).all()
""",
        NUMBA_DISABLE_JIT="1",
    )
