"""Arrays in memory as TFF's ``ClientData``."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping

import numpy as np

from tff_secagg.bridge.requirement import require_tff
from tff_secagg.data.batches import FreshBatches
from tff_secagg.data.checks import Array
from tff_secagg.errors import InputError

require_tff()

import tensorflow as tf  # noqa: E402
import tensorflow_federated as tff  # noqa: E402


class Partition(tff.simulation.datasets.ClientData):  # type: ignore[misc]
    """Clients that each hold some rows of the same arrays, as TFF's ``ClientData``.

    The ``partition_`` functions return one. It keeps only NumPy arrays, so it can be
    pickled for another process.

    Args:
        arrays: Named arrays, with one row for each example.
        rows: For each client's name, the positions of its rows.

    Example:
        >>> from tff_secagg import data
        >>> clients = data.partition_by_client({"x": [1, 2, 3]}, ["a", "b", "a"])
        >>> isinstance(clients, data.Partition), clients.arrays("a")["x"].tolist()
        (True, [1, 3])
    """

    def __init__(self, arrays: Mapping[str, Array], rows: Mapping[str, Array]) -> None:
        self._arrays = arrays
        self._rows = rows

    @property
    def client_ids(self) -> list[str]:
        """The clients' names."""
        return list(self._rows)

    @property
    def element_type_structure(self) -> Mapping[str, tf.TensorSpec]:
        """The type of one row."""
        dataset = self.create_tf_dataset_for_client(next(iter(self._rows)))
        return dataset.element_spec  # type: ignore[no-any-return]

    def arrays(self, client_id: str) -> collections.OrderedDict[str, Array]:
        """Return one client's rows as NumPy arrays."""
        if client_id not in self._rows:
            raise InputError(f"There is no client {client_id!r}; see `client_ids`.")
        return self._take(self._rows[client_id])

    def batches(
        self,
        batch_size: int,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        with_sizes: bool = False,
    ) -> FreshBatches:
        """Return clients for `run_experiment` that shuffle anew in every round.

        The run's seed fixes each order, and clients keep their ids.

        Args:
            batch_size: The rows in a batch. An epoch's last batch may be short.
            epochs: Passes over a client's rows in a round; by default one.
            steps: Or so many batches at every client, whatever its size.
            with_sizes: A client's data is a pair of its batches and its number of
                rows, for ``build_fed_avg(client_weighting="given")``. With ``steps``,
                that keeps large clients counting for more.

        Example:
            >>> import types, tff_secagg as sa
            >>> clients = sa.data.partition_iid({"x": range(30)}, 3).batches(4, steps=5)
            >>> counting = types.SimpleNamespace(
            ...     initialize=int, next=lambda _, cohort: (len(cohort[0]), {})
            ... )
            >>> sa.run_experiment(counting, clients, 2, progress=False).state
            5
        """
        return FreshBatches(
            self.client_ids, self.arrays, batch_size, epochs, steps, with_sizes
        )

    def create_tf_dataset_for_client(self, client_id: str) -> tf.data.Dataset:
        """Return one client's rows as a dataset, not yet batched."""
        return tf.data.Dataset.from_tensor_slices(self.arrays(client_id))

    @property
    def serializable_dataset_fn(self) -> Callable[[tf.Tensor], tf.data.Dataset]:
        """Makes a client's dataset inside a graph, which then holds all the rows."""
        joined = self._take(np.concatenate(list(self._rows.values())))
        bounds = np.cumsum([0, *map(len, self._rows.values())])

        def dataset(client_id: tf.Tensor) -> tf.data.Dataset:
            matches = tf.equal(self.client_ids, client_id)
            known = tf.debugging.Assert(
                tf.reduce_any(matches), ["There is no client", client_id]
            )
            with tf.control_dependencies([known]):
                index = tf.argmax(tf.cast(matches, tf.int32))
            rows = tf.range(tf.gather(bounds, index), tf.gather(bounds, index + 1))
            return tf.data.Dataset.from_tensor_slices(
                tf.nest.map_structure(lambda array: tf.gather(array, rows), joined)
            )

        return dataset

    def _take(self, rows: Array) -> collections.OrderedDict[str, Array]:
        return collections.OrderedDict(
            (name, array[rows]) for name, array in self._arrays.items()
        )
