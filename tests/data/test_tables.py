import contextlib
import csv
import gzip
import io
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tff_secagg import data
from tff_secagg.data import text_files
from tff_secagg.data.reading import Reading
from tff_secagg.data.tables import files, numbers
from tff_secagg.errors import InputError

CLEAN = "body mass,income,kind,site\n5.5,1200,café,Zürich\n-0.125,45000,bar,Basel\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN.encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "semicolons": CLEAN.replace(",", ";").encode(),
    "decimal commas": EUROPEAN.encode(),
    "tabs and decimal commas": EUROPEAN.replace(";", "\t").encode(),
    "quoted decimal commas": CLEAN.replace("5.5", '"5,5"')
    .replace("-0.125", '"-0,125"')
    .encode(),
    "thousands": CLEAN.replace("1200", '"1,200"').replace("45000", "45 000").encode(),
    "European thousands": EUROPEAN.replace("1200", "1.200").encode(),
    "exponents": EUROPEAN.replace("1200", "1,2E+03").replace("-", "−").encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "Windows": EUROPEAN.replace("\n", "\r\n").encode("cp1252"),
    "Excel's Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "old Mac line ends": CLEAN.replace("\n", "\r").encode(),
    "decomposed accents": CLEAN.replace("é", "e\u0301").encode(),
    "case and spaces": CLEAN.replace("kind,site", " KIND , Site").encode(),
    "padded cells": CLEAN.replace(",", " , ").encode(),
    "empty rows": ("\n" + CLEAN.replace("\n", "\n,,,\n \n")).encode(),
    "title": ("Survey, by kind\nkind\n\n" + CLEAN).encode(),
    "padded title": ("Survey;;;\n;;;\n" + EUROPEAN).encode(),
    "Excel's separator line": ("sep=;\n" + EUROPEAN).encode(),
    "trailing delimiters": CLEAN.replace("\n", ",\n").encode(),
    "pandas' index": ("," + CLEAN.replace("\n", "\n{},", 2).format(0, 1)).encode(),
    "UTF-32": CLEAN.encode("utf-32"),
    "DOS's end of file": (CLEAN + "\x1a").encode(),
    "padded quotes": CLEAN.replace("bar,", '"bar" ,').encode(),
    "many titles": ("Survey\nBy:,us\nOn:,Monday\nAt:,noon\n" + CLEAN).encode(),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return data.load(path, **options)

    return load


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_examples(load, form):
    examples = load(SAVED[form], label="kind", client="site")
    assert examples.x.dtype == np.float32
    assert examples.x.tolist() == [[5.5, 1200], [-0.125, 45000]]
    assert examples.columns == ("body mass", "income")
    assert (examples.y.tolist(), examples.classes) == ([1, 0], ("bar", "café"))
    assert examples.clients.tolist() == ["Zürich", "Basel"]


def test_usual_names_need_no_option_and_columns_can_be_ignored(load):
    text = "Client ID,note,smokes,Label\n1.0,hi,TRUE,10\n1,,no,2.0\n01,,0,2\n"
    examples = load(text, ignore=["Note"])
    assert examples.x.tolist() == [[1], [0], [0]]
    assert (examples.y.tolist(), examples.classes) == ([1, 0, 0], ("2", "10"))
    assert examples.clients.tolist() == ["1", "1", "01"]


@pytest.mark.parametrize(
    "text", ["a;label\n1.200;x\n", "a\tlabel\n1.200\tx\n980\ty\n", "a|label\n1,200|x\n"]
)
def test_an_ambiguous_mark_must_be_stated(load, text):
    with pytest.raises(InputError, match=r"row 2, column 'a': '1.200' could have"):
        load(text)
    readings = {round(float(load(text, decimal=mark).x[0, 0]), 3) for mark in ".,"}
    assert readings == {1.2, 1200}


