"""``tff-secagg setup``: add TensorFlow Federated to this environment."""

from __future__ import annotations

import argparse

from tff_secagg.bridge import install
from tff_secagg.bridge.requirement import TFF_VERSION
from tff_secagg.cli.arguments import Commands


def add_parser(subparsers: Commands) -> None:
    parser = subparsers.add_parser(
        "setup",
        help="add TensorFlow Federated, which pip cannot resolve",
        description=f"Install TensorFlow Federated {TFF_VERSION} and "
        "tensorflow-privacy, checked against their hashes, and make them work on "
        "today's TensorFlow.",
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    if not install.has_tff():
        install.install_tff()
    print(f"TensorFlow Federated {TFF_VERSION} is installed.")
    return 0
