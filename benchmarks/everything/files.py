"""Share files, tables, partitions and batches."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import sklearn.model_selection

from benchmarks.everything.timing import Row, Trial, within
from benchmarks.updates import update
from tff_secagg import data, sharefiles

SITES = 2


def shared_sum(size: int, *, text: bool = False, scale: float | None = None) -> Trial:
    """Two sites split their models, two servers add, and the receiver combines."""
    models = [{"w": update(site, size)} for site in range(SITES)]
    settings = {"text": text, "scale": scale, "overwrite": True}

    def work() -> np.ndarray:
        report = sharefiles.split(models, "shares", **settings)
        for server, paths in report.shares.items():
            sharefiles.add(paths, f"{server}.sum", overwrite=True)
        return sharefiles.combine(["A.sum", "B.sum"], models[0])["w"]

    def floor() -> None:
        """Write as many bytes in as many files, and read them, with checksums."""
        content = bytes(os.path.getsize("A.sum"))
        for number in range(2 * SITES + 2):
            path = Path(f"floor-{number}")
            hashlib.sha256(content)
            with path.open("wb") as file:
                file.write(content)
                os.fsync(file.fileno())
            hashlib.sha256(path.read_bytes())

    def check(result: np.ndarray, _: None) -> None:
        error = 1 / 1024 if text or scale else 1e-8
        within(error)(result, sum(model["w"] for model in models))

    return Trial(work, floor, check, fewest_turns=1)


def write_table(rows: int) -> pd.DataFrame:
    """Write table.csv: ten columns of numbers, one with gaps, and three of text."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(50, 10, (rows, 10)).round(3)).add_prefix("x")
    frame.loc[::7, "x9"] = np.nan
    frame["colour"] = rng.choice(["red", "green", "blue"], rows)
    frame["site"] = rng.choice([f"site {number}" for number in range(20)], rows)
    frame["label"] = np.where(frame["x0"] > 50, "high", "low")
    frame.to_csv("table.csv", index=False)
    return frame


def pandas_features(frame: pd.DataFrame) -> np.ndarray:
    features = pd.get_dummies(frame.drop(columns=["site", "label"]))
    return features.fillna(features.mean()).to_numpy(np.float32)


def same_numbers(x: np.ndarray, expected: np.ndarray) -> None:
    np.testing.assert_array_equal(x[:, :9], expected[:, :9])


def load_csv(rows: int) -> Trial:
    write_table(rows)
    return Trial(
        lambda: data.load("table.csv", client="site").x,
        lambda: pandas_features(pd.read_csv("table.csv")),
        same_numbers,
    )


def load_frame(rows: int) -> Trial:
    frame = write_table(rows)
    return Trial(
        lambda: data.load(frame, client="site").x,
        lambda: pandas_features(frame),
        same_numbers,
    )


def apply_preprocessing(rows: int) -> Trial:
    fitted = data.load(write_table(rows).head(1_000), client="site").preprocessing
    return Trial(
        lambda: fitted.apply("table.csv"),
        lambda: pandas_features(pd.read_csv("table.csv")),
        same_numbers,
    )


def arrays(rows: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {"x": rng.random((rows, 16), np.float32), "y": rng.integers(0, 10, rows)}


def load_npz(rows: int) -> Trial:
    np.savez("arrays.npz", **arrays(rows))
    return Trial(
        lambda: data.load("arrays.npz").x,
        lambda: dict(np.load("arrays.npz"))["x"],
        np.testing.assert_array_equal,
    )


def load_leaf(rows: int) -> Trial:
    x, y = arrays(rows).values()
    parts = np.arange(rows).reshape(-1, 100)
    users = {
        f"user {at:05}": {"x": x[part].tolist(), "y": y[part].tolist()}
        for at, part in enumerate(parts)
    }
    leaf = {"users": list(users), "num_samples": [100] * len(users), "user_data": users}
    Path("leaf.json").write_text(json.dumps(leaf))

    def floor() -> np.ndarray:
        read = json.loads(Path("leaf.json").read_text())["user_data"]
        return np.concatenate([np.float32(user["x"]) for user in read.values()])

    return Trial(lambda: data.load("leaf.json").x, floor, np.testing.assert_array_equal)


def held_out(rows: int) -> Trial:
    x, y = arrays(rows).values()
    examples = data.Examples(x, y)
    return Trial(
        lambda: len(data.held_out_split(examples, 0.2)[1]),
        lambda: len(
            sklearn.model_selection.train_test_split(x, y, test_size=0.2, stratify=y)[1]
        ),
        within(10),
    )


def dealt(name: str, deal: Callable[[data.Examples, int], data.Partition]) -> Row:
    """Deal a hundred rows to a client on average, and fetch every client's arrays."""

    def trial(rows: int) -> Trial:
        x, y = arrays(rows).values()
        clients, rng = rows // 100, np.random.default_rng(0)
        examples = data.Examples(x, y, clients=rng.integers(0, clients, rows))

        def work() -> list[np.ndarray]:
            partition = deal(examples, clients)
            return [partition.arrays(client)["y"] for client in partition.client_ids]

        def floor() -> list[np.ndarray]:
            parts = np.array_split(rng.permutation(rows), clients)
            return [(x[part], y[part])[1] for part in parts]

        return Trial(work, floor, _same_labels)

    return Row(f"`{name}`", (10_000, 500_000), "rows", "NumPy's shuffle", trial)


def an_epoch(rows: int) -> Trial:
    columns = arrays(rows)
    x, y = columns.values()

    def floor() -> list[np.ndarray]:
        parts = np.random.default_rng(0).permutation(rows).reshape(-1, 20)
        return [(x[part], y[part])[1] for part in parts]

    return Trial(
        lambda: [batch["y"] for batch in data.Batches(columns, 20)], floor, _same_labels
    )


def _same_labels(parts: list[np.ndarray], expected: list[np.ndarray]) -> None:
    assert len(parts) == len(expected)
    counts = [np.bincount(np.concatenate(labels)) for labels in (parts, expected)]
    np.testing.assert_array_equal(*counts)


_BYTES = "Writing, reading and hashing as many bytes"
_TABLES = (1_000, 200_000)
_ARRAYS = (10_000, 500_000)

ROWS = [
    Row("Share files", (100_000, 10_000_000), "floats", _BYTES, shared_sum),
    Row(
        "Share files, `scale=1024`",
        (100_000, 10_000_000),
        "floats",
        _BYTES,
        functools.partial(shared_sum, scale=1024),
    ),
    Row(
        "Share files, `text=True`",
        (10_000, 1_000_000),
        "floats",
        _BYTES,
        functools.partial(shared_sum, text=True),
    ),
    Row("`load`, a CSV file", _TABLES, "rows", "pandas", load_csv),
    Row("`load`, a DataFrame", _TABLES, "rows", "pandas", load_frame),
    Row("`Preprocessing.apply`", _TABLES, "rows", "pandas", apply_preprocessing),
    Row("`load`, an NPZ file", _ARRAYS, "rows", "NumPy", load_npz),
    Row("`load`, LEAF's JSON", (1_000, 50_000), "rows", "json and NumPy", load_leaf),
    Row("`held_out_split`", _ARRAYS, "rows", "scikit-learn", held_out),
    dealt("partition_iid", data.partition_iid),
    dealt("partition_dirichlet", data.partition_dirichlet),
    dealt("partition_shards", data.partition_shards),
    dealt("partition_by_client", lambda rows, _: data.partition_by_client(rows)),
    Row("`Batches`, an epoch", _ARRAYS, "rows", "NumPy's shuffle", an_epoch),
]
