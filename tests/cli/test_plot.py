import subprocess
import sys
from xml.etree import ElementTree

import pytest

import tff_secagg as sa
from tff_secagg.cli import main


def make_run(folder, text):
    folder.mkdir(parents=True)
    (folder / "metrics.csv").write_text(text)
    return str(folder)


@pytest.fixture
def runs(tmp_path):
    return [
        make_run(
            tmp_path / "a" / "run",
            "round,test_accuracy,clipping_norm,zeroing_norm,zeroed_count,upload_bytes\n"
            "1,,1,inf,0,10\n2,0.5,0.9,inf,1,10\n3,0.7,0.8,inf,0,10\n",
        ),
        make_run(tmp_path / "b" / "run", "round,test_accuracy\n1,0.25\n"),
    ]


def test_each_panel_draws_the_runs_that_have_its_columns(runs):
    figure = sa.plot_runs(runs)
    assert [axes.get_title() for axes in figure.axes] == [
        "Accuracy",
        "Thresholds",
        "Clients clipped and zeroed",
        "Bytes per client",
    ]
    drawn = [line.get_xydata().tolist() for line in figure.axes[0].lines]
    assert [points for points in drawn if points] == [[[2, 0.5], [3, 0.7]], [[1, 0.25]]]
    assert [text.get_text() for text in figure.legends[0].texts] == runs


def test_metrics_saved_again_by_a_spreadsheet(tmp_path):
    run = make_run(tmp_path / "run", "Round;test_accuracy;note\r\n1;0,25;good\r\n")
    assert sa.load_history(run).to_dict("records") == [
        {"round": 1, "test_accuracy": 0.25, "note": "good"}
    ]


def test_labels_are_not_read_as_formulas(runs):
    figure = sa.plot_runs({r"$\bad$": sa.load_history(runs[0])})
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_control_character_in_a_label_leaves_a_valid_svg(runs, tmp_path):
    sa.plot_runs({"a\x1bb": runs[0]}).savefig(tmp_path / "plot.svg")
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")
    assert r"a\x1bb" in (tmp_path / "plot.svg").read_text()


def test_the_command_needs_no_tensorflow(runs, tmp_path):
    code = (
        "import sys; from tff_secagg.cli import main; main(sys.argv[1:]); "
        "assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, "plot", runs[0]], check=True)
    assert (tmp_path / "a" / "run" / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "not a run folder"),
        ("", "not a table of numbers"),
        ("round,test_accuracy\n1,high\n", "not a table of numbers"),
        ("step\n1\n", "no column called round"),
        ("round\n", "nothing to plot"),
    ],
)
def test_bad_runs_are_named(tmp_path, capsys, text, message):
    if text is not None:
        make_run(tmp_path / "run", text)
    assert main(["plot", str(tmp_path / "run"), "-o", str(tmp_path / "a.svg")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "a.svg").exists()
