"""How a table's columns become features: fitted to some rows, and applied to any."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tff_secagg.data.checks import MAX_VALUES, Array
from tff_secagg.data.reading import LAYOUT_OPTIONS, Reading
from tff_secagg.data.tables.columns import Columns, categories, refuse_mixed_units
from tff_secagg.data.tables.opening import open_table
from tff_secagg.data.tables.table import Table
from tff_secagg.errors import InputError
from tff_secagg.support.atomic import write_bytes

FORMAT = 1
_BLOCK_ROWS = 2**14  # Columns are written far quicker into rows that are in the cache.


@dataclasses.dataclass(frozen=True)
class _Numbers:
    """One feature, and a second that flags the gaps if the fitted rows had any."""

    name: str
    mean: float
    flagged: bool

    @classmethod
    def fit(cls, name: str, values: Array) -> _Numbers:
        present = values[~np.isnan(values)].astype(np.float32)
        mean = 0.0
        if len(present):
            mean = float(present.mean(dtype=np.float64))
        return cls(name, mean, flagged=len(present) < len(values))

    @property
    def features(self) -> list[str]:
        if self.flagged:
            return [self.name, f"{self.name} is missing"]
        return [self.name]

    def encode(self, values: Array) -> Array:
        missing = np.isnan(values)
        filled = np.where(missing, self.mean, values)
        if self.flagged:
            return np.column_stack([filled, missing])
        return filled[:, None]

    def decode(self, x: Array) -> Array:
        if self.flagged:
            return np.where(x[:, 1] > 0, np.nan, x[:, 0])
        return x[:, 0]


@dataclasses.dataclass(frozen=True)
class _Categories:
    """One feature for each category, "" for gaps. An unknown one sets none of them."""

    name: str
    categories: list[str]

    @classmethod
    def fit(cls, name: str, values: Array) -> _Categories:
        return cls(name, sorted(set(values) - {None}))

    @property
    def features(self) -> list[str]:
        return [
            f"{self.name}={category}" if category else f"{self.name} is missing"
            for category in self.categories
        ]

    def encode(self, values: Array) -> Array:
        codes = pd.Index(self.categories, dtype=object).get_indexer(values)
        return np.asarray(codes[:, None] == np.arange(len(self.categories)))

    def decode(self, x: Array) -> Array:
        """Return each row's category, or None where it was unknown."""
        codes = np.column_stack([x, ~x.any(axis=1)]).argmax(axis=1)
        return np.asarray(np.array([*self.categories, None], object)[codes])


