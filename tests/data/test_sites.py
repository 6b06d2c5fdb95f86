"""Several sites' data: each is a client, and all share their columns and classes."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

from tff_secagg import InputError, data

NORTH = "age,job,label\n20,cook,ill\n40,nurse,well\n"
SOUTH = "Survey\nLabel;Job;Age\nwell;café;7,5\nill;cook;\n".encode("cp1252")
COLUMNS = ("age", "age is missing", "job=café", "job=cook", "job=nurse")
X = [[20, 0, 0, 1, 0], [40, 0, 0, 0, 1], [7.5, 0, 1, 0, 0], [22.5, 1, 0, 1, 0]]
FRAME = pd.DataFrame({"job": ["café", "cook"], "age": [7.5, None]})
LABELS = ["well", "ill"]


@pytest.fixture
def folder(tmp_path):
    def folder(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            content = content.encode() if isinstance(content, str) else content
            (tmp_path / name).write_bytes(content)
        return tmp_path

    return folder


@pytest.mark.parametrize(
    "source",
    [
        lambda at: at,
        lambda at: [at / "north.csv", str(at / "south.csv.gz")],
        lambda at: (at / "north.csv", at / "south.csv.gz"),
        lambda at: {"north": at / "north.csv", "south": FRAME.assign(target=LABELS)},
        lambda at: {"north": at / "north.csv", "south": (FRAME, LABELS)},
    ],
)
def test_each_site_is_read_by_its_own_layout(folder, source):
    path = folder({"north.csv": NORTH, "south.csv.gz": gzip.compress(SOUTH)})
    examples = data.load(source(path))
    assert (examples.columns, examples.x.tolist()) == (COLUMNS, X)
    assert (examples.classes, examples.y.tolist()) == (("ill", "well"), [0, 1, 1, 0])
    assert examples.clients.tolist() == ["north", "north", "south", "south"]
    assert "Sites: 'north' (2), 'south' (2)" in examples.summary


def test_what_is_skipped_in_a_folder_is_said(folder):
    others = [".hidden.csv", "~$north.xlsx", "README", "SOURCES.md", "about.json"]
    path = folder(
        {"north.txt": NORTH, "notes.csv": NORTH, "old/a.csv": NORTH}
        | dict.fromkeys(others, "?")
    )
    with pytest.warns(UserWarning, match="Left out: (old/|about.json)") as warned:
        examples = data.load(path)
    assert len(warned) == 2
    assert set(examples.clients) == {"north", "notes"}
    skipped = examples.summary.splitlines()[-1]
    assert all(name in skipped for name in [*others, "old/"])


def test_names_are_made_distinct(folder):
    names = ["a/x.csv", "b/x.csv", "y.csv", "y.tsv", "z.csv", "NA.csv"]
    path = folder(dict.fromkeys(names, NORTH))
    examples = data.load(
        [*(path / name for name in names), pd.read_csv(path / "z.csv")]
    )
    expected = ["a/x.csv", "b/x.csv", "y.csv", "y.tsv", "z", "NA.csv", "site 7"]
    assert examples.clients[::2].tolist() == expected
    assert data.load([path / "z.csv"]).clients is None


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("age,label\n1,ill\n", r"c.csv has no column 'job', as .*a.csv"),
        ("age,job,pay,label\n1,cook,2,ill\n", "c.csv has a column 'pay'"),
        ("age,job,label\n" + "old,cook,ill\n" * 9, "c.csv, row 2, column 'age'.*a.csv"),
        ("age,job,label\n1,cook,ill\n\n2o,cook,ill\n", "c.csv, row 4, column 'age'"),
        ("age,job,label\n1,7,ill\n2,8,ill\n", "'cook' is text, where .*c.csv has"),
        ("age,job,label\n1,cook,0\n2,cook,1\n", "c.csv, such as '0', are numbers"),
        ("age,job,label\n1,cook,ILL\n", "c.csv, row 2, column 'label': 'ILL'"),
        ("age,job,label\n1%,cook,ill\n", "c.csv, row 2.* not in the unit of .*a.csv"),
        ("age,job,label\n1,cook,\n", "c.csv: the label 'label' is missing in all"),
        ("age,job\n1,cook\n", "c.csv: name the label"),
        ("age,job,label\n1,cook,ill\n2,cook,ill\n3,,Total\n", "c.csv, row 4.*totals"),
        ("", "c.csv is empty"),
        (b"$FL2\0", "c.csv is an SPSS file"),
    ],
)
def test_a_site_that_differs_is_named(folder, other, message):
    with pytest.raises(InputError, match=message):
        data.load(folder({"a.csv": NORTH, "b.csv": NORTH, "c.csv": other}))


def test_only_the_columns_that_are_used_must_be_everywhere(folder):
    other = (
        "id,pay,client,age,job,label\n1,5,u,30,cook,ill\n2,6,v,50,cook,\n3,7,u,9,,ill"
    )
    path = folder({"a.csv": NORTH, "b.csv": other})
    with pytest.warns(UserWarning, match=r"\(row 3 of 'b'\); column 'id'"):
        examples = data.load(path, ignore="pay")
    assert examples.x[:, 0].tolist() == [20, 40, 30, 9]
    assert examples.clients.tolist() == [*"aabb"]
    assert "Ignored: 'client', 'pay'" in examples.summary


def test_a_name_matches_however_its_accents_are_stored(folder):
    files = {"a.csv": "âge,label\n1,x\n", "b.csv": "A\u0302ge,label\n2,y\n"}
    assert data.load(folder(files)).x.tolist() == [[1], [2]]


def test_a_column_may_be_all_gaps_at_one_site(folder):
    path = folder({"a.csv": NORTH, "b.csv": "age,job,label\n?,,ill\n"})
    examples = data.load(path)
    assert examples.x[-1].tolist() == [30, 1, 1, 0, 0]
    assert "Only gaps: 'age' at 'b', 'job' at 'b'" in examples.summary


def test_files_without_a_header_must_be_of_one_width(folder):
    options = {"header": False, "label": "1"}
    examples = data.load(folder({"a.data": "0,5,\n", "b.data": "1,6,7\n"}), **options)
    assert examples.x.tolist() == [[5, 7, 1], [6, 7, 0]]
    with pytest.raises(InputError, match=r"a.data has 2 columns and .*b.data has 3"):
        data.load(folder({"a.data": "0,5\n"}), **options)


def test_kinds_are_judged_by_the_rows_of_all_sites():
    site = pd.DataFrame({"id": range(8), "town": [*"abcdefgh"], "label": [0, 1] * 4})
    with pytest.warns(UserWarning, match=r"Left out: column 'id' \(identifiers\)\.$"):
        assert data.load([site, site, site]).x.shape == (24, 8)


def test_a_sum_by_chance_is_no_total_if_other_sites_have_its_label():
    small = pd.DataFrame({"a": [1, 2, 4, 7], "label": [0, 0, 0, 1]})
    other = pd.DataFrame({"a": [1, 1, 1], "label": [0, 1, 1]})
    assert len(data.load([small, other])) == 7


def test_arrays_are_joined_by_the_names_of_their_classes(tmp_path):
    np.savez(tmp_path / "c.npz", x=[[4.0]], y=["ant"])
    examples = data.load(
        {
            "a": ([[1], [2]], ["dog", "cat"]),
            "b": data.Examples([[3.0]], [1], classes=("cat", "dog")),
            "c": tmp_path / "c.npz",
        }
    )
    assert examples.x.tolist() == [[1], [2], [3], [4]]
    assert examples.classes == ("ant", "cat", "dog")
    assert (examples.y.tolist(), examples.clients.tolist()) == ([2, 1, 2, 0], [*"aabc"])


def test_examples_that_agree_keep_their_classes_and_their_encoding():
    whole = data.load(pd.DataFrame({"job": [*"uvuvuv"], "label": [*"aabbab"]}))
    one, other = data.held_out_split(whole, 0.4)
    joined = data.load({"one": one, "other": other})
    assert joined.preprocessing == one.preprocessing
    named = data.Examples([[1], [2]], [0, 1], classes=("well", "ill"))
    assert data.load([named, named]).classes == ("well", "ill")


PAIR = ([[1.0], [2.0]], [0, 1])


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({}, {}, "No site"),
        ({1: PAIR, "1.0": PAIR}, {}, "Two sites are called '1'"),
        ({"": PAIR}, {}, "cannot name a site"),
        ({"a": PAIR, "b": 5}, {}, "for the site 'b', not int"),
        ({"x": np.ones(2), "y": np.ones(2)}, {}, r"Give a tuple \(x, y\)"),
        ({"a": PAIR, "b": (FRAME, LABELS)}, {}, "Site 'b', only one is a table"),
        ({"a": PAIR, "b": ([[1, 2]], [0])}, {}, "Site 'b' and Site 'a' differ in"),
        ({"a": PAIR, "b": (np.uint8([[1]]), [0])}, {}, "unsigned bytes"),
        ({"a": PAIR, "b": ([[1]], ["ill"])}, {}, "Site 'b', such as 'ill', are words"),
        ({"a": PAIR, "b": ([[np.nan]], [0])}, {}, "Site 'b', row 0"),
        ([FRAME.assign(label=1)] * 2, {"client": "job"}, "leave `client=` out"),
        (PAIR, {"label": "y"}, "leave `label=` out"),
        (PAIR, {"missing": "x"}, "leave `missing=` out"),
        (([[1], [1, 2]], [0, 1]), {}, "the rows of x differ"),
        ((FRAME, [0]), {}, "x has 2 rows, but y 1"),
        ((FRAME, FRAME), {}, "give them in a list"),
        ((FRAME, FRAME["job"]), {}, "x holds the labels' column 'job'"),
        ((FRAME, pd.Series(LABELS, [1, 0])), {}, "same index in another order"),
        (FRAME.assign(label=1), {"header": False}, "leave `header=` out"),
        (data.Examples(*PAIR), {"ignore": "a"}, "leave `ignore=` out"),
        (data.Examples(*PAIR), {"task": "regression"}, "leave `task=` out"),
    ],
)
def test_unusable_sources_are_named(source, options, message):
    with pytest.raises(InputError, match=message):
        data.load(source, **options)


def test_folders_that_are_no_sites_are_refused(folder):
    path = folder({"a/train.csv": NORTH, "a/test.csv": NORTH})
    for source, message in (
        (path, "holds no tables.*It has: a/"),
        (path / "a", "a training file and a test file"),
        ([path / "a/test.csv", path / "a/../a/test.csv"], "is given for 2 sites"),
        ([path / "a/test.csv", path / "a"], "a is a folder"),
    ):
        with pytest.raises(InputError, match=message):
            data.load(source)


def test_json_is_leaf_s_unless_tables_lie_beside_it(folder):
    content = {"users": ["u"], "user_data": {"u": {"x": [[1]], "y": [0]}}}
    path = folder({"all.json": json.dumps(content), "README.md": "?"})
    assert data.load(path).clients.tolist() == ["u"]


@pytest.mark.parametrize(
    "y",
    [
        LABELS,
        np.array(LABELS),
        pd.Series(LABELS, name="outcome"),
        pd.Categorical(LABELS),
        pd.DataFrame({"outcome": LABELS}),
        np.array([[0, 1], [1, 0]]),
    ],
)
@pytest.mark.parametrize("x", [FRAME, [[1], [2]]])
def test_labels_of_a_pair_come_in_any_form(x, y):
    assert data.load((x, y)).y.tolist() == [1, 0]


def test_examples_are_returned_as_they_are():
    examples = data.Examples(*PAIR)
    assert data.load(examples) is data.load(examples, task="classification") is examples
