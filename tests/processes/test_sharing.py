"""Which training functions, and which clients' data, may run on several threads."""

import collections
import dataclasses
import functools
import random
import sys
import threading
import types

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.linear_model import SGDRegressor

from tff_secagg.processes.sharing import may_share

MODEL, PARAMETERS, RATE = SGDRegressor(), {"w": np.zeros(2)}, 0.1
GENERATOR, STANDARD_GENERATOR = np.random.default_rng(0), random.Random(0)
LOCK, OF_THREAD = threading.Lock(), threading.local()
HELPERS = types.ModuleType("helpers")
HELPERS.model = MODEL
LATER = None


class Network:
    def __init__(self):
        self.weights = np.zeros(2)

    def step(self):
        self.weights -= RATE


class Borrowing(Network):
    @property
    def model(self):
        return MODEL


@dataclasses.dataclass
class Site:
    rows: object


def through_a_helper():
    return [MODEL for _ in range(2)]


def built_on_first_use():
    global LATER
    LATER = LATER or Network()


def importing():
    from helpers import model

    return model


@functools.cache
def cached():
    return Network()


def in_a_closure(model):
    return lambda: model


SHARING = {
    "global": lambda: MODEL,
    "arrays": lambda: PARAMETERS,
    "closure": in_a_closure(Network()),
    "default": lambda model=MODEL: model,
    "partial": functools.partial(print, MODEL),
    "method": Network().step,
    "helper": lambda: through_a_helper(),
    "class": lambda: Borrowing(),
    "module": lambda: HELPERS.model,
    "import": importing,
    "lazy": built_on_first_use,
    "cache": lambda: cached(),
    "generator": lambda: GENERATOR,
    "standard generator": lambda: STANDARD_GENERATOR,
}
ALONE = {
    "constants": lambda weights: np.tanh(weights) * RATE,
    "own model": lambda: (Network(), SGDRegressor(), tf.keras.Sequential()),
    "thread's own": lambda: (OF_THREAD.model, LOCK, sys.stderr),
    "counter": in_a_closure(collections.Counter(a=1)),
}


@pytest.mark.parametrize("name", [*SHARING, *ALONE])
def test_a_function_shares_whatever_it_can_reach(name):
    assert may_share((SHARING | ALONE)[name], owns_arrays=False) == (name in SHARING)


def test_a_client_owns_its_arrays_but_not_its_objects():
    own = np.zeros(2), tf.zeros(2), pd.DataFrame({"a": ["x"]}), [1.0, "a", None]
    assert not may_share({"site": Site(own)}, owns_arrays=True)
    for held in Site(MODEL), np.array([Network()]), Network(), {"a": [MODEL]}:
        assert may_share(held, owns_arrays=True)
