# The exports. lazy_loader reads this file at run time, and type checkers do too.

from . import data as data
from . import sharefiles as sharefiles
from .aggregators.compose.adapters import BoundedFactory as BoundedFactory
from .aggregators.compose.transform import Transform as Transform
from .aggregators.factories import (
    clip_and_zero_factory as clip_and_zero_factory,
)
from .aggregators.factories import clipping_factory as clipping_factory
from .aggregators.factories import robust_mean as robust_mean
from .aggregators.factories import secure_mean as secure_mean
from .aggregators.factories import zeroing_factory as zeroing_factory
from .aggregators.means.factories import (
    federated_secure_mean as federated_secure_mean,
)
from .aggregators.means.factories import mean_factory as mean_factory
from .aggregators.norms.quantile import Quantile as Quantile
from .aggregators.privacy.accounting import PrivateAggregator as PrivateAggregator
from .aggregators.privacy.accounting import noise_for_epsilon as noise_for_epsilon
from .aggregators.privacy.accounting import total_epsilon as total_epsilon
from .aggregators.privacy.central import private_mean as private_mean
from .aggregators.privacy.correlated import (
    correlated_private_mean as correlated_private_mean,
)
from .aggregators.privacy.distributed import (
    distributed_private_mean as distributed_private_mean,
)
from .aggregators.privacy.noisy_metrics import no_metrics as no_metrics
from .aggregators.privacy.noisy_metrics import private_metrics as private_metrics
from .aggregators.privacy.query import private_query as private_query
from .aggregators.sums.factories import fixed_point_sum as fixed_point_sum
from .aggregators.sums.metrics import MetricsAggregator as MetricsAggregator
from .aggregators.sums.metrics import secure_metrics as secure_metrics
from .aggregators.verified import verified_mean as verified_mean
from .bridge.marks import client_state as client_state
from .errors import ExecutionError as ExecutionError
from .errors import InputError as InputError
from .errors import LeakError as LeakError
from .errors import RoundAborted as RoundAborted
from .errors import SecAggError as SecAggError
from .errors import UnsupportedError as UnsupportedError
from .experiments.estimate import estimate_epsilon as estimate_epsilon
from .experiments.histories import load_history as load_history
from .experiments.privacy.statement import PrivacyStatement as PrivacyStatement
from .experiments.result import ExperimentResult as ExperimentResult
from .experiments.runner import run_experiment as run_experiment
from .experiments.store.models import load_model as load_model
from .experiments.studies.plots import plot_runs as plot_runs
from .experiments.studies.sweeps import sweep as sweep
from .network import Dropout as Dropout
from .network import Network as Network
from .network import Report as Report
from .network import Traffic as Traffic
from .network import Transcript as Transcript
from .network import check_protocol as check_protocol
from .network import log_sizes as log_sizes
from .network import secure_sum as secure_sum
from .network.attack import Attack as Attack
from .plan.audit import Audit as Audit
from .plan.audit import Release as Release
from .processes.analytics import build_histogram as build_histogram
from .processes.analytics import build_quantiles as build_quantiles
from .processes.analytics import build_share_above as build_share_above
from .processes.analytics import build_statistics as build_statistics
from .processes.evaluation import (
    build_federated_evaluation as build_federated_evaluation,
)
from .processes.fed_avg import FedAvgState as FedAvgState
from .processes.fed_avg import build_fed_avg as build_fed_avg
from .processes.fed_buff import build_fed_buff as build_fed_buff
from .processes.numpy_fed_avg import build_numpy_fed_avg as build_numpy_fed_avg
from .processes.vertical import VerticalProcess as VerticalProcess
from .processes.vertical import VerticalState as VerticalState
from .processes.vertical import (
    build_vertical_learning as build_vertical_learning,
)
from .protocols import Additive as Additive
from .protocols import Message as Message
from .protocols import Pairwise as Pairwise
from .protocols import Plaintext as Plaintext
from .protocols import ProtocolError as ProtocolError
from .protocols import Threshold as Threshold
from .protocols import Verified as Verified
from .runtime.compiled import audit as audit
from .runtime.simulation import LeakWarning as LeakWarning
from .runtime.simulation import Simulation as Simulation
from .runtime.simulation import simulate as simulate
from .training.api import train as train
from .training.prediction import predict as predict
