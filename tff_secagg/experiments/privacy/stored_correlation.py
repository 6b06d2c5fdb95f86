"""Lets a run with correlated noise resume with the correlation that it began with.

``correlated_private_mean(rounds=...)`` fits its decays and scales with SciPy, and
another version or processor gives slightly different ones. The noise in a checkpoint
and the ε spent so far belong to the old ones, which ``run.json`` holds. By the time a
run is resumed, the user's process has been traced with the new ones. So those are
replaced in its graphs: both the numbers and the declaration from which ε is read.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.accounting.costs import Correlated, Costs, to_text
from tff_secagg.aggregators.privacy.correlated import CORRELATION
from tff_secagg.bridge.constants import with_changed_constants
from tff_secagg.bridge.mark_types import Declaration
from tff_secagg.experiments.store.manifest import Manifest

if TYPE_CHECKING:
    from tensorflow.core.framework.node_def_pb2 import NodeDef


class StoredCorrelation:
    """Maps today's correlated costs to the stored ones that they stand for.

    Attributes:
        replaced: The stored cost for each of today's that differs from it.
    """

    def __init__(self, today: Costs, manifest: Manifest | None) -> None:
        privacy = manifest.settings.get("run/privacy") if manifest else None
        stored = map(_cost, (privacy or {}).get("correlated", ()))
        fitted = [cost for cost in today if isinstance(cost, Correlated)]
        # Any other difference is a changed setting, which the manifest refuses.
        self.replaced = {
            new: old
            for new, old in zip(fitted, stored, strict=False)
            if new != old and _differ_only_in_fit(new, old)
        }
        self._changed = functools.lru_cache(with_changed_constants)

    def costs(self, today: Costs) -> Costs:
        """Return the costs with the stored correlation."""
        return tuple(
            self.replaced.get(cost, cost) if isinstance(cost, Correlated) else cost
            for cost in today
        )

    def adapt(self, computation: tff.Computation) -> tff.Computation:
        """Return the computation with the stored correlation."""
        if not self.replaced:
            return computation
        return self._changed(computation, self._change)

    def _change(self, node: NodeDef) -> None:
        tensor = node.attr["value"].tensor
        for new, old in self.replaced.items():
            if tensor.string_val == [_mark(new)]:
                tensor.string_val[0] = _mark(old)
                return
            if CORRELATION in node.name and tensor == _numbers(new):
                tensor.CopyFrom(_numbers(old))
                return


def _cost(fields: Mapping[str, object]) -> Correlated:
    as_tuples = {k: tuple(v) for k, v in fields.items() if isinstance(v, list)}
    return Correlated(**{**fields, **as_tuples})  # type: ignore[arg-type]


def _differ_only_in_fit(new: Correlated, old: Correlated) -> bool:
    refitted = dataclasses.replace(new, decays=old.decays, scales=old.scales)
    return refitted == old and len(new.decays) == len(old.decays)


def _mark(cost: Correlated) -> bytes:
    (text,) = Declaration(costs=to_text([cost])).encode()
    return text


def _numbers(cost: Correlated) -> object:
    return tf.make_tensor_proto([cost.decays, cost.scales], tf.float64)
