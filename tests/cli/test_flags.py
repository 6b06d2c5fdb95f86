"""The table of options, without training."""

import dataclasses
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import numpy as np
import pytest

from tff_secagg import data
from tff_secagg.cli import main, train
from tff_secagg.experiments.store.upgrades import EARLIER_READING
from tff_secagg.training import examples, job, run
from tff_secagg.training.options import resolve
from tff_secagg.training.options.option import Option
from tff_secagg.training.options.table import Options
from tff_secagg.training.options.values import count

FIXTURES = Path(__file__).parent / "fixtures"
TABLE = str(FIXTURES / "sites.csv")


class Completed(Exception):
    pass


@pytest.fixture
def completed(monkeypatch):
    """Returns the arguments as they stand when training would begin."""

    def stop(args):
        raise Completed(args)

    def completed(*typed):
        with monkeypatch.context() as patch, pytest.raises(Completed) as stopped:
            patch.setattr(resolve, "settings_of", lambda args, stored: stop(args))
            main(["train", "--data", TABLE, *map(str, typed)])
        return vars(stopped.value.args[0])

    return completed


def test_defaults_are_those_that_the_first_release_recorded(completed):
    recorded = json.loads((FIXTURES / "run-v1" / "run.json").read_text())["settings"]
    private = "--noise-multiplier", 0.5, "--privacy-unit", "client"
    args = completed(*private, "--public-share", 0.3, "--seed", 5)
    args["seed"] = completed()["seed"]
    shared = recorded.keys() & args.keys()
    assert len(shared) == 30
    assert {name: args[name] for name in shared} == {n: recorded[n] for n in shared}


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("--protocol Threshold", {"servers": 5, "threshold": 3}),
        ("--protocol threshold --servers 8", {"threshold": 5}),
        ("--protocol pairwise", {"servers": None, "threshold": None}),
        ("--plain", {"protocol": None, "clip": None, "rounding": None}),
        ("--vertical 2", {"rounds": 30, "min_clients": 2, "epochs": None}),
        ("--zero-quantile 0", {"zero": {"quantile": 0}, "clip": {"quantile": 0.8}}),
        ("--faults -1,-1", {"faults": ["-1.0", "-1.0"]}),
        ("--attackers .2 --attack-scale -1e2", {"attack_scale": -100}),
        ("--verify", {"protocol": "plaintext", "zero": "off"}),
        ("--protocol verified", {"servers": 2, "clip": {"quantile": 0.5}}),
        ("--header 1 --separator ,", {"header": 1, "separator": ","}),
        ("--partition dirichlet", {"clients": 20, "alpha": 0.5}),
        (f"--batch-size {2**63 - 1}", {"batch_size": 2**63 - 1}),
    ],
)
def test_defaults_follow_other_flags(completed, typed, expected):
    args = completed(*typed.split())
    assert {name: args[name] for name in expected} == expected


def test_a_job_is_prepared_without_a_command_line(capsys):
    said = []
    options = job.prepare({"data": TABLE, "protocol": "threshold"}, said.append).options
    assert (options.rounds, options.servers, options.threshold) == (50, 5, 3)
    assert said[0].startswith("Read ")
    assert capsys.readouterr() == ("", "")
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.rounds = 1


def test_commands_that_start_together_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        folders = list(pool.map(lambda _: run._new_folder().name, range(8)))
    assert sorted(folders) == [f"run-{number}" for number in range(1, 9)]


@pytest.mark.parametrize(("column", "mark"), [("Unnamed: 0", "."), ("row", ",")])
def test_an_older_run_gets_the_arrays_that_it_began_with(tmp_path, column, mark):
    """Then every column was a feature, and one cell could set the decimal mark."""
    cells = ["1.125", "2.250", "3.500", "4.750", f"1{mark}5"]
    rows = [f"{row}\t{cell}\tx\n" for row, cell in enumerate(cells)]
    (tmp_path / "a.tsv").write_text(f"{column}\ta\tlabel\n" + "".join(rows))
    values = np.array([1.125, 2.25, 3.5, 4.75]) * (1000 if mark == "," else 1)
    began = data.Examples(np.c_[:5, [*values, 1.5]], [0] * 5)
    digest = examples.digest(data.held_out_split(began))
    given = resolve.from_given({"data": tmp_path / "a.tsv"})
    options = resolve.with_defaults(given, is_resumed=False)
    stored = SimpleNamespace(
        settings={"data_sha256": digest}, notes={EARLIER_READING: True}
    )
    rows = examples.load(options, stored, 0)
    assert examples.digest((rows.train, rows.test)) == digest


def test_a_new_flag_is_one_entry_and_older_runs_keep_their_value(
    completed, monkeypatch, tmp_path, capsys
):
    @dataclasses.dataclass(frozen=True)
    class Wider(Options):
        width: Annotated[int, Option("units", count, default=64, in_older_runs=128)]

    monkeypatch.setattr(resolve, "Options", Wider)
    out = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    assert completed()["width"] == 64
    assert completed("--out", out, "--resume")["width"] == 128
    resume = ["train", "--data", TABLE, "--out", str(out), "--resume", "--width"]
    assert main([*resume, "64"]) == 1
    assert "width was 128 and is now 64" in capsys.readouterr().err

    def stop():  # It is called once the folder has accepted the settings.
        raise Completed

    monkeypatch.setattr(train, "_import_quietly", stop)
    with pytest.raises(Completed):
        main([*resume, "128"])
