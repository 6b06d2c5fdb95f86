"""Carries messages between parties: dropouts, hooks, traffic and transcripts."""

from tff_secagg.network.batch import Batch, Partial
from tff_secagg.network.channel import Hook, log_sizes
from tff_secagg.network.clock.links import Network
from tff_secagg.network.conformance import check_protocol
from tff_secagg.network.dropout import Dropout
from tff_secagg.network.reports.report import Report
from tff_secagg.network.reports.traffic import Traffic
from tff_secagg.network.reports.transcript import Transcript
from tff_secagg.network.session import Session
from tff_secagg.network.settings import RoundSettings
from tff_secagg.network.sums import secure_sum

__all__ = [
    "Batch",
    "Dropout",
    "Hook",
    "Network",
    "Partial",
    "Report",
    "RoundSettings",
    "Session",
    "Traffic",
    "Transcript",
    "check_protocol",
    "log_sizes",
    "secure_sum",
]
