import tracemalloc

import numpy as np
import pandas as pd
import pytest

from tff_secagg import InputError, data, sharefiles

ROWS = {"x": np.zeros((4, 4)), "y": [0, 1, 0, 1]}


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("owners", lambda: data.vertical_split(ROWS, 10**9)),
        ("clients", lambda: data.partition_dirichlet(ROWS, 10**9)),
        ("epochs", lambda: data.Batches(ROWS, 2).to_dataset(10**9)),
        ("batch_size", lambda: data.Batches(ROWS, 2**63)),
        ("seed", lambda: data.Batches(ROWS, 2, seed=(1, -1))),
        ("alpha", lambda: data.partition_dirichlet(ROWS, 2, alpha="1")),
        ("fraction", lambda: data.held_out_split(data.Examples(**ROWS), "0.2")),
        ("servers", lambda: sharefiles.split(ROWS, "out", servers=10**9)),
        (
            "clients",
            lambda: sharefiles.split(ROWS, "out", run="r", client=0, clients=1e9),
        ),
        (
            "client",
            lambda: sharefiles.split(ROWS, "out", run="r", client=0.5, clients=2),
        ),
    ],
)
def test_a_slip_is_refused_by_name(name, call):
    with pytest.raises(InputError, match=f"^{name} must be"):
        call()


def test_whole_floats_count(tmp_path):
    report = sharefiles.split(
        ROWS, tmp_path, servers=3.0, run="r", client=0.0, clients=1.0
    )
    shares = [path for paths in report.shares.values() for path in paths]
    assert [path.name[0] for path in shares] == ["A", "B", "C"]
    assert sharefiles.combine(shares, ROWS, clients=1.0)["y"].tolist() == ROWS["y"]


def test_classes_keep_the_order_that_stored_runs_have(tmp_path):
    names = ("Fig 2", "fig 10", "zoo", "été")
    np.savez(tmp_path / "a.npz", x=np.zeros((4, 1)), y=names[::-1])
    assert data.load(tmp_path / "a.npz").classes == names


@pytest.mark.parametrize("column", ["site", "ward", "label"])
def test_one_long_cell_takes_room_only_once(tmp_path, column):
    rows = 5_000
    frame = pd.DataFrame(
        {
            "site": ["a", "b"] * (rows // 2),
            "ward": ["east", "west"] * (rows // 2),
            "age": np.arange(rows) % 7,
            "label": ["go", "stay"] * (rows // 2),
        }
    )
    frame.loc[0, column] = "x" * 100_000
    frame.to_csv(tmp_path / "a.csv", index=False)
    tracemalloc.start()
    try:
        examples = data.load(tmp_path / "a.csv", client="site")
        partition = data.partition_by_client(data.held_out_split(examples)[0])
        data.partition_by_client(frame[["age"]], frame["site"].tolist())
        data.held_out_split({"y": frame["label"].to_numpy()})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert {"a", "b"} <= set(partition.client_ids)
    assert peak < 400e6  # Reading reserves 268 MB. Room in every row would be 2 GB.
