"""`load` tells the formats apart, and hands each to its module in ``formats/``."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tff_secagg.data.examples import Examples, check_task
from tff_secagg.data.formats import arrays, leaf
from tff_secagg.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def load(
    path: str | os.PathLike[str] | pd.DataFrame,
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
) -> Examples:
    """Load a CSV or TSV table, a DataFrame, an NPZ file, IDX files or LEAF's JSON.

    Features become float32. Arrays of unsigned bytes are taken for images and divided
    by 255; nothing else is scaled. A table's text becomes categories, and its gaps are
    filled and flagged. Identifiers, free text and rows without a label are left out,
    with a warning.

    Args:
        path: The file, folder or DataFrame.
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
    """
    if task is not None:
        check_task(task)
    ignore, categorical = _names(ignore), _names(categorical)
    kept = [] if isinstance(keep, bool) else _names(keep)
    layout = {"header": header, "separator": separator}
    columns = {"label": label, "client": client, "ignore": ignore}
    for_tables = {**layout, "categorical": categorical, "keep": kept}
    if isinstance(path, str | os.PathLike):
        path = Path(path).expanduser()
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        is_idx = path.is_dir() and any(path.glob("*[uU][bB][yY][tT][eE]*"))
        if not is_idx and (parts := leaf.leaf_files(path)):
            _refuse(f"{path} is JSON", **columns, **for_tables)
            return leaf.load_leaf(path, parts, encoding, task)
        if path.is_dir():
            what = f"{path} is a folder, and IDX files have no columns"
            _refuse(what, **columns, **for_tables, encoding=encoding)
            return arrays.load_idx(path, task)
        if path.suffix.lower() == ".npz":
            _refuse(f"{path} holds arrays", **for_tables, encoding=encoding)
            return arrays.load_npz(path, label, client, ignore, task)
        if path.suffix.lower() in _SPREADSHEETS:
            raise InputError(f"{path} is a workbook. Save the sheet as CSV.")
        if "ubyte" in path.name:
            raise InputError(f"{path} is one IDX file. Give the folder that holds it.")

    # These import pandas, which is slow.
    from tff_secagg.data.formats.table import table_examples, text_columns
    from tff_secagg.data.tables.files import open_table

    as_text = text_columns(label, client, categorical)
    table = open_table(path, header, separator, encoding, as_text)
    return table_examples(
        table,
        label=label,
        client=client,
        ignore=ignore,
        keep=keep is True or kept,
        categorical=categorical,
        decimal=decimal,
        task=task,
    )


def is_table(path: Path) -> bool:
    """Tell whether `load` reads a path as a table."""
    name = path.name.lower()
    is_other = name.endswith((".npz", *_SPREADSHEETS)) or "ubyte" in name
    return not (is_other or path.is_dir() or leaf.leaf_files(path))


def _names(given: Sequence[str]) -> list[str]:
    """Take one name for a list of one."""
    if isinstance(given, str | int):
        return [given]
    return list(given)


def _refuse(what: str, **options: object) -> None:
    """Refuse the options that do not apply to a format, if they were given."""
    for name, value in options.items():
        if value not in (None, "", []):
            raise InputError(f"{what}, so leave `{name}=` out.")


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
