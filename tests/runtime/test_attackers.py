"""Who attacks, and what an attack does to sums that are not a mean's."""

from collections import OrderedDict

import numpy as np
import pytest
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.runtime.round_context import Roster, RoundContext, in_round

pytestmark = pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning")


@tff.federated_computation(tff.FederatedType(np.int64, tff.CLIENTS))
def total(counts):
    return tff.federated_secure_sum(counts, np.int64(10))


@pytest.mark.parametrize(
    ("protocol", "how", "result", "rejected"),
    [
        (sa.Additive(), {"scale": 8}, 25, ()),
        (sa.Verified(), {"scale": 8}, 9, (1,)),
        (sa.Verified(), {"scale": -1}, 9, (1,)),
        (sa.Verified(), {"scale": 8, "within_bound": True}, 19, ()),
    ],
)
def test_a_bare_secure_sum_is_attacked_as_integers(protocol, how, result, rejected):
    with sa.simulate(protocol, attack=sa.Attack(clients=[1], **how)) as run:
        assert total([1, 2, 3, 5]) == result
    assert run.rounds[-1].rejected == rejected


def test_an_attack_passes_an_elementwise_bound_and_leaves_metrics_alone():
    bounded = sa.fixed_point_sum(1.0).create(np.float32)
    metrics = sa.secure_metrics()(OrderedDict(loss=lambda x: x))

    @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
    def run(values):
        named = tff.federated_zip(OrderedDict(loss=values))
        return bounded.next(bounded.initialize(), values).result, metrics(named)

    with sa.simulate(attack=sa.Attack(clients=[0], scale=2)):
        attacked, untouched = run([7.0, 0.25, 0.25])
    assert (attacked, untouched["loss"]) == (2.5, 7.5)


def test_attackers_are_the_same_clients_in_any_cohort():
    everyone = [f"site {n}" for n in range(20)]
    attack = sa.Attack(fraction=0.2, scale=0)
    hostile = attack._attackers(everyone)
    assert len(hostile) == 4
    assert hostile != sa.Attack(fraction=0.2, seed=1)._attackers(everyone)
    with sa.simulate(attack=attack) as run:
        for ids in (everyone[::-1], everyone[3:15]):
            with in_round(
                RoundContext(run, run.settings, roster=Roster(ids, everyone))
            ):
                assert total([1] * len(ids)) == len(set(ids) - hostile)
            assert {ids[at] for at in run.rounds[-1].attackers} == hostile & set(ids)
        with in_round(RoundContext(run, run.settings.for_other_clients())):
            assert total([1] * 20) == 20


def test_noise_differs_between_clients_and_calls_and_repeats():
    mean = sa.robust_mean(weighted=False).create(np.float32)

    def means(clients):
        with sa.simulate(attack=sa.Attack(clients=clients, noise=0.1)):
            return [mean.next(mean.initialize(), [0.0] * 3).result for _ in range(2)]

    assert means([0]) == means([0])
    assert len({*means([0]), *means([1])}) == 4


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"clients": [9]}, "client 9, who is not among the 3"),
        ({"clients": [0], "weight": 3}, "weight needs a weighted mean"),
        ({"clients": [0], "vote": "above"}, "vote needs a Quantile"),
        ({"clients": [0], "update": lambda arrays: arrays[0]}, "list of shapes"),
        ({"clients": [0], "update": lambda arrays: [np.nan]}, "NaN"),
        ({}, "either clients or fraction"),
        ({"clients": "ab"}, "must be a list"),
        ({"fraction": 2}, "fraction"),
        ({"fraction": 0.1, "scale": np.inf}, "scale"),
        ({"fraction": 0.1, "forge": "keys"}, "forge"),
    ],
)
def test_an_attack_that_cannot_be_made_is_refused(how, message):
    with (
        pytest.raises(sa.InputError, match=message),
        sa.simulate(attack=sa.Attack(**how)),
    ):
        total([1, 2, 3])


def test_an_attack_reaches_another_factorys_secure_sum_or_is_refused():
    vector = tff.TensorType(np.float32, [2])
    secure, plain = (
        sa.clipping_factory(9.0, inner).create(vector)
        for inner in (
            tff.aggregators.SecureSumFactory(1.0),
            tff.aggregators.SumFactory(),
        )
    )
    with sa.simulate(attack=sa.Attack(clients=[0], scale=0), strict=False):
        # All of TFF's integers become zeros, its count of clients among them.
        output = secure.next(secure.initialize(), [[0.5, 99.0]] + [[0.5, 0.5]] * 2)
        assert output.result == pytest.approx([1, 1], abs=1e-6)
        assert output.measurements["clipped_count"] == 1
        with pytest.raises(sa.InputError, match="aggregated in the clear"):
            plain.next(plain.initialize(), [[0.5, 0.5]] * 3)


def test_an_attack_on_distributed_noise_leaves_the_votes_alone():
    process = sa.distributed_private_mean(0.0, 4).create(np.float32)

    def outcome(**how):
        with sa.simulate(attack=sa.Attack(clients=[0], **how)):
            output = process.next(process.initialize(), [0.05] * 4)
        return output.result, output.state["norm"]

    honest, scaled, lying = outcome(), outcome(scale=0), outcome(vote="above")
    assert scaled[0] == pytest.approx(0.75 * honest[0], abs=1e-4)
    assert scaled[1] == honest[1] < lying[1]
