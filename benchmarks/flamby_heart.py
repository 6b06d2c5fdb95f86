"""FLamby's heart-disease table: `python -m benchmarks.flamby_heart FOLDER`.

FOLDER holds the four `processed.*.data` files of UCI's Heart Disease data set (Janosi,
Steinbrunn, Pfisterer and Detrano, 1988). The recipe is that of FLamby's
Fed-Heart-Disease (Ogier du Terrail et al., 2022).
"""

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tf_keras as keras
from sklearn.model_selection import train_test_split

import tff_secagg as sa

NAMES = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"
# Each has 1,500 steps, on batches of 4.
METHODS = {
    "FedAvg": {"learning_rate": 0.001, "server_optimizer": "sgd"},
    "FedAdam": {"learning_rate": 0.01, "server_optimizer": "adam"},
}


def hospitals(folder):
    tables = {}
    for site in "cleveland", "hungarian", "switzerland", "va":
        path = Path(folder, f"processed.{site}.data")
        table = pd.read_csv(path, names=NAMES.split(), na_values="?")
        tables[site] = table.drop(columns=["slope", "ca", "thal"]).dropna()
    rows = pd.get_dummies(pd.concat(tables), columns=["cp", "restecg"], drop_first=True)
    for site in tables:
        x = rows.loc[site].drop(columns="num").to_numpy(np.float32)
        y = (rows.loc[site].num > 0).to_numpy(int)
        strata = y if np.bincount(y).min() > 2 else None
        train, test = train_test_split(
            range(len(y)), test_size=0.34, random_state=43, stratify=strata
        )
        x = (x - x[train].mean(0)) / (x[train].std(0, ddof=1) + 1e-9)
        yield site, sa.data.Examples(x, y, held_out=np.isin(range(len(y)), test))


def logistic_regression():
    return keras.Sequential([keras.Input([13]), keras.layers.Dense(1, "sigmoid")])


if __name__ == "__main__":
    (folder,) = sys.argv[1:] or sys.exit(__doc__)
    recipe = {"rounds": 15, "local_steps": 100, "batch_size": 4, "baselines": True}
    train = functools.partial(
        sa.train, dict(hospitals(folder)), model=logistic_regression, **recipe
    )
    with tempfile.TemporaryDirectory() as out:
        table = sa.sweep(
            lambda method, **run: train(**method, **run, clip="off", zero="off"),
            {"method": METHODS},
            seeds=5,
            out=out,
        )
    last = table[table["round"] == recipe["rounds"]].groupby("method")
    scores = ["test_accuracy", "test_pooled_accuracy", "test_alone_accuracy"]
    print((100 * last[scores].agg(["mean", "std"])).round(1).to_string())
