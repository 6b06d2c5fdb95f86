"""Sorts a call's argument into the server's tensors, clients' values and functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Protocol, TypeVar, runtime_checkable

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.bridge.client_code import ClientCode
from tff_secagg.errors import InputError
from tff_secagg.executor.tensors import Array
from tff_secagg.frontend import containers, types
from tff_secagg.frontend.containers import ArgumentError, mismatch
from tff_secagg.frontend.values import to_arrays, to_tensors

_Leaves = TypeVar("_Leaves")


@runtime_checkable
class Members(Protocol):
    """One value for each client, by position."""

    def __len__(self) -> int: ...

    def __getitem__(self, client: int, /) -> object: ...


@dataclass(frozen=True)
class ClientValues:
    """A client-placed argument, whose members are converted when their turn comes.

    With ``code``, the members are the data from which that computes the argument.
    """

    members: Members
    member_type: tff.Type
    path: types.Path
    code: ClientCode | None = None

    @property
    def name(self) -> str:
        return types.path_text(self.path) or "the argument"

    @cached_property
    def is_lazy(self) -> bool:
        """Whether indexing it runs the user's code."""
        return not isinstance(self.members, list | tuple | dict | np.ndarray)

    def load(self, client: int, as_slices: bool) -> list[tf.Tensor]:
        return self._converted(client, partial(to_tensors, as_slices=as_slices))

    def arrays(self, client: int) -> list[Array]:
        return self._converted(client, to_arrays)

    def _converted(
        self, client: int, convert: Callable[[object, tff.Type, types.Path], _Leaves]
    ) -> _Leaves:
        member = self.members[client]
        try:
            return convert(member, self.member_type, self.path)
        except ArgumentError as error:
            raise ArgumentError(f"client {client}: {error}") from None


@dataclass
class Arguments:
    """The parts of one call's argument, each kind in the order of the parameter."""

    server: list[tf.Tensor] = field(default_factory=list)
    clients: list[ClientValues] = field(default_factory=list)
    functions: list[tff.Computation] = field(default_factory=list)

    @classmethod
    def of(cls, value: object, type_spec: tff.Type | None) -> Arguments:
        arguments = cls()
        if type_spec is not None:
            arguments._add(value, type_spec, ())
        return arguments

    def cohort_size(self, default: int) -> int:
        sizes = {len(values.members) for values in self.clients}
        if len(sizes) > 1:
            counts = ", ".join(f"{v.name} has {len(v.members)}" for v in self.clients)
            raise InputError(
                f"The arguments disagree on the number of clients: {counts}."
            )
        return sizes.pop() if sizes else default

    def _add(self, value: object, type_spec: tff.Type, path: types.Path) -> None:
        if isinstance(value, ClientCode):
            code = replace(value, clients=())  # A worker is sent only its own clients.
            self.clients.append(
                ClientValues(value.clients, type_spec.member, path, code)
            )
        elif types.is_per_client(type_spec):
            members = containers.rows(value, type_spec.member)
            if not isinstance(members, Members) or isinstance(
                members, Mapping | str | bytes
            ):
                raise mismatch(
                    path, f"a list with one {type_spec.member} for each client", value
                )
            self.clients.append(ClientValues(members, type_spec.member, path))
        elif isinstance(type_spec, tff.FunctionType):
            own_type = getattr(value, "type_signature", None)
            if own_type is None or not type_spec.is_assignable_from(own_type):
                raise mismatch(path, f"a computation of type {type_spec}", value)
            self.functions.append(value)
        elif isinstance(type_spec, tff.StructType):
            for element in containers.elements(value, type_spec, path):
                self._add(*element)
        else:
            self.server += to_tensors(value, type_spec, path)
