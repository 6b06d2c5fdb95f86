import math

import dp_accounting
import pytest

from tff_secagg.accounting import epsilon as accounting
from tff_secagg.accounting.costs import Gaussian, Skellam
from tff_secagg.accounting.ledger import Amplification, Ledger

DELTA = 1e-5
TRAINING, SCORING = (Gaussian(1.0),), (Gaussian(4.0),)


def composed(accountant, rate, rounds, calls):
    noise = dp_accounting.GaussianDpEvent
    accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, noise(1.0)), rounds)
    accountant.compose(noise(4.0), calls)
    return accountant.get_epsilon(DELTA)


def test_an_entry_gives_a_new_ledger():
    empty = Ledger(DELTA)
    spent = empty.with_rounds(TRAINING, 2).with_rounds(())
    assert (empty.epsilon, empty.costs) == (0, ())
    assert spent.epsilon == accounting.gaussian_epsilon(math.sqrt(2), DELTA)


def test_calls_outside_training_are_not_amplified():
    ledger = Ledger(DELTA, Amplification(0.05)).with_rounds(TRAINING, 100)
    both = ledger.with_other_call(SCORING).with_other_call(SCORING)
    expected = composed(dp_accounting.pld.PLDAccountant(), 0.05, 100, 2)
    assert both.is_amplified
    assert both.epsilon == pytest.approx(expected, rel=1e-3)


def test_skellam_noise_beside_sampled_rounds_uses_whole_orders():
    ledger = Ledger(DELTA, Amplification(0.05)).with_rounds(TRAINING, 100)
    whole = dp_accounting.rdp.RdpAccountant(range(2, 64))
    spent = ledger.with_other_call((Skellam(4.0),)).epsilon
    assert spent == pytest.approx(composed(whole, 0.05, 100, 1))


def test_one_uncovered_release_makes_epsilon_infinite():
    ledger = Ledger(DELTA).with_rounds(TRAINING)
    leaky = ledger.with_uncovered(["ages"]).with_uncovered(["ages"])
    assert (leaky.epsilon, leaky.uncovered) == (math.inf, ("ages",))
    assert leaky.covered_epsilon == ledger.epsilon


def test_likely_skips_void_amplification():
    ledger = Ledger(DELTA, Amplification(0.05, 1e-6)).with_rounds(TRAINING, 10)
    assert not ledger.is_amplified
    assert ledger.epsilon == Ledger(DELTA).with_rounds(TRAINING, 10).epsilon


def test_rounding_over_many_rounds_never_takes_epsilon_below_the_exact_one():
    assert accounting.epsilon({(Gaussian(50.0),): 10**5}, 1e-11, 0.5) >= 25.674


@pytest.mark.parametrize(
    ("noise", "rate", "rounds", "delta"),
    [
        (300.0, 0.1, 10**7, 1e-5),
        (5000.0, 1e-3, 10**5, 1e-5),
        (0.3, 1e-4, 10, 1e-5),
        (50.0, 0.5, 2000, 1e-11),
        (1.0, 0.01, 1000, 1e-5),
    ],
)
def test_the_lesser_bound_is_taken(noise, rate, rounds, delta):
    renyi = dp_accounting.rdp.RdpAccountant()
    event = dp_accounting.GaussianDpEvent(noise)
    renyi.compose(dp_accounting.PoissonSampledDpEvent(rate, event), rounds)
    spent = accounting.epsilon({(Gaussian(noise),): rounds}, delta, rate)
    assert 0 < spent <= renyi.get_epsilon(delta) * (1 + 1e-9)
