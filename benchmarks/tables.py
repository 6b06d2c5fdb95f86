"""`train` beside logistic regression: `python -m benchmarks.tables [PATH ...]`.

It uses the tables that ship with scikit-learn, and any tables or folders of sites that
are named. Their labels must be in a column called label, target or class.
"""

import sys
import tempfile

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tff_secagg as sa

SEEDS = 0, 1, 2


def split(source, seed):
    """The rows that `train` trains on, and those that it holds out."""
    rows = sa.data.load_digits() if source is None else sa.data.load(source)
    return sa.data.held_out_split(rows, seed=seed, by_client=rows.clients is not None)


def logistic_regression(source, seed):
    train, test = split(source, seed)
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    model.fit(train.x.reshape(len(train), -1), train.y)
    return model.score(test.x.reshape(len(test), -1), test.y)


def privately(source, seed):
    """Declare the held-out rows public, so that all columns are scored on the same."""
    if source is None:  # The digits' held-out part is public already.
        return ours(source, seed, epsilon=8)
    train, test = split(source, seed)
    protected = sa.data.Examples(train.x, train.y, clients=train.clients)
    return ours(protected, seed, epsilon=8, public=(test.x, test.y))


def ours(source, seed, **options):
    with tempfile.TemporaryDirectory() as out:
        result = sa.train(source, seed=seed, out=out, quiet=True, **options)
    return result.history.test_accuracy.iloc[-1]


if __name__ == "__main__":
    sources = {path: path for path in sys.argv[1:]}
    for name in "iris", "wine", "breast_cancer":
        sources[name] = getattr(datasets, f"load_{name}")(as_frame=True).frame
    sources["digits"] = None
    scores = {
        name: {
            "logistic regression": np.mean(
                [logistic_regression(source, s) for s in SEEDS]
            ),
            "train": np.mean([ours(source, s) for s in SEEDS]),
            "train, ε = 8": np.mean([privately(source, s) for s in SEEDS]),
        }
        for name, source in sources.items()
    }
    print((100 * pd.DataFrame(scores).T).round(1).to_string())
