"""`load` tells the formats apart, and hands each to its module in ``formats/``."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from tff_secagg.data.checks import LeftOutWarning
from tff_secagg.data.examples import Examples
from tff_secagg.data.formats.array_sites import array_sites, part_examples
from tff_secagg.data.reading import (
    COLUMN_OPTIONS,
    LAYOUT_OPTIONS,
    TABLE_OPTIONS,
    Reading,
)
from tff_secagg.data.sources import Parts, Source, parts_of

__all__ = ["Source", "load", "load_digits", "read", "read_parts", "refuse_idle_options"]


def load(
    path: Source,
    *,
    label: str | None = None,
    client: str | None = None,
    ignore: Sequence[str] = (),
    decimal: str | None = None,
    task: str | None = None,
    header: int | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    categorical: Sequence[str] = (),
    keep: Sequence[str] | bool = (),
    missing: Sequence[str] = (),
) -> Examples:
    """Load a table, arrays, or the data of several sites.

    Features become float32. Arrays of unsigned bytes are taken for images and divided
    by 255; nothing else is scaled. A table's text becomes categories, and its gaps are
    filled and flagged. Identifiers, free text and rows without a label are left out,
    with a warning.

    Args:
        path: A table file (CSV, TSV, Excel, Parquet or Stata), an NPZ file, a folder of
            IDX files, LEAF's JSON, a DataFrame, a tuple ``(x, y)`` or `Examples`. Or
            sites, each of which is one client: a folder of files, a list, or a mapping
            from their names to any of those. Their columns are matched by name.
        label: The column or array of labels, if it is not called label, target or
            class (in an NPZ file, also y).
        client: The column or array that names each row's client, if it is not called
            client or client_id.
        ignore: Columns or arrays that are not features.
        decimal: A table's decimal mark, "." or ",", where its numbers leave that open.
        task: "classification" or "regression". By default the first, but labels that
            look like measurements are then refused.
        header: The number of the row that names the columns, from 1. ``False`` says
            that there is none, and calls them "1", "2" and so on. By default it is the
            first full row.
        separator: The character between cells, if not the one that the rows suggest.
        encoding: The text's, unless it is UTF-8 or Windows-1252, or starts with a
            byte-order mark.
        categorical: Columns whose values are categories, whatever they look like.
        keep: Columns to use although they look like identifiers or free text, or
            ``True`` for all.
        missing: Further words or numbers that stand for a gap in a table, such as
            "unknown" or -999.

    Returns:
        The examples, with their classes in natural order. Their ``summary`` says what
        was read.

    Raises:
        InputError: If the file is missing, damaged, too large or ambiguous. The
            message names the row and column where there is one.

    Example:
        >>> import numpy as np
        >>> from tff_secagg import data
        >>> np.savez("pets.npz", x=[[5.5], [24.0]], kind=["cat", "dog"])
        >>> data.load("pets.npz", label="kind").classes
        ('cat', 'dog')
        >>> sites = {"north": ([[5.5]], ["cat"]), "south": ([[24.0]], ["dog"])}
        >>> data.load(sites).clients.tolist()
        ['north', 'south']
    """
    reading = Reading(
        label=label,
        client=client,
        ignore=ignore,
        categorical=categorical,
        keep=keep,
        task=task,
        header=header,
        separator=separator,
        decimal=decimal,
        encoding=encoding,
        missing=missing,
    )
    return read(path, reading)


def read(source: Source, reading: Reading) -> Examples:
    """Do what `load` does."""
    parts = parts_of(source, reading.earlier_rules)
    refuse_idle_options(parts, reading)
    examples = read_parts(parts, reading)
    # A subfolder or a JSON file could hold a site's rows.
    for name in parts.skipped:
        if name.endswith(("/", ".json")) and not name.startswith((".", "_")):
            message = f"{parts.name}: Left out: {name}, which is no table file."
            warnings.warn(message, LeftOutWarning, stacklevel=3)
    return examples


def read_parts(parts: Parts, reading: Reading) -> Examples:
    """Read a source that has been divided into its sites."""
    if parts.are_tables:
        # This imports pandas, which is slow.
        from tff_secagg.data.formats.table import open_stack, table_examples

        examples = table_examples(open_stack(parts, reading), reading)
    elif parts.sites is None:
        return part_examples(parts.parts[0], reading)
    else:
        examples = array_sites(parts, reading)
    summary = "\n  ".join([examples.summary, *parts.notes])
    return examples._with(examples.preprocessing, summary)


def refuse_idle_options(parts: Parts, reading: Reading) -> None:
    """Refuse the options that apply to no part of data in memory."""
    if parts.paths:
        return
    reading.refuse(f"{parts.name} is no file", *LAYOUT_OPTIONS)
    if all(isinstance(part.content, tuple) for part in parts.parts):
        reading.refuse("The labels of a pair are its y", "label")
    if all(isinstance(part.content, Examples) for part in parts.parts):
        # `task` may say what the examples say.
        options = *COLUMN_OPTIONS, *TABLE_OPTIONS, "decimal"
        reading.refuse("Examples have been read already", *options)
    elif not parts.are_tables:
        reading.refuse(f"{parts.name} has no columns", *COLUMN_OPTIONS, *TABLE_OPTIONS)


def load_digits() -> Examples:
    """Return scikit-learn's 1,797 handwritten digits, as 8 × 8 images from 0 to 1.

    They are the test part of "Optical Recognition of Handwritten Digits" by E. Alpaydin
    and C. Kaynak, from the UCI Machine Learning Repository.

    Returns:
        The images and their labels. Nothing is downloaded.

    Example:
        >>> from tff_secagg import data
        >>> data.load_digits()
        <Examples: 1797 rows of shape (8, 8), 10 classes>
    """
    import sklearn.datasets

    digits = sklearn.datasets.load_digits()
    images = (digits.images / 16).astype(np.float32)
    return Examples(images, digits.target.astype(np.int32))
