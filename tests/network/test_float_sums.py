import math
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import tff_secagg as sa

HIDING = [sa.Additive(), sa.Threshold(), sa.Pairwise(dropout=0.4)]
UNVERIFIED = [sa.Plaintext(), *HIDING]
VERIFYING = [sa.Verified(), sa.Plaintext(verify=True)]
SMALLEST, LARGEST = 2.0**-149, math.nextafter(2.0**128, 0)


def fsums(vectors):
    rows = np.array(vectors, np.float64).reshape(len(vectors), -1)
    return [math.fsum(column) for column in rows.T]


@st.composite
def cohorts(draw):
    width = draw(st.sampled_from([16, 32, 64]))
    values = st.floats(width=width, allow_nan=False, allow_infinity=False)
    if width == 64:
        sizes = st.floats(SMALLEST, LARGEST)
        values = st.just(0.0) | sizes | sizes.map(lambda size: -size)
    shape = draw(array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=5))
    return draw(
        arrays(f"f{width // 8}", (draw(st.integers(1, 7)), *shape), elements=values)
    )


@pytest.mark.parametrize("protocol", UNVERIFIED, ids=repr)
@settings(derandomize=True, deadline=None, max_examples=100)
@given(vectors=cohorts())
def test_totals_equal_fsum(protocol, vectors):
    total = sa.secure_sum(vectors, protocol=protocol, min_clients=1).total
    assert (total.shape, total.dtype) == (vectors.shape[1:], np.float64)
    assert total.ravel().tolist() == fsums(vectors)


@pytest.mark.parametrize("protocol", UNVERIFIED, ids=repr)
def test_a_long_vector_of_every_size_that_nearly_cancels(protocol):
    random = np.random.default_rng(0)
    vectors = random.uniform(1, 2, (4, 40_000)) * random.choice([-1, 1], (4, 40_000))
    vectors = np.ldexp(vectors, random.integers(-149, 128, vectors.shape))
    vectors[3, ::2] = -vectors[0, ::2]
    assert sa.secure_sum(vectors, protocol=protocol).total.tolist() == fsums(vectors)


@pytest.mark.parametrize("clients", [3, 4, 1023, 1024])
def test_the_ends_of_the_range_do_not_wrap(clients):
    vectors = [[LARGEST, -LARGEST, SMALLEST, -math.nextafter(SMALLEST, 1)]] * clients
    assert sa.secure_sum(vectors).total.tolist() == fsums(vectors)


@pytest.mark.parametrize(
    ("protocol", "bound"),
    [(p, None) for p in UNVERIFIED] + [(p, 8) for p in UNVERIFIED + VERIFYING],
    ids=repr,
)
def test_only_contributors_count(protocol, bound):
    vectors = np.random.default_rng(0).integers(-64, 65, (12, 5)) / 8
    dropout = sa.Dropout(clients={0: "start", 4: "upload", 7: "after_upload"})
    report = sa.secure_sum(vectors, max_input=bound, protocol=protocol, dropout=dropout)
    assert set(range(12)) - set(report.contributors) == {0, 4}
    assert report.total.tolist() == fsums(vectors[list(report.contributors)])


@pytest.mark.parametrize("protocol", UNVERIFIED + VERIFYING, ids=repr)
@pytest.mark.parametrize("bound", [1e-300, 0.1, 1, 2**64, 1e300])
def test_with_a_bound_each_value_is_rounded_at_its_last_digit(protocol, bound):
    vectors = np.random.default_rng(0).uniform(-1, 1, (3, 20)) * float(bound)
    vectors[:, :3] = np.array([bound, -bound, 0], np.float64)
    total = sa.secure_sum(vectors, max_input=bound, protocol=protocol).total
    expected = np.array(fsums(vectors))
    allowed = 3 * 2.0**-52 * bound + np.spacing(np.abs(expected))
    assert (np.abs(total - expected) <= allowed).all()
    assert total[2] == 0


def test_a_bounded_total_may_outgrow_a_machine_word():
    assert sa.secure_sum(np.full(5000, 0.75), max_input=0.75).total == 3750


def test_clients_may_differ_in_type():
    types = [np.float16, ml_dtypes.bfloat16, ">f4", np.float64, np.int8, bool]
    vectors = [np.array([[0.1, 3], [-2, 0]]).astype(dtype).T for dtype in types]
    expected = fsums([vector.astype(np.float64) for vector in vectors])
    assert sa.secure_sum(vectors).total.ravel().tolist() == expected
    assert sa.secure_sum([vectors[1]] * 3).total[1, 0] == 9


