import json

import numpy as np
import pandas as pd
import pytest

import tff_secagg as sa
from tff_secagg.data import row_draws
from tff_secagg.data.protected import (
    Declaration,
    ProtectedData,
    Reading,
    load_protected,
)

PUBLIC = "age,job,label\n20,cook,1\n40,nurse,2\n,cook,1\n"


@pytest.fixture
def load(tmp_path):
    def load(protected, public=PUBLIC, share=None, **reading):
        paths = tmp_path / "protected.csv", tmp_path / "public.csv"
        for path, content in zip(paths, (protected, public), strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        declaration = Declaration(None if share else paths[1], share)
        return load_protected(paths[0], declaration, Reading(**reading))

    return load


def test_protected_rows_are_read_as_the_public_ones_say(load):
    found = load("Label;Job;Age\n2.0;spy;\n1;cook;7,5\n3;cook;1\n;cook;2\n")
    assert found.protected.columns == ("age", "age is missing", "job=cook", "job=nurse")
    rows = np.c_[found.protected.x, found.protected.y].tolist()
    assert sorted(rows) == [[7.5, 0, 1, 0, 0], [30, 1, 0, 0, 1]]
    assert found.left_out == 2
    assert found.protected.classes == ("1", "2")


def test_a_client_without_a_usable_row_is_still_a_client(load):
    found = load("age,job,label,site\n1,cook,1,b\n2,cook,9,a\n", client="site")
    assert (found.client_ids, list(found.protected.clients)) == (["a", "b"], ["b"])


def test_a_target_needs_no_public_twin(load):
    found = load("age,job,label\n1,cook,9.5\n2,cook,\n", task="regression")
    assert (found.protected.y.tolist(), found.left_out) == ([9.5], 1)


@pytest.mark.parametrize(
    ("protected", "message"),
    [
        ("age,job,label\nold,cook,1\n1,cook,1\n", "'old' is not a finite number"),
        ("age,job,pay,label\n1,cook,5,1\n", "has no column 'pay'"),
        ("age,label\n1,1\n", "has no column 'job'"),
        ("age,job,label\n1,cook,7\n", "No protected row has a label"),
        ('age,job,label\n1.200,cook,1\n"1.234,5",cook,1\n"2.234,5",a,1\n', "decimal"),
        (
            "age,job,label\n1,café,1\n".encode() + "2,café,1\n".encode("cp1252"),
            "encoding",
        ),
        ("größe,label\n".encode() + "é,1\ne,1\n".encode("cp1252"), "encoding"),
        (  # "Á" has a byte that Windows-1252 lacks, so the encoding would be a guess.
            "age,job,label\n1,Á,1\n".encode() + "2,café,1\n".encode("cp1252"),
            "encoding",
        ),
    ],
)
def test_refusals(load, protected, message):
    with pytest.raises(sa.InputError, match=message):
        load(protected)


def test_a_share_does_not_depend_on_how_the_file_was_saved(load):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.random(200).round(2), "b": rng.integers(0, 9, 200)})
    table["label"] = rng.choice(["x", "y"], 200)
    first = load(table.to_csv(index=False), share=0.25)
    saved = table[["label", "b", "a"]].to_csv(index=False, sep=";", decimal=",")
    second = load(saved, share=0.25)
    assert 30 < len(first.public) < 70
    np.testing.assert_array_equal(first.public.x, second.public.x[:, ::-1])


def test_arrays_take_their_classes_from_their_test_part(tmp_path):
    x = np.arange(4.0)
    parts = {"x_test": x[:2], "y_test": ["dog", "cat"]}
    np.savez(
        tmp_path / "a.npz", x_train=x, y_train=["ant", "dog", "cat", "dog"], **parts
    )
    found = load_protected(tmp_path / "a.npz", Declaration(None, None), Reading())
    assert found.protected.classes == found.public.classes == ("cat", "dog")
    assert (found.protected.y.tolist(), found.left_out) == ([1, 0, 1], 1)

    np.savez(tmp_path / "b.npz", x=x, y=[0, 1, 0, 1])
    with pytest.raises(sa.InputError, match="needs public ones"):
        load_protected(tmp_path / "b.npz", Declaration(None, None), Reading())


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("partition", ["iid", "dirichlet", "shards"])
def test_taking_any_row_out_changes_one_client(partition, task):
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 3, (300, 2)).astype("f"), rng.integers(0, 10, 300)
    public = sa.data.Examples(x[:100], y[:100], task=task)

    def clients(rows):
        usable = np.ones(len(rows), bool)
        found = ProtectedData.of(x[rows], y[rows], None, public, usable, usable)
        examples = found.protected
        owners = row_draws.deal(examples, public, 10, partition, 0.1, seed=0)
        table = np.c_[examples.x, examples.y]
        return [table[owners == client].tolist() for client in range(10)]

    everyone = clients(np.arange(300))
    assert sum(map(len, everyone)) == 300
    for row in range(0, 300, 17):
        fewer = clients(np.delete(np.arange(300), row))
        assert sum(a != b for a, b in zip(everyone, fewer, strict=True)) == 1
    labels = np.mean([len({row[-1] for row in client}) for client in everyone])
    assert (labels > 7) == (partition == "iid")


def test_a_protected_row_does_not_show_in_its_public_equals(load):
    rows = [f"{age},{job},{age % 2}" for age in range(12) for job in "ab"] * 3

    def public(rows):
        return load("\n".join(["age,job,label", *rows]), share=0.3).public.x.tolist()

    whole = public(rows)
    sizes = {len(whole) - len(public(rows[:at] + rows[at + 1 :])) for at in range(24)}
    assert sizes == {0, 1}
    assert all(whole.count(row) == 3 for row in whole)


def test_a_cell_in_an_empty_last_column_does_not_redraw_the_share(load):
    rows = [f"{age},{'ab'[age % 2]}," for age in range(100, 160)]
    options = {"share": 0.3, "header": False, "label": "2"}
    before = load("\n".join(rows), **options)
    at = int(before.protected.x[0, 0]) - 100
    for filled in "xyz":  # The changed row may itself be drawn.
        after = load(
            "\n".join([*rows[:at], rows[at] + filled, *rows[at + 1 :]]), **options
        )
        assert set(after.public.x[:, 0]) - {at + 100} == set(before.public.x[:, 0])


def test_far_more_than_the_share_is_never_made_public(load):
    sites = "cleveland", "hungarian", "switzerland", "va"
    rows = [f"{age},{age % 2},{site}" for age in range(4) for site in sites]
    with pytest.raises(sa.InputError, match="would make 2 of the 4 clients public"):
        load("\n".join(["age,label,client", *rows]), share=0.2)


def test_leaf_s_protected_users_show_in_nothing_public(tmp_path):
    def load(victim, victim_s_test):
        users = {f"patient-{n:02}": ([[n], [1]], [False, True]) for n in range(20)}
        for part, own in ("train", victim), ("test", victim_s_test):
            held = users | {"patient-02": own}
            data = {name: {"x": x, "y": y} for name, (x, y) in held.items()}
            (tmp_path / part).mkdir(exist_ok=True)
            content = {"users": list(data), "user_data": data}
            (tmp_path / part / "all.json").write_text(json.dumps(content))
        found = load_protected(tmp_path, Declaration(None, 0.3), Reading())
        return found.client_ids, found.public.classes, found.public.x.tolist()

    usual = [[5]], [True]
    first = load(usual, usual)
    assert "patient-02" in first[0]
    assert load(([], []), usual) == load(([[5]], [2]), ([[123456]], [7])) == first
