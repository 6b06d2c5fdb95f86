"""``tff-secagg predict``: applies a run's model to new rows, and writes a CSV file."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tff_secagg.cli import train
from tff_secagg.cli.arguments import Commands
from tff_secagg.errors import InputError
from tff_secagg.support.atomic import write_bytes
from tff_secagg.training.options import resolve

if TYPE_CHECKING:
    import pandas as pd

_LAYOUT = "header", "separator", "decimal", "encoding"


def add_parser(subparsers: Commands) -> None:
    """Add the command."""
    summary = "apply the model of a run to new rows"
    parser = subparsers.add_parser("predict", help=summary, description=summary)
    parser.add_argument("folder", type=Path, metavar="RUN", help="the run's folder")
    parser.add_argument(
        "data", nargs="+", metavar="DATA", help="what train's --data takes"
    )
    parser.add_argument(
        "-o", "--out", type=Path, metavar="FILE", help="a new CSV file (default: print)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    parser.add_argument(
        "--model", metavar="FILE.py|MODULE", help="defines your model's own layers"
    )
    for name in _LAYOUT:
        train.add_flag(parser, name, resolve.entries()[name])
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    if args.out and args.out.exists() and not args.overwrite:
        raise InputError(f"{args.out} exists. Add --overwrite to replace it.")
    from tff_secagg.training.prediction import predict

    with train.quiet_tensorflow(args):
        table = predict(
            args.folder,
            args.data,
            custom_objects=_own_layers(args.model),
            **{name: getattr(args, name) for name in _LAYOUT},
        )
    text = _as_csv(table)
    if args.out is None:
        sys.stdout.write(text)
        return 0
    args.out.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(args.out, text.encode(), overwrite=args.overwrite)
    print(f"Wrote {args.out}")
    return 0


def _own_layers(source: str | None) -> dict[str, object]:
    if source is None:
        return {}
    from tff_secagg.training.models.user_model import import_file

    module = import_file(source.partition(":")[0])
    return {name: one for name, one in vars(module).items() if callable(one)}


def _as_csv(table: pd.DataFrame) -> str:
    from tff_secagg.experiments.store.tables import as_cell

    # Rows are in the data's order, so only sites and steps need columns.
    if table.index.nlevels > 1:
        names = [name or "row" for name in table.index.names]
        table = table.rename_axis(names).reset_index()
    for name in {"prediction", "site"} & set(table):
        if table[name].dtype.kind == "O":
            table[name] = table[name].map(as_cell)
    return str(table.rename(columns=as_cell).to_csv(index=False, lineterminator="\n"))