def test_a_lazy_sequence_is_read_once_and_never_for_an_absent_client():
    reads = []

    class Lazy:
        def __len__(self):
            return 5

        def __getitem__(self, client):
            reads.append(client)
            return np.array([client / 4])

    dropout = sa.Dropout(clients=[2], phase="start")
    assert sa.secure_sum(Lazy(), dropout=dropout).total.tolist() == [2]
    assert reads == [0, 1, 3, 4]


@pytest.mark.parametrize("protocol", HIDING, ids=repr)
def test_the_traffic_does_not_depend_on_the_values(protocol):
    tiny, huge = (
        sa.secure_sum(np.full((3, 100), value), protocol=protocol).traffic
        for value in (1e-40, -1e38)
    )
    assert tiny.tensors == huge.tensors
    assert tiny.uploaded == huge.uploaded


def test_equal_totals_open_the_same_residues():
    """The separate sums of digits would differ here, by their carries."""

    def opened(*values):
        report = sa.secure_sum(values, protocol=sa.Plaintext(), transcript=True)
        seen, names = report.transcript, [t.name for t in report.traffic.tensors]
        return [
            sum(map(int, seen.vectors("server 0", tensor=name).values()))
            % seen.modulus(name)
            for name in names
        ]

    assert opened(0.75, 0.75, -1e30, 1e30) == opened(1.5, 0.0, 0.0, 0.0)
    assert opened(1.25, 0.0, 0.0, 0.0) != opened(1.5, 0.0, 0.0, 0.0)


def test_expansion_counts_a_float_once():
    traffic = sa.secure_sum(np.ones((3, 10_000), np.float32)).traffic
    assert sum(tensor.clear_bytes for tensor in traffic.tensors) == 40_000
    assert 10 < traffic.expansion < 11


@pytest.mark.parametrize(
    ("value", "bound", "complaint"),
    [
        (math.nan, None, "NaN or infinite"),
        (math.inf, None, "NaN or infinite"),
        (-math.inf, 5, "NaN or infinite"),
        (math.nan, 5, "NaN or infinite"),
        (-7.777e200, None, "beyond ±3.4e38.* max_input"),
        (2.0**128, None, "beyond ±3.4e38"),
        (7.777e-200, None, "nearer to it than 1.4e-45.* max_input"),
        (-math.nextafter(SMALLEST, 0), None, "nearer to it"),
        (5e-324, None, "nearer to it"),
        (-7.777, 5, r"beyond ±5\. Clip it"),
        (2**53 + 1, None, "an integer beyond"),
        (-(2**63), None, "an integer beyond"),
        (1j, None, "complex128"),
        ("7.777", None, "takes floats"),
        (None, None, "takes floats"),
    ],
)
def test_a_value_that_does_not_fit_is_named_but_not_shown(value, bound, complaint):
    with pytest.raises(sa.InputError, match=f"^Client 2 .*{complaint}") as caught:
        sa.secure_sum([[1.0], [1.0], [value]], max_input=bound)
    assert "777" not in str(caught.value)


@pytest.mark.parametrize(
    ("vectors", "options", "complaint"),
    [
        ([[0], [0.5], [0.5]], {}, "Client 0 .* int64.* convert it to floats"),
        ([[1j]] * 3, {}, "Client 0 .* complex128"),
        ([[2**63 + 1, -1]] * 3, {}, "either max_input or modulus"),
        ([[2**63 + 1, -1]] * 3, {"max_input": 2**64}, "integers of at most 64 bits"),
        ([[0.5]] * 3, {"modulus": 7}, "takes integers"),
        ([[0.5]] * 3, {"modulus": 7, "max_input": 1}, "either max_input or modulus"),
        ([[0.5]] * 3, {"max_input": -1}, "max_input"),
        ([[0.5]] * 3, {"max_input": math.inf}, "max_input"),
        ([[0.5]] * 3, {"max_input": math.nan}, "max_input"),
        ([[0.5]] * 3, {"protocol": VERIFYING[0]}, "Give max_input"),
        ([[0.5]] * 3, {"protocol": VERIFYING[1]}, "Give max_input"),
        ([[0.5], [0.5], [0.5, 1]], {}, "Client 2 .* shape"),
        ({"a": [0.5]}, {}, "sequence"),
    ],
)
def test_bad_arguments_are_named(vectors, options, complaint):
    with pytest.raises(sa.InputError, match=complaint):
        sa.secure_sum(vectors, **options)


def test_an_empty_cohort_aborts_unless_allowed():
    with pytest.raises(sa.RoundAborted, match="Only 0 clients"):
        sa.secure_sum([])
    assert sa.secure_sum([], min_clients=0).total == 0


def test_floats_need_no_tensorflow():
    program = (
        "import sys, tff_secagg as sa; sa.secure_sum([[0.5]] * 3);"
        "sys.exit('tensorflow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
