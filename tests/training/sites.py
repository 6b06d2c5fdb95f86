"""Made-up patients of three sites."""

import numpy as np
import pandas as pd


def sites(sizes=(120, 60, 40), seed=0):
    random, tables = np.random.default_rng(seed), {}
    for name, size in zip(["east", "north", "west"], sizes, strict=True):
        age = random.normal(60, 10, size).round(1)
        ward = random.choice(["a", "b"], size)
        risk = (age - 60) / 4 + 2 * (ward == "a") - 1 + random.logistic(size=size)
        age[random.random(size) < 0.05] = np.nan
        outcome = np.where(risk > 0, "ill", "well")
        tables[name] = pd.DataFrame({"age": age, "ward": ward, "outcome": outcome})
    return tables


def pooled(tables):
    return pd.concat([table.assign(client=name) for name, table in tables.items()])
