"""Calls a user's training function, and checks what it returns."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow_federated as tff
import tree
from numpy.typing import NDArray

from tff_secagg.errors import ExecutionError, InputError
from tff_secagg.processes.sharing import may_share

Array: TypeAlias = NDArray[np.generic]
Fit: TypeAlias = Callable[..., tuple[object, float, Mapping[str, float]]]

EXAMPLES = "num_examples"  # The metric that the process adds by itself.
_SAMPLED_VALUES = 64
_ONE_AT_A_TIME = threading.RLock()


class WeightsLayout:
    """The containers, shapes and dtypes of the user's weights."""

    def __init__(self, weights: object) -> None:
        self._containers = tree.map_structure(lambda _: None, weights)
        self._names, self._shapes, self._dtypes = [], [], []
        for path, leaf in tree.flatten_with_path(weights):
            self._names.append("weights" + "".join(f"[{key!r}]" for key in path))
            array = _as_array(leaf, self._names[-1])
            self._shapes.append(array.shape)
            self._dtypes.append(array.dtype)
        if not any(dtype.kind == "f" for dtype in self._dtypes):
            raise InputError("weights must hold at least one array of floats.")

    @property
    def type(self) -> tff.Type:
        """The TFF type of the flat list."""
        return tff.to_type(list(map(tff.TensorType, self._dtypes, self._shapes)))

    @property
    def integer_names(self) -> list[str]:
        pairs = zip(self._names, self._dtypes, strict=True)
        return [name for name, dtype in pairs if dtype.kind == "i"]

    def pack(self, arrays: list[Array]) -> object:
        return tree.unflatten_as(self._containers, arrays)

    def flatten(self, weights: object, subject: str) -> list[Array]:
        """Return the arrays of other weights, which must be arranged like the first."""
        try:
            leaves = tree.flatten_up_to(self._containers, weights, check_types=False)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{subject} must be arranged like the first weights: {error}"
            ) from None
        arrays = []
        for leaf, name, shape, dtype in zip(
            leaves, self._names, self._shapes, self._dtypes, strict=True
        ):
            array = _as_array(leaf, f"{name} of {subject}")
            if array.shape != shape or not np.can_cast(array.dtype, dtype, "same_kind"):
                raise InputError(
                    f"In {subject}, {name} is {array.dtype} of shape {array.shape}, "
                    f"but it must be {dtype} of shape {shape}."
                )
            with np.errstate(over="ignore"):  # An aggregator deals with infinity.
                arrays.append(array.astype(dtype, copy=False))
        return arrays


def _as_array(leaf: object, name: str) -> Array:
    try:
        array = np.asarray(leaf)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be made a NumPy array: {error}") from None
    if array.dtype.kind not in "fi":
        raise InputError(
            f"{name} must be an array of floats or signed integers, but is a "
            f"{type(leaf).__name__} of dtype {array.dtype}."
        )
    return array


class Fitted(NamedTuple):
    """What ``fit`` returned."""

    weights: list[Array]
    examples: float
    metrics: dict[str, float]


