"""Statistics of readings that are spread over clients, from secure sums alone.

Each client holds any number of readings. Those that are NaN are missing, and left out.
A result from one client's readings is refused, unless ``min_clients`` allows one.

A secure sum can only add integers. So each builder has clients turn their readings into
counts or sums, and the server works out the statistic from the totals: a variance from
the sums of readings and of their squares, and a quantile from a histogram.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.norms import lone_client
from tff_secagg.errors import InputError
from tff_secagg.processes import long_numbers
from tff_secagg.processes.long_numbers import LongFormat, carried, product
from tff_secagg.processes.typed import federated, tensorflow
from tff_secagg.support import checks, limits

# For each statistic, up to which power of the readings it needs their sums.
_HIGHEST_POWER = {"count": 0, "sum": 1, "mean": 1, "variance": 2}
_STATISTICS = ("count", "sum", "mean", "variance")
_COUNT_BITS = 32  # For the number of readings on one client.

Readings: TypeAlias = tf.Tensor | tf.data.Dataset


def build_statistics(
    statistics: Sequence[str] = _STATISTICS,
    *,
    lower: float,
    upper: float,
    readings_type: tff.Type | None = None,
) -> tff.Computation:
    """Build ``readings -> {name: value}`` for count, sum, mean and variance.

    A reading outside ``[lower, upper]`` is an error. The sums are exact, so a wide
    range costs bytes and no accuracy. The variance is the population's. With no
    readings, mean and variance are NaN.

    Args:
        statistics: Which to compute. Only the sums that they need are released.
        lower: The least reading.
        upper: The greatest reading.
        readings_type: The TFF type of one client's readings: a numeric tensor or a
            sequence of them. By default a float64 vector of any length.

    Returns:
        A computation that takes a list with the readings of each client.

    Raises:
        InputError: A name is unknown, or the range or the type is unusable.

    Example:
        >>> import tff_secagg as sa
        >>> readings = [[18.5, 21.0], [25.5], [19.0, 31.0]]
        >>> with sa.simulate():
        ...     print(sa.build_statistics(lower=-40, upper=60)(readings)["mean"])
        23.0
    """
    names = [statistics] if isinstance(statistics, str) else list(statistics)
    if not names or not set(names) <= set(_STATISTICS):
        raise InputError(f"statistics must be among {_STATISTICS}, but got {names}.")
    lower, upper = _checked_range(lower, upper)
    long = LongFormat.up_to(max(abs(lower), abs(upper)))
    powers = max(_HIGHEST_POWER[name] for name in names)

    def local_sums(readings: tf.Tensor) -> object:
        clamped = tf.clip_by_value(readings, lower, upper)
        outside = tf.math.count_nonzero(tf.not_equal(clamped, readings))
        sums = _power_sums(long, clamped)[:powers]
        sent = [long_numbers.with_masked_carries(total) for total in sums]
        return (tf.size(readings, tf.int64), outside), sent

    def finish(counts: Sequence[tf.Tensor], sums: Sequence[tf.Tensor]) -> object:
        count, clamped_count = counts
        if powers:
            outside = _outside("A reading", lower, upper)
            sums = tensors.refused_if(clamped_count > 0, outside, list(sums))
        size = tf.cast(count, tf.float64)
        known = {"count": count}
        if powers >= 1:
            total = carried(sums[0])
            known["sum"] = long.to_float(total, 1, 1)
            known["mean"] = long.to_float(total, 1, size)
        if powers == 2:
            squares = product(long.of_count(count), carried(sums[1]))
            # n·Σx² − (Σx)², which is n² times the variance.
            spread = squares - product(total, total)
            known["variance"] = long.to_float(spread, 2, size**2)
        chosen = OrderedDict((name, known[name]) for name in names)
        return OrderedDict(chosen, clamped_count=clamped_count)

    @federated(_at_clients(readings_type))
    def compute(readings: tff.Value) -> tff.Value:
        (counts, sums), flags = tff.federated_map(_on_readings(local_sums), readings)
        counts = _total(counts, flags)
        if powers:
            sums = tff.federated_secure_sum_bitwidth(sums, long_numbers.SENT_BITS)
        else:
            sums = tff.federated_value((), tff.SERVER)
        return tff.federated_map(tensorflow()(finish), (counts, sums))

    return compute


def _power_sums(long: LongFormat, readings: tf.Tensor) -> list[tf.Tensor]:
    """Return the sum of a client's readings and of their squares, as long numbers.

    Both come from the client's own mean and standard deviation, which float64 holds
    well however far from zero the readings are.
    """
    count = tf.size(readings, tf.int64)
    size = tf.cast(count, tf.float64)
    mean = tf.reduce_sum(readings / size)
    # This corrects the rounding of the first sum.
    mean += tf.reduce_sum((readings - mean) / size)
    stddev = tensors.norm([(readings - mean) / tf.sqrt(size)], 2)
    mean, stddev = long.of_float(mean), long.of_float(stddev)
    mean_square = product(mean, mean) + product(stddev, stddev)
    # A digit times a client's count is far within int64.
    return [carried(count * mean), carried(count * mean_square)]


def build_histogram(
    edges: Sequence[float], *, readings_type: tff.Type | None = None
) -> tff.Computation:
    """Build ``readings -> counts``, with the bins of ``numpy.histogram``.

    Readings outside ``edges`` are not counted; the outer edges may be infinite.

    Args:
        edges: The rising edges of the bins.
        readings_type: See `build_statistics`.

    Returns:
        A computation that gives the exact count of each bin.

    Raises:
        InputError: The edges do not rise, or the type is not numeric.

    Example:
        >>> import tff_secagg as sa
        >>> readings = [[18.5, 21.0], [25.5], [19.0, 31.0]]
        >>> with sa.simulate():
        ...     sa.build_histogram([10, 20, 30, 40])(readings).tolist()
        [2, 2, 1]
    """
    bounds = np.asarray(edges, np.float64)
    if bounds.ndim != 1 or bounds.size < 2 or not np.all(bounds[1:] > bounds[:-1]):
        raise InputError(f"edges must be two or more rising numbers, but got {edges}.")

    def local_counts(readings: tf.Tensor) -> object:
        inside = readings[(readings >= bounds[0]) & (readings <= bounds[-1])]
        positions = tf.searchsorted(bounds[:-1], inside, side="right") - 1
        ones = tf.ones_like(positions, tf.int64)
        return tf.math.unsorted_segment_sum(ones, positions, bounds.size - 1)

    @federated(_at_clients(readings_type))
    def compute(readings: tff.Value) -> tff.Value:
        return _total(*tff.federated_map(_on_readings(local_counts), readings))

    return compute


def build_quantiles(
    quantiles: float | Sequence[float],
    *,
    lower: float,
    upper: float,
    bins: int = 1024,
    readings_type: tff.Type | None = None,
) -> tff.Computation:
    """Build ``readings -> values``: quantiles, read off a secure histogram.

    Each value is within one bin's width of the true quantile, or NaN with no readings.
    That is the least reading that reaches it, NumPy's "inverted_cdf", with no
    interpolation between readings.
    A quantile outside ``[lower, upper]`` is an error. The server learns the whole
    histogram.

    Args:
        quantiles: One or more numbers from 0 to 1.
        lower: The least reading.
        upper: The greatest reading.
        bins: How many equal bins cover the range, up to 10,000,000.
        readings_type: See `build_statistics`.

    Returns:
        A computation that gives values in the shape of ``quantiles``.

    Raises:
        InputError: A number is out of range, or the type is not numeric.

    Example:
        >>> import tff_secagg as sa
        >>> readings = [[18.5, 21.0], [25.5], [19.0, 31.0]]
        >>> with sa.simulate():
        ...     print(sa.build_quantiles(0.5, lower=0, upper=64)(readings).round())
        21.0
    """
    targets = np.asarray(quantiles, np.float64)
    if targets.size == 0 or not np.all((targets >= 0) & (targets <= 1)):
        raise InputError(f"quantiles must lie between 0 and 1, but got {quantiles}.")
    bins = checks.whole_number("bins", bins, 1, limits.BINS)
    lower, upper = _checked_range(lower, upper)
    inner_edges = np.linspace(lower, upper, bins + 1)[1:-1]
    if not np.all(np.diff(inner_edges) > 0):
        raise InputError(
            f"float64 cannot tell {bins} bins apart between {lower} and {upper}. Use "
            "fewer bins."
        )
    # The first bin and the last count the readings outside the range.
    edges = [-math.inf, lower, *inner_edges, math.nextafter(upper, math.inf), math.inf]
    histogram = build_histogram(edges, readings_type=readings_type)

    def read_off(counts: tf.Tensor) -> tf.Tensor:
        counts = tf.cast(counts, tf.float64)
        reached = tf.cumsum(counts)
        # A rank of at least a half lands quantile 0 in the first bin that is occupied.
        ranks = tf.maximum(targets.ravel() * reached[-1], 0.5)
        found = tf.minimum(tf.searchsorted(reached, ranks), bins + 1)
        outside = (reached[-1] > 0) & tf.reduce_any((found < 1) | (found > bins))
        found = tensors.refused_if(outside, _outside("A quantile", lower, upper), found)
        # Interpolate inside the bin, as if its readings were evenly spread.
        overshoot = (tf.gather(reached, found) - ranks) / tf.gather(counts, found)
        width = (upper - lower) / bins
        above_lower = (tf.cast(found, tf.float64) - overshoot) * width
        values = tf.where(reached[-1] > 0, lower + above_lower, math.nan)
        return tf.reshape(values, targets.shape)

    @federated(_at_clients(readings_type))
    def compute(readings: tff.Value) -> tff.Value:
        return tff.federated_map(tensorflow()(read_off), histogram(readings))

    return compute


def build_share_above(*, readings_type: tff.Type | None = None) -> tff.Computation:
    """Build ``(readings, threshold) -> share`` of all readings above the threshold.

    The server broadcasts the threshold. With no readings the share is NaN.

    Args:
        readings_type: See `build_statistics`.

    Returns:
        A computation that gives a float64 from 0 to 1.

    Raises:
        InputError: The type is not numeric.

    Example:
        >>> import tff_secagg as sa
        >>> readings = [[18.5, 21.0], [25.5], [19.0, 31.0]]
        >>> with sa.simulate():
        ...     print(sa.build_share_above()(readings, 25.0))
        0.4
    """

    def local_counts(readings: Readings, threshold: tf.Tensor) -> object:
        values = _present(readings)
        counts = tf.math.count_nonzero(values > threshold), tf.size(values, tf.int64)
        return counts, lone_client.flags(tf.size(values) > 0)

    @federated(_at_clients(readings_type), tff.FederatedType(np.float64, tff.SERVER))
    def compute(readings: tff.Value, threshold: tff.Value) -> tff.Value:
        sent = tff.federated_broadcast(threshold)
        counts = tff.federated_map(tensorflow()(local_counts), (readings, sent))
        above, total = _total(*counts)
        return tff.federated_map(tensorflow()(lambda a, b: a / b), (above, total))

    return compute


def _outside(what: str, lower: float, upper: float) -> InputError:
    return InputError(
        f"{what} is outside the range from lower={lower:g} to upper={upper:g}, so the "
        "result would be wrong. Give a wider range."
    )


def _checked_range(lower: float, upper: float) -> tuple[float, float]:
    lower = float(checks.number("lower", lower))
    upper = float(checks.number("upper", upper))
    if not 0 < upper - lower < math.inf:
        raise InputError(
            f"lower must be below upper and both finite, but got {lower} and {upper}."
        )
    return lower, upper


def _at_clients(readings_type: tff.Type | None) -> tff.FederatedType:
    if readings_type is None:
        readings_type = tff.TensorType(np.float64, [None])
    member = tff.to_type(readings_type)
    tensor = member.element if isinstance(member, tff.SequenceType) else member
    if not isinstance(tensor, tff.TensorType) or tensor.dtype.kind not in "biuf":
        raise InputError(
            "readings_type must be a numeric tensor type or a sequence of one, "
            f"but got {member}."
        )
    return tff.FederatedType(member, tff.CLIENTS)


def _on_readings(function: Callable[[tf.Tensor], object]) -> tff.Computation:
    """Return a client's computation: ``function``'s result, and flags for `_total`."""

    def local(readings: Readings) -> object:
        values = _present(readings)
        return function(values), lone_client.flags(tf.size(values) > 0)

    return tensorflow()(local)


def _total(counts: tff.Value, flags: tff.Value) -> tff.Value:
    """Sum counts, and fail the round if only one client has readings."""
    total = tff.federated_secure_sum_bitwidth(counts, _COUNT_BITS)
    return lone_client.refused_if_alone(total, flags)


def _present(readings: Readings) -> tf.Tensor:
    """Return a client's readings as one float64 vector, without the missing ones."""
    if isinstance(readings, tf.data.Dataset):
        whole = readings.map(_present).unbatch().batch(2**_COUNT_BITS)
        # A client without readings has no batch, and gets the empty one instead.
        empty = tf.data.Dataset.from_tensors(tf.zeros([0], tf.float64))
        return whole.concatenate(empty).take(1).get_single_element()
    values = tf.reshape(tf.cast(readings, tf.float64), [-1])
    return values[~tf.math.is_nan(values)]
