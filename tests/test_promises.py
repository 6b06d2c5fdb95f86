"""Programs written against a release keep working: its calls and flags still bind.

`released_api.json` holds what has been released. Add new names
and arguments with `python tests/test_promises.py`. Entries are never removed, and
change only by hand, with an upgrade step in CHANGELOG.md.
"""

import argparse
import importlib
import inspect
import json
from pathlib import Path

import pytest

PINNED = Path(__file__).with_name("released_api.json")
PACKAGES = ["", ".data", ".protocols", ".sharefiles"]
# The library makes these and users read them, so their constructors are no promise.
RETURNED = {
    *("Audit", "ExperimentResult", "MetricsAggregator", "Partition", "Preprocessing"),
    *("Release", "Report", "Simulation", "SplitReport", "Traffic", "Transcript"),
    "VerticalProcess",
}


def spelled(default):
    """A private function may be renamed, so it is known by what it does."""
    return f"2 -> {default(2)}" if inspect.isfunction(default) else repr(default)


def parameters(function):
    """Lists each parameter as its name, its kind and its default."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # An exception class, or not a function.
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else spelled(p.default)]
        for p in signature.parameters.values()
    ]


def own_attributes(cls):
    bases = [base for base in cls.__mro__ if base.__module__.startswith("tff_secagg")]
    return sorted({name for base in bases for name in vars(base) if name[0] != "_"})


def exported_calls():
    calls = {}
    for package in PACKAGES:
        module = importlib.import_module(f"tff_secagg{package}")
        for name in module.__all__:
            export, path = getattr(module, name), f"{module.__name__}.{name}"
            calls[path] = [] if name in RETURNED else parameters(export)
            for own in own_attributes(export) if inspect.isclass(export) else ():
                calls[f"{path}.{own}"] = parameters(getattr(export, own))
    return calls


def flags(parser=None):
    """Maps each command's flags and operands to their arity and choices."""
    parser = parser or importlib.import_module("tff_secagg.cli")._parser()
    found = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                found.update(flags(command))
            continue
        for spelling in action.option_strings or [action.dest]:
            found[f"{parser.prog} {spelling}"] = {
                "nargs": action.nargs,
                "required": action.required,
                "choices": list(action.choices or ()),
            }
    return found


def breaks(released, today):
    """Says how a call that bound to `released` could fail or change on `today`."""
    problems = []
    for position, (name, kind, default) in enumerate(released):
        now = next((one for one in today if one[0] == name), None)
        if now is None:
            problems.append(f"{name} is gone")
        elif kind != "KEYWORD_ONLY" and (now[1], today.index(now)) != (kind, position):
            problems.append(f"{name} moved")
        elif default is not None and now[2] != default:
            problems.append(f"{name} has another default")
    known = {name for name, _, _ in released}
    return problems + [
        f"{name} is new and required"
        for name, kind, default in today
        if name not in known and default is None and not kind.startswith("VAR_")
    ]


def test_released_calls_still_bind():
    released, today = json.loads(PINNED.read_text())["calls"], exported_calls()
    assert released.keys() - today.keys() == set()
    problems = {name: breaks(released[name], today[name]) for name in released}
    assert {name: found for name, found in problems.items() if found} == {}


def test_every_export_and_flag_is_pinned():
    pinned = json.loads(PINNED.read_text())
    assert exported_calls().keys() - pinned["calls"].keys() == set()
    assert flags().keys() - pinned["flags"].keys() == set()


def test_released_flags_still_parse():
    released, today = json.loads(PINNED.read_text())["flags"], flags()
    assert released.keys() - today.keys() == set()
    for flag, now in today.items():
        before = released.get(flag)
        if before is None:
            command = flag.rpartition(" ")[0]
            assert not (now["required"] and f"{command} --help" in released), flag
            continue
        assert now["nargs"] == before["nargs"], flag
        assert now["required"] <= before["required"], flag
        if now["choices"]:
            assert set() < set(before["choices"]) <= set(now["choices"]), flag


@pytest.mark.parametrize(
    ("today", "problem"),
    [
        (lambda b=1: 0, "a is gone"),
        (lambda *, a, b=1: 0, "a moved"),
        (lambda a, b=2: 0, "b has another default"),
        (lambda a, b=1, *, c: 0, "c is new and required"),
    ],
)
def test_each_kind_of_break_is_noticed(today, problem):
    assert problem in breaks(parameters(lambda a, b=1: 0), parameters(today))


if __name__ == "__main__":
    pinned = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    sections = []
    for title, entries in {"calls": exported_calls(), "flags": flags()}.items():
        released = pinned.get(title, {})
        for name in released.keys() & entries.keys() if title == "calls" else ():
            if not breaks(released[name], entries[name]):
                released[name] = entries[name]  # With the arguments that it has gained.
        merged = sorted({**entries, **released}.items())
        lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in merged)
        sections.append(f'"{title}": {{\n{lines}\n}}')
    PINNED.write_text("{\n" + ",\n".join(sections) + "\n}\n")
