"""Pickles work for Dask's workers, and their answers.

Dask's own pickling fails on datasets and on some of TFF's objects. So we pickle
everything ourselves, and Dask only ever sees bytes. A failure then comes at once, in
the caller's process, with advice. Only bytes that `pack` made are ever loaded.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import replace

import cloudpickle
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.errors import InputError
from tff_secagg.executor import datasets
from tff_secagg.frontend.arguments import ClientValues

_HOW_TO_SEND = """Pass client ids, and build each dataset on the worker:

    @tff.tensorflow.computation(np.int64)
    def dataset_for(client_id): ...

    process = tff.simulation.compose_dataset_computation_with_learning_process(
        dataset_for, process)

or pass a lazy sequence: an object with __len__, and a __getitem__ that builds one
client's data from its position. Hooks and protocols must be picklable too."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        if isinstance(value, tf.data.Dataset):
            variant = tf.data.experimental.to_variant(value)
            return tf.data.experimental.from_variant, (variant, value.element_spec)
        if isinstance(value, tf.Tensor) and value.dtype == tf.variant:
            return datasets.parse, (datasets.for_another_process(value),)
        if isinstance(value, tff.structure.Struct):  # Its __getattr__ defeats pickle.
            elements = tff.structure.to_elements(value)
            if isinstance(value, tff.StructWithPythonType):
                return type(value), (elements, value.python_container)
            return type(value), (elements,)
        if isinstance(value, tff.framework.ContextStack):  # In every computation.
            return tff.framework.get_context_stack, ()
        return super().reducer_override(value)


def pack(value: object) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(value)
    except (
        TypeError,
        ValueError,
        cloudpickle.pickle.PicklingError,
        tf.errors.OpError,
    ) as error:
        raise InputError(
            f"This call cannot be sent to the workers: {error}. {_HOW_TO_SEND}"
        ) from error
    return buffer.getvalue()


def unpack(packed: bytes) -> object:
    """Undo `pack`."""
    return cloudpickle.loads(packed)


def only_for(values: ClientValues, clients: Sequence[int]) -> ClientValues:
    """Cut a list down to one worker's clients. A lazy sequence goes as it is."""
    if values.is_lazy:
        return values
    return replace(
        values, members={client: values.members[client] for client in clients}
    )
