"""Hypothesis strategies for programs, and the features that a program has."""

import contextlib
import functools

import hypothesis
from hypothesis import strategies as st

from tests.programs import layouts, steps
from tests.programs.layouts import ELEMENT_CONTAINERS, FLOATS, INTEGERS, LIMIT
from tests.programs.moves import MOVES, PLACEMENTS
from tests.programs.program import RESULTS

NUMBER = st.integers(0, 3)
ELEMENT = layouts.layouts(containers=ELEMENT_CONTAINERS)
STRUCTURE = layouts.layouts()
NOTHING = frozenset()


def _one_of(table, names, argument):
    """Draw `(name, *arguments)`; a name that is listed twice is twice as likely."""
    return st.sampled_from(list(names)).flatmap(
        lambda name: st.tuples(st.just(name), *map(argument, table[name].arguments))
    )


def _lists(element, lengths):
    return st.sampled_from(lengths).flatmap(
        lambda length: st.lists(element, min_size=length, max_size=length)
    )


def _step_argument(depth, scope, kind):
    if kind == "number":
        return NUMBER
    if kind == "element":
        return ELEMENT
    if kind == "pipeline":
        return _pipelines(depth, scope)
    if kind == "arithmetic":
        return _lists(_steps(steps.ARITHMETIC, 0, scope), [1, 2, 3])
    scopes = {
        "chain": scope,
        "chain with table": scope | {"lookup"},
        "chain with counter": scope | {"count"},
        # A dataset may run ahead of its reader, so the order of its writes is open.
        "chain without counter": scope - {"count"},
    }
    return _chains(depth, scopes[kind])


def _steps(names, depth, scope, table=steps.STEPS):
    return _one_of(table, names, functools.partial(_step_argument, depth, scope))


def _step_names(depth, scope):
    names = [*steps.ARITHMETIC, *steps.RESHAPING, "size", "shape", *sorted(scope) * 6]
    return names + [*steps.CONTROL, *steps.READERS] * depth


@functools.cache
def _chains(depth, scope):
    return _lists(
        _steps(_step_names(depth, scope), max(depth - 1, 0), scope), [1, 1, 2]
    )


@functools.cache
def _pipelines(depth, scope):
    names = [name for name in steps.OPERATORS if name != "map_lookup"]
    names += ["map_lookup"] * 6 if "lookup" in scope else []
    return _lists(_steps(names, depth, scope, steps.OPERATORS), [0, 1, 1, 2])


@st.composite
def _computations(draw):
    names = _step_names(2, NOTHING) + [*steps.RESOURCES] * 4
    chain = draw(_lists(_steps(names, 1, NOTHING), [1, 2, 2, 3]))
    # A wrong static shape shows only when something reads it.
    last = [*steps.WRITERS, "counter", "overwrite", "size", "shape"]
    return chain + draw(_lists(_steps(last, 1, NOTHING), [0, 1]))


def _of_one_width(containers=layouts.CONTAINERS):
    """TFF wants a bound of the summand's dtype, so a secure sum has only one."""
    narrow = tuple(leaf for leaf in INTEGERS if leaf != "int64")
    return layouts.layouts(narrow, containers)


def _moves(names, lengths):
    return _lists(_one_of(MOVES, names, MOVE_ARGUMENTS.__getitem__), lengths)


MOVE_ARGUMENTS = {
    "number": NUMBER,
    "bound": st.sampled_from([LIMIT, LIMIT, 64, 37]),
    "place": st.sampled_from(["clients", "clients", "server"]),
    "container": st.sampled_from(layouts.CONTAINERS),
    "computation": _computations(),
    "structure": STRUCTURE,
    "element": ELEMENT,
    "numbers": layouts.layouts(INTEGERS + FLOATS),
    "integers": _of_one_width(),
    "floats": layouts.layouts(FLOATS),
    "numeric element": layouts.layouts(INTEGERS + FLOATS, ELEMENT_CONTAINERS),
    "source": st.tuples(st.just(False), _pipelines(0, NOTHING))
    | st.tuples(st.just(True), _pipelines(0, frozenset({"lookup"}))),
    "moves": st.deferred(lambda: _moves([m for m in MOVES if m != "call"], [1, 2])),
}


@st.composite
def _takes(draw):
    form = draw(st.sampled_from(["row"] * 6 + ["value"] * 3 + ["batches", "tf.data"]))
    if form == "row":
        return "value", "row", None
    named = st.sampled_from(layouts.NAMED + ("dataclass",) * (form == "value"))
    given = st.none() | st.tuples(named, st.sampled_from(["reversed", "in order"]))
    return form, draw(STRUCTURE if form == "value" else ELEMENT), draw(given)


