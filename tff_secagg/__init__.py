"""Real secure aggregation for TensorFlow Federated.

Exports load on first use, so importing the package does not import TensorFlow.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from tff_secagg.tff_support import allow_deep_protos as _allow_deep_protos

if TYPE_CHECKING:
    from tff_secagg import data as data
    from tff_secagg import sharefiles as sharefiles
    from tff_secagg.aggregators.accounting import noise_for_epsilon as noise_for_epsilon
    from tff_secagg.aggregators.accounting import total_epsilon as total_epsilon
    from tff_secagg.aggregators.central import private_mean as private_mean
    from tff_secagg.aggregators.distributed import (
        distributed_private_mean as distributed_private_mean,
    )
    from tff_secagg.aggregators.factories import (
        clip_and_zero_factory as clip_and_zero_factory,
    )
    from tff_secagg.aggregators.factories import clipping_factory as clipping_factory
    from tff_secagg.aggregators.factories import (
        federated_secure_mean as federated_secure_mean,
    )
    from tff_secagg.aggregators.factories import fixed_point_sum as fixed_point_sum
    from tff_secagg.aggregators.factories import mean_factory as mean_factory
    from tff_secagg.aggregators.factories import secure_mean as secure_mean
    from tff_secagg.aggregators.factories import zeroing_factory as zeroing_factory
    from tff_secagg.aggregators.metrics import secure_metrics as secure_metrics
    from tff_secagg.aggregators.noisy_metrics import no_metrics as no_metrics
    from tff_secagg.aggregators.noisy_metrics import private_metrics as private_metrics
    from tff_secagg.aggregators.quantile import Quantile as Quantile
    from tff_secagg.aggregators.query import private_query as private_query
    from tff_secagg.errors import InputError as InputError
    from tff_secagg.errors import LeakError as LeakError
    from tff_secagg.errors import RoundAborted as RoundAborted
    from tff_secagg.errors import SecAggError as SecAggError
    from tff_secagg.experiments.plots import load_history as load_history
    from tff_secagg.experiments.plots import plot_runs as plot_runs
    from tff_secagg.experiments.runner import run_experiment as run_experiment
    from tff_secagg.marks import client_state as client_state
    from tff_secagg.network import Dropout as Dropout
    from tff_secagg.network import check_protocol as check_protocol
    from tff_secagg.network import log_sizes as log_sizes
    from tff_secagg.network import secure_sum as secure_sum
    from tff_secagg.processes.analytics import build_histogram as build_histogram
    from tff_secagg.processes.analytics import build_quantiles as build_quantiles
    from tff_secagg.processes.analytics import build_share_above as build_share_above
    from tff_secagg.processes.analytics import build_statistics as build_statistics
    from tff_secagg.processes.evaluation import (
        build_federated_evaluation as build_federated_evaluation,
    )
    from tff_secagg.processes.fed_avg import build_fed_avg as build_fed_avg
    from tff_secagg.processes.vertical import (
        build_vertical_learning as build_vertical_learning,
    )
    from tff_secagg.protocols import Additive as Additive
    from tff_secagg.protocols import Pairwise as Pairwise
    from tff_secagg.protocols import Plaintext as Plaintext
    from tff_secagg.protocols import ProtocolError as ProtocolError
    from tff_secagg.protocols import Threshold as Threshold
    from tff_secagg.runtime.compiled import audit as audit
    from tff_secagg.runtime.simulation import LeakWarning as LeakWarning
    from tff_secagg.runtime.simulation import simulate as simulate

_EXPORTS = {
    "noise_for_epsilon": "aggregators.accounting",
    "total_epsilon": "aggregators.accounting",
    "private_mean": "aggregators.central",
    "distributed_private_mean": "aggregators.distributed",
    "clip_and_zero_factory": "aggregators.factories",
    "clipping_factory": "aggregators.factories",
    "federated_secure_mean": "aggregators.factories",
    "fixed_point_sum": "aggregators.factories",
    "mean_factory": "aggregators.factories",
    "secure_mean": "aggregators.factories",
    "zeroing_factory": "aggregators.factories",
    "secure_metrics": "aggregators.metrics",
    "no_metrics": "aggregators.noisy_metrics",
    "private_metrics": "aggregators.noisy_metrics",
    "Quantile": "aggregators.quantile",
    "private_query": "aggregators.query",
    "InputError": "errors",
    "LeakError": "errors",
    "RoundAborted": "errors",
    "SecAggError": "errors",
    "load_history": "experiments.plots",
    "plot_runs": "experiments.plots",
    "run_experiment": "experiments.runner",
    "client_state": "marks",
    "Dropout": "network",
    "check_protocol": "network",
    "log_sizes": "network",
    "secure_sum": "network",
    "build_histogram": "processes.analytics",
    "build_quantiles": "processes.analytics",
    "build_share_above": "processes.analytics",
    "build_statistics": "processes.analytics",
    "build_federated_evaluation": "processes.evaluation",
    "build_fed_avg": "processes.fed_avg",
    "build_vertical_learning": "processes.vertical",
    "Additive": "protocols",
    "Pairwise": "protocols",
    "Plaintext": "protocols",
    "ProtocolError": "protocols",
    "Threshold": "protocols",
    "audit": "runtime.compiled",
    "LeakWarning": "runtime.simulation",
    "simulate": "runtime.simulation",
}
_PACKAGES = ("data", "sharefiles")
__all__ = sorted(_EXPORTS)

if "tensorflow_federated" in sys.modules:
    _allow_deep_protos()

if not TYPE_CHECKING:  # Hidden from type checkers, which then notice a misspelt name.

    def __getattr__(name):
        if name in _PACKAGES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)

    def __dir__():
        return [*__all__, *_PACKAGES]