def test_labels_that_differ_only_in_case_are_pointed_out(load):
    text = "a,label\n1,Cat\n2,cat\n"
    with pytest.raises(InputError, match=r"row 3.*'cat' and 'Cat' differ only"):
        load(text)
    with pytest.warns(UserWarning, match="differ only in letter case"):
        assert load(text, task="classification").classes == ("Cat", "cat")
    with pytest.warns(UserWarning, match="column 'a': 'u' and 'U' differ only"):
        assert load("a,label\nU,x\nu,y\n").columns == ("a=U", "a=u")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\na,b,label\n1,2,x\n\n3,4o,y\n", "row 6, column 'b': '4o' is not"),
        ("a,label,b\n1,x,2\n3,y\n", "row 3: the row ends before the column 'b'"),
        ("a,label\n1,x\n2,y\nSource: us\n", "row 4: the row ends before"),
        ("a,label\n1,\n2,?\n", "'label' is missing in all rows"),
        ("a,label,client\n1,x,n/a\n", "row 2, column 'client': the client is missing"),
        ("a,label\n1,x\ninf,x\n", "row 3, column 'a': 'inf' is not a finite number"),
        ("a,label\n1e60,x\n", "'1e60' is not a finite number"),
        ("a,label\n1,x\n1_000,x\n", "'1_000' is not a finite number"),
        ("a,label\n1,x\nred,x\n", "'red' is not a finite.*`categorical=` or `ignore=`"),
        ("a,label\n$5,x\n€7,x\n", r"row 3.*'€7' is not in the unit of.*'\$5'"),
        ("a\tlabel\n1.125\tx\n2.250\tx\n3.500\ty\n1,5\ty\n", "'1.125' could.*'1,5'"),
        ("a;label\n1.125;x\n2.250;x\n1,5;y\n", "'1.125' could.*'1,5'.*`decimal="),
        ("a\tb\tlabel\n1.125\t1\tx\n2.250\t1,5\ty\n", "'1.125' could.*'1,5'"),
        ('a,label\n1,"x\n2,y\n3,z"\n4,x\n', "row 2: a quotation.*merge 3 rows"),
        ('a,label\n1,x\n2,"y', "row 3: a quotation mark is never closed"),
        ("label,a,b\n0,2,1\n1,3,1\nTotal:,5,2\n", "row 4, column 'label': 'Total:'"),
        ("a,b,label\n1,2,x\n3,4,y\n4,6,合計\n", "row 4.*'合計' marks a row of totals"),
        ("a,b,label\n4,7,Summe\n1,2,x\n3,5,y\n", "row 2.*'Summe' marks a row"),
        ("a,label\n1,1\n2,1\n4,1\n7,3\n", "row 5.*'3' marks a row of totals"),
        ("a,label\n1,0\n5,1\n2,l\n9,1\n", "row 4.*'l' is the only label that"),
        ("a,label\nu,x\nv,y\na,label\nu,x\nv,x\n", "header"),
        ("a,label\n1,x\na,label\n2,y\n3,y\n", "row 3 repeats the header"),
        ("31, 5, low\n42, 7, high\n28, 3, low\n", "no header.*`header=False`"),
        ("1,2,target\n3,4,other\n5,6,other\n", "no header"),
        ("red,target\nred,other\nblue,target\n", "no header"),
        ("a;label\n1,5;x\n2.5;y\n", "'1,5' and '2.5' .row 3, column 'a'. have"),
        (
            "a,label\n1,0.5\n",
            "row 2, column 'label': the label 0.5 is a meas.*regression",
        ),
        ("a,label\n1,5,x\n", "row 2, column 3: a value under no header"),
        (
            "a,label\n" + "1,x\n" * 200 + "1,2,3,x\n",
            "row 202, column 3: a value under no",
        ),
        ('a,label\n1,x\n2,"y\n3,z\n', "row 3: a quotation mark is never closed"),
        ("a,a,label\n1,2,x\n", "columns 1 and 2 are both called 'a'"),
        ("a,label\n1,x\n2,y\n3,Total\n", "row 4, column 'label': 'Total' marks"),
        ("a,label,class\n1,x,y\n", "'label' and 'class' could both"),
        (",a,kind\n0,1,x\n", "`label=`. The columns are 'a', 'kind'"),
        ("client,label\n1,x\n", "no column of features"),
        ("1,2,0\n3,4,1\n", "no header"),
        ("a,label\n", "no rows"),
        ("\n", "is empty"),
        ("PK\3\4\0\0", "is an archive"),
        ("\1\2\0\0", "not a text file"),
    ],
)
def test_what_is_ambiguous_or_missing_is_located(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_table_past_the_limit_is_refused(load, monkeypatch, pack):
    monkeypatch.setattr(text_files, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        load(pack(b"a,label\n" + b"1,x\n" * 300))


@pytest.mark.parametrize(
    ("text", "x"),
    [
        (",amp,label\n0,1.5,other\n1,2.5,target\n2,0.5,other\n", [[1.5], [2.5], [0.5]]),
        ("a,b,label\n6,0,0\n" + "\n" * 10 + "6,2,1\n", [[6, 0], [6, 2]]),
        ("2019,2020,label\n5,9,x\n7,1,y\n", [[5, 9], [7, 1]]),
        ("Survey, 2024\na,label\n5,x\n7,y\n", [[5], [7]]),
        ("0,1,label\n5,6,0\n7,8,1\n", [[5, 6], [7, 8]]),
        ("w, kg;h, m;label\n1,5;2,5;x\n3,5;4,5;y\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("a,label\n1,x\n2,y\n3,z\n", [[1], [2], [3]]),
        ("a,b,label\n1,2,x\n3,4,y\n4,6,x\n", [[1, 2], [3, 4], [4, 6]]),
        ("a;label\n1.234,5;x\n2.000;y\n", [[1234.5], [2000]]),
        ("a,label\n1\xa0200,x\n−5,y\n", [[1200], [-5]]),
    ],
)
def test_every_row_is_read(load, text, x):
    assert load(text).x.tolist() == x


def test_a_label_does_not_choose_the_header(load):
    with pytest.raises(InputError, match=r"no column 'y'.*'size', 'mass', 'bought'"):
        load("size,mass,bought\n1,2,n\n3,4,n\n5,6,y\n7,8,n\n", label="y")


def test_arguments_settle_the_layout(load):
    bare = load("31, 5, low\n42, 7, high\n28, 3, low\n", header=False, label=3)
    assert (bare.columns, bare.x[:, 0].tolist()) == (("1", "2"), [31, 42, 28])
    titled = load("By us, today\n\n1.5,label\n7,x\n", header=3)
    assert (titled.columns, titled.x.tolist()) == (("1.5",), [[7]])
    assert "header in row 3, commas" in titled.summary
    assert "Titles, skipped: row 1" in titled.summary
    assert load("a  label\n 1 x\n", separator=" ").x.tolist() == [[1]]
    russian = "вес,label\n1,кошка\n2,собака\n".encode("cp1251")
    assert "cp1252 text" in load(russian).summary  # Its bytes are valid there too.
    assert load(russian, encoding="cp1251").classes == ("кошка", "собака")
    assert load("a§label\n1§x,y\n", separator="§").classes == ("x,y",)


def test_utf_16_without_a_byte_order_mark_needs_its_encoding(load):
    content, roles = CLEAN.encode("utf-16-le"), {"label": "kind", "client": "site"}
    with pytest.raises(InputError, match="utf-16-le, with `encoding=`"):
        load(content, **roles)
    examples = load(content, encoding="utf-16-le", **roles)
    assert examples.x.tolist() == [[5.5, 1200], [-0.125, 45000]]
    assert examples.classes == ("bar", "café")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("label", ["£5", "€", "±1 °C", "Ñu"])
def test_a_lone_symbol_is_decoded(load, encoding, label):
    assert load(f"a,label\n1,{label}\n".encode(encoding)).classes == (label,)


def test_numbers_are_rounded_as_python_rounds_them(scratch):
    cells = ["-0", "0." + "0" * 20 + "7", "0.1234567890123456789", "3e-30", "9" * 25]
    scratch.write_text("a,b\n" + "".join(f"{cell},x\n" for cell in cells))
    values = files.read_file(scratch, Reading()).parsed["a"].values
    assert values.tobytes() == np.array([float(cell) for cell in cells]).tobytes()


def test_an_odd_cell_far_down_costs_only_its_own_column(load, scratch):
    text = "a,b,label\n" + "1,2,x\n" * 300 + "3,{},y\n"
    scratch.write_text(text.format("4 000"))
    assert list(files.read_file(scratch, Reading()).parsed) == ["a"]
    assert data.load(scratch).x[-1].tolist() == [3, 4000]
    with pytest.raises(InputError, match="row 302, column 'b': '4o' is not"):
        load(text.format("4o"))


@pytest.mark.parametrize(
    "option",
    [{"header": 0}, {"header": 9}, {"separator": ", "}, {"encoding": "?"}, {"task": 1}],
)
def test_a_bad_argument_is_named(load, option):
    with pytest.raises(InputError, match=f"^{next(iter(option))} must be"):
        load(CLEAN, **option)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["1", '"1,000"'], ("1", "1,000")),
        (["7", "007", "10"], ("007", "7", "10")),
        (["01", "02"], ("1", "2")),
        (["0.000", "1.000"], ("0", "1")),
    ],
)
def test_labels_are_merged_only_if_they_surely_are_one(load, labels, classes):
    assert load("a,label\n" + "".join(f"1,{x}\n" for x in labels)).classes == classes


