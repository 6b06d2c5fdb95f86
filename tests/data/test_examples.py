import numpy as np
import pytest

from tff_secagg import data
from tff_secagg.errors import InputError


def test_digits_are_images_from_0_to_1():
    digits = data.load_digits()
    assert (digits.x.shape, digits.x.min(), digits.x.max()) == ((1797, 8, 8), 0, 1)
    assert digits.classes == tuple("0123456789")


def test_the_split_is_seeded_stratified_and_loses_no_row():
    labels = np.repeat([0, 1, 2], [700, 299, 1])
    examples = data.Examples(np.arange(1000), labels, clients=np.arange(1000) * 2)
    train, test = data.held_out_split(examples, 0.2, seed=1)
    assert sorted([*train.x, *test.x]) == list(range(1000))
    assert np.bincount(test.y, minlength=3).tolist() == [140, 60, 0]
    np.testing.assert_array_equal(train.y, labels[train.x])
    np.testing.assert_array_equal(train.clients, train.x * 2)
    same, other = (data.held_out_split(examples, seed=seed)[1] for seed in (1, 2))
    assert list(same.x) == list(test.x) != list(other.x)


def test_impossible_examples_and_splits_are_refused():
    with pytest.raises(InputError, match="class number"):
        data.Examples([1, 2], [0.5, 1])
    with pytest.raises(InputError, match="holds class 2, but 2 are named"):
        data.Examples([1, 2], [0, 2], classes=("a", "b"))
    with pytest.raises(InputError, match="too few to hold any out"):
        data.held_out_split(data.Examples([1, 2], [0, 1]))
    with pytest.raises(InputError, match="fraction"):
        data.held_out_split(data.Examples([1, 2], [0, 0]), 20)


def test_a_mapping_is_split_as_examples_are():
    rows = {"x": np.arange(50), "y": np.arange(50) % 3}
    parts = data.held_out_split(rows, seed=4)
    expected = data.held_out_split(data.Examples(**rows), seed=4)
    for part, examples in zip(parts, expected, strict=True):
        np.testing.assert_equal(dict(part), dict(examples.arrays()))
    assert len(data.held_out_split({"a": np.arange(50) / 7})[1]["a"]) == 10


def test_the_usual_draw_is_the_one_that_stored_runs_have():
    examples = data.Examples(np.arange(20), np.arange(20) % 3, clients=[0, 1] * 10)
    assert data.held_out_split(examples, seed=1)[1].x.tolist() == [3, 5, 10, 13]


@pytest.mark.parametrize("seed", range(3))
def test_a_split_by_client_is_in_proportion_at_each(seed):
    sizes = [100, 20, 5, 45, 1, 1, 2]
    clients, labels = np.repeat([*"aabbcde"], sizes), np.repeat([0, 1] * 3 + [2], sizes)
    examples = data.Examples(np.arange(174), labels, clients=clients)
    train, test = data.held_out_split(examples, seed=seed, by_client=True)
    assert sorted([*train.x, *test.x]) == list(range(174))
    held = np.histogram(test.x, np.cumsum([0, *sizes]))[0]
    assert np.abs(held - np.array(sizes) / 5).max() < 1
    train = data.held_out_split(examples, 0.99, seed=seed, by_client=True)[0]
    assert (set(train.clients), set(train.y)) == (set("abcde"), {0, 1, 2})


def test_clients_of_equal_size_do_not_all_give_up_the_same_class():
    rows = np.arange(2500)
    examples = data.Examples(rows, rows % 5, clients=rows // 5)
    test = data.held_out_split(examples, by_client=True)[1]
    assert len(set(test.clients)) == len(test) == 500
    assert np.bincount(test.y, minlength=5).min() > 70


def test_a_split_by_client_needs_clients():
    with pytest.raises(InputError, match="name their clients"):
        data.held_out_split(data.Examples([1, 2], [0, 0]), by_client=True)
