"""Turns labels and client names, however they are spelt, into codes."""

from __future__ import annotations

import collections
import decimal
import functools
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from tff_secagg.data.checks import Array
from tff_secagg.errors import InputError

TASKS = ("classification", "regression")
MISSING = frozenset(
    ["", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "<NA>", "?"]
)
# A number such as 1,200, whose mark may be for decimals or for thousands.
EITHER_WAY = re.compile(r"[+\-−]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = re.compile(r"[+-]?\d{1,99}([.,]\d*)?([eE][+-]?\d{1,2})?")
_WHOLE_FLOAT = re.compile(r"^(\d+)[.,]00?$")
_REGRESSION = 'To predict a number, give `task="regression"`'
_CLASSIFICATION = '`task="classification"`'


def check_task(task: object) -> None:
    """Refuse a task that there is not."""
    if task not in TASKS:
        raise InputError(f"task must be {' or '.join(TASKS)}, not {task!r}.")


def is_one_hot(y: Array) -> bool:
    """Tell whether each row is all zeros but for a single 1."""
    if y.ndim != 2 or y.dtype.kind not in "biuf":
        return False
    return bool(np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all())


def one_label_each(source: str, y: Array) -> Array:
    """Return a flat array of labels, of a column of them or of one-hot rows."""
    if y.ndim and y.size == len(y):
        return y.ravel()
    if is_one_hot(y):
        return np.asarray(y.argmax(1))
    raise InputError(
        f"{source}: labels of shape {y.shape} are neither one for each row nor "
        "one-hot. Sequences must be integer ids, not only 0 and 1, beside an array of "
        "features."
    )


def encode_labels(
    values: Array, place: Callable[[int], str], task: str | None
) -> tuple[Array, tuple[str, ...]]:
    """Return each row's class number and the classes' names, in natural order.

    ``place`` says where a row is, for messages. Unless ``task`` says that they are
    classes, labels that look like measurements or hold a typo are refused.
    """
    names, first_rows, codes = _distinct(values, place, "label")
    words = [index for index, name in enumerate(names) if not _NUMBER.fullmatch(name)]
    if words:
        is_alone = np.count_nonzero(np.isin(codes, words)) == 1 and len(codes) > 2
        if is_alone and task is None:
            raise InputError(
                f"{place(first_rows[words[0]])}: {names[words[0]]!r} is the only label "
                f"that is no number. Correct it, or give {_CLASSIFICATION} if it is a "
                "class."
            )
        classes = sorted(set(names), key=natural_order)
        if task is None:
            refuse_near_twins(names, first_rows, place)
        warn_of_near_twins(names, first_rows, place)
    else:
        names, classes = _whole_numbers(names, first_rows, place)
        if task is None:
            refuse_measurements(classes, len(codes), place)
    position = {name: index for index, name in enumerate(classes)}
    return np.array([position[n] for n in names], np.int32)[codes], tuple(classes)


def _whole_numbers(
    names: list[str], first_rows: list[int], place: Callable[[int], str]
) -> tuple[list[str], list[str]]:
    """Return the class of each spelling, and all classes. "2.0" and "2" are one."""
    numbers = {name: decimal.Decimal(name.replace(",", ".")) for name in names}
    for name, row in zip(names, first_rows, strict=True):
        if numbers[name] != int(numbers[name]):
            raise InputError(
                f"{place(row)}: the label {name} is a measurement, not a class. "
                f"{_REGRESSION}, or choose other labels with `label=`."
            )
    spellings = collections.Counter(numbers.values())

    def class_of(name: str) -> str:
        # Beside 7, "007" is a code of its own, and beside 1, "1,000" may be a thousand.
        own = re.match(r"0\d", name) or EITHER_WAY.fullmatch(name)
        if own and spellings[numbers[name]] > 1:
            return name
        return str(int(numbers[name]))

    values = {class_of(name): number for name, number in numbers.items()}
    return list(map(class_of, names)), sorted(values, key=lambda c: (values[c], c))


def refuse_measurements(
    classes: Sequence[str], rows: int, place: Callable[[int], str]
) -> None:
    """Refuse numbers as classes if they are many, and do not count up."""
    are_numbered = classes[-1] in (str(len(classes) - 1), str(len(classes)))
    if len(classes) > max(20, rows / 5) and not are_numbered:
        raise InputError(
            f"{place(0)}: the labels would make {len(classes):,} classes of {rows:,} "
            f"rows. {_REGRESSION}; if they are classes, {_CLASSIFICATION}."
        )


def mixes_words_and_numbers(labels: Collection[str]) -> bool:
    return len({bool(_NUMBER.fullmatch(label)) for label in labels}) > 1


def refuse_words_beside_numbers(sites: Mapping[str, Collection[str]]) -> None:
    """Refuse sites of which one has only numbers as labels, and another only words."""
    first: dict[bool, str] = {}
    for source, labels in sites.items():
        are_numbers = {bool(_NUMBER.fullmatch(_tidy(label))) for label in labels}
        if len(are_numbers) == 1:
            first.setdefault(are_numbers.pop(), f"{source}, such as {min(labels)!r}")
    if len(first) > 1:
        raise InputError(
            f"The labels of {first[False]}, are words, but those of {first[True]}, are "
            f"numbers. Code them alike, or give {_CLASSIFICATION} if all are classes."
        )


def refuse_near_classes(
    labels: Array, unknown: Array, classes: Sequence[str], place: Callable[[int], str]
) -> None:
    """Refuse an ``unknown`` label that is one of the classes, typed another way."""
    by_key = {label_key(name): name for name in classes}
    rows = {_tidy(labels[row]): row for row in np.flatnonzero(unknown)[::-1].tolist()}
    for name, row in rows.items():
        if known := by_key.get(label_key(name)):
            refuse_near_twins([known, name], [-1, row], place)


def class_positions(labels: Array, classes: Sequence[str]) -> Array:
    """Return each label's position among classes that are given, or else -1."""
    positions = {name: at for at, name in enumerate(classes)}

    @functools.cache
    def position(label: object) -> int:
        name = _tidy(label)
        if name not in positions and _NUMBER.fullmatch(name):
            number = decimal.Decimal(name.replace(",", "."))
            if number == int(number):
                name = str(int(number))
        return positions.get(name, -1)

    return np.array([position(label) for label in labels.tolist()], np.int32)


def category_name(cell: str) -> str:
    """Return a category as it is compared, or "" if it is missing."""
    name = _tidy(cell)
    if name in MISSING:
        return ""
    return _WHOLE_FLOAT.sub(r"\1", name)


def client_name(spelling: str) -> str:
    """Return a client's name as it is compared."""
    return _WHOLE_FLOAT.sub(r"\1", _tidy(spelling))


def client_names(values: Array, place: Callable[[int], str]) -> Array:
    """Return the name of each row's client."""
    names, codes = client_codes(values, place)
    # As objects: an array of text would give every row room for the longest name.
    return np.array(names, object)[codes]


def client_codes(values: Array, place: Callable[[int], str]) -> tuple[list[str], Array]:
    """Return the clients' names in natural order, and each row's place among them."""
    spellings, first_rows, codes = _distinct(values, place, "client")
    warn_of_near_twins(spellings, first_rows, place)
    spellings = [client_name(name) for name in spellings]
    names = sorted(set(spellings), key=natural_order)
    position = {name: at for at, name in enumerate(names)}
    return names, np.array([position[name] for name in spellings], np.intp)[codes]


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts "site 2" before "site 10".

    It numbers the classes of stored runs, so it cannot change. Libraries for natural
    sorting put accented letters elsewhere.
    """
    parts: list[str | int] = list(re.split(r"(\d{1,30})", name.casefold()))
    parts[1::2] = map(int, parts[1::2])  # Text and digits alternate.
    return parts, name


def _distinct(
    values: Array, place: Callable[[int], str], what: str
) -> tuple[list[str], list[int], Array]:
    """Return the distinct values, the first row of each, and each row's position."""
    if values.dtype == object:  # Hashing is far quicker than sorting Python's strings.
        listed = values.tolist()
        positions = {value: at for at, value in enumerate(dict.fromkeys(listed))}
        codes = np.fromiter(map(positions.__getitem__, listed), np.intp, len(listed))
        first_rows = np.full(len(positions), len(listed))
        np.minimum.at(first_rows, codes, np.arange(len(listed)))
    else:
        _, first_rows, codes = np.unique(values, return_index=True, return_inverse=True)
    distinct = values[first_rows]
    names = ["" if value is None else _tidy(value) for value in distinct]
    missing = [r for r, n in zip(first_rows, names, strict=True) if n in MISSING]
    if missing:
        raise InputError(f"{place(min(missing))}: the {what} is missing.")
    return names, first_rows.tolist(), codes


def _tidy(value: object) -> str:
    """Return text with composed accents and single spaces."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return " ".join(unicodedata.normalize("NFC", str(value)).split())


def label_key(name: str) -> str:
    """Return what stays the same however a word was typed: "ILL." gives "ill"."""
    name = unicodedata.normalize("NFKC", name).casefold().replace("_", " ")
    visible = "".join(char for char in name if unicodedata.category(char) != "Cf")
    return visible.lstrip("'\"“‘ ").rstrip(".,;:!。'\"”’ ") or name


def _near_twins(
    names: Sequence[str], rows: Sequence[int], place: Callable[[int], str]
) -> str | None:
    """Describe the first two names that may be one word, typed in two ways."""
    seen: dict[str, str] = {}
    for row, name in sorted(zip(rows, names, strict=True)):
        other = seen.setdefault(label_key(name), name)
        if other != name:
            return (
                f"{place(row)}: {name!r} and {other!r} differ only in letter case, "
                "width or punctuation"
            )
    return None


def refuse_near_twins(
    names: Sequence[str], rows: Sequence[int], place: Callable[[int], str]
) -> None:
    """Refuse labels such as "ill" beside "ILL"."""
    # They are not merged, since the genotypes "Aa" and "aa" are two classes.
    if twins := _near_twins(names, rows, place):
        raise InputError(
            f"{twins}. Spell them alike, or give {_CLASSIFICATION} if they are two "
            "classes."
        )


def warn_of_near_twins(
    names: Sequence[str], rows: Sequence[int], place: Callable[[int], str]
) -> None:
    """Warn of names such as "Basel" beside "BASEL"."""
    if twins := _near_twins(names, rows, place):
        warnings.warn(f"{twins}, and are kept apart.", stacklevel=2)
