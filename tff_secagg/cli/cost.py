"""``tff-secagg cost``: predicts what a round would send, without running it."""

from __future__ import annotations

import argparse
import decimal
import functools
import inspect
import json
import re
from collections.abc import Callable, Sequence

from tff_secagg.cli.arguments import Commands
from tff_secagg.errors import InputError
from tff_secagg.network.clock.prediction import Prediction, predict
from tff_secagg.proofs.statement import MOST_SIDE_BITS
from tff_secagg.protocols import Protocol, Segment
from tff_secagg.protocols.catalogue import PROTOCOLS
from tff_secagg.protocols.proven import weighted_update
from tff_secagg.support import limits
from tff_secagg.support.checks import whole_number
from tff_secagg.support.text_tables import text_table
from tff_secagg.training.network_spec import NETWORK_HELP, parse_network
from tff_secagg.training.options.option import flag_of

# The protocols' arguments that have a flag, with the type and meaning of each.
_SETTINGS = {
    "servers": (int, "number of servers"),
    "threshold": (int, "shares that rebuild a secret"),
    "corrupt": (float, "fraction of clients that may be corrupt"),
    "dropout": (float, "fraction of clients that may drop out"),
    "neighbours": (int, "peers of a client"),
    "lying_server": (bool, "size for a server that lies about dropouts"),
}
_PROOFS = {
    "range": "each value's range; see --proof",
    "norm": "the norm of a weighted update, whatever --bits is",
}
_HEADERS = {
    "protocol": "protocol",
    "upload_bytes": "upload",
    "download_bytes": "download",
    "expansion": "expansion",
    "server_bytes": "between servers",
    "total_bytes": "all bytes",
    "rounds": "rounds",
    "neighbours": "neighbours",
    "threshold": "threshold",
}


def add_parser(subparsers: Commands) -> None:
    parser = subparsers.add_parser(
        "cost",
        help="predict the bytes, rounds of messages and neighbours of a secure sum",
        description="Predict what one secure sum sends when nobody drops out, for "
        "every protocol or for one. Nothing is run. Counts may be written as 1e6.",
    )
    add = parser.add_argument
    cohort = f"size of the cohort, at most {limits.CLIENTS:,}"
    add("--clients", type=_count, required=True, metavar="N", help=cohort)
    add(
        "--parameters",
        type=_count,
        required=True,
        metavar="N",
        help="size of the model",
    )
    add("--bits", type=int, default=32, help="width of an input value (default: 32)")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--protocol", choices=PROTOCOLS, type=str.lower, help="default: all of them")
    add(
        "--proof",
        choices=_PROOFS,
        help="what verified clients prove: each value's range, as in secure_sum, or "
        "the norm of a weighted update, as in verified_mean (default: range up to "
        f"{MOST_SIDE_BITS:,} bits in all, the most that can be proven, and then norm)",
    )
    add("--network", metavar="NETWORK", help=NETWORK_HELP)
    add = parser.add_argument_group("settings of the protocols").add_argument
    for setting, (kind, meaning) in _SETTINGS.items():
        takers = ", ".join(
            f"{name} (default: {'derived' if default is None else default})"
            for name, default in _defaults(setting).items()
        )
        text = f"{meaning}, for {takers}"
        if kind is bool:
            add(flag_of(setting), action="store_true", default=None, help=text)
        else:
            add(flag_of(setting), type=kind, help=text)
    parser.set_defaults(run=run)


def _defaults(setting: str) -> dict[str, object]:
    """Map each protocol that takes a setting to its default."""
    return {
        name: parameters[setting].default
        for name, protocol in PROTOCOLS.items()
        if setting in (parameters := inspect.signature(protocol).parameters)
    }


def _count(text: str) -> int:
    try:
        number = decimal.Decimal(re.sub(r",(?=\d{3}\b)", "", text))
        if 1 <= number <= 10**15 and number == int(number):
            return int(number)
    except decimal.InvalidOperation:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1e15")


def run(args: argparse.Namespace) -> int:
    whole_number("--bits", args.bits, 1, 64)
    whole_number("--clients", args.clients, 1, limits.CLIENTS)
    if args.proof and args.protocol not in (None, "verified"):
        raise InputError(f"--proof does not apply to --protocol {args.protocol}.")
    headers, timer = _HEADERS, None
    if args.network is not None:
        network = parse_network(args.network)
        timer = functools.partial(predict, network, network._links(range(args.clients)))
        headers = {**_HEADERS, "simulated_seconds": "seconds", "late": "late"}
    rows, notes = [], []
    for protocol in _protocols(args):
        try:
            rows.append(_predict(protocol, args, timer))
        except InputError as error:
            if args.protocol or args.proof or not protocol.checks_uploads:
                raise
            notes.append(f"{type(protocol).__name__} is left out, as {error}")
    notes += [
        f"Verified proves {_PROOFS[str(r['proof'])]}." for r in rows if r["proof"]
    ]
    if any(row.get("late") for row in rows):
        notes.append("With late clients, seconds are an estimate: a round may abort.")
    if args.json:
        print(json.dumps(rows, indent=2))
        return 0
    print(f"{args.clients:,} clients, {args.parameters:,} values of {args.bits} bits\n")
    cells = [["-" if row[key] is None else row[key] for key in headers] for row in rows]
    print(text_table(list(headers.values()), cells))
    print(
        "\nUpload and download are one client's bytes, without the broadcast model."
        f"\nExpansion is the upload over {args.bits} bits a value. Rounds count the "
        "times that a client sends.",
        *notes,
        sep="\n",
    )
    return 0


def _protocols(args: argparse.Namespace) -> list[Protocol]:
    """Build the protocols to compare. A setting must belong to exactly one of them."""
    names = list(PROTOCOLS)
    if args.protocol:
        names = [args.protocol]
    settings: dict[str, dict[str, object]] = {name: {} for name in names}
    for setting in _SETTINGS:
        if (value := getattr(args, setting)) is None:
            continue
        takers = [name for name in _defaults(setting) if name in names]
        flag = flag_of(setting)
        if not takers:
            raise InputError(f"{flag} does not apply to --protocol {args.protocol}.")
        if len(takers) > 1:
            raise InputError(f"{flag} fits several protocols, so you need --protocol.")
        settings[takers[0]][setting] = value
    return [PROTOCOLS[name](**given) for name, given in settings.items()]


def _predict(
    protocol: Protocol,
    args: argparse.Namespace,
    timer: Callable[[Protocol, Sequence[Segment]], Prediction] | None,
) -> dict[str, object]:
    segments = [Segment("model", (args.parameters,), max_input=2**args.bits - 1)]
    proof = None
    if protocol.checks_uploads:
        fits = args.parameters * args.bits <= MOST_SIDE_BITS
        proof = args.proof or ("range" if fits else "norm")
    if proof == "norm":
        segments = weighted_update(args.parameters)
    cost = protocol._cost_of(segments, args.clients)
    of_clients = args.clients * (cost.upload + cost.download)
    row: dict[str, object] = {
        "protocol": type(protocol).__name__,
        "upload_bytes": cost.upload,
        "download_bytes": cost.download,
        "expansion": cost.upload * 8 / (args.parameters * args.bits),
        "server_bytes": cost.between_servers,
        "total_bytes": of_clients + cost.between_servers,
        "rounds": cost.client_rounds,
        "neighbours": cost.neighbours,
        "threshold": cost.threshold,
        "proof": proof,
    }
    if timer:
        row["simulated_seconds"], row["late"] = timer(protocol, segments)
    return row