def test_cells_of_several_lines_and_short_rows_are_fine_where_unused(load):
    examples = load('a,label,note\n1,x,"one\ntwo"\n2,y\n', ignore=["note"])
    assert examples.x.tolist() == [[1], [2]]
    assert "several lines: row 2" in examples.summary


PIECES = [*'012,,,;\t\n\n\n\r". ?-ex', "label", "1.200", "NA", "1e99", "é", "id"]
CELLS = [
    *(*'001237x?"+', "", " 4", "5 ", "1.5", "1,5", "1.200", '"5"', "07", "nan", "TRUE"),
    *("0." + "0" * 20 + "7", "3e-30", "-0", "1e"),
]
FUZZ = settings(max_examples=200, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "table.csv"


@FUZZ
@given(
    st.sampled_from(["", "a,label\n1,x\n", "label;b;c\n", "label\tb\n"]),
    st.lists(st.sampled_from(PIECES), max_size=25),
    st.sampled_from([{}, {"header": False, "label": "1"}, {"task": "regression"}]),
)
def test_any_text_gives_examples_or_a_refusal(scratch, start, pieces, options):
    scratch.write_bytes((start + "".join(pieces)).encode())
    with contextlib.suppress(InputError), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        examples = data.load(scratch, **options)
        assert np.isfinite(examples.x).all()
        assert examples.x.shape == (len(examples), len(examples.columns))


@FUZZ
@given(
    st.lists(
        st.tuples(
            st.integers(-(10**6), 10**6).map(lambda n: n / 100),
            st.integers(0, 9),
            st.sampled_from(["target", "label", "a, b", 'say "x"', "c;d"]),
        ),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "A title\n\n"]),
)
def test_what_a_writer_wrote_is_read(scratch, rows, separator, mark, quoting, title):
    rows, text = rows * 2, io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting)
    writer.writerow(["a", "b", "kind"])
    writer.writerows([str(a).replace(".", mark), b, kind] for a, b, kind in rows)
    scratch.write_bytes((title + text.getvalue()).encode())
    examples = data.load(scratch, label="kind")
    np.testing.assert_array_equal(examples.x, np.float32([row[:2] for row in rows]))
    assert [examples.classes[y] for y in examples.y] == [row[2] for row in rows]


