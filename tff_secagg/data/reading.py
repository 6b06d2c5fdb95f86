"""The options by which data is read."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from tff_secagg.data.labels import check_task
from tff_secagg.errors import InputError
from tff_secagg.support import checks

LAYOUT_OPTIONS = ("header", "separator", "encoding")
TABLE_OPTIONS = ("header", "separator", "categorical", "keep", "missing")
COLUMN_OPTIONS = ("label", "client", "ignore")


@dataclasses.dataclass(frozen=True)
class Reading:
    """The arguments of `load`, which documents them.

    Attributes:
        earlier_rules: Read as the release did that stored a run. A run knows its data
            by a digest of the arrays, so it resumes only if they come out the same.
        code_page: The encoding of a file that would otherwise pass for Windows-1252.
        keeps_empty_rows: Whether a row of empty cells between others counts.
    """

    label: str | None = None
    client: str | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    keep: Sequence[str] | bool = ()
    task: str | None = None
    header: int | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    missing: Sequence[str] = ()
    earlier_rules: bool = False
    code_page: str | None = None
    keeps_empty_rows: bool = False

    def __post_init__(self) -> None:
        if self.task is not None:
            check_task(self.task)
        checks.store(
            self,
            ignore=_names("ignore", self.ignore),
            categorical=_names("categorical", self.categorical),
            missing=_names("missing", self.missing),
        )
        if not isinstance(self.keep, bool):
            checks.store(self, keep=_names("keep", self.keep))

    @property
    def label_task(self) -> str | None:
        """The task by which labels are judged. None refuses those that look wrong."""
        if self.earlier_rules:  # The stored run's labels have been accepted once.
            return self.task or "classification"
        return self.task

    def refuse(self, what: str, *options: str) -> None:
        """Refuse these options if they were given, since they do not apply."""
        for name in options:
            value = getattr(self, name)
            if name == "keep" and isinstance(value, bool):
                continue  # It names no column.
            if value not in (None, "", ()):
                raise InputError(f"{what}, so leave `{name}=` out.")


def _names(argument: str, given: object) -> tuple[str, ...]:
    """Take one name for a list of one."""
    if isinstance(given, str | int | float):
        return (str(given),)
    if not isinstance(given, Iterable):
        raise InputError(f"{argument} must be a word or a list of them, not {given!r}.")
    return tuple(map(str, given))
