"""One client's turn in a stage: it downloads, it works, and it uploads.

The server prepares `StageInputs` once for a stage, and may send them to other
processes. In each process, `SharedStageData` adds what is worth computing only once,
such as the encoded broadcast. A `Turn` then holds one client's values. It is also the
`Runner` that the client's program calls to load its data, to select slices, or to
attack.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tff_secagg.bridge.client_code import ClientCode
from tff_secagg.bridge.mark_types import Tag
from tff_secagg.errors import ExecutionError, InputError
from tff_secagg.executor import building, tensors
from tff_secagg.executor.program import Program, Values
from tff_secagg.executor.runner import Runner
from tff_secagg.executor.tensors import Array, Value
from tff_secagg.frontend.arguments import ClientValues
from tff_secagg.network import ClientGroup, Report
from tff_secagg.network.attack import Attack
from tff_secagg.plan.nodes import Slot
from tff_secagg.plan.operations import Slices
from tff_secagg.plan.stages import Stage
from tff_secagg.protocols import Segment
from tff_secagg.protocols.binding import Broadcast
from tff_secagg.protocols.parties import Cheat
from tff_secagg.protocols.wire import BROADCAST
from tff_secagg.runtime import slices
from tff_secagg.runtime.attackers import tamper, tamper_integers

Shape: TypeAlias = tuple[int, ...]
# Given a client and an argument, installs the simulation for a lazy sequence's own
# calls, and yields the list that gets their reports.
Enclosing: TypeAlias = Callable[[int, int], AbstractContextManager[list[Report]]]


class Vanished(Exception):
    """A message was lost without which the client cannot go on."""


@dataclass(frozen=True)
class StageInputs:
    """What all the clients of one stage of one call are given. It can be pickled.

    Attributes:
        server: The server's values that it broadcasts, or that its side of a select or
            a plain aggregation reads.
        arguments: The client-placed arguments that this stage loads, by index.
        draw_keys: For each position, the number that seeds that client's draws.
        ids: Its id. They are given only if a client runs the user's code.
        server_arguments: The ids of the slots that hold the call's own argument.
        checksum: That of a broadcast with a dataset in it. A dataset's bytes differ
            each time that it is encoded, so workers cannot each compute this.
        segments: What the protocol sums, one for each secure term.
        shapes_from: The client that settled their shapes, if their types left any open.
        attackers: The positions of the clients that follow ``attack``.
        raw_targets: The secure inputs that those change as raw integers.
        own_cores: Whether each client's graphs keep to one core.
        watched: Whether hooks or a transcript need one client at a time.
        vectorised: Whether the cohort is large enough for vectorised clients.
    """

    call: int
    stage: int
    server: Values
    arguments: Mapping[int, ClientValues]
    enclosing: Enclosing
    draw_keys: Sequence[int]
    ids: Sequence[Hashable] = ()
    server_arguments: Sequence[int] = ()
    checksum: bytes | None = None
    segments: Sequence[Segment] = ()
    shapes_from: int | None = None
    attack: Attack | None = None
    attackers: Collection[int] = ()
    raw_targets: Collection[Slot] = ()
    own_cores: bool = False
    watched: bool = False
    vectorised: bool = False


class SharedStageData:
    """What the clients of one stage share within one process."""

    def __init__(self, stage: Stage, inputs: StageInputs) -> None:
        self.stage, self.inputs = stage, inputs
        self.broadcast = [inputs.server[slot.id] for slot in stage.broadcast]
        self.slice_servers: dict[Slices, slices.SliceServer] = {}
        self.nested_reports: dict[tuple[int, int], list[Report]] = {}

    @cached_property
    def encoded(self) -> Broadcast:
        return Broadcast(tensors.encode(self.broadcast), self.inputs.checksum)

    def reading(self, client: int, argument: int) -> AbstractContextManager[None]:
        """Return the context in which to read and copy a client's argument."""
        if self.inputs.arguments[argument].is_lazy:
            return self._running_users_code(client, argument)
        return nullcontext()

    @contextmanager
    def _running_users_code(self, client: int, argument: int) -> Iterator[None]:
        # A lazy sequence may trace graphs, need not be thread-safe, and may reuse a
        # buffer.
        key = self.inputs.draw_keys[client]
        with building.alone(), self.inputs.enclosing(key, argument) as reports:
            yield
        if reports:
            self.nested_reports[client, argument] = reports


class Upload(NamedTuple):
    """A client whose work is done.

    Attributes:
        plain: What arrived of its values in the clear, as in `Stage.sent_plain`.
        summed: What it is about to send to the secure sum.
        kept: What it keeps if it counts.
    """

    turn: Turn
    plain: list[Value]
    summed: list[Array]
    cheat: Cheat | None
    kept: list[Value]


