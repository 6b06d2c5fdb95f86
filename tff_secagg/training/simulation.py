"""What a run simulates: its protocol, dropouts, network and attackers."""

from __future__ import annotations

import math

import tff_secagg as sa
from tff_secagg.errors import InputError
from tff_secagg.network.clock.prediction import predict
from tff_secagg.protocols import Protocol, Segment
from tff_secagg.protocols.catalogue import PROTOCOLS
from tff_secagg.training.network_spec import parse_network
from tff_secagg.training.options.table import Options, protocol_defaults
from tff_secagg.training.setup import Setup

_SAMPLED_CLIENTS = 2_000
_WIDEST_BITS = 48  # Above what the default encoding takes.


def dropout(options: Options) -> sa.Dropout | None:
    """Return who drops out."""
    if not options.dropout:
        return None
    return sa.Dropout(options.dropout, options.seed)


def network(options: Options) -> sa.Network | None:
    """Return the network. ``run_experiment`` varies its draws by the seed."""
    if not options.network:
        return None
    return parse_network(options.network)


def attack(options: Options) -> sa.Attack | None:
    """Return the attack. ``run_experiment`` varies its draws by the seed."""
    if not options.attackers:
        return None
    names = "scale", "noise", "within_bound", "weight", "vote", "forge"
    given = {name: getattr(options, f"attack_{name}") for name in names}
    given = {name: value for name, value in given.items() if value is not None}
    if not given:
        raise InputError("Say what --attackers do, as with --attack-scale -10.")
    return sa.Attack(fraction=options.attackers, **given)


def protocol(options: Options, setup: Setup) -> Protocol:
    """Build the protocol from the options that are named like its settings."""
    size = setup.cohort_size
    if options.min_clients > size:
        raise InputError(
            f"A round has {size} clients, but no sum over fewer than "
            f"{options.min_clients} is released. Use more clients, or lower "
            "--min-clients."
        )
    name = options.protocol or "plaintext"
    given = {key: getattr(options, key, None) for key in protocol_defaults(name)}
    if "dropout" in given:
        # --dropout is the average rate. `Pairwise` needs the highest rate that it must
        # survive, and to it a late client is one more dropout.
        lost = options.dropout + (1 - options.dropout) * _late_share(options, setup)
        given["dropout"] = sa.Dropout(lost).tolerance(size)
    return PROTOCOLS[name](**{k: v for k, v in given.items() if v is not None})


def _late_share(options: Options, setup: Setup) -> float:
    """Estimate, on the high side, the chance that a client misses a deadline."""
    simulated = network(options)
    if simulated is None or simulated.deadline is None:
        return 0.0
    size, values = setup.cohort_size, setup.parameters
    # Assume large messages: neighbours for a dropout rate of 0.5, and wide values.
    densest = sa.Pairwise(dropout=sa.Dropout(0.5).tolerance(size))
    update = [
        Segment("update", (values,), max_input=2 ** (options.bits or _WIDEST_BITS))
    ]
    cohorts, late = math.ceil(_SAMPLED_CLIENTS / size), 0
    for first in range(0, cohorts * size, size):
        links = simulated._links(range(size), range(first, first + size))
        # A client first downloads the model, at 4 bytes a value.
        download = links.latency + 4 * values / links.downlink
        links = links._replace(compute=links.compute + download)
        late += predict(simulated, links, densest, update).late
    return late / (cohorts * size)
