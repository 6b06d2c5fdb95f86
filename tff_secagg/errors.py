"""The package's errors."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tff_secagg.network.report import Report


class SecAggError(Exception):
    """Base of every error that this package raises on purpose.

    Example:
        >>> import tff_secagg as sa
        >>> try:
        ...     sa.Additive(servers=1)
        ... except sa.SecAggError as error:
        ...     print(type(error).__name__)
        InputError
    """


class InputError(SecAggError, ValueError):
    """A value, setting or file given to the package cannot be used.

    It is also a ``ValueError``.

    Example:
        >>> import tff_secagg as sa
        >>> try:
        ...     sa.Additive(servers=1)
        ... except sa.InputError as error:
        ...     print(error)
        servers must be a whole number from 2 to 1000, not 1.
    """


class RoundAborted(SecAggError):
    """Too few parties were left to finish a round, so it gave no result.

    Attributes:
        may_be_known: Whether some party or coalition could finish the round all the
            same, from what it holds. If so, count the round against a privacy budget.
            It is False only where that is ruled out: before any upload, or when honest
            parties refused to unmask, as they do for too few contributors.
        report: What was sent up to that point.
        released_stages: How many earlier stages of the same call had been released.

    Example:
        >>> import tff_secagg as sa
        >>> vectors = [[1, 2], [3, 4], [5, 6]]
        >>> dropout = sa.Dropout(servers=[1], phase="release")
        >>> try:
        ...     sa.secure_sum(vectors, max_input=6, dropout=dropout)
        ... except sa.RoundAborted as error:
        ...     print(error.may_be_known, error.report.contributors)
        True (0, 1, 2)
    """

    report: Report | None = None
    may_be_known: bool = True
    released_stages: int = 0


class UnsupportedError(SecAggError):
    """The computation, or the request, needs something that this package cannot do.

    Example:
        >>> import tff_secagg as sa
        >>> from tff_secagg.protocols import Protocol
        >>> class Mine(Protocol):
        ...     client = server = None
        >>> try:
        ...     Mine().cost(packed=100, clients=10)
        ... except sa.UnsupportedError as error:
        ...     print(error)
        Mine() does not state its cost.
    """


class ExecutionError(SecAggError):
    """A computation failed while it ran, in TensorFlow or on a worker.

    Example:
        >>> import numpy as np
        >>> import tff_secagg as sa
        >>> import tensorflow as tf
        >>> import tensorflow_federated as tff
        >>> @tff.tensorflow.computation(np.float32)
        ... def finite(x):
        ...     return tf.debugging.check_numerics(x, "not finite")
        >>> try:
        ...     with sa.simulate():
        ...         finite(float("nan"))
        ... except sa.ExecutionError as error:
        ...     print("not finite" in str(error))
        True
    """


class LeakError(SecAggError):
    """A computation was refused, since it bypasses its secure sums.

    Example:
        >>> import numpy as np
        >>> import tensorflow_federated as tff
        >>> import tff_secagg as sa
        >>> @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
        ... def in_the_clear(values):
        ...     return tff.federated_sum(values)
        >>> try:
        ...     with sa.simulate():
        ...         in_the_clear([1, 2, 3])
        ... except sa.LeakError:
        ...     print("refused")
        refused
    """
