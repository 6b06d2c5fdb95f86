"""Turns what a round reports into the columns of the history, and its record."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Container, Hashable, Sequence

import numpy as np

from tff_secagg.experiments.store.journal import ClientId, Record, Row
from tff_secagg.experiments.store.state_arrays import named_leaves
from tff_secagg.network import Report
from tff_secagg.runtime.settings import Settings

_LONGEST_VECTOR = 32
_OWN_COLUMNS = {"round", "aborted", "contributors", "time_seconds", "epsilon"}
_OWN_COLUMNS |= {"in_the_clear", "covered_epsilon"}
# Renaming gives our processes and tff.learning's the same columns.
_SHORT_NAMES = [
    (r"^(training|client_work/train|train)/", "train_"),
    (r"^aggregat(ion|or)/(.*/)?(?=(clipping|zeroing)_norm$|(clipp|zero)ed_count$)", ""),
    (r"^aggregat(ion|or)/(.*/)?(?=(withheld|wrapped)$)", ""),
    (r"secure_sum_measurements/(?=nonfinite_count$)", ""),
    (r"^aggregat(ion|or)/", ""),
    (r"(sparse_)?categorical_accuracy$|binary_accuracy$", "accuracy"),
]
_BOOKKEEPING = re.compile(r"^round_number$|secure_sum_measurements/")
# Most runs never have these, so they get a column once they happen.
_RARE_EVENTS = re.compile(r"(^|/)withheld$|secure_sum_measurements/nonfinite_count$")


def metric_columns(
    metrics: object, prefix: str = "", taken: Container[str] = ()
) -> Row:
    """Return the numbers in a nest of metrics. Short vectors get a column an entry."""
    row: Row = {}
    for path, leaf in named_leaves(metrics).items():
        values = np.asarray(leaf)
        if values.dtype.kind not in "biuf" or values.size > _LONGEST_VECTOR:
            continue
        if _RARE_EVENTS.search(path):
            if not values.any():
                continue
        elif _BOOKKEEPING.search(path):
            continue
        name = path or "value"
        for pattern, replacement in _SHORT_NAMES:
            name = re.sub(pattern, replacement, name)
        name = prefix + name
        # A metric must not pass for one of the runner's own columns.
        is_reserved = name in _OWN_COLUMNS or name in taken or name.endswith("_bytes")
        if is_reserved or name in row:
            name = f"{prefix}metrics/{path}"
        if values.ndim == 0:
            row[name] = _number(values.ravel()[0])
            continue
        for index, value in enumerate(values.ravel()):
            row[f"{name}/{index}"] = _number(value)
    return row


def traffic_columns(reports: Sequence[Report]) -> Row:
    """Return the bytes of a round's calls: the busiest client's, and everyone's."""

    def most(by_client: list[tuple[int, ...]]) -> int:
        each_client = itertools.zip_longest(*by_client, fillvalue=0)
        return max(map(sum, each_client), default=0)

    return {
        "upload_bytes": most([report.traffic.uploaded for report in reports]),
        "download_bytes": most([report.traffic.downloaded for report in reports]),
        "total_bytes": sum(report.traffic.total for report in reports),
    }


def condition_columns(reports: Sequence[Report], settings: Settings) -> Row:
    """Return the columns of the attack, the proofs and the network, if there is one."""

    def count(groups: list[tuple[int, ...]]) -> int:
        return len(set().union(*groups))

    row: Row = {}
    if settings.attack is not None:
        row["attackers"] = count([report.attackers for report in reports])
    if settings.protocol.checks_uploads:
        row["rejected"] = count([report.rejected for report in reports])
    if settings.network is not None:
        row["late"] = count([report.late for report in reports])
        row["simulated_seconds"] = math.fsum(r.simulated_seconds or 0 for r in reports)
    return row


def record_of(
    row: Row, reports: Sequence[Report], ids: Sequence[Hashable] | None
) -> Record:
    """Return a round's record. Without ``ids``, those of its last call serve."""
    if ids is None:
        ids = ()
        if reports:
            ids = reports[-1].ids
    # A call with another number of clients is not this cohort's.
    own = [report for report in reports if len(report.traffic.uploaded) == len(ids)]
    # The first call that a client missed gives the reason.
    absent = {at: why for report in reversed(own) for at, why in report.absent.items()}
    if row["aborted"]:
        usual = "aborted"
    elif own:
        usual = "counted"
    else:
        usual = "drawn"
    stored = [stored_id(client) for client in ids]
    clients: dict[str, list[ClientId]] = {}
    for position, client in enumerate(stored):
        clients.setdefault(absent.get(position, usual), []).append(client)
    cheated = sorted({at for report in own for at in report.attackers})
    return Record(row, clients, [stored[at] for at in cheated])


def stored_id(client: Hashable) -> ClientId:
    """Return an id as JSON can hold it."""
    if isinstance(client, int | np.integer):
        return int(client)
    if isinstance(client, bytes):
        return client.decode(errors="backslashreplace")
    return str(client)


def _number(value: np.float64 | np.int64) -> int | float:
    if value.dtype.kind != "f":
        return int(value)
    # By way of text, so that a float32's 0.1 does not become 0.10000000149.
    return float(str(value))
