"""``tff-secagg train``: parses the flags, and prints what ``training/`` reports."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import logging
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator

from tff_secagg.cli.arguments import Commands
from tff_secagg.errors import InputError
from tff_secagg.training.options import resolve
from tff_secagg.training.options.option import Option, flag_of
from tff_secagg.training.options.table import Options


def add_parser(subparsers: Commands) -> None:
    """Add the command, with a flag for each entry in the table of options."""
    parser = subparsers.add_parser(
        "train",
        help="train a Keras model over secure sums",
        description="Train a Keras model by federated averaging over secure sums.",
        usage="%(prog)s [--rounds N] [--seed S] [--out DIR] [option ...]",
    )
    # argparse would take "-1,-1" or "-1e3" for a flag.
    parser._negative_number_matcher = re.compile(r"-(\.?\d|inf|nan)", re.IGNORECASE)
    section: argparse._ActionsContainer = parser
    for name, entry in resolve.entries().items():
        if entry.section:
            section = parser.add_argument_group(entry.section)
        add_flag(section, name, entry)
    parser.set_defaults(run=_run)


def add_flag(
    group: argparse._ActionsContainer, name: str, entry: Option[Options]
) -> None:
    """Add a flag whose default is None, since a resumed run brings its own values."""
    if entry.parse is None:
        group.add_argument(
            flag_of(name), action="store_true", default=None, help=entry.help
        )
        return
    if other := entry.alternative:
        group = group.add_mutually_exclusive_group()
        group.add_argument(
            other.flag,
            dest=name,
            type=_for_argparse(other.parse),
            metavar=other.metavar,
            help=other.help,
        )
    action: str | type[argparse.Action] = "store"
    if entry.repeatable:
        action = "append"
    elif entry.single:
        action = _StoreOnce
    text = entry.help
    if entry.default and not callable(entry.default):
        text += f" (default: {entry.default})"
    group.add_argument(
        flag_of(name),
        action=action,
        type=_for_argparse(entry.parse),
        metavar=entry.metavar,
        choices=entry.choices,
        help=text,
    )


def _for_argparse(parse: Callable[[str], object]) -> Callable[[str], object]:
    """argparse shows the message of no exception but its own."""

    def parse_flag(text: str) -> object:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_flag


class _StoreOnce(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        value: object,
        option: str | None = None,
    ) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            raise argparse.ArgumentError(self, "it was given twice, and takes only one")
        setattr(namespace, self.dest, value)


def _run(args: argparse.Namespace) -> int:
    from tff_secagg.data.checks import LeftOutWarning
    from tff_secagg.training.job import prepare
    from tff_secagg.training.run import run

    say = functools.partial(print, flush=True)
    with warnings.catch_warnings():
        # What is printed says these, with the flags that help.
        warnings.simplefilter("ignore", LeftOutWarning)
        warnings.filterwarnings("ignore", "Every update was clipped or zeroed")
        job = prepare({name: getattr(args, name) for name in resolve.entries()}, say)
        if job.options.resume and job.stored is None:
            note = f"{job.options.out} holds no run yet, so one starts there."
            print(note, file=sys.stderr)
        with quiet_tensorflow(args):
            run(job, say)
    return 0


@contextlib.contextmanager
def quiet_tensorflow(args: argparse.Namespace) -> Iterator[None]:
    """Import TFF, which is installed if need be, and show only its errors."""
    from tff_secagg.bridge.install import ensure_tff
    from tff_secagg.bridge.process_wide import never_collected

    ensure_tff()
    with never_collected() if args.owns_process else contextlib.nullcontext():
        _import_quietly()
    with _only_errors_logged():
        yield


def _import_quietly() -> None:
    """Import TFF. Its C++ writes some lines to stderr whatever the log level."""
    sys.stderr.flush()
    terminal = os.dup(2)
    with tempfile.TemporaryFile() as noise, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        os.dup2(noise.fileno(), 2)
        try:
            importlib.import_module("tensorflow_federated")
            tf = importlib.import_module("tensorflow")
            # TensorFlow 2.19 writes more in its first session.
            with tf.Graph().as_default(), tf.compat.v1.Session() as session:
                session.run(tf.no_op())
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)


@contextlib.contextmanager
def _only_errors_logged() -> Iterator[None]:
    """Quieten TensorFlow, and restore its levels for a program that goes on."""
    with contextlib.ExitStack() as restore:
        for logger in map(logging.getLogger, ("tensorflow", "absl")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
