"""Tells a table file's format, and names those that cannot be read.

A file's first bytes count before its name, since many programs export CSV as ".xls".
"""

from __future__ import annotations

import enum
import re
from pathlib import Path

from tff_secagg.errors import InputError


class Format(enum.Enum):
    """The formats that are read."""

    TEXT = enum.auto()
    WORKBOOK = enum.auto()
    PARQUET = enum.auto()
    STATA = enum.auto()


_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_IN_ZIPPED_WORKBOOK = re.compile(rb"xl/work(book|sheets)|opendocument\.spreadsheet")
_SAVE = "Save the table as CSV."
_UNPACK = "Unpack it first."
# What each is called, how it begins, its suffixes, and what to do about it.
_UNREAD = (
    ("an SPSS file", rb"\$FL[23]", ".sav .zsav .por", _SAVE),
    ("a SAS file", rb"HEADER RECORD\*{7}", ".sas7bdat .xpt", _SAVE),
    ("an ARFF file", rb"(?i)(%[^\n]*\n|\s)*@relation\s", ".arff", _SAVE),
    ("an R data file", rb"RD[XA][23]\n", ".rds .rda .rdata", _SAVE),
    ("a MATLAB file", rb"MATLAB \d\.\d MAT", ".mat", _SAVE),
    ("an HDF5 file", rb"\x89HDF", ".h5 .hdf5", _SAVE),
    ("an Arrow or Feather file", rb"ARROW1\0", ".feather .arrow", _SAVE),
    ("a database", rb"SQLite format", ".sqlite .mdb .accdb .dbf", _SAVE),
    ("a Numbers document", None, ".numbers", _SAVE),
    ("a PDF document", rb"%PDF-", ".pdf", _SAVE),
    ("HTML or XML", rb"(?i)\s*<(\?xml|!doctype|html|table)", ".html .xml", _SAVE),
    ("in JSON Lines", None, ".jsonl .ndjson", _SAVE),
    ("one NumPy array", rb"\x93NUMPY", ".npy", "Save x and y with `numpy.savez`."),
    (
        "a pickle",
        rb"\x80[\x02-\x05]",
        ".pkl .pickle .joblib .pt",
        f"Opening one could run code. {_SAVE}",
    ),
    (
        "an archive",
        rb"PK\x03\x04|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd",
        ".zip .tar .tgz",
        _UNPACK,
    ),
)


def format_of(path: Path, earlier_rules: bool = False) -> Format:
    """Return the format of a file, or refuse it by the format's name."""
    if not path.is_file():  # A pipe can be read only once.
        return Format.TEXT
    with path.open("rb") as file:
        start = file.read(2**16)
    if earlier_rules and b"\0" not in start:
        return Format.TEXT
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    has_sheets = suffix in _WORKBOOK_SUFFIXES or _IN_ZIPPED_WORKBOOK.search(start)
    if start.startswith((_ZIP, _OLD_OFFICE)) and has_sheets:
        return Format.WORKBOOK
    if start.startswith(b"PAR1\x15") or suffix == ".parquet":
        return Format.PARQUET
    if start.startswith(b"<stata_dta>") or suffix == ".dta":
        return Format.STATA
    for name, beginning, suffixes, advice in _UNREAD:
        if suffix in suffixes.split() or (beginning and re.match(beginning, start)):
            raise InputError(f"{path} is {name}, which is not read. {advice}")
    return Format.TEXT
