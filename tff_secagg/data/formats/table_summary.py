"""Says how tables were read, and in what a site differs from the others."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from tff_secagg.data.checks import Array, counted, some
from tff_secagg.data.examples import Examples
from tff_secagg.data.tables.stack import Stack


def describe(stack: Stack, raw: Mapping[str, Array], examples: Examples) -> list[str]:
    """Return the lines of a summary. ``raw`` has the columns that became features."""
    notes = [f"Read {counted(len(examples), 'row')} of {stack.source}"]
    if stack.sites is None:
        notes += stack.tables[0].notes
    else:
        notes += _describe_sites(stack, stack.sites)
    notes += _describe_columns(raw)
    if stack.sites is not None:
        notes += _describe_empty_columns(stack, stack.sites, raw)
    notes += _describe_labels(stack, examples)
    if stack.client is not None and examples.clients is not None:
        notes.append(f"Clients: {len(set(examples.clients)):,} in {stack.client!r}")
    return notes


def _describe_sites(stack: Stack, sites: Sequence[str]) -> list[str]:
    sizes, holders = [], collections.defaultdict(list)
    for site, table in zip(sites, stack.tables, strict=True):
        sizes.append(f"{site!r} ({len(table.rows):,})")
        for note in table.notes:
            holders[note].append(repr(site))
    notes = [f"Sites: {some(sizes)}"]
    for note, names in holders.items():
        if len(names) == len(sites):
            notes.append(note)
        else:
            notes.append(f"{note} (at {some(names, 6)})")
    return notes


def _gaps(values: Array) -> Array:
    if values.dtype == object:
        return np.asarray(values == "")
    return np.asarray(np.isnan(values))


def _describe_columns(raw: Mapping[str, Array]) -> list[str]:
    numbers, categories, gaps = [], [], []
    for name, values in raw.items():
        if values.dtype == object:
            categories.append(f"{name!r} ({len(set(values) - {''}):,})")
        else:
            numbers.append(repr(name))
        if missing := np.count_nonzero(_gaps(values)):
            gaps.append(f"{missing:,} in {name!r}")
    lines = {"Numbers": numbers, "Categories": categories, "Gaps, filled": gaps}
    return [f"{title}: {some(items)}" for title, items in lines.items() if items]


def _describe_empty_columns(
    stack: Stack, sites: Sequence[str], raw: Mapping[str, Array]
) -> list[str]:
    empty = []
    for name, values in raw.items():
        for site, gaps in zip(sites, stack.by_table(_gaps(values)), strict=True):
            if gaps.all():
                empty.append(f"{name!r} at {site!r}")
    if not empty:
        return []
    return [f"Only gaps: {some(empty)}"]


def _describe_labels(stack: Stack, examples: Examples) -> list[str]:
    y, label = examples.y, stack.label
    if examples.task == "regression":
        return [f"Target: {label!r}, from {y.min():g} to {y.max():g}"]
    sizes = np.bincount(y)
    classes = (f"{c!r} ({n:,})" for c, n in zip(examples.classes, sizes, strict=True))
    notes = [f"Classes of {label!r}: {some(classes)}"]
    if len(alone := np.flatnonzero(sizes[y] == 1)):
        notes.append(f"Alone in its class: row {some(stack.row_numbers(alone), 6)}")
    return notes
