"""A client-placed argument that each client computes in Python, from its download.

A TFF computation holds only TensorFlow, so training in another library cannot be a
part of it. The computation takes the training's outcome as an argument instead, and a
process passes a `ClientCode` in that argument's place. Our runtime then runs the code
in each client's turn, after its download, and wherever that client runs.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

_Arrays = list[NDArray[np.generic]]
# From a client's download, its data and its id to the tensors of its member of the
# argument. It must check their dtypes and shapes itself.
ClientFunction = Callable[[_Arrays, object, Hashable], _Arrays]


@dataclasses.dataclass(frozen=True)
class ClientCode:
    """The code, and the clients' data.

    Attributes:
        downloads: The function gets so many of the first tensors of the call's
            argument, as they arrived. The computation must broadcast them.
        concurrent: Whether to spread the clients over this process's threads.
    """

    function: ClientFunction
    clients: Sequence[object]
    downloads: int
    concurrent: bool


class RunsClientCode(abc.ABC):
    """The base of the TFF contexts that take a `ClientCode`."""

    @abc.abstractmethod
    def _ids_of(self, clients: int) -> Sequence[Hashable]:
        """Return the ids that a call on so many clients would give them now."""