@dataclass(kw_only=True)
class Turn(Runner):
    """A client in a stage. Without a ``group`` it is a dry run, and sends nothing."""

    client: int
    stage_data: SharedStageData
    group: ClientGroup | None
    values: Values = field(default_factory=dict)

    @classmethod
    def begin(
        cls,
        stage_data: SharedStageData,
        client: int,
        group: ClientGroup | None,
        restored: Sequence[tf.Tensor],
    ) -> Turn:
        """Start with the server's values and those kept from the stage before."""
        inputs, slots = stage_data.inputs, stage_data.stage.restored
        kept = {slot.id: value for slot, value in zip(slots, restored, strict=True)}
        return cls(
            call=inputs.call,
            client=client,
            stage=inputs.stage,
            draw_key=inputs.draw_keys[client],
            has_own_core=inputs.own_cores,
            stage_data=stage_data,
            group=group,
            values={**inputs.server, **kept},
        )

    def download(self) -> None:
        """Receive the broadcast, as the hooks leave it."""
        stage_data, slots = self.stage_data, self.stage_data.stage.broadcast
        values = stage_data.broadcast
        if self.group is not None and slots:
            arrived = self.group.broadcast(self.client, stage_data.encoded)
            if arrived is not stage_data.encoded.payload:
                values = self._decoded(BROADCAST, arrived, slots)
        self.values.update(zip((slot.id for slot in slots), values, strict=True))

    def work(self, program: Program) -> None:
        program.run(self.values, self)

    def finish(self) -> Upload:
        """Send the values that go in the clear, and return those for the secure sum."""
        stage, inputs = self.stage_data.stage, self.stage_data.inputs
        slots = [slot for _, slot in stage.sent_plain]
        plain = self._carry("plain", self.read(slots), slots, up=True)
        summed = list(map(tensors.as_array, self.read(stage.summed)))
        if inputs.shapes_from is not None:
            self._check_shapes([array.shape for array in summed])
        cheat = None
        if inputs.attack is not None and self.client in inputs.attackers:
            summed, cheat = self._attacked(inputs.attack, summed), inputs.attack._cheat
        kept = self.read(stage.kept)
        self.values.clear()  # The turn may wait for others, but its tensors need not.
        return Upload(self, plain, summed, cheat, kept)

    def _attacked(self, attack: Attack, summed: list[Array]) -> list[Array]:
        inputs, slots = self.stage_data.inputs, self.stage_data.stage.summed
        summed = [array.astype(np.int64) for array in summed]
        if raw := [at for at, slot in enumerate(slots) if slot in inputs.raw_targets]:
            largest = [inputs.segments[at].largest for at in raw]
            changed = tamper_integers(attack, self, [summed[at] for at in raw], largest)
            for at, array in zip(raw, changed, strict=True):
                summed[at] = array
        return summed

    def tamper(self, tags: Sequence[Tag], values: list[tf.Tensor]) -> list[tf.Tensor]:
        assert self.stage_data.inputs.attack is not None
        return tamper(self.stage_data.inputs.attack, self, tags, values)

    def read(self, slots: Sequence[Slot]) -> list[tf.Tensor]:
        return [self.values[slot.id] for slot in slots]

    def load(self, argument: int, as_slices: bool) -> list[tf.Tensor]:
        values = self.stage_data.inputs.arguments[argument]
        with self.stage_data.reading(self.client, argument):
            if values.code is None:
                return values.load(self.client, as_slices)
            data = values.members[self.client]
        return self._computed(values.code, data)

    def _computed(self, code: ClientCode, data: object) -> list[Value]:
        """Run the user's code on this client's data, and on what it has downloaded."""
        inputs = self.stage_data.inputs
        slots = inputs.server_arguments[: code.downloads]
        downloaded = [tensors.as_array(self.values[slot]) for slot in slots]
        member = code.function(downloaded, data, inputs.ids[self.client])
        return list(map(tensors.copy_of, member))

    def select(
        self,
        operation: Slices,
        keys: tf.Tensor,
        max_key: int | None,
        make_slice: Callable[[int], list[tf.Tensor]],
    ) -> list[list[tf.Tensor]]:
        servers = self.stage_data.slice_servers
        server = servers.setdefault(operation, slices.SliceServer(make_slice))
        slots = operation.routine.results
        if max_key is None:
            (shown,) = self._carry("select keys", [keys], [operation.keys], up=True)
            rows = map(server.slice, shown.numpy().tolist())
            return [self._carry("select slices", row, slots) for row in rows]

        table, wanted = server.table(max_key), keys.numpy().tolist()
        slices.check_keys(self, wanted, max_key)
        if self.group is None:
            entries = [table[key] for key in wanted]
        elif (got := self.group.retrieve(self.client, table, wanted)) is None:
            raise Vanished
        else:
            entries = got
        if not all(entries):
            raise ExecutionError(
                f"federated_secure_select: select_fn fails for a key of {self}."
            )
        specs = [slot.spec for slot in slots]
        return [tensors.decode(one, specs, f"A slice of {self}") for one in entries]

    def _carry(
        self,
        phase: str,
        values: list[tf.Tensor],
        slots: Sequence[Slot],
        up: bool = False,
    ) -> list[tf.Tensor]:
        """Send values to or from the server in the clear, and return what arrives."""
        if self.group is None or not slots:
            return values
        payload = tensors.encode(values)
        deliver = self.group.send_plain if up else self.group.download
        arrived = deliver(self.client, phase, payload)
        if arrived is payload:  # No hook changed it, so there is no need to decode.
            return values
        return self._decoded(phase, arrived, slots)

    def _decoded(
        self, phase: str, arrived: bytes | None, slots: Sequence[Slot]
    ) -> list[tf.Tensor]:
        if arrived is None:
            raise Vanished
        specs = [slot.spec for slot in slots]
        return tensors.decode(arrived, specs, f"The {phase} message of {self}")

    def _check_shapes(self, shapes: list[Shape]) -> None:
        inputs = self.stage_data.inputs
        for segment, own in zip(inputs.segments, shapes, strict=True):
            if own != segment.shape:
                raise InputError(
                    f"`{segment.name}` has shape {own} at {self}, but {segment.shape} "
                    f"at client {inputs.shapes_from}. A sum needs equal shapes."
                )
