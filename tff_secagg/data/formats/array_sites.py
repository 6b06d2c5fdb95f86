"""Examples from the parts of a source that are not tables, for one site or several."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tff_secagg.data.checks import MAX_VALUES, Array
from tff_secagg.data.examples import Examples
from tff_secagg.data.formats import array_files, leaf
from tff_secagg.data.formats.arrays import DIVIDED, Arrays, array_examples, describe
from tff_secagg.data.labels import encode_labels, refuse_words_beside_numbers
from tff_secagg.data.reading import COLUMN_OPTIONS, TABLE_OPTIONS, Reading
from tff_secagg.data.sources import Part, Parts, holds_idx, leaf_files
from tff_secagg.errors import InputError


def part_arrays(part: Part, reading: Reading, *, labelled: bool) -> Arrays:
    """Return the arrays of a path, a pair or a bare array, as they are stored."""
    content = part.content
    if isinstance(content, Path):
        return _read_path(content, reading, labelled)
    if isinstance(content, tuple):
        xs = [_as_array(part.name, "x", content[0])]
        if not labelled:
            return Arrays(part.name, xs, [])
        return Arrays(part.name, xs, [_as_array(part.name, "y", content[1])])
    if labelled:
        raise InputError(f"{part.name} has no labels. Give a tuple (x, y).")
    return Arrays(part.name, [np.asarray(content)], [])


def _as_array(source: str, name: str, values: object) -> Array:
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"{source}: the rows of {name} differ in shape.") from None


def _read_path(path: Path, reading: Reading, labelled: bool) -> Arrays:
    if holds_idx(path):
        what = f"{path} holds IDX files, which have no columns"
        reading.refuse(what, *COLUMN_OPTIONS, *TABLE_OPTIONS, "encoding")
        return array_files.read_idx_folder(path, labelled=labelled)
    if leaf_files(path):
        reading.refuse(f"{path} is JSON", *COLUMN_OPTIONS, *TABLE_OPTIONS)
        return leaf.read_leaf(path, reading.encoding, labelled=labelled)
    if path.suffix.lower() != ".npz":
        raise InputError(f"{path} is one IDX file. Give the folder that holds it.")
    reading.refuse(f"{path} holds arrays", *TABLE_OPTIONS, "encoding")
    return array_files.read_npz_file(path, reading, labelled=labelled)


def part_examples(part: Part, reading: Reading) -> Examples:
    """Return the examples of one part."""
    if not isinstance(part.content, Examples):
        arrays = part_arrays(part, reading, labelled=True)
        return array_examples(arrays, reading.label_task)
    if reading.task not in (None, part.content.task):
        raise InputError(
            f"{part.name}: the task is {part.content.task}, so leave `task=` out."
        )
    return part.content


def array_sites(parts: Parts, reading: Reading) -> Examples:
    """Join the examples of several sites. Their classes are matched by name."""
    reading.refuse("Each site is one client", "client")
    sites, values = [], 0
    for part in parts.parts:
        own = reading
        if not isinstance(part.content, Examples):
            # Whether labels look wrong is judged once, by those of all sites.
            own = dataclasses.replace(reading, task=reading.task or "classification")
        sites.append(part_examples(part, own))
        if (values := values + sites[-1].x.size) > MAX_VALUES:
            raise InputError(
                f"{parts.name} is over the limit of {MAX_VALUES:,} values."
            )
    _refuse_differences(parts.parts, sites)
    first, sizes = sites[0], [len(site) for site in sites]
    y, classes = _joined_labels(parts.parts, sites, reading.label_task)
    held_out = None
    if first.held_out is not None:
        held_out = np.concatenate([np.asarray(site.held_out) for site in sites])
    examples = Examples(
        np.concatenate([site.x for site in sites]),
        y,
        classes,
        np.repeat(np.array(parts.sites, object), sizes),
        first.columns,
        held_out,
        first.task,
    )
    preprocessing = None
    if first.preprocessing is not None:
        preprocessing = dataclasses.replace(first.preprocessing, classes=classes)
    summary = describe(examples, parts.name, DIVIDED in first.summary)
    return examples._with(preprocessing, summary)


def _traits(site: Examples) -> dict[str, object]:
    """Return what all sites must have in common, by its name in a message."""
    return {
        "the features' shape": site.x.shape[1:],
        "the labels' shape": site.y.shape[1:],
        "the task": site.task,
        "having a test part": site.held_out is not None,
        "being unsigned bytes": DIVIDED in site.summary or site.x.dtype == np.uint8,
    }


def _refuse_differences(parts: Sequence[Part], sites: Sequence[Examples]) -> None:
    first = sites[0]
    for part, site in zip(parts, sites, strict=True):
        both = f"{part.name} and {parts[0].name}"
        if site.columns != first.columns or _fitted(site) != _fitted(first):
            raise InputError(
                f"{both} have other columns, or were encoded apart. Give the tables "
                "themselves, so that all are encoded alike."
            )
        for (what, own), usual in zip(
            _traits(site).items(), _traits(first).values(), strict=True
        ):
            if own != usual:
                raise InputError(f"{both} differ in {what}: {own} and {usual}.")


def _fitted(site: Examples) -> object:
    return site.preprocessing and site.preprocessing._columns


def _joined_labels(
    parts: Sequence[Part], sites: Sequence[Examples], task: str | None
) -> tuple[Array, tuple[str, ...]]:
    longest = max((site.classes for site in sites), key=len)
    are_given = all(isinstance(part.content, Examples) for part in parts)
    agree = all(site.classes == longest[: len(site.classes)] for site in sites)
    if agree and (are_given or not longest or sites[0].y.ndim > 1):
        return np.concatenate([site.y for site in sites]), longest
    if sites[0].y.ndim > 1:
        raise InputError("The sites' sequences must all name their classes alike.")
    if are_given:
        task = "classification"
    if task is None:
        named = zip(parts, sites, strict=True)
        refuse_words_beside_numbers({part.name: site.classes for part, site in named})
    starts = np.cumsum([0, *map(len, sites)])

    def place(row: int) -> str:
        at = int(np.searchsorted(starts, row, "right")) - 1
        return f"{parts[at].name}, row {row - starts[at]} (counting from 0)"

    names = [np.array(site.classes, object)[site.y] for site in sites]
    return encode_labels(np.concatenate(names), place, task)
