"""Labelled examples in memory, and their held-out split."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, overload

import numpy as np
from numpy.typing import ArrayLike

from tff_secagg.data.checks import Array, Seed, aligned_arrays, generator
from tff_secagg.data.labels import check_task, client_codes, is_one_hot
from tff_secagg.errors import InputError
from tff_secagg.support import checks

if TYPE_CHECKING:
    from tff_secagg.data.preprocessing import Preprocessing

MAX_CLASSES = 2**24


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Examples:
    """Features and labels, one row for each example.

    Attributes:
        x: The features.
        y: Each row's class, as a position in ``classes``; in regression, its target.
            For sequences, a class for each step: integers of shape (rows, steps).
        classes: The classes' names; by default "0", "1" and so on.
        clients: The name of each row's client, if the data has them.
        columns: The features' names, if the data came from a table.
        held_out: True for the rows of the data's own test part, if it has one.
        task: "classification", or "regression", which has no classes.
        preprocessing: For a loaded table, the `Preprocessing` that made ``x``.
        summary: What ``load`` read, and what it left out.

    Raises:
        InputError: If the arrays differ in length, or ``y`` does not suit the task.

    Example:
        >>> from tff_secagg import data
        >>> data.Examples([[0.5, 1.0], [2.0, 0.0]], [0, 1], classes=("cat", "dog"))
        <Examples: 2 rows of shape (2,), 2 classes>
    """

    x: Array
    y: Array
    classes: tuple[str, ...] = ()
    clients: Array | None = None
    columns: tuple[str, ...] | None = None
    held_out: Array | None = None
    task: str = "classification"
    # A copy with other arrays must not inherit these two.
    preprocessing: Preprocessing | None = dataclasses.field(default=None, init=False)
    summary: str = dataclasses.field(default="", init=False)

    def __post_init__(self) -> None:
        by_row = {n: getattr(self, n) for n in ("x", "y", "clients", "held_out")}
        given = {name: array for name, array in by_row.items() if array is not None}
        checks.store(self, **aligned_arrays(given))
        check_task(self.task)
        if self.task == "regression":
            self._check_targets()
        else:
            self._check_classes()

    def _check_targets(self) -> None:
        y = self.y
        if y.ndim != 1 or y.dtype.kind not in "iuf" or not np.isfinite(y).all():
            raise InputError("y must hold one finite number for each row.")
        if self.classes:
            raise InputError("Regression has no classes.")
        checks.store(self, y=y.astype(np.float32, copy=False))

    def _check_classes(self) -> None:
        y = self.y
        is_shaped = y.ndim == 1 or (y.ndim == 2 and y.shape[1] > 1)
        if not is_shaped or y.dtype.kind not in "iu" or y.min() < 0:
            raise InputError(
                "y must hold one class number, from 0 up, for each row or for each of "
                "its steps."
            )
        needed = int(y.max()) + 1
        if not self.classes:
            if is_one_hot(y):
                raise InputError(
                    "y is one-hot, but must hold class numbers. Give `y.argmax(1)`, or "
                    "name the classes if these are sequences."
                )
            if needed > MAX_CLASSES:
                raise InputError(
                    f"y holds class {needed - 1:,}, and the limit is {MAX_CLASSES:,} "
                    "classes. Number them from 0."
                )
            checks.store(self, classes=tuple(map(str, range(needed))))
        if needed > len(self.classes):
            raise InputError(
                f"y holds class {needed - 1}, but {len(self.classes)} are named."
            )

    def __len__(self) -> int:
        return len(self.y)

    def __repr__(self) -> str:
        labels = f"{len(self.classes)} classes" if self.classes else self.task
        return f"<Examples: {len(self)} rows of shape {self.x.shape[1:]}, {labels}>"

    def arrays(self) -> collections.OrderedDict[str, Array]:
        """Return ``x`` and ``y`` by name, as ``Batches`` and TFF's models take them."""
        return collections.OrderedDict(x=self.x, y=self.y)

    def _with(self, preprocessing: Preprocessing | None, summary: str) -> Examples:
        """Set the two attributes that the constructor does not take."""
        checks.store(self, preprocessing=preprocessing, summary=summary)
        return self


def refuse_sequences(examples: Examples, partition: str) -> None:
    """Refuse to deal rows out by their class if they have one for each step."""
    if examples.y.ndim > 1:
        raise InputError(
            f"The {partition} partition deals rows by their class, and a sequence has "
            "one for each step. Use the iid partition, or the data's own clients."
        )


def strata(examples: Examples) -> Array:
    """Return each row's class or, in regression, the decile of its target."""
    if examples.y.ndim > 1:  # Sequences are all alike.
        return np.zeros(len(examples), np.intp)
    if examples.task != "regression":
        return examples.y
    return np.searchsorted(np.quantile(examples.y, np.arange(1, 10) / 10), examples.y)


@overload
def held_out_split(
    examples: Examples,
    fraction: float = 0.2,
    *,
    seed: Seed = 0,
    by_client: bool = False,
) -> tuple[Examples, Examples]: ...


@overload
def held_out_split(
    examples: Mapping[str, ArrayLike], fraction: float = 0.2, *, seed: Seed = 0
) -> tuple[dict[str, Array], dict[str, Array]]: ...


