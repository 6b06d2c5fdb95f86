"""Reads a table's numbers, with a decimal point or a decimal comma."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from tff_secagg.data.checks import Array

_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_OTHER_MARK = {".": ",", ",": "."}
_EITHER_WAY = re.compile(r"[+\-−]?[1-9]\d{0,2}[.,]\d{3}")


def _number_pattern(mark: str) -> re.Pattern[str]:
    whole = rf"(\d*|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]} '’\xa0\u202f]\d{{3}})+)"
    return re.compile(rf"([+\-−]?){whole}(?:[{mark}](\d*))?([eE][+\-−]?\d+)?")


_NUMBER = {mark: _number_pattern(mark) for mark in _OTHER_MARK}


def find_decimal_mark(
    columns: Sequence[Sequence[str]], delimiter: str
) -> tuple[str, str | None]:
    """Return the table's decimal mark and, if that is only a guess, a cell in doubt.

    "1,5" and "1.234,5" prove a comma. "1.234" proves nothing, and is in doubt unless
    that reading is the one that goes with the delimiter. Tabs go with either, so there
    it is in doubt too if its column also holds a whole number, such as "980".
    """
    usual = "," if delimiter == ";" else "."
    for mark in (usual, _OTHER_MARK[usual]):
        if any(_proves(mark, cell) for cell in _cells_with_marks(columns)):
            return mark, None
    for cells in columns:
        mixed = delimiter not in ",;" and any(cell.isdigit() for cell in cells)
        for cell in _cells_with_marks([cells]):
            if _EITHER_WAY.fullmatch(cell.strip()) and (mixed or usual not in cell):
                return usual, cell
    return usual, None


def _cells_with_marks(columns: Sequence[Sequence[str]]) -> Iterable[str]:
    return (cell for cells in columns for cell in cells if "." in cell or "," in cell)


def _proves(mark: str, cell: str) -> bool:
    cell = cell.strip()
    fits, other_fits = (_NUMBER[m].fullmatch(cell) for m in (mark, _OTHER_MARK[mark]))
    return bool(fits and not other_fits and cell != mark)


def parse_numbers(cells: Sequence[str], mark: str) -> Array:
    """Return the cells as float32, with something not finite where that fails."""
    joined = "\0".join(cells)
    with np.errstate(over="ignore"):
        if _OTHER_MARK[mark] not in joined and "_" not in joined:
            try:
                return np.array(joined.replace(mark, ".").split("\0"), np.float32)
            except ValueError:
                pass
        return np.array([_parse(cell.strip(), mark) for cell in cells], np.float32)


def _parse(cell: str, mark: str) -> float:
    match = _NUMBER[mark].fullmatch(cell)
    if not match or not (match[2] or match[4]):
        return _WORDS.get(cell.casefold(), math.nan)
    sign, whole, _, fraction, exponent = match.groups("")
    digits = "".join(filter(str.isdigit, whole))
    return float(f"{sign}{digits}.{fraction}{exponent}".replace("−", "-"))
