"""Small tables for the terminal and for Jupyter."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence

from tabulate import tabulate


def _text(cell: object) -> str:
    if isinstance(cell, numbers.Integral) and not isinstance(cell, bool):
        return f"{int(cell):,}"
    if isinstance(cell, float):
        return f"{cell:,.2f}"
    return str(cell)


def _alignment(column: Iterable[object]) -> str:
    if any(isinstance(cell, numbers.Real) for cell in column):
        return "right"
    return "left"


def text_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out rows in columns, with numbers to the right. Text is never parsed."""
    lines = [headers, *rows]
    sides = [_alignment(column) for column in zip(*lines, strict=True)]
    # tabulate pads each of its `headers` by two spaces, with no argument to stop that,
    # and our widest tables would then wrap. So the header goes in as a first row, and
    # the rule that tabulate draws above it is moved below it.
    texts = [list(map(_text, line)) for line in lines]
    table = tabulate(texts, colalign=sides, disable_numparse=True)
    rule, header, *body, _ = table.split("\n")
    return "\n".join([header, rule, *body])


def html_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return an HTML table in which every cell is escaped."""
    texts = [list(map(_text, row)) for row in rows]
    return str(tabulate(texts, headers, "html", stralign=None, disable_numparse=True))
