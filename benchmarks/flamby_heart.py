"""FLamby's heart-disease table: `python -m benchmarks.flamby_heart FOLDER`.

FOLDER holds the four `processed.*.data` files of UCI's Heart Disease data set (Janosi,
Steinbrunn, Pfisterer and Detrano, 1988). The recipe is that of FLamby's
Fed-Heart-Disease (Ogier du Terrail et al., 2022).
"""

import sys
import tempfile

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_federated as tff
from sklearn.model_selection import train_test_split

import tff_secagg as sa

NAMES = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"


def hospital(folder, site):
    path = f"{folder}/processed.{site}.data"
    rows = pd.read_csv(path, names=NAMES.split(), na_values="?")
    rows = rows.drop(columns=["slope", "ca", "thal"]).dropna()
    ill = (rows.pop("num") > 0).astype(int)
    strata = ill if ill.value_counts().min() > 2 else None
    _, test = train_test_split(ill, test_size=0.34, random_state=43, stratify=strata)
    return rows.assign(ill=ill, site=site, test=rows.index.isin(test.index))


def examples(folder, pooled):
    """FLamby scales its pooled test set as a whole, whatever the model trained on."""
    sites = "cleveland", "hungarian", "switzerland", "va"
    x = pd.concat([hospital(folder, site) for site in sites], ignore_index=True)
    y, site, test = x.pop("ill"), x.pop("site"), x.pop("test")
    x = pd.get_dummies(x, columns=["cp", "restecg"], drop_first=True, dtype=float)
    scaled = (x - x[~test].mean()) / x[~test].std()
    if not pooled:
        own = x[~test].groupby(site)
        scaled[~test] = (x[~test] - own.transform("mean")) / (
            own.transform("std") + 1e-9
        )
    return sa.data.Examples(scaled.astype(np.float32), y, clients=site, held_out=test)


def model():
    """Logistic regression, with PyTorch's first weights."""
    first = [tf.keras.initializers.RandomUniform(-(13**-0.5), 13**-0.5) for _ in "wb"]
    layer = tf.keras.layers.Dense(1, "sigmoid", True, *first)
    return tf.keras.Sequential([tf.keras.Input([13]), layer])


def uncorrected_rate(steps_done):
    """FLamby's Adam has no bias correction, so this rate undoes TFF's."""
    step = tf.cast(steps_done + 1, tf.float32)
    return 0.01 * (1 - 0.9**step) / (1 - 0.999**step) ** 0.5


def run(out, seed, method):
    options = {"rounds": 15, "local_steps": 100, "batch_size": 4, **method}
    data = examples(sys.argv[1], pooled="clients" in method)
    sa.train(data, model=model, clip="off", zero="off", out=out, seed=seed, **options)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    optimizers = tff.learning.optimizers
    adam = optimizers.schedule_learning_rate(
        optimizers.build_adam(1.0), uncorrected_rate
    )
    one_client = {"partition": "iid", "clients": 1, "min_clients": 1}
    methods = {
        "FedAvg": {"learning_rate": 0.001, "server_optimizer": "sgd"},
        "FedAdam": {"learning_rate": 0.01, "server_optimizer": adam},
        "Pooled": {"learning_rate": 0.01, "server_optimizer": "sgd", **one_client},
    }
    with tempfile.TemporaryDirectory() as folder:
        table = sa.sweep(run, {"method": methods}, seeds=5, out=folder)
    last = table[table["round"] == 15].groupby("method", sort=False)
    print((100 * last.test_accuracy.agg(["mean", "std"])).round(1))
