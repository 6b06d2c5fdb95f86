"""What a run simulates: its protocol, dropouts, network and attackers."""

from __future__ import annotations

import tff_secagg as sa
from tff_secagg.errors import InputError
from tff_secagg.protocols import Protocol
from tff_secagg.protocols.catalogue import PROTOCOLS
from tff_secagg.training.network_spec import parse_network
from tff_secagg.training.options.table import Options, protocol_defaults
from tff_secagg.training.setup import Setup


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
        given["dropout"] = sa.Dropout(options.dropout).tolerance(
            size,
            network=network(options),
            parameters=setup.parameters,
            bits=options.bits,
        )
    return PROTOCOLS[name](**{k: v for k, v in given.items() if v is not None})
