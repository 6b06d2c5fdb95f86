"""Generated programs give their Python answer on every runtime."""

import contextlib

import numpy as np
import pytest

from tests.programs import comparison, numeric, stock, strategies

pytestmark = pytest.mark.slow

COUNT, NUMERIC_COUNT = 100, 20


@pytest.fixture(scope="module")
def programs():
    """The same programs every time: first some that cover the features, then others."""
    pool = [(strategies.features(p), p) for p in strategies.draw_programs(400, seed=0)]
    chosen, missing = [], strategies.FEATURES
    while len(chosen) < COUNT:
        best = max(pool, key=lambda entry: len(entry[0] & missing))
        pool.remove(best)
        chosen.append(best[1])
        missing -= best[0]
    return chosen


@pytest.fixture(scope="module")
def theirs():
    with stock.Stock() if stock.AVAILABLE else contextlib.nullcontext() as runtime:
        yield runtime


def test_every_feature_is_reached(programs):
    assert set().union(*map(strategies.features, programs)) == strategies.FEATURES
    assert sum(map(stock.suits_stock, programs)) >= COUNT / 3


@pytest.mark.parametrize("index", range(COUNT))
def test_runtimes_give_the_answer(index, programs, theirs):
    found = comparison.differences(programs[index], theirs)
    assert not found, comparison.report(programs[index], found)


@pytest.mark.parametrize("nesting", range(4))
def test_a_call_may_overwrite_what_it_was_given(nesting):
    program = {
        "moves": [("federated_map", "clients", [("overwrite", nesting)])],
        "takes": dict.fromkeys(["server", "clients"], ("value", "row", None)),
        "gives": dict.fromkeys(["server", "clients"], ("value", "row")),
        "container": "tuple",
        "server": [],
        "clients": [[7], [2, 3]],
    }
    found = comparison.differences(program)
    assert not found, comparison.report(program, found)


REGROUPED = {
    "numeric": "vector",
    "size": 1000,
    "clients": 4,
    "scalar": -2.5,
    "graphs": [["times", "times", "plus", "plus"]],
    "encoding": "cast",
    "seed": 0,
}


AT_THE_EDGES = [
    REGROUPED | {"size": 3, "scalar": 3.7, "graphs": [[step]]} for step in numeric.EDGES
]


@pytest.mark.parametrize(
    "program", [REGROUPED, *AT_THE_EDGES, *numeric.draw_programs(NUMERIC_COUNT, seed=0)]
)
def test_fast_paths_give_the_reference_paths_integers(program, theirs):
    found = numeric.differences(program, theirs)
    assert not found, comparison.report(program, found)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda row: row + 1,
        lambda row: row.astype("int64"),
        lambda row: row[None],
        lambda row: row.tolist(),
    ],
)
def test_another_value_dtype_shape_or_container_is_a_difference(wrong):
    row = np.int32([1, 2])
    assert comparison.same(comparison.plain({"x": row}), comparison.plain({"x": +row}))
    assert not comparison.same(
        comparison.plain({"x": row}), comparison.plain({"x": wrong(row)})
    )
