"""Labels with a class for each step, as next-character models have them."""

import json

import numpy as np
import pytest

from tff_secagg import InputError, data
from tff_secagg.data import row_draws
from tff_secagg.data.protected import Declaration, Reading, load_protected

TEXT = np.random.default_rng(0).choice([0, 3, 7], (40, 5))
X, Y = TEXT[:, :-1], TEXT[:, 1:]


def write_leaf(path, x, y):
    path.write_text(json.dumps({"users": ["u"], "user_data": {"u": {"x": x, "y": y}}}))
    return path


def test_ids_are_not_numbered_anew(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    leaf = write_leaf(tmp_path / "a.json", X.tolist(), Y.tolist())
    sites = {"a": (X[:9], Y[:9]), "b": (X[9:], Y[9:])}
    for source in tmp_path / "a.npz", leaf, (X, Y), data.Examples(X, Y), sites:
        examples = data.load(source)
        assert examples.classes == tuple("01234567")
        assert (examples.x.tolist(), examples.y.tolist()) == (X.tolist(), Y.tolist())


def test_leaf_s_characters_become_their_numbers_in_unicode(tmp_path):
    examples = data.load(write_leaf(tmp_path / "a.json", ["to b", "o bé"], ["e", " "]))
    assert examples.x.tolist() == [[116, 111, 32, 98], [111, 32, 98, 233]]
    assert (examples.y.tolist(), len(examples.classes)) == ([101, 32], 102)


def test_sequences_are_split_and_dealt_but_not_by_class():
    examples = data.Examples(X, Y, clients=np.arange(40) // 10)
    for by_client in False, True:
        train, test = data.held_out_split(examples, by_client=by_client)
        assert (train.y.shape, test.y.shape) == ((32, 4), (8, 4))
        np.testing.assert_array_equal(train.x[:, 1:], train.y[:, :-1])
    assert data.partition_iid(examples, 4).arrays("0")["y"].shape == (10, 4)
    assert set(row_draws.deal(examples, examples, 2, "iid", None, 0)) == {0, 1}
    for deal in (
        lambda: data.partition_dirichlet(examples, 2),
        lambda: data.partition_shards(examples, 2),
        lambda: row_draws.deal(examples, examples, 2, "dirichlet", 0.5, 0),
    ):
        with pytest.raises(InputError, match="a sequence has one for each step"):
            deal()


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([[2, 3], [2, -100]], "row 1 .*the label -100 is no id"),
        ([[2, 3], [2, 10**12]], "is no id"),
        ([[1, 1], [0, 1]], "nor one-hot"),
        ([[2.5, 3], [2, 1]], "nor one-hot"),
    ],
)
def test_other_tables_of_labels_are_refused(y, message):
    with pytest.raises(InputError, match=message):
        data.load((X[:2], y))


def test_one_hot_rows_are_not_taken_for_sequences():
    assert data.load((X[:2], [[0, 1], [1, 0]])).y.tolist() == [1, 0]
    with pytest.raises(InputError, match="one-hot"):
        data.Examples(X[:2], [[0, 1], [1, 0]])


def test_a_protected_id_adds_no_class():
    y = Y.copy()
    y[0, 0] = 99
    found = load_protected((X, y), Declaration((X[:9], Y[:9]), None), Reading())
    assert found.protected.classes == tuple("01234567")
    assert found.left_out == 1
    assert sorted(found.protected.y.tolist()) == sorted(Y[1:].tolist())


def test_a_protected_row_cannot_turn_one_hot_labels_into_sequences():
    x, y = np.arange(40.0), np.eye(2, dtype=int)[np.arange(40) % 2]
    declaration = Declaration(None, 0.3)
    row = int(load_protected((x, y), declaration, Reading()).protected.x[0, 0])
    y[row] = 2
    with pytest.raises(InputError, match="public labels are all 0 or 1"):
        load_protected((x, y), declaration, Reading())
