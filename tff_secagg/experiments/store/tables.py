"""``metrics.csv``, and the other tables that are made from a run's rounds."""

from __future__ import annotations

import contextlib
import csv
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tff_secagg.errors import InputError
from tff_secagg.experiments.store.journal import Record, Row
from tff_secagg.support.text import decode_text

if TYPE_CHECKING:
    import pandas as pd

METRICS = "metrics.csv"
# These must hold numbers, and are known in any case, since people retype headers.
_USUAL_COLUMNS = frozenset(
    {"round", "epsilon", "upload_bytes", "download_bytes", "total_bytes"}
    | {"test_accuracy", "train_accuracy", "test_loss", "train_loss"}
    | {"clipping_norm", "zeroing_norm", "clipped_count", "zeroed_count"}
)
_FORMULA_STARTS = ("=", "+", "-", "@")


def columns_of(history: Iterable[Row]) -> list[str]:
    """Return the names in all rows. A new one goes after its left neighbour."""
    columns = ["round"]
    for names in dict.fromkeys(tuple(row) for row in history):
        position = 0
        for name in names:
            if name not in columns:
                columns.insert(position, name)
            position = columns.index(name) + 1
    return columns


def metrics_csv(columns: list[str], rows: Sequence[Row], *, header: bool) -> bytes:
    """Return lines of ``metrics.csv``."""
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    if header:
        writer.writerow({name: _header_of(name) for name in columns})
    writer.writerows(rows)
    return text.getvalue().encode()


def read_metrics(path: Path) -> pd.DataFrame:
    """Read ``metrics.csv``, which a spreadsheet may have saved again in its own way."""
    import pandas as pd

    text = decode_text(path.read_bytes(), path)
    separator, decimal = ",", "."
    if not text.startswith("round,"):
        header = text.partition("\n")[0]
        separator = max(",;\t", key=header.count)
    if separator == ";" and "." not in text:
        decimal = ","
    try:
        history = pd.read_csv(
            io.StringIO(text),
            decimal=decimal,
            sep=separator,
            float_precision="round_trip",
        ).dropna(how="all")
        history = history.rename(columns={h: _name_of(h, history) for h in history})
        usual = [name for name in history if name in _USUAL_COLUMNS]
        history[usual] = history[usual].apply(pd.to_numeric)
    except ValueError as error:
        reason = str(error).strip()
        raise InputError(f"{path} is not a table of numbers ({reason}).") from None
    if "round" not in history:
        raise InputError(f"{path} has no column called round in its first line.")
    return history


def clients_table(records: Iterable[Record]) -> pd.DataFrame:
    """Return a row for each client in each round that it was drawn for."""
    import pandas as pd

    rows, staleness = [], []
    for record in records:
        cheated = frozenset(record.attackers)
        rows += [
            (record.metrics["round"], client, outcome, client in cheated)
            for outcome, clients in record.clients.items()
            for client in clients
        ]
        staleness += record.staleness
    table = pd.DataFrame(rows, columns=["round", "client", "outcome", "attacker"])
    if staleness:  # The training was buffered.
        counted = table.outcome == "counted"
        table["staleness"] = pd.Series(staleness, table.index[counted])
        updates = counted.groupby(table.client, sort=False).transform("sum")
        table["share"] = updates / counted.sum()
    return table


def as_cell(text: str) -> str:
    """Write as a JSON string any text that a spreadsheet would run as a formula."""
    risky = text.lstrip().startswith((*_FORMULA_STARTS, '"')) or not text.isprintable()
    if risky or ";" in text:
        # Many spreadsheets split at semicolons, after which a formula could start.
        return json.dumps(text).replace(";", r"\u003b")
    return text


def _header_of(name: str) -> str:
    cell = as_cell(name)
    if _name_of(cell, ()) != name:  # It would be misread as a usual column.
        return json.dumps(name)
    return cell


def _name_of(header: str, headers: Iterable[object]) -> str:
    if header.startswith('"'):
        with contextlib.suppress(ValueError):
            return str(json.loads(header))
    usual = header.strip().lower()
    if usual in _USUAL_COLUMNS and usual not in headers:
        return usual
    return header
