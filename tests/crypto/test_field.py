"""The field's array arithmetic against Python's integers."""

import numpy as np
import pytest

from tff_secagg.crypto import compiled, field

Q = 2**64 - 2**32 + 1
EDGES = [0, 1, 2, 2**16 - 1, 2**32 - 1, 2**32, 2**32 + 1, 2**48, Q // 2, Q // 2 + 1]
EDGES += [2**63, Q - 2**32, Q - 2**32 - 1, Q - 2, Q - 1]


@pytest.fixture(autouse=True, params=["kernels", "NumPy"])
def both_ways(request, monkeypatch):
    if request.param == "NumPy":
        monkeypatch.setattr(compiled, "kernels", lambda: None)


def uniform(seed, *shape):
    return np.random.default_rng(seed).integers(Q, size=shape, dtype=np.uint64)


def exact(array):
    return array.astype(object)


@pytest.mark.parametrize(
    ("function", "plain"),
    [(field.add, np.add), (field.subtract, np.subtract), (field.multiply, np.multiply)],
)
def test_operations_on_every_pair(function, plain):
    values = np.concatenate([field.elements(*EDGES), uniform(0, 100)])
    left, right = values[:, None], values[None, :]
    expected = plain(exact(left), exact(right)) % Q
    assert function(left, right).tolist() == expected.tolist()
    assert function(*np.broadcast_arrays(left, right)).tolist() == expected.tolist()


def test_squared_norms_are_exact_or_plainly_large():
    values = np.array([2**26, -(2**26) + 1, 3])
    assert field.squared_norm(values) == exact(values) @ exact(values)
    for large in ([2**26, 2**26], [2**32], [-(2**63)], [2**26, 2**26, 1]):
        assert field.squared_norm(np.array(large)) >= field.EXACT_FLOATS


def test_signed_integers():
    values = [0, 1, -1, Q // 2, -(Q // 2), 2**63 - 1, -(2**63)]
    elements = field.from_signed(np.array(values, np.int64))
    assert elements.tolist() == [value % Q for value in values]
    assert field.to_signed(elements).tolist() == [
        (value + Q // 2) % Q - Q // 2 for value in values
    ]


def test_halves_of_either_sign():
    sizes = [0, 1, 2**32 - 1, 2**32, 2**53 + 1, 2**62 - 2**32, 2**62 - 1]
    low, high = np.meshgrid(*[np.array(sizes + [-size for size in sizes])] * 2)
    expected = (exact(low) + exact(high) * 2**32) % Q
    assert field.from_halves(low, high).tolist() == expected.tolist()


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 9, 5), (2, 1025, 3), (2, 3, 1025)])
def test_matmul(shape):
    rows, inner, columns = shape
    edges = np.random.default_rng(1).choice(field.elements(*EDGES), (inner, rows))
    for left in (uniform(2, rows, inner), edges.T):
        right = uniform(3, inner, columns)
        expected = exact(left) @ exact(right) % Q
        assert field.matmul(left, right).tolist() == expected.tolist()


def test_sums_stay_exact_beyond_what_a_float_holds():
    count, value = 2**21 + 2**18 + 1, Q - 2  # Nearly every bit of it is set.
    row = np.full((1, count), value, np.uint64)
    assert field.matmul(row, row.T).tolist() == [[count * value**2 % Q]]
    assert field.total(row) == count * value % Q


def test_matmul_refuses_what_would_overflow():
    row = np.broadcast_to(np.uint64(1), (1, 2**26 + 1))
    with pytest.raises(ValueError, match="too long"):
        field.matmul(row, row.T)


@pytest.mark.parametrize("count", [0, 1, 2, 15, 16, 17, 127])
def test_powers(count):
    base = Q - 12345
    assert field.powers(base, count).tolist() == [pow(base, n, Q) for n in range(count)]


@pytest.mark.parametrize("order", [2, 64, 2**32])
def test_roots_have_exactly_their_order(order):
    assert pow(field.root_of_unity(order), order // 2, Q) == Q - 1


def test_bytes():
    data = b"".join(value.to_bytes(8, "little") for value in EDGES)
    assert field.to_bytes(field.elements(*EDGES)) == data
    assert field.from_bytes(memoryview(b"x" + data)[1:]).tolist() == EDGES
    with pytest.raises(ValueError, match="middle"):
        field.from_bytes(data + b"\0")
    for outside in (Q, 2**64 - 1):
        with pytest.raises(ValueError, match="outside the field"):
            field.from_bytes(data + outside.to_bytes(8, "little"))
