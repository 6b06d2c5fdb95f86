"""Every export says what it takes and gives, and all but errors have an example."""

import doctest
import importlib
import inspect

import pytest

pytestmark = pytest.mark.slow

PACKAGES = [
    "tff_secagg",
    *(f"tff_secagg.{p}" for p in ("data", "protocols", "sharefiles")),
]
EXPORTS = {
    export: name
    for package in map(importlib.import_module, PACKAGES)
    for name in package.__all__
    if not inspect.ismodule(export := getattr(package, name))
}
each_export = pytest.mark.parametrize("export", EXPORTS, ids=EXPORTS.values())


def needs_example(export):
    return not (inspect.isclass(export) and issubclass(export, Exception))


@each_export
def test_docstring_names_arguments_and_result(export):
    text = inspect.cleandoc(export.__doc__ or "")
    assert text
    assert ">>> " in text or not needs_example(export)
    if inspect.isfunction(export):
        signature = inspect.signature(export)
        missing = [name for name in signature.parameters if f"{name}:" not in text]
        assert missing == []
        assert "Returns:" in text or signature.return_annotation == "None"


@pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning")
@each_export
def test_example_runs(export, tmp_path, monkeypatch):
    """Examples start with an empty namespace, so that they can be pasted."""
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for example in doctest.DocTestFinder().find(export, globs={"__name__": "__main__"}):
        runner.run(example)
    assert runner.tries > 0 or not needs_example(export)
    assert runner.failures == 0
