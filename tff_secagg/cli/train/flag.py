"""What an entry in the table of flags can say, and how its text is read."""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

_Value = TypeVar("_Value")
Default = Callable[[argparse.Namespace], object] | str | float | Sequence[str] | None


class Rule(NamedTuple):
    """When a flag applies, and the refusal otherwise, with ``{}`` for the flag."""

    holds: Callable[[argparse.Namespace], object]
    refusal: str


@dataclasses.dataclass(frozen=True)
class Flag:
    """Everything that ``train`` knows about one flag.

    Attributes:
        spelling: As it is typed.
        help: Its line in ``--help``. A constant default is added to it.
        parse: Reads its text. Without one it is a switch, which is True or None.
        metavar: Stands for its value in ``--help``.
        choices: The only values allowed.
        repeatable: Its values gather in a list.
        single: A second one is refused, since its user may mean both to count.
        most: Its stated limit.
        default: A value, or a function of the flags that were typed or stand earlier
            in the table.
        rules: Where one fails, the flag is refused and gets no default.
        after_loading: Its default or rules read ``args.rows``, the examples.
        kept: A setting must not change on resuming. A note may, and is taken up if it
            is not typed again. None is not stored.
        before: What a run is taken to have had if its folder is older than the flag.
        sets: Another flag, whose value this one gives in a different form.
    """

    spelling: str
    help: str
    parse: Callable[[str], object] | None = None
    metavar: str | None = None
    _: dataclasses.KW_ONLY
    choices: Sequence[str] | None = None
    repeatable: bool = False
    single: bool = False
    most: int | None = None
    default: Default = None
    rules: Sequence[Rule] = ()
    after_loading: bool = False
    kept: Literal["setting", "note"] | None = "setting"
    before: object = None
    sets: str | None = None

    @property
    def name(self) -> str:
        """Its name in the parsed arguments and in ``run.json``."""
        return (self.sets or self.spelling).removeprefix("--").replace("-", "_")

    def add_to(self, group: argparse._ArgumentGroup) -> None:
        """Add it with no default, since a resumed run brings its own values."""
        once = _StoreOnce if self.single else "store"
        shown = self.default and not callable(self.default)
        group.add_argument(
            self.spelling,
            dest=self.name,
            default=None,
            help=f"{self.help} (default: {self.default})" if shown else self.help,
            **{"action": "store_true"}
            if self.parse is None
            else {
                "action": "append" if self.repeatable else once,
                "type": self.parse,
                "metavar": self.metavar,
                "choices": self.choices,
            },
        )


class _StoreOnce(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        value: object,
        option: str | None = None,
    ) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            raise argparse.ArgumentError(self, "it was given twice, and takes only one")
        setattr(namespace, self.dest, value)


def _parser(
    convert: Callable[[str], _Value], accept: Callable[[_Value], bool], wanted: str
) -> Callable[[str], _Value]:
    def parse(text: str) -> _Value:
        try:
            if accept(value := convert(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")

    return parse


count = _parser(int, lambda n: n >= 1, "a whole number from 1 up")
seed = _parser(int, lambda n: 0 <= n < 2**32, "a whole number from 0 to 2^32 - 1")
positive = _parser(float, lambda x: 0 < x < math.inf, "a positive number")
fraction = _parser(float, lambda x: 0 <= x <= 1, "a fraction from 0 to 1")
open_fraction = _parser(float, lambda x: 0 < x < 1, "a fraction between 0 and 1")
rate = _parser(float, lambda x: 0 <= x < 1, "a fraction from 0 to below 1")
finite = _parser(float, math.isfinite, "a finite number")
size = _parser(float, lambda x: 0 <= x < math.inf, "a number from 0 up")
_row = _parser(int, lambda n: n >= 1, "a row from 1 up, or none")
_fixed_norm = _parser(float, lambda x: 0 < x < math.inf, "a positive number or off")
# The numbers are kept as text, since JSON has no NaN.
factors = _parser(
    lambda text: [str(float(part)) for part in text.split(",")],
    bool,
    "numbers with commas between",
)


def norm(text: str) -> float | str:
    return "off" if text.lower() in ("off", "none") else _fixed_norm(text)


def header(text: str) -> int:
    return False if text.lower() in ("none", "false", "no") else _row(text)


def separator(text: str) -> str:
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(text.lower(), text)


def quantile(text: str) -> dict[str, float]:
    return {"quantile": fraction(text)}
