"""Leaves marks and tags in a computation's graphs, for the runtime to read.

`mark_types.py` says what they mean. A mark travels as the message of an assertion that
always holds. That changes no number, so other TFF runtimes ignore it, and graph
optimisers keep it.
"""

from __future__ import annotations

from typing import TypeVar, cast

from tff_secagg.bridge.mark_types import (
    MARK_PREFIX,
    Aggregator,
    ClientState,
    Mark,
    SecretState,
    Tag,
    declaration_in,
    of_kind,
    read_marks,
)
from tff_secagg.bridge.requirement import require_tff

require_tff()

import tensorflow as tf  # noqa: E402
import tensorflow_federated as tff  # noqa: E402

from tff_secagg.bridge.constants import strings_in  # noqa: E402

_Tensors = TypeVar("_Tensors")


def client_state(value: tff.Value) -> tff.Value:
    """Declare that a client-placed result goes back to its owners and nobody else.

    `audit` then lists it as client state and not as a leak, and the computation may run
    with dropouts: a client that did not finish gets ``None``.

    Args:
        value: A value at ``tff.CLIENTS``, which the computation returns unchanged.

    Returns:
        The same value, marked.

    Example:
        >>> import numpy as np, tensorflow_federated as tff, tff_secagg as sa
        >>> @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
        ... def step(counts):
        ...     return tff.federated_secure_sum(counts, 9), sa.client_state(counts)
        >>> with sa.simulate(dropout=sa.Dropout(clients=[1])):
        ...     total, counts = step([1, 2, 3, 4])
        >>> print(total, *counts)
        8 1 None 3 4
    """
    return marked(value, ClientState())


def adds_noise(computation: tff.Computation) -> bool:
    """Tell whether a private aggregator of ours is anywhere in a computation."""
    marks = _marks_in(computation)
    # A query that has no ε declares no cost, and only marks its state as secret.
    return declaration_in(marks).costs is not None or SecretState() in marks


def note_aggregator(call: str) -> None:
    """Leave an aggregator's call in the federated computation that is being traced.

    It is a constant that nothing reads, so no graph has to be built for it.
    """
    (text,) = Aggregator(call).encode()
    tff.federated_value(text, tff.SERVER)


def aggregators_in(computation: tff.Computation) -> list[str]:
    """Return the calls that `note_aggregator` left anywhere in it, in their order."""
    return [mark.call for mark in of_kind(Aggregator, _marks_in(computation))]


def _marks_in(computation: tff.Computation) -> list[Mark]:
    return read_marks(strings_in(computation, MARK_PREFIX.encode()))


def protocol_verifies() -> tff.Value:
    """Return an unplaced boolean: whether the protocol checks the clients' uploads.

    Every party knows the protocol, so this is not broadcast. On another TFF runtime it
    is False.
    """
    ask = tff.tensorflow.computation(lambda: tagged(tf.constant(False), Tag.VERIFIES))
    return ask()


def marked(value: tff.Value, *marks: Mark) -> tff.Value:
    """Return a federated value, passed through a graph that only carries ``marks``."""
    carry = tff.tensorflow.computation(
        lambda member: marked_tensors(member, *marks), value.type_signature.member
    )
    return tff.federated_map(carry, value)


def marked_tensors(tensors: _Tensors, *marks: Mark) -> _Tensors:
    """Mark the graph that is being traced, which must return what this returns."""
    texts = [text for mark in marks for text in mark.encode()]
    note = tf.raw_ops.Assert(condition=True, data=texts)
    with tf.control_dependencies([note]):
        return cast(_Tensors, _copy(tensors))


def tagged(tensor: tf.Tensor, tag: Tag) -> tf.Tensor:
    """Return the tensor, tagged. Call it outside name scopes and ``tf.function``."""
    return tf.identity(tensor, name=tag.node_name)


def _copy(member: object) -> object:
    if isinstance(member, tff.structure.Struct):
        return tff.structure.map_structure(_copy, member)
    if tf.nest.is_nested(member):
        return tf.nest.map_structure(_copy, member)
    return tf.identity(member)
