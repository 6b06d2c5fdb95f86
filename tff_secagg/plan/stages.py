"""Cuts a plan into stages, each with one broadcast and one upload.

An upload is costly, and with a secure protocol takes several exchanges. So every node
runs as late as it can, which puts as many sums as possible in one upload. A second
stage is needed only where clients read something that depends on an earlier sum.

Time counts half-stages: the server works at even times and the clients at odd ones.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tff_secagg.bridge.mark_types import Declaration, Tag, declaration_in
from tff_secagg.plan.nodes import (
    Aggregation,
    Call,
    Intrinsic,
    Node,
    Place,
    Plan,
    Reduction,
    Select,
    Slot,
    Term,
)


@dataclass(frozen=True)
class SecureTerm:
    """One tensor of a stage's secure sum."""

    intrinsic: Intrinsic
    term: Term
    declared: Declaration  # By all the clients' work that led to the term.

    @property
    def hide_carries(self) -> bool:
        modular = self.intrinsic is Intrinsic.SECURE_MODULAR_SUM
        return modular and self.declared.hide_carries


@dataclass(frozen=True)
class Stage:
    """The server's work, one broadcast, the clients' work and one upload."""

    server_calls: tuple[Call, ...]  # Run before the clients.
    broadcast: tuple[Slot, ...]
    server_inputs: tuple[Slot, ...]  # What the server's side of the stage reads.
    restored: tuple[Slot, ...]  # Client values kept from earlier stages.
    client_calls: tuple[Call, ...]
    secure: tuple[SecureTerm, ...]
    plain: tuple[Aggregation, ...]
    kept: tuple[Slot, ...]  # Client values that a later stage or the result needs.

    @property
    def hears_from_clients(self) -> bool:
        selects = any(isinstance(call, Select) for call in self.client_calls)
        return bool(self.secure or self.plain) or selects

    @cached_property
    def summed(self) -> tuple[Slot, ...]:
        return tuple(secure.term.value for secure in self.secure)

    @cached_property
    def sent_plain(self) -> tuple[tuple[str, Slot], ...]:
        return tuple(pair for node in self.plain for pair in node.sent)


@dataclass(frozen=True)
class Schedule:
    """A plan's stages, and the server's work after the last."""

    stages: tuple[Stage, ...]
    final_calls: tuple[Call, ...]


def schedule(plan: Plan) -> Schedule:
    """Return the stages of a pruned plan."""
    times = _latest_times(plan)
    end = _round_up(max(times, default=0), Place.SERVER)
    nodes_at = defaultdict[int, list[Node]](list)
    for node, time in zip(plan.nodes, times, strict=True):
        nodes_at[time].append(node)

    declared = _inherited_declarations(plan)
    needed_later = _at(Place.CLIENTS, (slot for _, slot in plan.results))
    stages = []
    for time in range(end - 1, 0, -2):
        stages.append(
            _stage(nodes_at[time - 1], nodes_at[time], needed_later, declared)
        )
        needed_later = stages[-1].restored
    return Schedule(tuple(reversed(stages)), _calls(nodes_at[end]))


def _stage(
    server_nodes: list[Node],
    nodes: list[Node],
    kept: tuple[Slot, ...],
    declared: Mapping[Slot, Declaration],
) -> Stage:
    client_reads: list[Slot] = []
    server_reads: list[Slot] = []
    secure: list[SecureTerm] = []
    plain: list[Aggregation] = []
    for node in nodes:
        if isinstance(node, Select):
            client_reads += node.reads[:1]
            server_reads += node.reads[1:]
        elif isinstance(node, Call):
            client_reads += node.reads
        else:
            client_reads += [slot for _, slot in node.sent]
            server_reads += node.server_inputs
            if isinstance(node, Reduction) and node.intrinsic.secure:
                secure += [
                    SecureTerm(node.intrinsic, term, declared[term.value])
                    for term in node.terms
                ]
            else:
                plain.append(node)
    # Every party knows which protocol is in use, so that is never broadcast.
    server_reads += [slot for slot in client_reads if slot.tag is Tag.VERIFIES]
    client_reads = [slot for slot in client_reads if slot.tag is not Tag.VERIFIES]
    made_here = {slot for node in nodes for slot in node.writes}
    held = _at(Place.CLIENTS, (*client_reads, *kept))
    return Stage(
        server_calls=_calls(server_nodes),
        broadcast=_at(Place.SERVER, client_reads),
        server_inputs=_at(Place.SERVER, server_reads),
        restored=tuple(slot for slot in held if slot not in made_here),
        client_calls=_calls(nodes),
        secure=_uniquely_named(secure),
        plain=tuple(plain),
        kept=kept,
    )


def _uniquely_named(terms: list[SecureTerm]) -> tuple[SecureTerm, ...]:
    """Number terms that share a name, since transcripts look a tensor up by it."""
    seen = Counter[str]()
    renamed = []
    for secure in terms:
        name = secure.term.name
        seen[name] += 1
        if seen[name] > 1:
            name = f"{name} #{seen[name]}"
        renamed.append(replace(secure, term=replace(secure.term, name=name)))
    return tuple(renamed)


def _inherited_declarations(plan: Plan) -> defaultdict[Slot, Declaration]:
    """Give each client value the declarations of all the work that led to it."""
    declared = defaultdict[Slot, Declaration](Declaration)
    for call in _calls(plan.nodes):
        if call.place is Place.CLIENTS:
            own = call.declared
            for sources, outputs in call.flows:
                joint = declaration_in([own, *{declared[slot] for slot in sources}])
                declared.update(dict.fromkeys(outputs, joint))
    return declared


def _latest_times(plan: Plan) -> list[int]:
    """Return each node's time. A forward pass finds the end to work back from."""
    ready = defaultdict[Slot, int](int)
    last_upload = 1
    for node in plan.nodes:
        time = max((ready[slot] for slot in node.reads), default=0)
        time = _round_up(time, _place(node))
        if not isinstance(node, Call):
            last_upload = max(last_upload, time)
            time += 1
        ready.update(dict.fromkeys(node.writes, time))

    end = _round_up(max(ready.values(), default=0), Place.SERVER)
    due = defaultdict[Slot, int](lambda: end)
    for _, slot in plan.results:
        if slot.place is Place.CLIENTS:  # Not worth a stage of its own if avoidable.
            due[slot] = max(ready[slot], last_upload)
    times = []
    for node in reversed(plan.nodes):
        time = min(due[slot] for slot in node.writes)
        if not isinstance(node, Call):
            time -= 1
        if not _works_at(time, _place(node)):
            time -= 1
        times.append(time)
        for slot in node.reads:
            due[slot] = min(due[slot], time)
    return times[::-1]


def _round_up(time: int, place: Place) -> int:
    """Return the first time from ``time`` on at which ``place`` works."""
    if _works_at(time, place):
        return time
    return time + 1


def _works_at(time: int, place: Place) -> bool:
    return (time % 2 == 1) == (place is Place.CLIENTS)


def _place(node: Node) -> Place:
    return node.place if isinstance(node, Call) else Place.CLIENTS


def _calls(nodes: Iterable[Node]) -> tuple[Call, ...]:
    return tuple(node for node in nodes if isinstance(node, Call))


def _at(place: Place, slots: Iterable[Slot]) -> tuple[Slot, ...]:
    return tuple(dict.fromkeys(slot for slot in slots if slot.place is place))
