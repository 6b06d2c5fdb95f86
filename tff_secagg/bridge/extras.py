"""Optional packages: each is imported when it is used, and named if it is missing.

TFF and tensorflow-privacy import jax, Vizier and tensorflow-probability at once, though
each serves a single function. We do not want to require them. So before those imports
run, `_defer` puts a stand-in for each such module in ``sys.modules``. The stand-in
loads the real module when its function is first called.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType

_TFF = "tensorflow_federated.python"
# By the name of the extra in setup.cfg: the modules that it brings, and their packages.
_EXTRAS = {
    "dask": {"distributed": "dask[distributed]"},
    "jax": {"jax": "jax"},
    "probability": {"tensorflow_probability": "tensorflow-probability"},
    "tables": {"python_calamine": "python-calamine", "pyarrow": "pyarrow"},
    "tensorboard": {"tensorboard": "tensorboard"},
    "vizier": {"vizier": "google-vizier"},
}


def require(extra: str, feature: str, only: str | None = None) -> None:
    """Raise an ImportError that names the extra, unless its packages are installed.

    ``only`` names a module, if the feature needs just that one of the extra's.
    """
    for module, package in _EXTRAS[extra].items():
        if only in (None, module) and importlib.util.find_spec(module) is None:
            raise ImportError(
                f"{feature} needs the extra tff-secagg[{extra}]. Add it with "
                f"`pip install '{package}'`."
            )


def defer_jax_and_vizier() -> None:
    """Keep TFF's import from importing jax and Vizier, for one function each."""
    _defer(
        f"{_TFF}.core.environments.jax_frontend.jax_computation",
        "jax_computation",
        _ready_jax,
    )
    _defer(
        f"{_TFF}.learning.programs.vizier_program_logic",
        "train_model_with_vizier",
        lambda: require("vizier", "train_model_with_vizier"),
    )


def defer_discrete_gaussian() -> None:
    """Of tensorflow-privacy's queries, only this sampler needs another package."""
    _defer(
        "tensorflow_privacy.privacy.dp_query.discrete_gaussian_utils",
        "sample_discrete_gaussian",
        lambda: require("probability", "Discrete Gaussian noise"),
    )


def _ready_jax() -> None:
    """Put back two names that TFF uses and that jax has since dropped."""
    require("jax", "tff.jax.computation")
    jax = importlib.import_module("jax")
    vars(jax.lib)["xla_client"] = importlib.import_module("jaxlib.xla_client")
    vars(jax.stages).setdefault("OutInfo", jax.ShapeDtypeStruct)


def _defer(module: str, function: str, ready: Callable[[], None]) -> None:
    """Stand in for a module until its one public function is called."""
    stand_in = ModuleType(module)

    def load_and_call(*args: object, **kwargs: object) -> object:
        if sys.modules.get(module) is stand_in:
            ready()
            del sys.modules[module]
        return getattr(importlib.import_module(module), function)(*args, **kwargs)

    load_and_call.__name__ = load_and_call.__qualname__ = function
    # This tells AutoGraph to call it as it is, and not to convert the import system.
    vars(load_and_call)["autograph_info__"] = None
    setattr(stand_in, function, load_and_call)
    sys.modules.setdefault(module, stand_in)
