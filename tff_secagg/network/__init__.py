"""Carries messages between the parties of a protocol, under simulated conditions.

Read `session` first, which drives one stage, and then `client_group`, which runs a
group's uploads. Both send messages with the loop in `delivery`, through a `channel`,
and record in `fates` which clients count. `dropout`, `attack` and `clock` are the
conditions, and `reports` is what users see afterwards.
"""

from tff_secagg.network.channel import Hook, log_sizes
from tff_secagg.network.client_group import ClientGroup, GroupResult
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
    "ClientGroup",
    "Dropout",
    "GroupResult",
    "Hook",
    "Network",
    "Report",
    "RoundSettings",
    "Session",
    "Traffic",
    "Transcript",
    "check_protocol",
    "log_sizes",
    "secure_sum",
]