@st.composite
def _gives(draw):
    form = draw(st.sampled_from(["row"] * 14 + ["value"] * 2 + [*RESULTS]))
    if form in ("value", "dataset"):
        return form, draw(STRUCTURE if form == "value" else ELEMENT)
    return "value" if form == "row" else form, "row"


@st.composite
def _skeletons(draw):
    names = [*MOVES] + ["federated_map"] * 18
    moves = draw(_moves(names, [1, 2, 2, 3]))
    if draw(st.sampled_from([False] * 11 + [True])):
        # A sum that needs an earlier sum makes a second stage.
        sums = _moves(
            [name for name in MOVES if "secure" in name and "sum" in name], [1]
        )
        moves = [*draw(sums), ("federated_broadcast", "row"), *moves[:1], *draw(sums)]
    return moves


ROWS = _lists(st.integers(0, LIMIT - 1), [3, 0, 1, 2, 4, 5])
PROGRAMS = st.fixed_dictionaries(
    {
        "moves": _skeletons(),
        "takes": st.fixed_dictionaries({place: _takes() for place in PLACEMENTS}),
        "gives": st.fixed_dictionaries({place: _gives() for place in PLACEMENTS}),
        "container": st.sampled_from(layouts.CONTAINERS),
        "server": ROWS,
        "clients": _lists(ROWS, [2, 1, 3]),
    }
)


class _Enough(BaseException):
    """Stops Hypothesis, which would take an `Exception` for a failure."""


def draw_programs(count, seed, programs=PROGRAMS, telling=("moves", "clients")):
    """Draw this many programs that differ in the first of their `telling` parts."""
    found, last = {}, {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=20 * count + 100,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        database=None,
        deadline=None,
    )
    @hypothesis.given(programs)
    def collect(program):
        # Hypothesis often varies its last example a little; that is not worth a run.
        if all(program[part] != last.get(part) for part in telling):
            found.setdefault(repr(program[telling[0]]), program)
        last.update(program)
        if len(found) == count:
            raise _Enough

    with contextlib.suppress(_Enough):
        collect()
    assert len(found) == count
    return list(found.values())


def words(description):
    """Every string in a description, in order."""
    if isinstance(description, str):
        return [description]
    if isinstance(description, dict):
        description = list(description.values())
    if isinstance(description, list | tuple):
        return [word for part in description for word in words(part)]
    return []


_ROLES = {
    "argument": layouts.CONTAINERS,
    "result": layouts.CONTAINERS,
    "element": ELEMENT_CONTAINERS,
    "slice": ELEMENT_CONTAINERS,
}
FEATURES = frozenset(
    [*MOVES, *steps.STEPS, *steps.OPERATORS, *layouts.LEAVES, *RESULTS]
    + [f"{kind} {role}" for role, kinds in _ROLES.items() for kind in kinds]
    + [
        "dataclass",
        "batches",
        "tf.data",
        "reversed",
        "in order",
        "empty row",
        "several stages",
    ]
    + ["variable from variable", "variable from table", "shape of a grown state"]
)


def _in_order(found, *groups):
    """Whether a word of each group comes after a word of the one before."""
    rest = iter(found)
    return all(any(word in group for word in rest) for group in groups)


def features(program):
    found = set(words(program))
    found |= {f"{word} argument" for word in words(program["takes"])}
    for form, layout in program["gives"].values():
        role = "element" if form == "dataset" else "result"
        found |= {f"{word} {role}" for word in words(layout)}
    found.add(f"{program['container']} result")
    if [] in [program["server"], *program["clients"]]:
        found.add("empty row")
    sums = [name for name in MOVES if "secure" in name and "sum" in name]
    if _in_order(words(program["moves"]), sums, ["federated_broadcast"], sums):
        found.add("several stages")
    for name, *arguments in program["moves"]:
        if "select" in name:
            found |= {f"{word} slice" for word in words(arguments)}
        elif "element" in MOVES[name].arguments:
            found |= {f"{word} element" for word in words(arguments[-1])}
        elif "computation" in MOVES[name].arguments:
            chain = arguments[-1]
            names = [step[0] for step in chain]
            if any(step[0] == "variables" and step[1] for step in chain):
                found.add("variable from variable")
            if _in_order(names, ["table"], ["variables", "counter"]):
                found.add("variable from table")
            if _in_order(names, steps.READERS, ["size", "shape"]):
                found.add("shape of a grown state")
    return found & FEATURES
