import numpy as np
import pandas as pd
import pytest

from tff_secagg.data import Batches, Examples, vertical_split
from tff_secagg.errors import InputError

IMAGES = np.arange(7 * 28 * 28).reshape(7, 28, 28)
LABELS = np.arange(7)
TABLE = pd.DataFrame({"age": [30, 40], "pay": [1, 2], "debt": [5, 6], "ill": [0, 1]})


@pytest.mark.parametrize("axis", [-1, 1, 2])
@pytest.mark.parametrize(
    ("owners", "widths"), [("a", [28]), ("abc", [9, 9, 10]), ("abcde", [5] * 4 + [8])]
)
def test_the_last_owner_takes_the_remainder(owners, widths, axis):
    slices = vertical_split(IMAGES, list(owners), axis)
    assert list(slices) == list(owners)
    assert [part.shape[axis] for part in slices.values()] == widths
    np.testing.assert_array_equal(np.concatenate(list(slices.values()), axis), IMAGES)


def test_columns_go_by_name_or_position_and_labels_stay_apart():
    owners = {"bank": ["debt", "pay"], "clinic": [0]}
    examples = Examples(TABLE.to_numpy()[:, :3], TABLE.ill, columns=tuple(TABLE)[:3])
    for slices, labels in (
        vertical_split(TABLE, owners, label="ill"),
        vertical_split(TABLE.to_dict("list"), owners, label="ill"),
        vertical_split((TABLE.drop(columns="ill"), TABLE.ill), owners),
        vertical_split(examples, owners),
    ):
        assert slices["bank"].tolist() == [[5, 1], [6, 2]]
        assert slices["clinic"].tolist() == [[30], [40]]
        assert labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    "form",
    [
        lambda batches: batches,
        iter,
        list,
        lambda batches: [(batch["x"], batch["y"]) for batch in batches],
        lambda batches: batches.to_dataset(),
    ],
)
def test_a_stream_loses_no_batch_and_keeps_labels_aligned(form):
    batches = Batches({"x": IMAGES, "y": LABELS}, 3)
    results = list(vertical_split(form(batches), ["a", "b"]))
    assert sorted(np.concatenate([labels for _, labels in results])) == list(LABELS)
    for slices, labels in results:
        np.testing.assert_array_equal(slices["b"], IMAGES[labels, :, 14:])


def test_labels_are_found_beside_an_array_but_not_among_coordinates():
    for name, labels in ("kind", LABELS), ("y", np.eye(7)):
        _, found = vertical_split({"image": IMAGES, name: labels}, 2)
        np.testing.assert_array_equal(found, labels)
    slices = vertical_split({"x": [1], "y": [2], "z": [3]}, ["a", "b"])
    assert slices["b"].tolist() == [[2, 3]]


def test_a_stream_lasts_as_many_epochs_as_its_source():
    stream = vertical_split(Batches({"x": IMAGES}, 3), 2)
    assert len(stream) == len(list(stream)) == len(list(stream)) == 3


@pytest.mark.parametrize(
    ("array", "owners", "options", "message"),
    [
        (IMAGES, [], {}, "at least one owner"),
        (IMAGES, ["a", "a"], {}, "repeated"),
        (IMAGES, 29, {}, "28 columns are too few for 29"),
        (IMAGES, 2, {"axis": 3}, "no axis 3"),
        ((IMAGES, LABELS), 2, {"axis": 0}, "runs over the examples"),
        ((IMAGES, LABELS[:3]), 2, {}, "same length"),
        ({"x": IMAGES, "kind": LABELS, "age": LABELS}, 2, {}, "label="),
        (TABLE, {"a": ["pay"], "b": ["pay"]}, {}, "'pay' is given out 2 times"),
        (TABLE, {"a": ["ill"]}, {"label": "ill"}, "asks for column 'ill'"),
        (TABLE, {"a": []}, {}, "no columns"),
        (TABLE, 2, {"label": "sick"}, "no label 'sick'"),
    ],
)
def test_impossible_splits_are_refused(array, owners, options, message):
    with pytest.raises(InputError, match=message):
        vertical_split(array, owners, **options)
