"""New rows become the features that a model was trained on."""

import json
import struct

import numpy as np
import pandas as pd
import pytest

from tff_secagg import InputError, data
from tff_secagg.data.reading import Reading
from tff_secagg.data.unlabelled import load_features

FITTED = data.load(
    pd.DataFrame({"age": [20, 40], "job": ["cook", "nurse"], "label": [0, 1]})
).preprocessing
NEW = pd.DataFrame({"job": ["nurse", "spy"], "age": [None, 5]}, index=["ann", "bob"])
X = [[30, 0, 1], [5, 0, 0]]
BYTES = np.uint8([[0, 255], [255, 0]])


def test_a_table_needs_no_labels_and_loses_no_row(tmp_path):
    path = tmp_path / "new.csv"
    path.write_text("Job;label;age\nnurse;;unknown\nspy;7;5\n")
    reading = Reading(label="outcome", ignore=["absent"], missing=["unknown"])
    for source, rows in (NEW, NEW.index), ((NEW, None), NEW.index), (path, range(2)):
        x, index = load_features(source, FITTED, reading)
        assert (x.tolist(), list(index)) == (X, list(rows))
    assert FITTED.apply(path, missing="unknown").tolist() == X


def test_sites_are_indexed_by_name_and_row(tmp_path):
    NEW.to_csv(tmp_path / "a.csv")
    x, index = load_features({"a": tmp_path / "a.csv", "b": NEW}, FITTED, Reading())
    assert x.tolist() == X + X
    assert index.names == ["site", "row"]
    assert list(index) == [("a", 0), ("a", 1), ("b", "ann"), ("b", "bob")]


def test_rows_with_a_value_for_each_column_are_in_the_order_of_training():
    for rows in [[None, "nurse"], [5, "spy"]], NEW[["age", "job"]].to_numpy():
        assert load_features(rows, FITTED, Reading())[0].tolist() == X


def test_examples_are_encoded_as_the_model_s_were():
    examples = data.load(NEW.assign(label=0))
    assert load_features(examples, FITTED, Reading())[0].tolist() == X


def test_nameless_columns_count_from_1_in_a_dataframe_too(tmp_path):
    (tmp_path / "a.csv").write_text("1,2,0\n3,4,1\n")
    reading = Reading(header=False, label="3")
    fitted = data.load(tmp_path / "a.csv", header=False, label="3").preprocessing
    frame = pd.read_csv(tmp_path / "a.csv", header=None)
    assert load_features(frame, fitted, reading)[0].tolist() == [[1, 2], [3, 4]]


def test_arrays_are_scaled_as_load_scales_them(tmp_path):
    np.savez(tmp_path / "bare.npz", pixels=BYTES)
    np.savez(tmp_path / "test.npz", x_test=BYTES)
    np.savez(tmp_path / "parts.npz", x=BYTES[:1], kind=[0.5], x_test=BYTES[1:])
    (tmp_path / "idx").mkdir()
    header = struct.pack(">HBB2I", 0, 8, 2, 2, 2)
    (tmp_path / "idx/t10k-images-idx3-ubyte").write_bytes(header + BYTES.tobytes())
    users = {"users": ["u"], "user_data": {"u": {"x": [[0, 1], [1, 0]]}}}
    (tmp_path / "leaf.json").write_text(json.dumps(users))
    frame = pd.DataFrame(BYTES).assign(kind="ill")
    in_memory = BYTES, (BYTES, [0, 1]), data.load((BYTES, [0, 1])), frame
    for source in *tmp_path.iterdir(), *in_memory, [[0, 1], [1, 0]]:
        x, index = load_features(source, None, Reading(label="kind"))
        assert (x.tolist(), list(index)) == ([[0, 1], [1, 0]], [0, 1])


@pytest.mark.parametrize(
    ("source", "fitted", "message"),
    [
        (np.ones((2, 3)), FITTED, "trained on one.*columns 'age', 'job'"),
        (data.Examples(np.ones((1, 2)), [0]), FITTED, "is not a table"),
        ({"a": NEW, "b": NEW[["job"]]}, FITTED, "Site 'b' has no column 'age'"),
        (NEW, None, "'job' is not numbers"),
        (__file__, None, "is a table, and the model was trained on arrays"),
        (np.array([[1, np.nan]]), None, "row 0 .*column 1: not a finite"),
        (
            [np.ones((1, 2)), np.ones((1, 3))],
            None,
            r"'site 2' has rows of shape \(3,\)",
        ),
        ([[1], [1, 2]], None, "differ in length"),
    ],
)
def test_rows_of_the_wrong_kind_are_refused(source, fitted, message):
    with pytest.raises(InputError, match=message):
        load_features(source, fitted, Reading())
