"""The simulation of ``tff-secagg train``: its protocol, network and attackers."""

from __future__ import annotations

import argparse
import math

import tff_secagg as sa
from tff_secagg.cli.network_flags import parse_network
from tff_secagg.cli.train.flags import protocol_defaults
from tff_secagg.cli.train.training import Training
from tff_secagg.errors import InputError
from tff_secagg.network.clock.prediction import predict
from tff_secagg.protocols import Protocol, Segment
from tff_secagg.protocols.catalogue import PROTOCOLS

_SAMPLED_CLIENTS = 2_000
_WIDEST_BITS = 48  # Above what the default encoding takes.


def network(args: argparse.Namespace) -> sa.Network | None:
    """Return the network. ``run_experiment`` varies its draws by the seed."""
    return parse_network(args.network) if args.network else None


def attack(args: argparse.Namespace) -> sa.Attack | None:
    """Return the attack. ``run_experiment`` varies its draws by the seed."""
    if not args.attackers:
        return None
    names = "scale", "noise", "within_bound", "weight", "vote", "forge"
    given = {name: getattr(args, f"attack_{name}") for name in names}
    given = {name: value for name, value in given.items() if value is not None}
    if not given:
        raise InputError("Say what --attackers do, as with --attack-scale -10.")
    return sa.Attack(fraction=args.attackers, **given)


def protocol(args: argparse.Namespace, training: Training) -> Protocol:
    """Build the protocol from the flags that are named like its settings."""
    size = training.cohort_size
    if args.min_clients > size:
        raise InputError(
            f"A round has {size} clients, but no sum over fewer than "
            f"{args.min_clients} is released. Use more clients, or lower --min-clients."
        )
    name = args.protocol or "plaintext"
    given = {key: getattr(args, key, None) for key in protocol_defaults(name)}
    if "dropout" in given:  # The flag is the usual rate, and the setting the worst.
        lost = args.dropout + (1 - args.dropout) * _late_share(args, training)
        given["dropout"] = sa.Dropout(lost).tolerance(size)
    return PROTOCOLS[name](**{k: v for k, v in given.items() if v is not None})


def _late_share(args: argparse.Namespace, training: Training) -> float:
    """Estimate, on the high side, the chance that a client misses a deadline."""
    links_of = network(args)
    if links_of is None or links_of.deadline is None:
        return 0.0
    size, values = training.cohort_size, training.parameters
    densest = sa.Pairwise(dropout=sa.Dropout(0.5).tolerance(size))
    update = [Segment("update", (values,), max_input=2 ** (args.bits or _WIDEST_BITS))]
    cohorts, late = math.ceil(_SAMPLED_CLIENTS / size), 0
    for first in range(0, cohorts * size, size):
        links = links_of._links(range(size), range(first, first + size))
        download = links.latency + 4 * values / links.downlink
        links = links._replace(compute=links.compute + download)
        late += predict(links_of, links, densest, update).late
    return late / (cohorts * size)
