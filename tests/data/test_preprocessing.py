"""Tables with text, gaps and identifiers, and the encoding that is fitted to them."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn.datasets

from tff_secagg import data
from tff_secagg.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*Left out")

VOYAGE = """\
Unnamed: 0,GuestId,name,age,deck,member,label
0,11,"Oak, A.",20,upper,yes,stay
1,12,"Elm, B.",?,lower,no,go
2,13,"Ash, C.",40,,no,stay
3,14,"Fir, D.",NA,upper,yes,go
4,15,"Yew, E.",99,roof,no,
5,16,"Box, F.",90,lower,no,go
6,17,"Bay, G.",10,upper,no,stay
"""
FEATURES = ("age", "age is missing", "deck is missing", "deck=lower", "deck=upper")
X = [
    [20, 0, 0, 0, 1, 1],
    [40, 1, 0, 1, 0, 0],
    [40, 0, 1, 0, 0, 0],
    [40, 1, 0, 0, 1, 1],
    [90, 0, 0, 1, 0, 0],
    [10, 0, 0, 0, 1, 0],
]


@pytest.fixture
def voyage(tmp_path):
    (tmp_path / "voyage.csv").write_text(VOYAGE)
    return tmp_path / "voyage.csv"


@pytest.mark.parametrize("framed", [False, True])
def test_text_is_encoded_gaps_are_filled_and_the_rest_is_said(voyage, framed):
    source = pd.read_csv(voyage, na_values="?") if framed else voyage
    with pytest.warns(UserWarning, match="1 row without a label.*'GuestId'.*'name'"):
        examples = data.load(source)
    assert (examples.columns, examples.x.tolist()) == ((*FEATURES, "member"), X)
    assert examples.y.tolist() == [1, 0, 1, 0, 0, 1]
    for said in "Read 6 rows", "'deck' (2)", "2 in 'age'", "'Unnamed: 0' (identifiers)":
        assert said in examples.summary


def test_arguments_overrule_the_kinds(voyage):
    examples = data.load(voyage, keep=["guest id", "name"], categorical="age")
    assert {"GuestId", "name=Oak, A.", "age=20"} <= set(examples.columns)


def test_codes_that_are_often_numbers_are_no_typos():
    tickets = [f"PC {n}" if n % 4 == 0 else str(n) for n in range(100, 140)]
    frame = pd.DataFrame({"ticket": tickets, "a": 1.5, "label": [0, 1] * 20})
    assert data.load(frame).columns == ("a",)


@pytest.mark.parametrize("seed", range(3))
def test_only_the_training_rows_are_fitted(seed):
    rows = np.arange(20)
    frame = pd.DataFrame(
        {"row": rows, "a": np.where(rows % 3, rows**2, np.nan), "b": rows, "label": 0}
    )
    train, test = data.held_out_split(data.load(frame, categorical="b"), seed=seed)
    own, others = (frame.iloc[part.x[:, 0].astype(int)] for part in (train, test))
    alone = data.load(own, categorical="b")
    assert train.columns == test.columns == alone.columns
    np.testing.assert_array_equal(train.x, alone.x)
    np.testing.assert_allclose(test.x[:, 1], others["a"].fillna(own["a"].mean()), 1e-6)
    assert not test.x[:, 3:].any()


def test_a_saved_preprocessing_applies_to_a_new_file(voyage, tmp_path):
    data.load(voyage).preprocessing.write(tmp_path / "saved.json")
    stored = Path(__file__).with_name("preprocessing-v1.json")
    (tmp_path / "new.csv").write_text("Deck;member;age\ncellar;yes;\nlower;no;7,5\n")
    for path in tmp_path / "saved.json", stored:
        saved = data.Preprocessing.read(path)
        assert saved.classes == ("go", "stay")
        new = saved.apply(tmp_path / "new.csv")
        assert new.tolist() == [[40, 1, 0, 0, 0, 1], [7.5, 0, 0, 1, 0, 0]]
    with pytest.raises(InputError, match="no column 'age'"):
        saved.apply(pd.DataFrame({"deck": ["upper"]}))
    with pytest.raises(InputError, match="'old' is not a finite number"):
        saved.apply(pd.read_csv(io.StringIO("age,deck,member\nold,upper,no")))


@pytest.mark.parametrize(
    ("content", "message"), [('{"format": 2}', "Upgrade"), ("[1", "damaged")]
)
def test_other_files_are_no_preprocessing(tmp_path, content, message):
    (tmp_path / "saved.json").write_text(content)
    with pytest.raises(InputError, match=message):
        data.Preprocessing.read(tmp_path / "saved.json")


def test_an_owner_gets_all_the_features_of_its_columns(voyage):
    slices, _ = data.vertical_split(data.load(voyage), {"a": "deck", "b": ["age"]})
    assert slices["a"].tolist() == [row[2:5] for row in X]
    assert slices["b"].tolist() == [row[:2] for row in X]


def test_measurements_are_for_regression(tmp_path):
    frame = sklearn.datasets.load_diabetes(as_frame=True).frame
    frame.to_csv(tmp_path / "a.csv", index=False)
    np.savez(tmp_path / "a.npz", x=frame.iloc[:, :-1], y=frame["target"])
    for source in frame, tmp_path / "a.csv", tmp_path / "a.npz":
        with pytest.raises(InputError, match=r"214 classes of 442 rows.*regression"):
            data.load(source)
        assert len(data.load(source, task="classification").classes) == 214
        examples = data.load(source, task="regression")
        np.testing.assert_array_equal(examples.y, frame["target"])
        np.testing.assert_array_equal(examples.x, frame.iloc[:, :-1].astype("f4"))
    train, test = data.held_out_split(examples)
    assert (len(train), len(test), test.task) == (354, 88, "regression")
    assert abs(train.y.mean() - test.y.mean()) < 5


def leaf(**users):
    return {
        "users": list(users),
        "num_samples": [len(y) for _, y in users.values()],
        "user_data": {name: {"x": x, "y": y} for name, (x, y) in users.items()},
    }


LEAF = leaf(f1=([[1, 2], [3, 4]], [0, 1]), idle=([], []), f0=([[5, 6.5]], [1]))


def test_leaf_files_bring_their_clients_and_their_test_part(tmp_path):
    for part, content in ("train", LEAF), ("test", leaf(f1=([[7, 8]], [0]))):
        (tmp_path / part).mkdir()
        (tmp_path / part / "all.json").write_text(json.dumps(content))
    train, test = data.held_out_split(data.load(tmp_path))
    for examples in train, data.load(tmp_path / "train" / "all.json"):
        assert examples.x.tolist() == [[1, 2], [3, 4], [5, 6.5]]
        assert examples.y.tolist() == [0, 1, 1]
        assert examples.clients.tolist() == ["f1", "f1", "f0"]
    assert test.x.tolist() == [[7, 8]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1], "LEAF's layout"),
        (LEAF | {"num_samples": [3, 0, 1]}, "num_samples is 3"),
        (LEAF | {"users": ["f1"], "num_samples": [2]}, "does not list each"),
        (leaf(a=(["to be", "or"], ["x", "y"])), "Text as x"),
        (leaf(a=(["to be"], ["or"])), "Text as x"),
        (leaf(a=([["to", "be"]], [0])), "Text as x"),
        (leaf(a=([[1], [1, 2]], [0, 1])), "numbers of one shape"),
        (leaf(a=([[1]], [0]), b=([[1, 2]], [0])), "differ in shape"),
        (leaf(), "no examples"),
    ],
)
def test_bad_leaf_files_are_refused(tmp_path, content, message):
    (tmp_path / "a.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        data.load(tmp_path / "a.json")
