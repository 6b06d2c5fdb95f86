"""Real secure aggregation for TensorFlow Federated.

Exports load on first use, so importing the package does not import TensorFlow.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from tff_secagg.tff_support import allow_deep_protos as _allow_deep_protos

if TYPE_CHECKING:
    from tff_secagg.errors import InputError as InputError
    from tff_secagg.errors import RoundAborted as RoundAborted
    from tff_secagg.errors import SecAggError as SecAggError

_EXPORTS = {
    "InputError": "errors",
    "RoundAborted": "errors",
    "SecAggError": "errors",
}
__all__ = sorted(_EXPORTS)

if "tensorflow_federated" in sys.modules:
    _allow_deep_protos()

if not TYPE_CHECKING:  # Hidden from type checkers, which then notice a misspelt name.

    def __getattr__(name):
        if name == "data":
            return importlib.import_module(f"{__name__}.data")
        if name not in _EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)

    def __dir__():
        return [*__all__, "data"]