@FUZZ
@given(
    st.lists(st.lists(st.sampled_from([*"0123.,e-+_ ?٣", "nan", "inf"]), max_size=4))
)
def test_pandas_reads_simple_numbers_as_the_rules_do(pieces):
    cells = ["".join(cell) for cell in pieces] or [""]
    for some in cells, *([cell] for cell in cells):
        column = np.array(some, object)
        if simple := numbers.parse_simple_numbers(column):
            by_rule = numbers.parse_numbers(column, simple.mark or ".")
            np.testing.assert_array_equal(simple.values, by_rule)


@FUZZ
@given(
    st.lists(
        st.lists(
            st.sampled_from(CELLS),
            min_size=6,
            max_size=6,
        ),
        max_size=2,
    ),
    st.sampled_from([2, 3, 6]),
    st.sampled_from(",;\t"),
    st.sampled_from([None, ","]),
)
def test_a_column_means_the_same_read_as_floats_or_as_text(
    scratch, rows, width, separator, decimal
):
    rows = [["label", *"abcde"], [*"158963"], *rows]
    scratch.write_text("".join(separator.join(row[:width]) + "\n" for row in rows))

    def outcome():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                examples = data.load(
                    scratch, decimal=decimal, categorical=["a"][: width // 6]
                )
        except InputError as error:
            return str(error)
        return examples.x.tolist(), examples.y.tolist(), examples.summary

    as_floats = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_SAMPLE_ROWS", 1)  # So that pandas meets the odd cells.
        assert as_floats == outcome()
        patch.setattr(files, "_numeric_columns", lambda *_: (".", []))
        assert as_floats == outcome()


def test_simple_numbers_are_read_as_floats(scratch):
    scratch.write_text('a;b;c;d;e;f;g\n1;2;3;4;5;6,5;"x"\n')
    table = files.read_file(scratch, Reading())
    assert table.parsed["f"].values.tolist() == [6.5]
    assert list(table.text) == ["g"]
    assert [table.cells(name)[0] for name in "gabcdef"] == [*"x12345", "6,5"]
