"""Checks that the supported TFF is there, before anything imports it."""

from __future__ import annotations

import importlib.metadata
from pathlib import Path

TFF_VERSION = "0.87.0"
# The packages that `tff-secagg setup` adds, and the only version of each that works.
PACKAGES = {"tensorflow_privacy": "0.9.0", "tensorflow_federated": TFF_VERSION}
# The line that it adds to the `__init__.py` of each. `on_import.py` says why.
HOOK = (
    b"__import__('tff_secagg.bridge.on_import').bridge.on_import.prepare(__name__)"
    b"  # Added by `tff-secagg setup`.\n"
)


def installed(package: str) -> importlib.metadata.Distribution | None:
    """Find a package without importing it."""
    try:
        return importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def init_file(package: str) -> Path | None:
    """Return an installed package's ``__init__.py``. Raise if it is another version."""
    found = installed(package)
    if found is None:
        return None
    if found.version != PACKAGES[package]:
        raise ImportError(
            f"tff_secagg needs {package} {PACKAGES[package]}, but {found.version} is "
            f"installed. Run `pip uninstall {package}`, then `tff-secagg setup`."
        )
    return Path(str(found.locate_file(f"{package}/__init__.py")))


def is_set_up() -> bool:
    """Tell whether TFF can be imported. Raise if another version is in the way."""
    files = [init_file(package) for package in PACKAGES]
    return all(file is not None and HOOK in file.read_bytes() for file in files)


def require_tff() -> None:
    """Raise an ImportError that says what to do unless TFF can be used."""
    if not is_set_up():
        raise ImportError(
            f"This part of tff_secagg needs TensorFlow Federated {TFF_VERSION}, which "
            "pip cannot install by itself. Run `tff-secagg setup` to add it."
        )
