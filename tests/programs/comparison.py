"""Runs a program on each runtime and holds the outcome against its Python answer."""

import dataclasses
import math
import time
import warnings
from collections.abc import Mapping
from unittest import mock

import attrs
import numpy as np
import tensorflow as tf

import tff_secagg as sa
from tests.programs import program as programs
from tests.programs.moves import MustFailError
from tests.programs.steps import WRITERS
from tests.programs.stock import suits_stock
from tests.programs.strategies import words
from tff_secagg.runtime import threads

# Floats are small multiples of a quarter, so only the division in a mean rounds.
RELATIVE_TOLERANCE = 1e-6
OURS = {"tuned": {}, "reference": {"optimize": False}}
# TensorFlow learns what each op costs, and after some ninety calls runs them in another
# order. So the tuned path is called often, and most often if the order could matter.
CALLS, CALLS_WITH_WRITES = 3, 150
SECONDS_OF_REPEATS = 2  # A graph that cannot be tuned starts anew in each call anyway.


def plain(value):
    """Spell out a result's containers, dtypes, shapes and values as built-in data."""
    if isinstance(value, tf.data.Dataset | programs.Elements):
        return ["dataset", *map(plain, value)]
    if isinstance(value, tf.SparseTensor):
        return ["sparse", *map(plain, (value.indices, value.values, value.dense_shape))]
    if isinstance(value, tf.RaggedTensor):
        return ["ragged", plain(value.values), plain(value.row_splits)]
    kind = type(value).__name__
    if isinstance(value, Mapping):
        # As in Python, order tells two OrderedDicts apart, and not two dicts.
        names = sorted(value) if type(value) is dict else value
        return [kind, *([name, plain(value[name])] for name in names)]
    if attrs.has(type(value)) or dataclasses.is_dataclass(value):
        return [kind, *([name, plain(one)] for name, one in vars(value).items())]
    if hasattr(value, "_fields"):
        return [kind, *([name, plain(one)] for name, one in value._asdict().items())]
    if isinstance(value, list | tuple):
        return [kind, *map(plain, value)]
    array = np.asarray(value)
    dtype = "bytes" if array.dtype.kind in "OS" else array.dtype.name
    return [f"{dtype}{list(array.shape)}", *array.ravel().tolist()]


def same(one, other):
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=RELATIVE_TOLERANCE)
    return one == other


def _run_here(function, options):
    with warnings.catch_warnings(), sa.simulate(min_clients=0, strict=False, **options):
        warnings.simplefilter("ignore", sa.LeakWarning)
        return function()


def differences(program, stock=None):
    """Map each runtime that departs from the program's answer to what it did."""
    try:
        expected = plain(programs.answer(program))
    except MustFailError:
        expected = "an error"
    try:
        computation = programs.computation(program)
    except Exception as error:
        return {"tracing": _describe(error)}

    def call():
        return plain(computation(*programs.arguments(program)))

    runtimes = {
        name: lambda function, options=options: _run_here(function, options)
        for name, options in OURS.items()
    }
    if stock and suits_stock(program):
        runtimes["stock"] = stock.run
    found = {}
    tuned_calls = CALLS_WITH_WRITES if WRITERS.keys() & words(program) else CALLS
    for name, run in runtimes.items():
        deadline = time.monotonic() + SECONDS_OF_REPEATS
        for number in range(tuned_calls if name == "tuned" else 1):
            # Clients this light would never get threads, so the first call forces them.
            heavy = 0 if number == 0 else threads._HEAVY_VALUES
            with mock.patch.object(threads, "_HEAVY_VALUES", heavy):
                problem = _problem(lambda run=run: run(call), expected)
            if problem:
                found[name] = f"{problem}\n    in call {number + 1}"
            if problem or time.monotonic() > deadline:
                break
    return found


def _problem(call, expected):
    try:
        result = call()
    except Exception as error:
        if expected != "an error" or isinstance(error, TimeoutError):
            return _describe(error)
    else:
        if not same(result, expected):
            return f"gave {result}\n    and not {expected}"
    return None


def _describe(error):
    return f"raised {type(error).__name__}: {' '.join(str(error).split())[:500]}"


def report(program, found):
    lines = [f"  {name} {what}" for name, what in found.items()]
    return "\n".join([f'python -m tests.programs --replay "{program}"', *lines])


def _smaller(description):
    """Every description that lacks one item of one list."""
    if isinstance(description, dict):
        for key, part in description.items():
            yield from (description | {key: less} for less in _smaller(part))
    elif isinstance(description, list | tuple):
        for i, part in enumerate(description):
            before, after = description[:i], description[i + 1 :]
            if isinstance(description, list):
                yield before + after
            for less in _smaller(part):
                yield before + type(description)([less]) + after


def shrink(program, stock=None):
    """Drop parts of a program for as long as the same runtimes go wrong on it."""
    wrong = differences(program, stock).keys()
    while True:
        for smaller in _smaller(program):
            if smaller["clients"] and differences(smaller, stock).keys() == wrong:
                program = smaller
                break
        else:
            return program
