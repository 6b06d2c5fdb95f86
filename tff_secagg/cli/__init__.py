"""The ``tff-secagg`` command.

Each subcommand is a module with ``add_parser(subparsers)``, which sets the default
``run``. It imports nothing heavy until it runs, so that ``--help`` is quick.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Sequence

from tff_secagg.cli import cost, plot, predict, setup, shares, train
from tff_secagg.cli.arguments import in_terms_of_flags
from tff_secagg.errors import SecAggError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    args = _parser().parse_args(argv)
    args.owns_process = argv is None  # A program that calls this passes arguments.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        status: int = args.run(args)
    except KeyboardInterrupt:
        print("\ntff-secagg: interrupted", file=sys.stderr)
        return 130
    except (SecAggError, OSError) as error:
        print(f"tff-secagg: error: {_describe(error, args)}", file=sys.stderr)
        return 1
    return status


def _describe(error: Exception, args: argparse.Namespace) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return in_terms_of_flags(str(error), vars(args))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tff-secagg",
        description="Real secure aggregation for TensorFlow Federated simulations.",
    )
    version = importlib.metadata.version("tff-secagg")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in setup, train, predict, plot, cost, shares:
        command.add_parser(subparsers)
    return parser
