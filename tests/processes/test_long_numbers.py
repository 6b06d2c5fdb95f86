from fractions import Fraction

import numpy as np
import pytest
import tensorflow as tf

from tff_secagg.processes import long_numbers
from tff_secagg.processes.long_numbers import LongFormat, carried, product


def integer(digits):
    return sum(int(digit) << 16 * place for place, digit in enumerate(digits.numpy()))


@pytest.mark.parametrize("largest", [1e-100, 1.0, 1e8, 1e140])
def test_arithmetic_equals_pythons(largest):
    random, long = np.random.default_rng(0), LongFormat.up_to(largest)
    count = 2**56 - 1
    counted = long.of_count(tf.constant(count, tf.int64))
    sizes = largest * random.uniform(-1, 1, 8) * 10.0 ** random.integers(-20, 1, 8)
    for number in [0.0, largest, -largest, *sizes]:
        digits = long.of_float(tf.constant(number, tf.float64))
        units = int(Fraction(number) / Fraction(2) ** long.unit)
        assert integer(digits) == units
        square = product(product(counted, counted), product(digits, digits))
        assert integer(square) == (count * units) ** 2
        assert long.to_float(digits, 1, 1).numpy() == number
        restored = long.to_float(square, 2, float(count) ** 2).numpy()
        assert restored == pytest.approx(number**2, rel=1e-15, abs=0)


def test_masking_the_carries_changes_every_digit_and_not_the_total():
    digits = tf.constant([-(2**15), 2**15 - 1, -7, 0, 0, 0], tf.int64)
    sent = np.array([long_numbers.with_masked_carries(digits) for _ in range(100)])
    assert 0 <= sent.min() <= sent.max() < 2**long_numbers.SENT_BITS
    assert np.ptp(sent, axis=0).min() > 2**41
    assert integer(carried(tf.constant(sent.sum(0)))) == 100 * integer(digits)
