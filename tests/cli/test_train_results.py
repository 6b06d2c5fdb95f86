"""What training on the handwritten digits achieves."""

import numpy as np
import pytest

import tff_secagg as sa
from tff_secagg.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    def train(*flags):
        out = tmp_path_factory.mktemp("run")
        assert main(["train", "--out", str(out), *flags]) == 0
        return sa.load_history(out), sa.load_model(out)

    return train


@pytest.fixture(scope="module")
def clean(train):
    return train()


def accuracy(history):
    return history.test_accuracy.iloc[-1]


def test_the_default_run_learns_and_saves_that_model(clean):
    history, model = clean
    _, test = sa.data.held_out_split(sa.data.load_digits())
    assert accuracy(history) >= 0.94
    assert np.mean(np.argmax(model(test.x), 1) == test.y) == accuracy(history)


def test_additive_and_plaintext_give_the_same_bits(train, clean):
    _, model = train("--protocol", "plaintext")
    for ours, plain in zip(clean[1].get_weights(), model.get_weights(), strict=True):
        assert ours.tobytes() == plain.tobytes()


@pytest.mark.parametrize("protocol", ["additive", "threshold", "pairwise"])
def test_a_fifth_of_the_clients_may_drop_out(train, protocol):
    history, _ = train("--protocol", protocol, "--dropout", "0.2", "--rounds", "30")
    assert accuracy(history) > 0.93
    assert 15 < history.contributors.mean() < 18.5
    assert not history.aborted.any()


def test_faulty_clients_break_plain_fed_avg_and_not_ours(train, clean):
    history, _ = train("--faults", "nan,1e6", "--rounds", "30")
    assert abs(accuracy(history) - accuracy(clean[0][:30])) <= 0.02
    assert set(history.zeroed_count) == {2}
    plain, _ = train("--faults", "nan,1e6", "--plain", "--rounds", "2")
    assert accuracy(plain) < 0.2
    assert np.isnan(plain.test_loss).all()
