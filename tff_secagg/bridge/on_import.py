"""Runs at the start of every import of TFF and of tensorflow-privacy.

Their last releases were written for TensorFlow 2.14 and Keras 2, and import packages
that few programs use. `tff-secagg setup` adds one line to the ``__init__.py`` of each,
which calls `prepare`. So they can be imported in any order, by a notebook that is
already running too, and a program that imports neither is left as it was.

Installed environments hold that line, so keep this file's and that function's names.
"""

from __future__ import annotations

import ast
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from tff_secagg.bridge import extras, keras_versions, process_wide

_QUERY_PACKAGE = "tensorflow_privacy"


def prepare(package: str) -> None:
    """Ready the process for ``package``, whose import has just begun."""
    if importlib.util.find_spec("distutils") is None:
        # setuptools supplies it at start-up, which a running notebook has missed.
        importlib.import_module("setuptools")
    keras_versions.use_keras_2()
    if package == _QUERY_PACKAGE:
        extras.defer_discrete_gaussian()
        _export_lazily(sys.modules[package])
    else:
        extras.defer_jax_and_vizier()
        process_wide.adapt_tff()


def _export_lazily(package: ModuleType) -> None:
    """Make tensorflow-privacy import each of its exports when that is first used.

    Importing them all fails, because a few need ``tf.estimator``, which is gone.
    """
    vars(sys)["skip_tf_privacy_import"] = True  # The package's own switch.
    source = ast.parse(Path(str(package.__file__)).read_bytes())
    homes = {
        alias.name: str(statement.module)
        for statement in ast.walk(source)
        if isinstance(statement, ast.ImportFrom) and statement.module != _QUERY_PACKAGE
        for alias in statement.names
    }

    def export(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {_QUERY_PACKAGE!r} has no attribute {name!r}")
        home = importlib.import_module(homes[name])
        if hasattr(home, name):
            return getattr(home, name)
        return importlib.import_module(f"{homes[name]}.{name}")

    vars(package)["__getattr__"] = export
