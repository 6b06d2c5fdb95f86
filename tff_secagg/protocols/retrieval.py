"""Private retrieval: a client reads entries of a table, and no server learns which.

Every server holds the table. For each key, the client splits a vector with one set bit
into random vectors that add up to it modulo 2, one for each server. A server adds up
the rows that its share selects, and the replies add up to the wanted row. A lone
server can be given no share, so it sends the whole table.

The number of keys and the lengths of the entries are public.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import struct
from collections.abc import Iterable, Sequence

import numpy as np

from tff_secagg.crypto.arrays import Array
from tff_secagg.crypto.prg import Prg, new_seed
from tff_secagg.errors import InputError
from tff_secagg.protocols import wire
from tff_secagg.protocols.parties import Party
from tff_secagg.protocols.round import Round
from tff_secagg.protocols.wire import RETRIEVE, Message, ProtocolError
from tff_secagg.support.checks import whole_number

_WORD = np.dtype("<u8")
_ROW_HEAD = struct.Struct("<Q16s")  # The entry's length and its checksum.


def _row(key: int, entry: bytes, size: int) -> bytes:
    """Pad an entry. The checksum exposes a sum that is not the wanted row."""
    checksum = hashlib.sha256(key.to_bytes(8, "little") + entry).digest()[:16]
    return (_ROW_HEAD.pack(len(entry), checksum) + entry).ljust(size, b"\0")


class Table(tuple[bytes, ...]):
    """Entries that are encoded once, however many clients read them. It pickles."""

    def __init__(self, entries: Iterable[bytes]) -> None:
        self.lengths = np.array([len(entry) for entry in self], _WORD)
        self.starts = [0, *itertools.accumulate(self.lengths.tolist())]
        longest = int(self.lengths.max(initial=0))
        self.row_bytes = _ROW_HEAD.size + longest + -longest % _WORD.itemsize

    def __reduce__(self) -> tuple[type[Table], tuple[Sequence[bytes]]]:
        """Pickle only the entries, which are smaller than their rows."""
        return Table, (tuple(self),)

    @functools.cached_property
    def joined(self) -> bytes:
        """All entries, back to back."""
        return b"".join(self)

    @functools.cached_property
    def rows(self) -> Array:
        """A row of words for each entry, all as long as the longest."""
        rows = [_row(*keyed, self.row_bytes) for keyed in enumerate(self)]
        words = np.frombuffer(b"".join(rows), _WORD)
        return words.reshape(len(rows), self.row_bytes // _WORD.itemsize)


class TableServer(Party):
    """Answers one query for ``key_count`` keys."""

    def __init__(self, round: Round, name: str, table: Table, key_count: int) -> None:
        super().__init__(round, name)
        self._table = table
        self._key_count = key_count

    def send_all(self, client: str) -> Message:
        """Return the message with which a lone server hands over the table."""
        return self.message(client, RETRIEVE, self._table.lengths, self._table.joined)

    def receive(self, message: Message) -> list[Message]:
        rows = self._table.rows
        shape = self._key_count, wire.subset_size(len(rows))
        wire.expect_size(message.body, shape[0] * shape[1])
        sums = [
            np.bitwise_xor.reduce(rows[np.unpackbits(bits, count=len(rows)).view(bool)])
            for bits in np.frombuffer(message.body, np.uint8).reshape(shape)
        ]
        return [self.message(message.sender, RETRIEVE, *sums)]


class TableReader(Party):
    """A client that asks ``servers`` once. It keeps only the table's public sizes."""

    def __init__(
        self,
        round: Round,
        name: str,
        servers: Sequence[str],
        table: Table,
        keys: Sequence[int],
    ) -> None:
        super().__init__(round, name)
        self._servers = tuple(servers)
        self._lengths, self._starts = table.lengths, table.starts
        self._row_bytes = table.row_bytes
        self._replies: dict[str, memoryview] = {}
        try:
            self._keys = [whole_number("key", key, 0, len(table) - 1) for key in keys]
        except InputError:  # Its message would show the key.
            raise InputError(
                f"{name.capitalize()} has a key that is not the position of one of "
                f"the table's {len(table)} entries."
            ) from None

    def queries(self) -> list[Message]:
        """Return a share of the keys for each server. All but one are just noise."""
        shape = len(self._keys), wire.subset_size(len(self._lengths))
        keys, last = np.array(self._keys, np.int64), np.zeros(shape, np.uint8)
        last[np.arange(len(keys)), keys // 8] = 128 >> keys % 8
        noise = np.empty((len(self._servers) - 1, last.size), np.uint8)
        Prg(new_seed()).fill(noise.ravel())
        shares = [*noise, last.ravel() ^ np.bitwise_xor.reduce(noise)]
        return [
            self.message(server, RETRIEVE, share)
            for server, share in zip(self._servers, shares, strict=True)
        ]

    def receive(self, message: Message) -> list[Message]:
        if message.sender not in self._servers:
            raise ValueError("nobody asked for it")
        body, lengths = message.body, self._lengths
        if len(self._servers) > 1:
            wire.expect_size(body, len(self._keys) * self._row_bytes)
        else:
            wire.expect_size(body, lengths.nbytes + self._starts[-1])
            if bytes(body[: lengths.nbytes]) != lengths.tobytes():
                raise ValueError("its entries have the wrong lengths")
            body = body[lengths.nbytes :]
        self._replies[message.sender] = body
        return []

    def answered(self) -> list[str]:
        """Return the servers whose replies were accepted."""
        return [server for server in self._servers if server in self._replies]

    def entries(self) -> list[bytes]:
        """Return the entries once all servers have answered, or raise ProtocolError."""
        replies = [self._replies[server] for server in self._servers]
        if len(replies) == 1:
            starts = self._starts
            return [bytes(replies[0][starts[k] : starts[k + 1]]) for k in self._keys]
        rows = functools.reduce(np.bitwise_xor, [np.asarray(r) for r in replies])
        entries = []
        for key, row in zip(self._keys, rows.reshape(-1, self._row_bytes), strict=True):
            entry = row[_ROW_HEAD.size :][: self._lengths[key]].tobytes()
            if row.tobytes() != _row(key, entry, self._row_bytes):
                problem = f"the replies to {self.name} do not add up to its entries"
                raise ProtocolError(" or ".join(self._servers), RETRIEVE, problem)
            entries.append(entry)
        return entries
