"""``tff-secagg plot``: compare runs in one picture."""

from __future__ import annotations

import argparse
from pathlib import Path

from tff_secagg.cli.arguments import Commands
from tff_secagg.errors import InputError
from tff_secagg.support.atomic import atomic_path

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def add_parser(subparsers: Commands) -> None:
    """Add the command."""
    summary = "compare runs: accuracy, thresholds, clipped and zeroed counts, bytes"
    parser = subparsers.add_parser("plot", help=summary, description=summary)
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="run folder, or a sweep's, which gives a mean and a band for each setting",
    )
    parser.add_argument(
        "--x",
        default="round",
        metavar="COLUMN",
        help="round (the default) or epsilon, or what is added up over the rounds: "
        "simulated_seconds, time_seconds, upload_bytes, download_bytes or total_bytes; "
        "or a sweep's setting, with _setting added if the history has its name too",
    )
    parser.add_argument(
        "--y",
        action="append",
        metavar="COLUMN",
        help="column of metrics.csv to draw in place of the usual panels; repeatable",
    )
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        metavar="FILE",
        help="PNG, SVG, PDF or JPEG file to write or replace (default: plot.png in "
        "the run's folder, or here if there are several runs)",
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from tff_secagg.experiments.studies.plots import plot_runs

    folder = Path()
    if len(args.runs) == 1 and args.runs[0].is_dir():
        folder = args.runs[0]
    out = args.out or folder / "plot.png"
    if out.suffix.lower() not in _FORMATS:
        raise InputError(f"--out must end in one of {', '.join(_FORMATS)}: {out}")
    figure = plot_runs(args.runs, x=args.x, y=args.y)
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(out) as partial:
        figure.savefig(partial, dpi=130)
    print(f"Wrote {out}")
    return 0
