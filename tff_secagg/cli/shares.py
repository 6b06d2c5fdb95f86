"""``tff-secagg shares``: sum models through files."""

from __future__ import annotations

import argparse
from pathlib import Path

from tff_secagg.cli.arguments import Commands
from tff_secagg.support.text import decode_text


def add_parser(subparsers: Commands) -> None:
    parser = subparsers.add_parser(
        "shares",
        help="sum models through share files",
        description="Sites split their models, each server adds its own shares, and "
        "the receiver combines the servers' sums. Models are .npz or .safetensors.",
    )
    steps = parser.add_subparsers(metavar="STEP", required=True)
    for add_step in (_add_split, _add_add, _add_combine):
        add_step(steps).add_argument(
            "--overwrite", action="store_true", help="replace files that exist"
        )


def _add_split(steps: Commands) -> argparse.ArgumentParser:
    parser = steps.add_parser("split", help="write one share for each server")
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL")
    add("--out", required=True, metavar="DIR", help="the folder for the shares")
    add("--servers", type=int, default=2, metavar="N", help="default: 2")
    add("--scale", type=float, help="steps per unit (default: 2^64; for text, 1024)")
    add("--clamp", type=float, help="cut off floats at this magnitude (default: none)")
    _add_order(parser)
    add("--text", action="store_true", help="write A_C000.txt, B_C000.txt and so on")
    add(
        "--global",
        dest="global_model",
        metavar="MODEL",
        help="with --text, also encode this model as global.txt",
    )
    add = parser.add_argument_group("sites that split separately").add_argument
    add("--run", dest="run_name", metavar="NAME", help="a name that all sites give")
    add("--client", type=int, metavar="I", help="this site's number, from 0")
    add("--clients", type=int, metavar="N", help="the number of models in all")
    parser.set_defaults(run=_split)
    return parser


def _add_add(steps: Commands) -> argparse.ArgumentParser:
    parser = steps.add_parser("add", help="add one server's shares")
    add = parser.add_argument
    add("shares", nargs="+", metavar="SHARE")
    add("--out", required=True, metavar="FILE", help="the file for the sum")
    add("--clients", type=int, metavar="N", help="refuse any other number of clients")
    parser.set_defaults(run=_add)
    return parser


def _add_combine(steps: Commands) -> argparse.ArgumentParser:
    parser = steps.add_parser("combine", help="turn the servers' sums into a model")
    add = parser.add_argument
    add("sums", nargs="+", metavar="SUM")
    add("--like", required=True, metavar="MODEL", help="gives names, shapes and types")
    add("--out", required=True, metavar="RESULT", help="an .npz or .safetensors file")
    add("--mean", action="store_true", help="divide by the number of clients")
    foreign = parser.add_argument_group("text files that do not record these")
    foreign.add_argument("--clients", type=int, metavar="N", help="needed for --mean")
    foreign.add_argument("--scale", type=float, help="default: 1024")
    _add_order(foreign)
    parser.set_defaults(run=_combine)
    return parser


def _add_order(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--order",
        metavar="LAYERS",
        help="names with commas between, or a file with one on each line "
        "(default: sorted)",
    )


def _read_order(given: str | None) -> list[str] | None:
    if given is None:
        return None
    names = given.split(",")
    if len(names) == 1 and Path(given).is_file():
        names = decode_text(Path(given).read_bytes(), Path(given)).split("\n")
    return [name.strip() for name in names if name.strip()]


def _split(args: argparse.Namespace) -> int:
    from tff_secagg import sharefiles

    report = sharefiles.split(
        args.models,
        args.out,
        servers=args.servers,
        run=args.run_name,
        client=args.client,
        clients=args.clients,
        scale=args.scale,
        clamp=args.clamp,
        order=_read_order(args.order),
        text=args.text,
        global_model=args.global_model,
        overwrite=args.overwrite,
    )
    clamped = ""
    if args.clamp:
        clamped = f"; {report.clamped:,} clamped to ±{args.clamp:g} in all"
    print(f"Run {report.run}: {report.values:,} values in a model{clamped}.")
    for server, paths in report.shares.items():
        last = f" to {paths[-1].name}" if len(paths) > 1 else ""
        print(f"For server {server} alone: {paths[0]}{last}")
    return 0


def _add(args: argparse.Namespace) -> int:
    from tff_secagg import sharefiles

    clients = sharefiles.add(
        args.shares, args.out, clients=args.clients, overwrite=args.overwrite
    )
    print(f"Wrote {args.out}: this server's sum over {clients:,} clients.")
    return 0


def _combine(args: argparse.Namespace) -> int:
    from tff_secagg import sharefiles

    layers = sharefiles.combine(
        args.sums,
        args.like,
        args.out,
        mean=args.mean,
        clients=args.clients,
        scale=args.scale,
        order=_read_order(args.order),
        overwrite=args.overwrite,
    )
    result = "mean" if args.mean else "sum"
    print(f"Wrote {args.out}: the {result}, {len(layers)} layers.")
    return 0
