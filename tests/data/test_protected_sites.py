"""Sites in a private run: one protected row changes nothing but itself."""

import math

import numpy as np
import pandas as pd
import pytest

from tff_secagg import InputError, data
from tff_secagg.data.protected import Declaration, Reading, load_protected

BY_ROWS = Declaration(None, 0.3, math.inf)
READING = Reading(missing=["unknown", -9])


def site(seed, rows=30):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "dose": rng.integers(1001, 2000, rows) / 1000,
            "pay": rng.integers(1, 90, rows),
            "job": rng.choice(["cook", "nurse"], rows),
            "label": rng.choice(["ill", "well"], rows),
        }
    )


def as_files(sites, folder):
    sites["a"].to_csv(folder / "a.csv", index=False)
    sites["b"].iloc[:, ::-1].to_csv(folder / "b.csv", index=False, sep="\t")
    sites["c"].to_excel(folder / "c.xlsx", index=False)
    return folder


def as_pairs(sites, _):
    return {name: (one.iloc[:, :-1], one["label"]) for name, one in sites.items()}


def public_side(found):
    public = found.public
    arrays = public.x.tolist(), public.y.tolist(), np.asarray(public.clients).tolist()
    return (
        arrays,
        public.preprocessing,
        public.classes,
        public.summary,
        found.client_ids,
    )


def protected_rows(found):
    rows = found.protected
    return list(zip(rows.x.tolist(), rows.y.tolist(), rows.clients, strict=True))


def assert_one_row_apart(smaller, larger):
    assert public_side(smaller) == public_side(larger)
    fewer, more = protected_rows(smaller), protected_rows(larger)
    if larger.left_out > smaller.left_out:
        assert fewer == more
    else:
        assert fewer in [more[:at] + more[at + 1 :] for at in range(len(more))]


@pytest.mark.parametrize("form", [as_files, as_pairs, lambda sites, _: sites])
@pytest.mark.parametrize("public", [None, site(9)])
@pytest.mark.parametrize(
    "row",
    [
        (123456.3, 7, "spy", "ill"),
        (None, "unknown", None, "well"),
        (1.3, "($6)", "COOK", "ill"),
        (1.3, -9, "cook", "ill"),
        (1.3, 4, "cook", "rare"),
        (1.5, 3, "cook", None),
    ],
)
@pytest.mark.filterwarnings("ignore:.*kept apart")
def test_an_added_row_changes_nothing_else(tmp_path, form, public, row):
    sites = {name: site(seed) for seed, name in enumerate("abc")}
    # The added rows were chosen so that none of them is drawn.
    declaration = Declaration(public, None if public is not None else 0.3, math.inf)
    before = load_protected(form(sites, tmp_path), declaration, READING)
    for name, own in sites.items():
        added = pd.DataFrame([row], columns=own.columns, dtype=object)
        changed = sites | {name: pd.concat([added, own.astype(object)])}
        after = load_protected(form(changed, tmp_path), declaration, READING)
        assert_one_row_apart(before, after)


def test_any_protected_row_of_arrays_can_be_taken_out():
    sites = {
        name: (np.arange(12.0) % 9 + at, np.arange(12) % 3)
        for at, name in enumerate("abc")
    }
    whole = load_protected(sites, BY_ROWS, Reading())
    for name, (x, y) in sites.items():
        for row in np.flatnonzero(~np.isin(x, whole.public.x)):
            fewer = sites | {name: (np.delete(x, row), np.delete(y, row))}
            assert_one_row_apart(load_protected(fewer, BY_ROWS, Reading()), whole)


@pytest.mark.parametrize("arrays", [False, True])
def test_whole_clients_are_drawn_only_among_enough(arrays):
    sites = {f"site {n}": site(n, rows=6) for n in range(20)}
    if arrays:
        sites = {name: (one["dose"], one["label"]) for name, one in sites.items()}
    whole = load_protected(sites, Declaration(None, 0.3, 20), Reading())
    assert whole.whole_clients
    assert whole.public.clients is None
    assert len(whole.public) == 6 * (20 - len(whole.client_ids)) > 0
    by_rows = load_protected(sites, Declaration(None, 0.3, 21), Reading())
    assert not by_rows.whole_clients
    assert by_rows.client_ids == list(sites)
    names = [*by_rows.public.clients, *by_rows.protected.clients]
    assert sorted(names) == sorted(list(sites) * 6)


def test_a_client_whose_rows_are_all_drawn_is_still_listed():
    frame = site(0).assign(client=[f"c{row}" for row in range(30)])
    found = load_protected(frame, BY_ROWS, Reading())
    assert found.client_ids == list(frame["client"])
    assert len(found.protected) < 30


@pytest.mark.parametrize(
    ("public", "clients"),
    [
        (site(1, 4), None),
        (site(1, 4).assign(Ward=[*"uuvv"]), [*"uuvv"]),
        (site(1, 4).assign(ward=None), None),
        ({"u": site(1, 2), "v": site(2, 2)}, [*"uuvv"]),
    ],
)
def test_public_data_keeps_the_clients_that_it_names(public, clients):
    frame, declaration = site(0).assign(ward="w"), Declaration(public, None)
    found = load_protected(frame, declaration, Reading(client="ward"))
    assert np.asarray(found.public.clients).tolist() == clients
    assert found.client_ids == ["w"]


def test_public_arrays_need_not_name_clients(tmp_path):
    arrays = {"x": [1.0, 2.0], "y": [0, 1]}
    np.savez(tmp_path / "data.npz", **arrays, ward=[*"ww"])
    for more, clients in ({}, None), ({"ward": [*"uv"]}, [*"uv"]):
        np.savez(tmp_path / "public.npz", **arrays, **more)
        declaration = Declaration(tmp_path / "public.npz", None)
        found = load_protected(
            tmp_path / "data.npz", declaration, Reading(client="ward")
        )
        assert np.asarray(found.public.clients).tolist() == clients


A = site(0)


@pytest.mark.parametrize(
    ("source", "public", "message"),
    [
        ({"a": A, "b": site(1)}, A, "nothing of Site 'a' is protected"),
        (data.load(A), data.load(site(1)), "Give the table itself"),
        (A, ([[1]], [0]), "only one is a table"),
        ({"a": A, "b": A.drop(columns="pay")}, site(1), "'b' has no column 'pay'"),
        ({"a": A, "b": A.assign(extra=1)}, site(1), "no column 'extra'"),
        ({"a": A, "b": A.assign(pay="5%")}, site(1), "'b', row 0.*not in the unit"),
        (
            {"a": A, "b": A.assign(label="ILL.")},
            site(1),
            "'b', row 0.*'ILL.' and 'ill'",
        ),
    ],
)
def test_refusals(source, public, message):
    with pytest.raises(InputError, match=message):
        load_protected(source, Declaration(public, None), Reading())


def test_a_word_among_a_site_s_numbered_labels_is_refused():
    x = np.arange(40.0)[:, None]
    sites = {
        "a": (x, ["01", "02"] * 19 + ["01", "ill"]),
        "b": (x, ["ill", "well"] * 20),
    }
    with pytest.raises(InputError, match="mix words and numbers"):
        load_protected(sites, BY_ROWS, Reading(task="classification"))
