"""Turns each computation into a plan and programs once, and keeps the result.

Lowering a computation and compiling its graphs can take seconds, and a training run
calls the same one thousands of times. So `compiled` keeps the latest ones, for all
simulations alike. They are found by a digest of their content, so an equal computation
that was built anew is found too. The cache changes no result.

`audit` is here because it needs the same plan, and none of the programs.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import cachetools
import tensorflow_federated as tff

from tff_secagg.executor import building
from tff_secagg.executor.local_graph import LocalGraph
from tff_secagg.executor.program import Program
from tff_secagg.frontend.lower import fingerprint, lower
from tff_secagg.plan.audit import Audit, audit_plan
from tff_secagg.plan.nodes import Call, Plan
from tff_secagg.plan.operations import Slices
from tff_secagg.plan.stages import Stage, schedule
from tff_secagg.runtime.clients import ClientStage

_KEPT_COMPUTATIONS = 64


class Compiled:
    """A computation's plan and stages, and their programs once they are needed."""

    def __init__(self, key: str, plan: Plan, optimize: bool) -> None:
        self.key = key
        self.plan = plan
        self.optimize = optimize
        self.schedule = schedule(plan)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.schedule.stages

    @cached_property
    def audit(self) -> Audit:
        return audit_plan(self.plan)

    @building.alone()
    def has_random_slices(self) -> bool:
        """Whether a ``select_fn`` might give one key different slices in two runs."""
        return not all(
            isinstance(call.operation, LocalGraph) and call.operation.is_repeatable
            for node in self.plan.nodes
            if isinstance(node, Call) and isinstance(node.operation, Slices)
            for call in node.operation.routine.calls
        )

    @cached_property
    def client_stages(self) -> list[ClientStage]:
        return [ClientStage(stage, self.optimize) for stage in self.stages]

    @cached_property
    def server_programs(self) -> list[Program]:
        """The server's work before each stage, and after the last."""
        parts = [*(s.server_calls for s in self.stages), self.schedule.final_calls]
        return [self._server_program(calls) for calls in parts]

    def _server_program(self, calls: tuple[Call, ...]) -> Program:
        # The program must give whatever the result, or any node outside it, reads.
        own = set(map(id, calls))
        wanted = [slot for _, slot in self.plan.results]
        wanted += [s for n in self.plan.nodes if id(n) not in own for s in n.reads]
        return Program(calls, wanted, self.optimize)


_cache = cachetools.LRUCache[tuple[str, bool], Compiled](_KEPT_COMPUTATIONS)


def compiled(
    computation: tff.Computation,
    functions: Sequence[tff.Computation] = (),
    optimize: bool = True,
) -> Compiled:
    """Return a computation compiled, along with any ``functions`` in its argument."""
    with building.alone():
        key = " ".join(map(fingerprint, [computation, *functions]))
        if (key, optimize) not in _cache:
            _cache[key, optimize] = Compiled(
                key, lower(computation, functions), optimize
            )
        return _cache[key, optimize]


def audit(computation: tff.Computation) -> Audit:
    """List what a TFF computation releases, and name its leaks, without running it.

    A leak is a way for a client's value to reach the server or the caller outside a
    secure sum: a plain aggregation, the keys of a ``federated_select``, the shape of a
    secure sum whose type leaves it open, or a client-placed result. A sum that no
    result depends on never runs, and is not listed.

    Args:
        computation: A computation with a fixed type, such as ``process.next``.

    Returns:
        Its releases and leaks, which print as a table.

    Raises:
        InputError: It is not such a computation.
        UnsupportedError: It uses something that `simulate` cannot run.

    Example:
        >>> import numpy as np, tensorflow_federated as tff, tff_secagg as sa
        >>> @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
        ... def summary(ages):
        ...     return tff.federated_secure_sum(ages, 120), tff.federated_max(ages)
        >>> [leak.through for leak in sa.audit(summary).leaks]
        ['federated_max']
    """
    return compiled(computation).audit