def held_out_split(
    examples: Examples | Mapping[str, ArrayLike],
    fraction: float = 0.2,
    *,
    seed: Seed = 0,
    by_client: bool = False,
) -> tuple[Examples, Examples] | tuple[dict[str, Array], dict[str, Array]]:
    """Return the examples to train on and those to test on.

    Data that has its own test part keeps it. Otherwise ``fraction`` of each class is
    drawn, as nearly as its size allows, and every class keeps a row to train on. In
    regression the target's deciles stand for classes. A table's `Preprocessing` is
    fitted anew to the training rows, so the test rows leave no trace in them.

    Args:
        examples: ``Examples``, or a mapping of arrays with one row for each example.
            Whole numbers or text under "y" are its classes.
        fraction: The share to hold out, between 0 and 1.
        seed: Fixes the draw. ``tff-secagg train`` passes its own.
        by_client: Draw in proportion within each client and class too, and leave every
            client a row to train on. The examples must name their clients.

    Returns:
        The training examples and the test examples, in the form that was given.

    Raises:
        InputError: If the fraction is out of range, or no row can be spared.

    Example:
        >>> from tff_secagg import data
        >>> train, test = data.held_out_split(data.load_digits(), 0.2)
        >>> len(train), len(test)
        (1438, 359)
    """
    if not 0 < checks.number("fraction", fraction) < 1:
        raise InputError(f"The held-out fraction must be in (0, 1), not {fraction}.")
    if by_client and not (
        isinstance(examples, Examples) and examples.clients is not None
    ):
        raise InputError("`by_client=True` needs Examples that name their clients.")
    if not isinstance(examples, Examples):
        arrays = aligned_arrays(examples)
        y = arrays.get("y")
        if y is None or y.ndim != 1 or y.dtype.kind not in "biuUSO":
            y = np.zeros(len(next(iter(arrays.values()))))
        elif y.dtype == object:
            y = np.unique(y.astype(np.dtypes.StringDType()), return_inverse=True)[1]
        test = _require_some(_draw_stratified(y, fraction, seed), y)
        return (
            collections.OrderedDict((n, array[~test]) for n, array in arrays.items()),
            collections.OrderedDict((n, array[test]) for n, array in arrays.items()),
        )
    return split_examples(examples, fraction, seed, fit_test=False, by_client=by_client)


def split_examples(
    examples: Examples,
    fraction: float,
    seed: Seed,
    *,
    fit_test: bool,
    by_client: bool = False,
) -> tuple[Examples, Examples]:
    """Split as `held_out_split` does, and fit a table's preprocessing to one part.

    ``by_client`` makes no difference to examples that name no clients.
    """
    held_out, groups = examples.held_out, strata(examples)
    if held_out is None and by_client and examples.clients is not None:
        owners = client_codes(examples.clients, lambda row: f"Row {row}")[1]
        held_out = _draw_by_client(owners, groups, fraction, seed)
    elif held_out is None:
        held_out = _draw_stratified(groups, fraction, seed)
    held_out = _require_some(held_out.astype(bool), groups)
    fitted, x, columns = examples.preprocessing, examples.x, examples.columns
    if fitted is not None:
        fitted, x = fitted._refit(x, held_out if fit_test else ~held_out)
        columns = fitted.features

    def take(rows: Array) -> Examples:
        clients = examples.clients
        if clients is not None:
            clients = clients[rows]
        return dataclasses.replace(
            examples,
            x=x[rows],
            y=examples.y[rows],
            clients=clients,
            columns=columns,
            held_out=None,
        )._with(fitted, examples.summary)

    return take(~held_out), take(held_out)


def _require_some(held_out: Array, labels: Array) -> Array:
    if not held_out.any():
        raise InputError(
            f"{len(labels)} examples of {len(np.unique(labels))} classes are too few "
            "to hold any out. Is the label the right column?"
        )
    return held_out


def _draw_stratified(labels: Array, fraction: float, seed: Seed) -> Array:
    """Return which rows are held out. The first row drawn of each class never is."""
    order = generator(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    first_of_class = np.unique(labels[order], return_index=True)[1]
    spare = np.delete(order, first_of_class)
    count = min(max(round(fraction * len(labels)), 1), len(spare))
    held_out = np.zeros(len(labels), bool)
    # Even steps through rows sorted by class take each class in proportion.
    midpoints = (2 * np.arange(count) + 1) * len(spare) // max(2 * count, 1)
    held_out[spare[midpoints]] = True
    return held_out


def _draw_by_client(owners: Array, labels: Array, fraction: float, seed: Seed) -> Array:
    """Return which rows are held out: a share of each class at each client."""
    random, rows = generator(seed), len(labels)
    pairs = owners * (int(labels.max()) + 1) + labels
    groups = np.unique(pairs, return_inverse=True)[1]
    # Each client's classes come in an order of their own. In one fixed order, even
    # steps through clients of equal size would meet the same class in all of them.
    group_order = random.permutation(groups.max() + 1)[groups]
    order = np.lexsort((random.permutation(rows), group_order, owners))
    count = max(round(fraction * rows), 1)
    held_out = np.zeros(rows, bool)
    held_out[order[(2 * np.arange(count) + 1) * rows // (2 * count)]] = True
    for codes in owners, labels:  # Each client and each class keeps a row.
        values, first_rows = np.unique(codes, return_index=True)
        held_out[first_rows[~np.isin(values, codes[~held_out])]] = False
    return held_out
