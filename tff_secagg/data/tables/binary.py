"""Reads workbooks, Parquet and Stata files with pandas, within the limits on size."""

from __future__ import annotations

import contextlib
import csv
import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from tff_secagg.bridge import extras
from tff_secagg.data import text_files
from tff_secagg.data.checks import MAX_VALUES, some
from tff_secagg.data.labels import EITHER_WAY
from tff_secagg.errors import InputError

# A sheet's reader takes 32 bytes for each cell of its range, the empty ones too.
MAX_SHEET_CELLS = 2**26
_LAST_CELL = re.compile(rb'dimension ref="(?:\w+:)?([A-Z]{1,3})(\d{1,9})"')


def read_sheet(path: Path) -> tuple[str, list[str]]:
    """Say which sheet of a workbook has the table, and return it as lines of CSV.

    A sheet has titles, totals and numbers typed as text, just as a CSV file has. As
    CSV it is read by the same rules.
    """
    extras.require("tables", "Reading a workbook", "python_calamine")
    with _reading(path, "workbook"):
        _check_workbook_size(path)
        with path.open("rb") as file:  # By its name, pandas would trust the suffix.
            sheets = pd.read_excel(
                file,
                sheet_name=None,
                header=None,
                dtype=object,
                na_filter=False,
                engine="calamine",
            )
    filled = [name for name, sheet in sheets.items() if not sheet.empty]
    if not filled:
        raise InputError(f"{path} is empty.")
    # Beside a table, a sheet with a single column holds notes.
    tables = [name for name in filled if (sheets[name] != "").any().sum() > 1] or filled
    if len(tables) > 1:
        raise InputError(
            f"{path} has the sheets {some(map(repr, tables))}. Save each table as a "
            "file of its own, or pass what `pandas.read_excel` reads of them."
        )
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in sheets[tables[0]].itertuples(index=False):
        writer.writerow(map(_spelt, row))
    said = f"the sheet {tables[0]!r}"
    if notes := [name for name in filled if name not in tables]:
        said += f"; skipped, with one column: {some(map(repr, notes))}"
    return said, text.getvalue().split("\n")


def _spelt(cell: object) -> str:
    text = str(cell).replace("\r", " ").replace("\0", " ")
    if isinstance(cell, float) and EITHER_WAY.fullmatch(text):
        return f"{text}0"  # So that the number 1.234 cannot pass for 1,234.
    return text


def _check_workbook_size(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        _check_bytes(path, sum(member.file_size for member in archive.infolist()))
        for name in archive.namelist():
            with archive.open(name) as member:
                last = _LAST_CELL.search(member.read(4096))
            if last and _column_number(last[1]) * int(last[2]) > MAX_SHEET_CELLS:
                raise InputError(
                    f"{path} reaches to the cell {(last[1] + last[2]).decode()}, which "
                    f"is over the limit of {MAX_SHEET_CELLS:,} cells. Save it as CSV."
                )


def _column_number(letters: bytes) -> int:
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number


def read_parquet(path: Path) -> pd.DataFrame:
    """Read a Parquet file. An index that has a name becomes a column."""
    extras.require("tables", "Reading Parquet", "pyarrow")
    import pyarrow.parquet

    with _reading(path, "Parquet file"):
        stored = pyarrow.parquet.read_metadata(path)
        groups = map(stored.row_group, range(stored.num_row_groups))
        _check_bytes(path, sum(group.total_byte_size for group in groups))
        if stored.num_rows * stored.num_columns > MAX_VALUES:
            raise InputError(f"{path} is over the limit of {MAX_VALUES:,} cells.")
        frame = pd.read_parquet(path, engine="pyarrow")
        named = [name for name in frame.index.names if name and name not in frame]
        return frame.reset_index(named)


def read_stata(path: Path) -> pd.DataFrame:
    """Read a Stata file. Values that have labels become those."""
    with _reading(path, "Stata file"):
        return pd.read_stata(path, compression=None)


def _check_bytes(path: Path, size: int) -> None:
    if size > text_files.MAX_TEXT_BYTES:
        raise InputError(
            f"{path} is over the limit of {text_files.MAX_TEXT_BYTES >> 20} MiB, "
            "unpacked. Pass it as a DataFrame, or save the data as NPZ."
        )


@contextlib.contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    _check_bytes(path, path.stat().st_size)
    try:
        yield
    except (InputError, ImportError):
        raise
    except Exception as error:  # Each reader has errors of its own for bad bytes.
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} cannot be read as a {what}: {cause}") from None
