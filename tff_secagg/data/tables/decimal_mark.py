"""Finds whether a table's numbers have a decimal point or a decimal comma.

"1.200" is 1.2 in London and 1200 in Berlin, so a wrong choice is off by a factor of a
thousand and raises no error. A table has one mark, and its cells are the evidence:

- A *proof* is a number with only one of the marks, such as "1,5" or "1.234,5".
- A *doubt* is a number with either, such as "1.200".

The mark that has proofs is taken, unless the other has some too, or unless a stray
proof would turn doubts into thousands. Without proofs, the mark that goes with the
separator is taken, unless that would turn a doubt into thousands.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tff_secagg.data.labels import EITHER_WAY
from tff_secagg.data.tables.layout import TOP_ROWS, usual_mark
from tff_secagg.data.tables.numbers import NUMBER, OTHER_MARK, without_unit
from tff_secagg.data.tables.table import Table
from tff_secagg.errors import InputError

_ASK = 'Give the decimal mark with `decimal="."` or `decimal=","`'
# Tabs and bars go with either mark, so they are no evidence.
_TELLING_SEPARATORS = (",", ";")


class _Cell(NamedTuple):
    column: str
    row: int
    text: str


def find_decimal_mark(table: Table, names: Sequence[str]) -> str:
    """Return the one decimal mark of these columns, or refuse if it is in doubt."""
    if mark := _evident_mark(table, names):
        return mark
    usual = usual_mark(table.separator)
    is_telling = table.separator in _TELLING_SEPARATORS
    for mark in usual, OTHER_MARK[usual]:
        if proofs := list(itertools.islice(_proofs(table, names, mark), 2)):
            trusted = len(proofs) > 1 or (is_telling and mark == usual)
            _check_proof(table, names, mark, proofs[0], trusted)
            return mark
    if doubt := next(_doubts(table, names, OTHER_MARK[usual]), None):
        raise _in_doubt(table, doubt)
    if not is_telling:
        # Here a whole number such as "980" suggests that "1.200" is one too.
        for doubt in _first_doubts(table, names, usual):
            cells = map(str.strip, table.cells(doubt.column))
            if any(without_unit(cell)[0].isdigit() for cell in cells):
                raise _in_doubt(table, doubt)
    return usual


def _evident_mark(table: Table, names: Sequence[str]) -> str | None:
    """Settle the common cases, in which pandas read every column with one mark.

    The answer is that of the full search, without reading the whole file as text.
    """
    if not all(name in table.parsed for name in names):
        return None
    marks = {mark for name in names if (mark := table.parsed[name].mark)}
    usual = usual_mark(table.separator)
    if not marks or (marks == {usual} and table.separator in _TELLING_SEPARATORS):
        return usual
    if len(marks) == 1:
        (mark,) = marks
        top = table.take(np.arange(min(len(table.rows), TOP_ROWS)))
        if len(list(itertools.islice(_proofs(top, names, mark), 2))) == 2:
            return mark
    return None


def _check_proof(
    table: Table, names: Sequence[str], mark: str, proof: _Cell, trusted: bool
) -> None:
    """Refuse to take the other mark for a thousands separator on weak evidence."""
    other = OTHER_MARK[mark]
    table.load_text(name for name in names if _may_hold(table, name, other))
    for name in names:
        if rival := next(_proofs(table, [name], other), None):
            raise InputError(
                f"{_located(table, proof)} and {_mentioned(table, rival)} have "
                f"different decimal marks. Correct the wrong one. {_ASK} to find it."
            )
        doubts = list(_doubts(table, [name], other))
        if not doubts:
            continue
        own_proofs = list(_proofs(table, [name], mark))
        if any(other in cell.text for cell in own_proofs):
            continue  # Such as "1.234,5", which shows both marks at work.
        if 0 < len(own_proofs) <= len(doubts) or not trusted:
            raise _in_doubt(table, doubts[0], next(iter(own_proofs), proof))


def _may_hold(table: Table, name: str, mark: str) -> bool:
    return name not in table.parsed or table.parsed[name].mark == mark


def _cells(
    table: Table, names: Sequence[str], mark: str
) -> Iterator[tuple[str, int, str]]:
    """Yield the column, row and text of the cells that may be evidence for a mark."""
    names = [name for name in names if _may_hold(table, name, mark)]
    table.load_text(names)
    for name in names:
        cells = table.cells(name).tolist()
        joined = "".join(cells)
        if "." in joined or "," in joined:
            for row, cell in enumerate(cells):
                yield name, row, without_unit(cell.strip())[0]


def _proofs(table: Table, names: Sequence[str], mark: str) -> Iterator[_Cell]:
    other = OTHER_MARK[mark]
    fits, other_fits = NUMBER[mark].fullmatch, NUMBER[other].fullmatch
    for name, row, text in _cells(table, names, mark):
        # "1.234.567" proves the comma without having one.
        is_marked = mark in text or text.count(other) > 1
        if is_marked and not other_fits(text) and fits(text):
            yield _Cell(name, row, text)


def _doubts(table: Table, names: Sequence[str], mark: str) -> Iterator[_Cell]:
    for name, row, text in _cells(table, names, mark):
        if mark in text and EITHER_WAY.fullmatch(text):
            yield _Cell(name, row, text)


def _first_doubts(table: Table, names: Sequence[str], mark: str) -> Iterator[_Cell]:
    for name in names:
        yield from itertools.islice(_doubts(table, [name], mark), 1)


def _in_doubt(table: Table, doubt: _Cell, proof: _Cell | None = None) -> InputError:
    message = f"{_located(table, doubt)} could have a decimal mark or a thousands "
    message += "separator"
    if proof:
        message += f", and only {_mentioned(table, proof)} suggests which"
    return InputError(f"{message}. {_ASK}")


def _located(table: Table, cell: _Cell) -> str:
    return f"{table.place(cell.column, cell.row)}: {cell.text[:40]!r}"


def _mentioned(table: Table, cell: _Cell) -> str:
    return f"{cell.text[:40]!r} (row {table.rows[cell.row]}, column {cell.column!r})"
