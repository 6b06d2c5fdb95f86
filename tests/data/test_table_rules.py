"""Cells and rows as people write them, and the rules by which stored runs read them."""

import json

import numpy as np
import pandas as pd
import pytest

from tff_secagg import InputError, data
from tff_secagg.data.loaders import read
from tff_secagg.data.reading import Reading

pytestmark = pytest.mark.filterwarnings("ignore:.*(Left out|kept apart)")


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "table.csv").write_text(text, encoding="utf-8")
        return read(tmp_path / "table.csv", Reading(**options))

    return load


def column(cells, name="a"):
    rows = (f'"{cell}",{row % 3},{row % 2}\n' for row, cell in enumerate(cells))
    return f"{name},b,label\n" + "".join(rows)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["8.9%", "-50 %", "0"], [0.089, -0.5, 0]),
        (
            ["$80", "-$1,200.50", "$-3", "($4)", "$ (5)", "6"],
            [80, -1200.5, -3, -4, -5, 6],
        ),
        (["€5", "1.234,5 €", "2,5-€"], [5, 1234.5, -2.5]),
        (["₹5", "₹7"], [5, 7]),
        (["R$ 5,5", "R$ 7,25"], [5.5, 7.25]),
        (["CHF 1'200", "7 CHF"], [1200, 7]),
        (["21°", "-3°"], [21, -3]),
        (["5.1 cm", "7cm"], [5.1, 7]),
        (["1 day", "12 days"], [1, 12]),
        (["７７．５", "－２"], [77.5, -2]),
        (["21 °C", "4℃", "5ºC"], [21, 4, 5]),
        (["(25.00)", "0.20-", "–3", "4"], [-25, -0.2, -3, 4]),
    ],
)
def test_signs_and_units_are_read(load, cells, values):
    assert load(column(cells)).x[:, 0].tolist() == np.float32(values).tolist()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["8.9%", "8.9"], "row 3.*'8.9' is not in the unit of .*row 2"),
        (["21°C", "70°F"], "not in the unit"),
        (["5 ms", "7 m"], "not in the unit"),
        (["$1,200", "$5"], "could have a decimal mark"),
        (["1", "2", "(-3)"], "not a finite number"),
        (["1", "2", "5,-"], "not a finite number"),
        (["1", "2", "missing"], "'missing' is not a finite.*`missing=`"),
    ],
)
def test_doubtful_numbers_are_refused(load, cells, message):
    with pytest.raises(InputError, match=message):
        load(column(cells))


def test_prices_are_targets_and_not_classes(load):
    text = "a,label\n" + "".join(f"{n % 2},${n}.50\n" for n in range(30))
    assert load(text, task="regression").y[:2].tolist() == [0.5, 1.5]
    with pytest.raises(InputError, match="regression"):
        load(text)


@pytest.mark.parametrize("gap", ["missing", " Missing ", "-999", "-999.000"])
def test_words_and_numbers_can_be_named_as_gaps(load, gap):
    examples = load(column(["1", gap, "3"]), missing=["missing", -999])
    assert examples.x[:, :2].tolist() == [[1, 0], [2, 1], [3, 0]]


def test_named_gaps_hold_for_categories_labels_and_dataframes():
    frame = pd.DataFrame({"a": [1, -9, 3], "b": [*"u-v"], "label": [*"xy-"]})
    examples = data.load(frame, missing=["-", "-9"])
    assert examples.columns == ("a", "a is missing", "b is missing", "b=u")
    assert examples.classes == ("x", "y")


@pytest.mark.parametrize(
    ("name", "cells"),
    [("id", list(range(12))), ("a", [*"uvwxyz"] * 2), ("a", [*"uvwxyzabcdef"])],
)
def test_one_gap_does_not_change_how_a_column_is_judged(load, name, cells):
    whole, gapped = load(column(cells, name)), load(column(["", *cells[1:]], name))
    assert set(gapped.columns) - {f"{name} is missing"} == set(whole.columns)


def test_notes_in_a_column_of_gaps_are_free_text(load):
    assert load(column([*"uvwxyzab", *[""] * 40])).columns == ("b",)


