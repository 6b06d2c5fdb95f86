"""What an entry in the table of options can say."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

# Always the table's own class, which cannot be named here because it imports this file.
_Options = TypeVar("_Options")
_Value = TypeVar("_Value")


class DataFacts(NamedTuple):
    """What some defaults depend on.

    Attributes:
        rows: How many examples there are to train on.
        named_clients: How many clients the data names, if any.
        has_public_rows: Whether some rows were declared public.
        is_tabular: Whether an example is a vector of features, with one label.
        has_sequence_labels: Whether an example has a label for each step.
    """

    rows: int
    named_clients: int
    has_public_rows: bool
    is_tabular: bool
    has_sequence_labels: bool


@dataclasses.dataclass(frozen=True)
class Rule(Generic[_Options]):
    """When an option applies, and the refusal otherwise, with ``{}`` for its flag."""

    holds: Callable[[_Options], object]
    refusal: str


class Alternative(NamedTuple):
    """A second flag that gives an option's value in another form."""

    flag: str
    help: str
    parse: Callable[[str], object]
    metavar: str


@dataclasses.dataclass(frozen=True)
class Option(Generic[_Options]):
    """Everything that is known about one option, apart from its name and type.

    Attributes:
        help: Its line in ``--help``. A constant default is added to it.
        parse: Reads its text. Without one it is a switch, which is True or None.
        metavar: Stands for its value in ``--help``.
        section: The heading in ``--help`` that begins with this option.
        choices: The only values allowed.
        repeatable: Its values gather in a list.
        takes_objects: In Python it may be an object, such as a DataFrame or a model.
        single: Giving it twice is refused, since the user may mean both to count.
        alternative: Another flag for it. The two exclude each other.
        most: Its stated limit.
        default: A value, or a function of the options that were given or stand earlier
            in the table.
        default_from_data: Such a function that needs the data too.
        rules: Where one fails, the option is refused and gets no default.
        stored_as: How ``run.json`` keeps it. A setting must not change on resuming. A
            note may, and is taken up unless it is given again. None is not stored.
        in_older_runs: Its value in a run that was stored before the option existed.
    """

    help: str
    parse: Callable[[str], object] | None = None
    metavar: str | None = None
    _: dataclasses.KW_ONLY
    section: str | None = None
    choices: Sequence[str] | None = None
    repeatable: bool = False
    takes_objects: bool = False
    single: bool = False
    alternative: Alternative | None = None
    most: int | None = None
    default: Callable[[_Options], object] | str | float | Sequence[str] | None = None
    default_from_data: Callable[[_Options, DataFacts], object] | None = None
    rules: Sequence[Rule[_Options]] = ()
    stored_as: Literal["setting", "note"] | None = "setting"
    in_older_runs: object = None


def flag_of(name: str) -> str:
    """Return "--min-clients" for "min_clients"."""
    return "--" + name.replace("_", "-")


def required(value: _Value | None) -> _Value:
    """Return an option that the table's rules have made sure is set."""
    assert value is not None
    return value
