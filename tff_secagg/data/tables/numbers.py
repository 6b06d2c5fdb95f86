"""Reads the numbers in a column of text.

pandas reads simple numbers, such as "-1.5e3". People also write "1 234,5", "−5", "$80",
"(25.00)" and "yes". A column with such cells is read by `parse_numbers`, which must be
told the decimal mark.
"""

from __future__ import annotations

import math
import re
import unicodedata

import numpy as np
import pandas as pd

from tff_secagg.data.checks import Array
from tff_secagg.data.labels import MISSING
from tff_secagg.data.tables.table import ParsedColumn

TRUTH_VALUES = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
OTHER_MARK = {".": ",", ",": "."}


def _number_pattern(mark: str) -> re.Pattern[str]:
    thousands = rf"[{OTHER_MARK[mark]} '’\xa0\u202f]"
    return re.compile(
        r"(?P<sign>[+\-−]?)"
        rf"(?=[{mark}]?\d)"  # There is a digit before the mark, or just after it.
        rf"(?P<whole>\d*|[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+)"
        rf"(?:[{mark}](?P<fraction>\d*))?"
        r"(?P<exponent>[eE][+\-−]?\d+)?"
    )


NUMBER = {mark: _number_pattern(mark) for mark in OTHER_MARK}
_DIGIT = re.compile(r"\d")
_LONGEST = 60  # Of a number with a unit. Longer text is not searched.
_CURRENCY = r"[A-Z]{0,2}\$|[¢£¥\u20a0-\u20c0฿]|USD|EUR|GBP|CHF"
_UNIT_BEFORE = re.compile(rf"(?P<head>[(+\-−–]?)\s*(?P<unit>{_CURRENCY}|%)\s*")
_MEASURES = (
    r"[°º] ?[CF]?|[℃℉]|[kmµμ]g|[kcmµμ]m|m[lL]|lbs?|oz|ft|mph|km/h|kWh?|kcal|mmHg|bpm"
    r"|mg/d[lL]|mmol/[lL]|ms|min|years?|months?|weeks?|days?|hours?"
    r"|(?<=\s)[gmlLsh]"  # Without the space, "5g" or "1s" may well be a code.
)
_UNIT_AFTER = re.compile(rf"\s*(?P<unit>{_CURRENCY}|%|{_MEASURES})(?P<tail>[)\-]?)$")
_PLURAL = re.compile(r"(?<=\w\w)s$")  # "1 day" goes with "2 days", and "ms" stays.
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # To ASCII.
# As accountants write it, and with the dash that word processors make of a hyphen.
_NEGATIVE = re.compile(r"\(\s*(.+?)\s*\)|(.*\d)[\-−]|–(.+)")


def without_unit(cell: str) -> tuple[str, str]:
    """Return a number in plain form, and its unit: "($5)" gives "-5" and "$"."""
    is_bare = cell.isascii() and cell[:1].isdigit() and cell[-1].isdigit()
    if is_bare or len(cell) > _LONGEST:
        return cell, ""
    cell, unit = cell.translate(_FULL_WIDTH), ""
    if before := _UNIT_BEFORE.match(cell):
        cell, unit = before["head"] + cell[before.end() :], before["unit"]
    elif after := _UNIT_AFTER.search(cell):
        cell, unit = cell[: after.start()] + after["tail"], after["unit"]
    if negative := _NEGATIVE.fullmatch(cell):
        cell = "-" + "".join(negative.groups(""))
    unit = unicodedata.normalize("NFKC", unit.replace("º", "°").replace(" ", ""))
    return cell, _PLURAL.sub("", unit.lower())


def is_plain_number(cell: str) -> bool:
    """Return whether a cell is a number with either decimal mark, and nothing else."""
    cell = cell.strip()
    return bool(NUMBER["."].fullmatch(cell) or NUMBER[","].fullmatch(cell))


def is_number(cell: str) -> bool:
    """Return whether a cell is a number, with or without a unit."""
    return bool(_DIGIT.search(cell)) and is_plain_number(without_unit(cell.strip())[0])


def parse_simple_numbers(cells: Array) -> ParsedColumn | None:
    """Return the column, or None unless each cell is a simple number or missing."""
    codes, distinct = pd.factorize(cells)
    present = np.array([cell not in MISSING for cell in distinct.tolist()], bool)
    numbers = distinct[present]
    joined = "".join(numbers.tolist())
    marks = [mark for mark in OTHER_MARK if mark in joined]
    if len(marks) > 1:
        return None
    if marks == [","]:
        numbers = np.array([cell.replace(",", ".") for cell in numbers], object)
    values = np.full(len(distinct), np.nan)
    try:
        pd.to_numeric(numbers)
        # to_numeric only judges the spelling: it loses the sign of "-0", and before
        # pandas 3.1 the last digits of long numbers.
        values[present] = numbers.astype(np.float64)
    except (ValueError, OverflowError):
        return None
    if not np.isfinite(values[present]).all():
        return None
    return ParsedColumn(values[codes], next(iter(marks), None))


def parse_numbers(cells: Array, mark: str) -> Array:
    """Return the cells as float64: NaN where one is missing, infinity if no number."""
    codes, distinct = pd.factorize(cells)
    values = np.array([_parse(cell.strip(), mark) for cell in distinct.tolist()])
    return np.asarray(values[codes])


def _parse(cell: str, mark: str) -> float:
    if cell in MISSING:
        return math.nan
    plain, unit = without_unit(cell)
    if not (match := NUMBER[mark].fullmatch(plain)):
        return TRUTH_VALUES.get(cell.casefold(), math.inf)
    sign, whole, fraction, exponent = match.groups("")
    digits = "".join(filter(str.isdigit, whole))
    number = float(f"{sign}{digits}.{fraction}{exponent}".replace("−", "-"))
    if unit == "%":
        return number / 100  # As a workbook stores it.
    return number
