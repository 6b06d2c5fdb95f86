"""Reads a table's numbers, with a decimal point or a decimal comma."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from tff_secagg.data.checks import Array
from tff_secagg.data.labels import EITHER_WAY, MISSING
from tff_secagg.data.table import PlainNumbers, Table
from tff_secagg.errors import InputError

TRUTH_VALUES = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_OTHER_MARK = {".": ",", ",": "."}
_ASK = 'Give the decimal mark with `decimal="."` or `decimal=","`'

_Cell = tuple[str, int]  # Its column and its position there.


def _number_pattern(mark: str) -> re.Pattern[str]:
    whole = rf"\d*|[1-9]\d{{0,2}}(?:[{_OTHER_MARK[mark]} '’\xa0\u202f]\d{{3}})+"
    return re.compile(
        rf"([+\-−]?)(?=[{mark}]?\d)({whole})(?:[{mark}](\d*))?([eE][+\-−]?\d+)?"
    )


_NUMBER = {mark: _number_pattern(mark) for mark in _OTHER_MARK}


def is_number(cell: str) -> bool:
    """Return whether a cell is a number with either decimal mark."""
    return any(pattern.fullmatch(cell.strip()) for pattern in _NUMBER.values())


def parse_numbers(cells: Sequence[str], mark: str) -> Array:
    """Return the cells as float64: NaN where one is missing, infinity if no number."""
    parsed = {cell: _parse(cell.strip(), mark) for cell in set(cells)}
    return np.array([parsed[cell] for cell in cells])


def parse_plain_numbers(text: str) -> PlainNumbers | None:
    """The quick twin of `parse_numbers`, for a column's joined cells.

    It returns the numbers and the one mark that they have, if any. It returns None
    unless ``float`` can read every cell that is not missing.
    """
    marks = [mark for mark in _OTHER_MARK if mark in text]
    if len(marks) > 1 or "_" in text:
        return None
    cells = text.replace(",", ".").split("\0")
    present = np.ones(len(cells), bool)
    if not MISSING.isdisjoint(cells):
        present = np.array([cell not in MISSING for cell in cells])
    values = np.full(len(cells), np.nan)
    try:
        numbers = map(float, itertools.compress(cells, present.tolist()))
        values[present] = np.fromiter(numbers, np.float64)
    except ValueError:
        return None
    if not np.isfinite(values[present]).all():
        return None
    return PlainNumbers(values, marks[0] if marks else None)


def _parse(cell: str, mark: str) -> float:
    if cell in MISSING:
        return math.nan
    if not (match := _NUMBER[mark].fullmatch(cell)):
        return TRUTH_VALUES.get(cell.casefold(), math.inf)
    sign, whole, fraction, exponent = match.groups("")
    digits = "".join(filter(str.isdigit, whole))
    return float(f"{sign}{digits}.{fraction}{exponent}".replace("−", "-"))


def usual_mark(table: Table) -> str:
    """Return the decimal mark that goes with a table's separator."""
    return "," if table.separator == ";" else "."


def find_decimal_mark(table: Table, names: Sequence[str]) -> str:
    """Return the one decimal mark of these columns, or refuse if it is in doubt.

    "1,5" and "1.234,5" prove a comma. "1.234" proves nothing.
    """
    usual = usual_mark(table)
    if table.separator in (",", ";") and all(
        name in table.plain and table.plain[name].mark in (None, usual)
        for name in names
    ):
        return usual
    for mark in usual, _OTHER_MARK[usual]:
        if proofs := list(itertools.islice(_proofs(table, names, mark), 2)):
            expected = mark == usual and table.separator in (",", ";")
            _check_proof(table, names, mark, proofs[0], expected or len(proofs) > 1)
            return mark
    # Without proof, the mark that goes with the separator is taken. Tabs go with
    # either, so there a whole number such as "980" puts "1.200" in doubt.
    for name, row in _doubts(table, names, _OTHER_MARK[usual]):
        raise _in_doubt(table, (name, row))
    if table.separator not in (",", ";"):
        for name in names:
            doubt = next(_doubts(table, [name], usual), None)
            if doubt and any(cell.strip().isdigit() for cell in table.cells(name)):
                raise _in_doubt(table, doubt)
    return usual


def _check_proof(
    table: Table, names: Sequence[str], mark: str, proof: _Cell, trusted: bool
) -> None:
    """Refuse to drop the other mark from numbers on the word of a stray cell."""
    other = _OTHER_MARK[mark]
    for name in names:
        for rival in _proofs(table, [name], other):
            raise InputError(
                f"{_shown(table, proof)} and {_shown(table, rival, True)} have "
                f"different decimal marks. Correct the wrong one. {_ASK} to find it."
            )
        if doubts := list(_doubts(table, [name], other)):
            own = list(_proofs(table, [name], mark))
            cells = table.cells(name)
            if any(other in cells[row] for _, row in own):
                continue  # Such as "1.234,5", which shows both marks at work.
            if 0 < len(own) <= len(doubts) or not trusted:
                raise _in_doubt(table, doubts[0], own[0] if own else proof)


def _cells_with(table: Table, name: str, marks: str) -> Iterator[tuple[int, str]]:
    if name in table.plain and table.plain[name].mark not in tuple(marks):
        return
    if any(mark in table.columns[name] for mark in marks):
        yield from enumerate(map(str.strip, table.cells(name)))


def _proofs(table: Table, names: Sequence[str], mark: str) -> Iterator[_Cell]:
    other = _OTHER_MARK[mark]
    fits, other_fits = _NUMBER[mark].fullmatch, _NUMBER[other].fullmatch
    for name in names:
        for row, cell in _cells_with(
            table, name, mark if name in table.plain else ".,"
        ):
            is_marked = mark in cell or cell.count(other) > 1
            if is_marked and not other_fits(cell) and fits(cell):
                yield name, row


def _doubts(table: Table, names: Sequence[str], mark: str) -> Iterator[_Cell]:
    for name in names:
        for row, cell in _cells_with(table, name, mark):
            if mark in cell and EITHER_WAY.fullmatch(cell):
                yield name, row


def _in_doubt(table: Table, cell: _Cell, proof: _Cell | None = None) -> InputError:
    beside = f", and only {_shown(table, proof, True)} suggests which" if proof else ""
    return InputError(
        f"{_shown(table, cell)} could have a decimal mark or a thousands "
        f"separator{beside}. {_ASK}"
    )


def _shown(table: Table, cell: _Cell, briefly: bool = False) -> str:
    name, row = cell
    text = repr(table.cells(name)[row].strip()[:40])
    if briefly:
        return f"{text} (row {table.rows[row]}, column {name!r})"
    return f"{table.place(name, row)}: {text}"