@pytest.mark.parametrize(
    "text",
    [
        "a b label\n5 1.5 x\n7 2.5 y\n",
        "  a     b label \n  5   1.5     x \n  7   2.5     y\n",
        '"a" "b" "label"\n"1" 5 1.5 "x"\n"3" 7 2.5 "y"\n',
        "a,b,label\n1,5,1.5,x\n2,7,2.5,y\n",
        "a\tb\tlabel\nMazda RX4\t5\t1.5\tx\nFiat 128\t7\t2.5\ty\n",
    ],
)
def test_spaces_and_row_names_are_read(load, text):
    examples = load(text)
    assert (examples.columns, examples.classes) == (("a", "b"), ("x", "y"))
    assert examples.x.tolist() == [[5, 1.5], [7, 2.5]]


def test_a_blank_between_spaces_shifts_no_cell(load):
    with pytest.raises(InputError, match="row 4: a cell is absent"):
        load("label a b\nx 1 2\ny 3 4\nx   5 \n", ignore="b")


def test_decimal_commas_without_quotes_are_no_row_names(load):
    with pytest.raises(InputError, match="a value under no header"):
        load("a,label\n1,5,x\n7,25,y\n3,5,x\n")


SURVEY = "id,job,label\n,Response,Response\n1,cook,no\n2,spy,yes\n3,cook,no\n4,spy,no\n"


def test_a_second_header_is_refused_by_its_row(load):
    with pytest.raises(InputError, match=r"row 2, column 'label'.*second header"):
        load(SURVEY)
    assert len(load(SURVEY.replace(",Response,", ",cook,"))) == 5


@pytest.mark.parametrize("twin", ["ILL", "ill.", "ｉｌｌ", "ill\u200b", "'ill'"])
def test_a_label_typed_another_way_is_refused_by_its_cell(load, twin):
    text = f"a,label\n1,ill\n5,well\n2,ill\n3,{twin}\n"
    with pytest.raises(InputError, match=r"row 5, column 'label'.*and 'ill' differ"):
        load(text)
    assert len(load(text, task="classification").classes) == 3


def test_signs_keep_labels_apart(load):
    assert load("a,label\n1,A\n5,A-\n2,A+\n").classes == ("A", "A+", "A-")


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y %H:%M", "%d %b %Y", "%B %d, %Y", "%H:%M"]
)
def test_dates_are_said_to_be_dates(load, form):
    dates = pd.date_range("2024-01-05", periods=12, freq="49h")
    assert "'a' (dates or times)" in load(column(dates.strftime(form))).summary
    frame = pd.DataFrame({"a": dates, "b": 1, "label": 0})
    assert "'a' (dates or times)" in data.load(frame).summary


def test_codes_are_not_said_to_be_dates(load):
    summary = load(column([f"AB-{n}-77-{n}x" for n in range(12)])).summary
    assert "'a' (identifiers or free text)" in summary


@pytest.mark.parametrize(
    ("text", "columns", "classes"),
    [
        (column(["21°", "4°"]), ("a=21°", "a=4°", "b"), 2),
        (column([f"({n})" for n in range(12)]), ("b",), 2),
        (column(["", 1, 2], "id"), ("id", "id is missing", "b"), 2),
        (column(["", *"vwxyzuvwxyz"]), ("b",), 2),
        (SURVEY, ("id", "id is missing", "job=Response", "job=cook", "job=spy"), 3),
        ("a,label\n1,ill\n5,ILL\n", ("a",), 2),
        ("a,label\n" + "".join(f"1,${n}\n" for n in range(30)), ("a",), 30),
        ("@relation r\na,label\n1,x\n5,y\n", ("a",), 2),
    ],
)
def test_a_stored_run_gets_the_arrays_that_it_began_with(load, text, columns, classes):
    examples = load(text, earlier_rules=True)
    assert (examples.columns, len(examples.classes)) == (columns, classes)


def test_a_stored_run_s_leaf_folder_may_hold_a_table(load, tmp_path):
    load("a,label\n1,x\n")
    content = {"users": ["u"], "user_data": {"u": {"x": [[1]], "y": [0]}}}
    (tmp_path / "all.json").write_text(json.dumps(content))
    assert read(tmp_path, Reading(earlier_rules=True)).clients.tolist() == ["u"]
    assert read(tmp_path, Reading()).clients.tolist() == ["table"]