@dataclasses.dataclass(frozen=True, repr=False)
class Preprocessing:
    """What turns a table's rows into a model's input.

    ``load`` fits one to all of a table, and ``held_out_split`` fits it anew to the
    training rows. Either is the ``preprocessing`` of the `Examples`. It holds each
    numeric column's mean and each other column's categories, exactly as the
    fitted rows have them.

    Attributes:
        classes: The names of the classes, in the order of the model's scores.

    Example:
        >>> import pandas as pd
        >>> from tff_secagg import data
        >>> pets = pd.DataFrame({"fur": ["red", "grey"], "label": ["cat", "dog"]})
        >>> data.load(pets).preprocessing.write("preprocessing.json")
        >>> saved = data.Preprocessing.read("preprocessing.json")
        >>> saved.features, saved.apply(pd.DataFrame({"fur": ["red"]})).tolist()
        (('fur=grey', 'fur=red'), [[0.0, 1.0]])
    """

    _columns: tuple[_Numbers | _Categories, ...]
    classes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        columns, features = len(self._columns), len(self.features)
        return f"<Preprocessing: {columns} columns to {features} features>"

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the features, such as "age" and "job=nurse"."""
        return tuple(name for column in self._columns for name in column.features)

    @property
    def _sources(self) -> tuple[str, ...]:
        """For each feature, the name of the column that it comes from."""
        return tuple(column.name for column in self._columns for _ in column.features)

    @property
    def _numeric(self) -> tuple[str, ...]:
        """The names of the columns of numbers."""
        return tuple(c.name for c in self._columns if isinstance(c, _Numbers))

    @property
    def _categorical(self) -> tuple[str, ...]:
        """The names of the columns of categories."""
        return tuple(c.name for c in self._columns if isinstance(c, _Categories))

    def apply(
        self,
        table: str | os.PathLike[str] | pd.DataFrame,
        *,
        header: int | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        missing: Sequence[str] = (),
    ) -> Array:
        """Return the features of every row of a new table, which needs no labels.

        Args:
            table: A table file, or a DataFrame. Columns are matched by name.
            header: As for ``load``.
            separator: As for ``load``.
            decimal: As for ``load``.
            encoding: As for ``load``.
            missing: As for ``load``.

        Returns:
            A float32 array with one row for each of the table's.

        Raises:
            InputError: A column is absent, or holds text where it had numbers.
        """
        reading = Reading(
            header=header,
            separator=separator,
            encoding=encoding,
            missing=missing,
            keeps_empty_rows=True,
        )
        if isinstance(table, pd.DataFrame):
            reading.refuse("A DataFrame is no file", *LAYOUT_OPTIONS)
            cells = open_table("The DataFrame", table, reading)
        elif isinstance(table, str | os.PathLike):
            path = Path(table).expanduser()
            cells = open_table(str(path), path, reading, self._categorical)
        else:
            kind = type(table).__name__
            raise InputError(f"Expected a path or a DataFrame, not {kind}.")
        return self._encode(self._read(cells, decimal))

    def _read(self, cells: Table, decimal: str | None) -> dict[str, Array]:
        """Return a new table's columns, as `_encode` takes them."""
        reader = Columns(cells)
        found = {c.name: cells.find(c.name, "its own name") for c in self._columns}
        numeric = [found[name] for name in self._numeric]
        numbers = reader.numbers(numeric, decimal)
        cells.load_text(there for there in found.values() if there not in numbers)
        raw = {}
        for name, there in found.items():
            if there in numbers:
                refuse_mixed_units(there, [reader])
                raw[name] = numbers[there]
            else:
                raw[name] = categories(there, [cells])
        return raw

    def _new_categories(self, raw: Mapping[str, Array]) -> dict[str, list[str]]:
        """Return the values that the fitted rows lacked, by column."""
        found = {
            column.name: sorted(set(raw[column.name]) - {"", *column.categories})
            for column in self._columns
            if isinstance(column, _Categories)
        }
        return {name: values for name, values in found.items() if values}

    def write(self, path: str | os.PathLike[str]) -> None:
        """Save it as JSON."""
        columns = [dataclasses.asdict(column) for column in self._columns]
        content = {"format": FORMAT, "classes": self.classes, "columns": columns}
        write_bytes(path, json.dumps(content, indent=1).encode() + b"\n")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Preprocessing:
        """Open what `write` saved, such as a run's ``preprocessing.json``.

        Raises:
            InputError: The file is damaged, or of a newer format.
        """
        try:
            content = json.loads(Path(path).expanduser().read_bytes())
            if (version := content["format"]) == FORMAT:
                columns: list[_Numbers | _Categories] = []
                for saved in content["columns"]:
                    name = str(saved["name"])
                    if "categories" in saved:
                        values = list(map(str, saved["categories"]))
                        columns.append(_Categories(name, values))
                    else:
                        mean, flagged = float(saved["mean"]), bool(saved["flagged"])
                        columns.append(_Numbers(name, mean, flagged))
                return cls(tuple(columns), tuple(content["classes"]))
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{path} is damaged, or holds no preprocessing.") from None
        raise InputError(f"{path} has format {version}. Upgrade tff_secagg to read it.")

    @classmethod
    def _fit(cls, raw: Mapping[str, Array], classes: tuple[str, ...]) -> Preprocessing:
        """Fit to columns of floats, with NaN for gaps, or of text, with ""."""
        columns: list[_Numbers | _Categories] = []
        for name, values in raw.items():
            if values.dtype == object:
                columns.append(_Categories.fit(name, values))
            else:
                columns.append(_Numbers.fit(name, values))
        return cls(tuple(columns), classes)

    def _check_size(self, rows: int) -> None:
        if rows * len(self.features) > MAX_VALUES:
            raise InputError(
                f"{rows:,} rows of {len(self.features):,} features are over the limit "
                f"of {MAX_VALUES:,} values. Leave columns out with `ignore=`."
            )

    def _encode(self, raw: Mapping[str, Array]) -> Array:
        count = len(next(iter(raw.values())))
        self._check_size(count)
        x = np.empty((count, len(self.features)), np.float32)
        for start in range(0, len(x), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            for column, part in zip(self._columns, self._parts(x[rows]), strict=True):
                part[:] = column.encode(raw[column.name][rows])
        return x

    def _decode(self, x: Array) -> dict[str, Array]:
        """Return the columns that gave these features."""
        return {
            column.name: column.decode(part)
            for column, part in zip(self._columns, self._parts(x), strict=True)
        }

    def _refit(self, x: Array, rows: Array) -> tuple[Preprocessing, Array]:
        """Decode ``x``, fit a new preprocessing to ``rows``, and encode all again."""
        raw = self._decode(x)
        fitted = self._fit({name: raw[name][rows] for name in raw}, self.classes)
        return fitted, fitted._encode(raw)

    def _parts(self, x: Array) -> list[Array]:
        """Return each column's features, as views of ``x``."""
        ends = np.cumsum([len(column.features) for column in self._columns])
        return np.split(x, ends[:-1], axis=1)