class CheckedFit:
    """One round's calls of ``fit``, as a `ClientCode`'s function. It can be pickled.

    Attributes:
        names: The metrics to return, if they are known.
        takes_all_metrics: Any other metric is an error.
    """

    def __init__(
        self,
        fit: Fit,
        layout: WeightsLayout,
        names: list[str] | None,
        takes_all_metrics: bool,
        concurrent: bool | None,
    ) -> None:
        self._fit, self._layout, self._concurrent = fit, layout, concurrent
        self.names, self.takes_all_metrics = names, takes_all_metrics
        self._ahead: dict[Hashable, Fitted] = {}
        # For each thread, the largest array that it last got back, and a sample of it.
        self._latest: dict[int, tuple[Array, bytes]] = {}

    def run_ahead(
        self,
        weights: Sequence[Array],
        clients: Sequence[object],
        ids: Sequence[Hashable],
    ) -> None:
        """Train clients before their turns, until one has examples and so metrics."""
        for position, id_ in enumerate(ids):
            fitted = self._ahead[id_] = self._run_alone(weights, clients[position], id_)
            if fitted.examples:
                self.names = list(fitted.metrics)
                return

    def __call__(
        self, weights: Sequence[Array], client: object, id_: Hashable
    ) -> list[Array]:
        """Return a client's new weights, its examples and its metrics' values."""
        if id_ in self._ahead:
            fitted = self._ahead.pop(id_)
        elif self._takes_turns(client):
            fitted = self._run_alone(weights, client, id_)
        else:
            fitted = self._run(weights, client, id_)
            self._check_unshared(fitted.weights)
        names = self.names or []
        if not fitted.examples:  # It has no say in any mean.
            return [*fitted.weights, np.zeros(()), np.zeros(len(names))]
        missing = set(names) - set(fitted.metrics)
        others = self.takes_all_metrics and set(fitted.metrics) - set(names)
        if missing or others:
            raise InputError(
                f"fit returned the metrics {list(fitted.metrics)} for client {id_!r}, "
                f"but this process averages {names}. Return those for every client "
                "that has examples."
            )
        values = np.array([fitted.metrics[name] for name in names], np.float64)
        return [*fitted.weights, np.array(fitted.examples), values]

    def decide_on_threads(self) -> bool:
        """Tell whether ``fit`` may run on several threads in this round."""
        if self._concurrent is None and may_share(self._fit, owns_arrays=False):
            self._concurrent = False
        return self._concurrent is not False

    def _takes_turns(self, client: object) -> bool:
        if self._concurrent is None:  # Its data may hold a model, too.
            return may_share(client, owns_arrays=True)
        return not self._concurrent

    def _run_alone(
        self, weights: Sequence[Array], client: object, id_: Hashable
    ) -> Fitted:
        with _ONE_AT_A_TIME:
            fitted = self._run(weights, client, id_)
            # The next client may train in the same arrays.
            return fitted._replace(weights=[np.array(one) for one in fitted.weights])

    def _run(self, weights: Sequence[Array], client: object, id_: Hashable) -> Fitted:
        own = self._layout.pack([np.array(array) for array in weights])
        try:
            returned = self._fit(own, client)
        except Exception as error:
            raise ExecutionError(
                f"fit failed for client {id_!r}: {type(error).__name__}: {error}"
            ) from error
        subject = f"what fit returned for client {id_!r}"
        if not (
            isinstance(returned, tuple | list)
            and len(returned) == len(Fitted._fields)
            and isinstance(returned[-1], Mapping)
        ):
            raise InputError(
                "fit must return the new weights, the number of examples and a dict of "
                f"metrics, but did not for client {id_!r}."
            )
        trained, examples, metrics = returned
        examples = _number(examples, f"The number of examples in {subject}")
        if not 0 <= examples < math.inf:
            raise InputError(f"The number of examples in {subject} is {examples}.")
        numbers = {
            str(name): _number(value, f"The metric {name!r} in {subject}")
            for name, value in metrics.items()
            if name != EXAMPLES
            and (self.takes_all_metrics or name in (self.names or ()))
        }
        return Fitted(self._layout.flatten(trained, subject), examples, numbers)

    def _check_unshared(self, arrays: list[Array]) -> None:
        """Refuse weights that another thread's client trained in the same memory."""
        largest = max(arrays, key=np.size)
        sample = largest.flat[:: largest.size // _SAMPLED_VALUES + 1].tobytes()
        thread = threading.get_ident()
        for other, (array, earlier) in list(self._latest.items()):
            is_shared = other != thread and np.may_share_memory(array, largest)
            if is_shared and earlier != sample and np.shares_memory(array, largest):
                raise InputError(
                    "fit trains one model on several threads at once, which mixes up "
                    "the clients. Build a model in each call, or pass concurrent=False."
                )
        self._latest[thread] = largest, sample


def _number(value: object, subject: str) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value)  # type: ignore[arg-type]
    except (RuntimeError, TypeError, ValueError):
        pass
    raise InputError(f"{subject} must be one number, not a {type(value).__name__}.")
