import subprocess
import sys

import pytest

from tff_secagg import cli
from tff_secagg.bridge import install
from tff_secagg.errors import InputError


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tff_secagg", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "setup" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"tensorflow", "pandas", "matplotlib", "sklearn", "scipy"}


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (InputError("too few rows"), 1, "error: too few rows"),
        (PermissionError(13, "Permission denied", "a"), 1, "a: Permission denied"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_failures_end_in_one_line(monkeypatch, capsys, error, status, message):
    def fail():
        raise error

    monkeypatch.setattr(install, "has_tff", fail)
    assert cli.main(["setup"]) == status
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert line.endswith(message)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Name it with `label=`, or `resume=True`.", "with --label, or --resume."),
        ('Give `decimal=","`', "Give --decimal ,"),
        ("min_clients must be odd", "error: --min-clients must be odd"),
        ("axis must be 1; see `axis=`", "error: axis must be 1; see `axis=`"),
    ],
)
def test_arguments_are_shown_as_the_command_s_flags(
    monkeypatch, capsys, message, shown
):
    def fail(args):
        raise InputError(message)

    monkeypatch.setattr("tff_secagg.training.options.resolve.from_given", fail)
    assert cli.main(["train"]) == 1
    assert capsys.readouterr().err.strip().endswith(shown)
