"""Checks that the supported TFF is there, before anything imports it."""

from __future__ import annotations

import atexit
import gc
import importlib
import importlib.metadata
import sys

TFF_VERSION = "0.87.0"


def installed_tff_version() -> str | None:
    """Return the version of the installed TFF without importing it."""
    try:
        return importlib.metadata.version("tensorflow-federated")
    except importlib.metadata.PackageNotFoundError:
        return None


def require_tff() -> None:
    """Raise an ImportError that says what to do unless TFF can be used."""
    version = installed_tff_version()
    if version is None:
        raise ImportError(
            f"This part of tff_secagg needs TensorFlow Federated {TFF_VERSION}, which "
            "pip cannot resolve by itself. Run `tff-secagg setup` to add it."
        )
    if version != TFF_VERSION:
        raise ImportError(
            f"tff_secagg needs TensorFlow Federated {TFF_VERSION}, but {version} is "
            "installed. Run `pip uninstall tensorflow-federated`, then "
            "`tff-secagg setup`."
        )
    allow_deep_protos()


def allow_deep_protos() -> None:
    """Lift protobuf's limit of 100 nested messages, for the whole process.

    Each TFF wrapper adds about 7 levels, so realistic stacks of aggregators pass it.
    """
    try:
        backend = importlib.import_module("google._upb._message")
    except ImportError:  # Only protobuf's C back end has the switch.
        return
    backend.SetAllowOversizeProtos(True)


@atexit.register
def _drop_default_context() -> None:
    """Free TFF's own context now: it prints a traceback if it outlives its module."""
    tff = sys.modules.get("tensorflow_federated")
    if tff is not None:
        tff.test.set_no_default_context()
        gc.collect()
