"""The encoded bytes of a round, by party, direction, phase and tensor.

A long run keeps a report for every round, and a round may have millions of clients. So
the clients' byte counts are stored compactly, in a `_Column` for each phase and
direction, and every total is computed from those when it is asked for.
"""

from __future__ import annotations

import functools
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tff_secagg.crypto.arrays import Array
from tff_secagg.network.channel import Record
from tff_secagg.protocols import Protocol, Round, Segment
from tff_secagg.protocols.wire import UPLOAD, VERIFY, client_name, client_position
from tff_secagg.support.text_tables import html_table, text_table

if TYPE_CHECKING:
    import pandas as pd

SENT, RECEIVED = "sent", "received"
_Table = tuple[Sequence[str], Sequence[Sequence[object]]]


class TensorTraffic(NamedTuple):
    """What one tensor costs one client, headers and keys aside."""

    name: str
    direction: str  # "download" or "upload"
    parameters: int
    bytes: int
    clear_bytes: int


def _clear_bytes(segment: Segment) -> int:
    """Return what a tensor takes when it is sent without a protocol."""
    if segment.clear_bytes is None:
        return segment.size * ((segment.largest.bit_length() + 7) // 8)
    return round(segment.size * segment.clear_bytes)


class _Column:
    """A byte count for each client, stored as an index into the few distinct counts."""

    def __init__(self, counts: Array) -> None:
        self._values, codes = np.unique(counts, return_inverse=True)
        self._codes = codes.astype(np.min_scalar_type(len(self._values)))

    def add_to(self, counts: Array) -> None:
        counts[: len(self._codes)] += self._values[self._codes]

    def as_tuple(self) -> tuple[int, ...]:
        return tuple(self._values.astype(object)[self._codes])


class Traffic:
    """The encoded bytes of a round's real messages, as ``report.traffic``.

    A message counts as sent before the hooks and as received after them. Nothing is
    sent to a party that has gone. It prints as tables, in Jupyter too.

    Attributes:
        tensors: For each tensor, broadcast ones too: its ``name``, ``direction`` and
            ``parameters``, and one client's ``bytes`` and ``clear_bytes``.

    Example:
        >>> import tff_secagg as sa
        >>> vectors = [[1, 2], [3, 4], [5, 6]]
        >>> traffic = sa.secure_sum(vectors, max_input=6).traffic
        >>> traffic.uploaded, traffic.by_phase
        ((98, 98, 98), {'upload': 294, 'release': 67})
    """

    def __init__(
        self,
        clients: int,
        phases: Iterable[str],
        columns: Sequence[tuple[str, str, _Column]],
        servers: Mapping[tuple[str, str, str], int],
        tensors: Sequence[TensorTraffic],
    ) -> None:
        self._clients = clients
        self._phases = tuple(dict.fromkeys(phases))
        self._columns = tuple(columns)  # (phase, direction, bytes of each client)
        self._servers = servers  # by (party, phase, direction)
        self.tensors = tuple(tensors)

    @classmethod
    def _of_round(cls, protocol: Protocol, round: Round, record: Record) -> Traffic:
        clients = max(round.clients, default=-1) + 1
        counts: dict[tuple[str, str], Array] = {}
        servers = {}
        for direction, meter in (SENT, record.sent), (RECEIVED, record.received):
            for (party, phase), size in meter.items():
                position = client_position(party)
                if position is None or position >= clients:
                    servers[party, phase, direction] = size
                    continue
                if (phase, direction) not in counts:
                    counts[phase, direction] = np.zeros(clients, np.int64)
                counts[phase, direction][position] = size
        layout = round.layout
        tensors = [
            TensorTraffic(
                s.name,
                "upload",
                s.size,
                protocol._segment_bytes(s, moduli),
                _clear_bytes(s),
            )
            for s, moduli in zip(layout.segments, layout.moduli, strict=True)
        ]
        columns = [(*key, _Column(column)) for key, column in counts.items()]
        used = dict.fromkeys(phase for _, phase in (*record.sent, *record.received))
        # Clients take turns, so one may upload before another first uses a phase.
        last = [UPLOAD, *protocol.closing_phases]
        if protocol.checks_uploads:
            last.insert(1, VERIFY)
        phases = [p for p in used if p not in last] + [p for p in last if p in used]
        return cls(clients, phases, columns, servers, tensors)

    @classmethod
    def _combine(cls, parts: Sequence[Traffic]) -> Traffic:
        servers: Counter[tuple[str, str, str]] = Counter()
        for part in parts:
            servers.update(part._servers)
        return cls(
            max(part._clients for part in parts),
            [phase for part in parts for phase in part._phases],
            [column for part in parts for column in part._columns],
            servers,
            [tensor for part in parts for tensor in part.tensors],
        )

    def _with_tensors(self, rows: Iterable[tuple[str, str, int, int]]) -> Traffic:
        """List tensors sent in the clear: (name, direction, parameters, bytes)."""
        added = [
            TensorTraffic(name, direction, parameters, size, clear_bytes=size)
            for name, direction, parameters, size in rows
        ]
        tensors = sorted((*added, *self.tensors), key=lambda row: row.direction)
        return Traffic(
            self._clients, self._phases, self._columns, self._servers, tensors
        )

    def _of_clients(self, direction: str, phase: str | None = None) -> Array:
        counts = np.zeros(self._clients, np.int64)
        for its_phase, its_direction, column in self._columns:
            if its_direction == direction and phase in (None, its_phase):
                column.add_to(counts)
        return counts

    @functools.cached_property
    def uploaded(self) -> tuple[int, ...]:
        """The bytes that each client sent, by position."""
        return _Column(self._of_clients(SENT)).as_tuple()

    @functools.cached_property
    def downloaded(self) -> tuple[int, ...]:
        """The bytes that each client received, by position."""
        return _Column(self._of_clients(RECEIVED)).as_tuple()

    @property
    def sent(self) -> dict[str, int]:
        """The bytes that each party sent, by name."""
        return self._by_party(SENT)

    @property
    def received(self) -> dict[str, int]:
        """The bytes that each party received, by name."""
        return self._by_party(RECEIVED)

    def _by_party(self, direction: str) -> dict[str, int]:
        counts = enumerate(self._of_clients(direction).tolist())
        totals = {client_name(position): size for position, size in counts}
        for (party, _, its_direction), size in sorted(self._servers.items()):
            totals.setdefault(party, 0)
            if its_direction == direction:
                totals[party] += size
        return totals

    @property
    def by_phase(self) -> dict[str, int]:
        """The bytes that all parties together sent in each phase."""
        totals = {p: int(self._of_clients(SENT, p).sum()) for p in self._phases}
        for (_, phase, direction), size in self._servers.items():
            if direction == SENT:
                totals[phase] += size
        return totals

    @property
    def total(self) -> int:
        """The bytes that all parties together sent."""
        return sum(self.by_phase.values())

    @property
    def expansion(self) -> float:
        """The largest upload over the size of the same tensors in the clear.

        Under ``simulate``, integers that come from floats of the same shape count at
        the floats' size, and a float split over two integers counts twice. What
        ``wire_bits`` sends counts at the size of all the floats that it stands for.
        """
        clear = sum(t.clear_bytes for t in self.tensors if t.direction == "upload")
        if not clear:
            return math.nan
        return int(self._of_clients(SENT).max(initial=0)) / clear

    def _rows(self) -> Iterator[tuple[str, str, str, int]]:
        for phase in self.by_phase:
            for direction in SENT, RECEIVED:
                counts = self._of_clients(direction, phase).tolist()
                for position, size in enumerate(counts):
                    if size:
                        yield client_name(position), phase, direction, size
        for key, size in self._servers.items():
            yield (*key, size)

    def to_dataframe(self) -> pd.DataFrame:
        """Return rows of ``party``, ``phase``, ``direction`` and ``bytes``.

        The direction is "sent" or "received".
        """
        import pandas as pd

        columns = ["party", "phase", "direction", "bytes"]
        return pd.DataFrame(list(self._rows()), columns=columns)

    def log(
        self, logger: logging.Logger | None = None, level: int = logging.INFO
    ) -> None:
        """Log the tables, by default to "tff_secagg.traffic"."""
        (logger or logging.getLogger("tff_secagg.traffic")).log(level, "%s", self)

    def _tables(self) -> list[_Table]:
        phases = []
        for phase, total in self.by_phase.items():
            up, down = (self._of_clients(d, phase) for d in (SENT, RECEIVED))
            most = int(up.max(initial=0)), int(down.max(initial=0))
            phases.append((phase, *most, total))
        most = max(self.uploaded, default=0), max(self.downloaded, default=0)
        phases.append(("all", *most, self.total))
        sent, received = self.sent, self.received
        parties = [("all clients", sum(self.uploaded), sum(self.downloaded))]
        parties += [(p, sent[p], received[p]) for p in list(sent)[self._clients :]]
        return [
            (("phase", "a client sends", "a client receives", "all bytes"), phases),
            (("party", "sent", "received"), parties),
            (("tensor", "direction", "parameters", "bytes", "clear"), self.tensors),
        ]

    def _summary(self) -> str:
        if math.isnan(self.expansion):
            return "No tensor was uploaded."
        digits = 2 if self.expansion >= 0.1 else 4
        return (
            f"An upload is {self.expansion:.{digits}f}× the same values in the clear."
        )

    def __repr__(self) -> str:
        tables = [text_table(*table) for table in self._tables()]
        return "\n\n".join((*tables, self._summary()))

    def _repr_html_(self) -> str:
        tables = "".join(html_table(*table) for table in self._tables())
        return f"{tables}<p>{self._summary()}</p>"
