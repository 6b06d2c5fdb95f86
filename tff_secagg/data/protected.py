"""Loads data for a private run: public rows say how the protected ones are read.

Whatever is fitted to data gives that data away. A column's mean, its categories, the
list of classes and even whether a column holds numbers all end up in the saved model.
So here they come from the public rows alone, and each protected row is then encoded on
its own. Two files that differ in one row give inputs that differ in one row.

The names of the clients count as public, since they are the run's population.

An error may depend on protected rows, since a run that is refused publishes nothing.
"""

from __future__ import annotations

from pathlib import Path

from tff_secagg.data.examples import Examples
from tff_secagg.data.protected_arrays import load_protected_arrays
from tff_secagg.data.protected_rows import Declaration, ProtectedData
from tff_secagg.data.reading import Reading
from tff_secagg.data.sources import Parts, Source, parts_of
from tff_secagg.errors import InputError

__all__ = ["Declaration", "ProtectedData", "Reading", "load_protected"]


def load_protected(
    source: Source, declaration: Declaration, reading: Reading
) -> ProtectedData:
    """Load any source, and fit all that must be fitted to the public rows."""
    parts = parts_of(source, reading.earlier_rules)
    _refuse_fitted_examples(parts)
    public = None
    if declaration.public is not None:
        public = parts_of(declaration.public, reading.earlier_rules)
        _check_public(parts, public)
    if not parts.are_tables:
        return load_protected_arrays(parts, public, declaration, reading)
    # This imports pandas, which is slow.
    from tff_secagg.data.protected_tables import load_protected_tables

    return load_protected_tables(parts, public, declaration, reading)


def _refuse_fitted_examples(parts: Parts) -> None:
    for part in parts.parts:
        if isinstance(part.content, Examples) and part.content.preprocessing:
            raise InputError(
                f"{part.name}: the means and categories have been fitted to these rows "
                "already, and must come from the public ones. Give the table itself."
            )


def _check_public(parts: Parts, public: Parts) -> None:
    """Refuse public data that cannot stand for the protected data."""
    if parts.are_tables != public.are_tables:
        raise InputError(f"Of {parts.name} and {public.name}, only one is a table.")
    protected = {_identity(part.content): part for part in parts.parts}
    for part in public.parts:
        if same := protected.get(_identity(part.content)):
            raise InputError(
                f"`public=` names the data itself, so nothing of {same.name} is "
                "protected."
            )


def _identity(content: object) -> tuple[int, ...]:
    if isinstance(content, Path):
        status = content.stat()
        return status.st_dev, status.st_ino
    if isinstance(content, tuple):
        return (id(content[0]),)
    return (id(content),)
