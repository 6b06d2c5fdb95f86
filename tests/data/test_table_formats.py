"""Tables that are not text: read by pandas, or refused by the format's name."""

import gzip
import pickle
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tff_secagg import InputError, data
from tff_secagg.data import text_files

FRAME = pd.DataFrame(
    {
        "dose": [1.234, None, 980],
        "job": ['café, "bar"', "cook", "cook"],
        "label": ["007", "7", "7"],
    }
)
WRITERS = {
    "a.xlsx": lambda path: FRAME.to_excel(path, index=False),
    "a.parquet": lambda path: FRAME.set_index("label").to_parquet(path),
    "a.dta": lambda path: FRAME.to_stata(path, write_index=False, version=118),
}


def workbook(path, *sheets):
    book = openpyxl.Workbook()
    for cells in sheets:
        sheet = book.create_sheet()
        for row in cells:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_is_read_whatever_the_file_is_called(tmp_path, name):
    WRITERS[name](tmp_path / name)
    expected = data.load(FRAME)
    for path in tmp_path / name, tmp_path / "a.csv":
        examples = data.load((tmp_path / name).rename(path))
        assert (examples.columns, examples.classes) == (expected.columns, ("007", "7"))
        np.testing.assert_array_equal(examples.x, expected.x)


@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_or_huge_file_is_named(tmp_path, monkeypatch, name):
    path = tmp_path / name
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(InputError, match=f"{name} cannot be read as a"):
        data.load(path)
    monkeypatch.setattr(text_files, "MAX_TEXT_BYTES", 200)
    with pytest.raises(InputError, match="over the limit"):
        data.load(path)


def test_a_sheet_follows_the_rules_of_text_and_keeps_its_row_numbers(tmp_path):
    top = [[], [None, "Survey"], [], [None, "a", "b", "label"]]
    rows = [[None, 1, True, "x"], [], [None, "$2", False, "y"]]
    examples = data.load(workbook(tmp_path / "a.xlsx", top + rows))
    assert examples.x.tolist() == [[1, 1], [2, 0]]
    assert "header in row 4 of the sheet" in examples.summary
    with pytest.raises(InputError, match="row 8, column 'a': '3o'"):
        data.load(workbook(tmp_path / "a.xlsx", [*top, *rows, [None, "3o", 1, "x"]]))


def test_a_sheet_s_own_number_is_never_read_as_thousands(tmp_path):
    rows = [["a", "b", "label"], [1.234, "1,5", "x"], [2.345, "2,5", "y"]]
    with pytest.raises(InputError, match="different decimal marks"):
        data.load(workbook(tmp_path / "a.xlsx", rows))


def test_no_sheet_is_passed_over(tmp_path):
    rows = [["a", "label"], [1, "x"]]
    with pytest.raises(InputError, match="has the sheets 'Sheet1', 'Sheet2'"):
        data.load(workbook(tmp_path / "a.xlsx", rows, rows))


def test_a_sheet_of_notes_is_skipped_and_said(tmp_path):
    path = workbook(tmp_path / "a.xlsx", [["By us"]], [["a", "label"], [1, "x"]])
    assert "'Sheet2'; skipped, with one column: 'Sheet1'" in data.load(path).summary


def test_a_far_cell_is_refused_before_the_sheet_is_filled(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["ZZ200000"] = 1
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="reaches to the cell ZZ200000"):
        data.load(tmp_path / "a.xlsx")


def test_text_that_is_called_a_workbook_is_read(tmp_path):
    (tmp_path / "a.xls").write_text("a\tlabel\n1\tx\n")
    assert data.load(tmp_path / "a.xls").x.tolist() == [[1]]


@pytest.mark.parametrize(
    ("name", "module"), [("a.xlsx", "python_calamine"), ("a.parquet", "pyarrow")]
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, module):
    WRITERS[name](tmp_path / name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"needs the extra tff-secagg\[tables\]"):
        data.load(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.sav", b"$FL2@(#) IBM\0", "an SPSS file"),
        ("a.txt", b"% Iris\n\n@RELATION iris\n@DATA\n1,x\n", "an ARFF file"),
        ("a.csv", pickle.dumps([1]), "a pickle.*could run code"),
        ("a.pkl.gz", gzip.compress(pickle.dumps([1]), mtime=0), "a pickle"),
        ("a.sas7bdat", b"\0\0", "a SAS file"),
        ("a.xls", b"<html><table>", "HTML or XML"),
        ("a.npy", b"\x93NUMPY", "one NumPy array"),
        ("a.jsonl", b'{"a": 1, "label": 0}', "in JSON Lines"),
    ],
)
def test_other_formats_are_named(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} is {said}"):
        data.load(tmp_path / name)
