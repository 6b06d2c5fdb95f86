"""Times everything that users call, at a small and a large size, beside a floor.

    python -m benchmarks.everything [NAME ...]

A name chooses the rows whose names contain it. `timing.py` has the method, and each of
the other modules has the rows for one part of the package.
"""

from __future__ import annotations

import dataclasses
import importlib
import os
import sys
from collections.abc import Sequence

from benchmarks.everything.timing import Comparison, Row, compare
from benchmarks.measure import save

_PARTS = ("aggregators", "protocols", "processes", "files", "studies", "commands")


def main(names: Sequence[str] = ()) -> None:
    rows = _chosen_rows(names)
    print("| Work | Sizes | Small | Large | Floor | Small ÷ floor | Large ÷ floor |")
    print("|---|---|--:|--:|---|--:|--:|")
    results = {}
    for row in rows:
        small, large = (compare(row, size) for size in row.sizes)
        print(_line(row, small, large), flush=True)
        results[row.name] = [dataclasses.asdict(small), dataclasses.asdict(large)]
    save("everything-chosen" if names else "everything", results)


def _chosen_rows(names: Sequence[str]) -> list[Row]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Before TensorFlow is imported.
    rows: list[Row] = []
    for part in _PARTS:
        rows += importlib.import_module(f"{__name__}.{part}").ROWS
    for name in names:
        if not any(name in row.name for row in rows):
            known = "\n".join(row.name for row in rows)
            sys.exit(f"No row's name contains {name!r}. The rows are:\n{known}")
    if not names:
        return rows
    return [row for row in rows if any(name in row.name for name in names)]


def _line(row: Row, small: Comparison, large: Comparison) -> str:
    cells = [
        row.name,
        f"{small.size:,}; {large.size:,} {row.unit}",
        _duration(small.work.wall),
        _duration(large.work.wall),
        row.floor,
        _ratio(small),
        _ratio(large),
    ]
    return f"| {' | '.join(cells)} |"


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    if seconds >= 0.01:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds * 1000:.1f} ms"


def _ratio(comparison: Comparison) -> str:
    ratio = comparison.work.wall / comparison.floor.wall
    if ratio >= 10:
        return f"{ratio:,.0f}×"
    return f"{ratio:.1f}×"
