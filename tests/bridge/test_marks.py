"""What aggregators tell the runtime, and the errors that their graphs raise."""

import numpy as np
import pytest
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.aggregators.compose import tensors
from tff_secagg.bridge.mark_types import Declaration, declaration_in, read_marks
from tff_secagg.bridge.marks import adds_noise, aggregators_in


@pytest.mark.parametrize(
    ("text", "declared"),
    [
        ("norm_bounded=", Declaration(norm_bounded=True)),
        ("range_binds=true", Declaration(range_binds=True)),
        ("range_binds=false", Declaration(needs_norm=True)),
        ("bounded=true", Declaration(within_sensitivity=True)),
        ("votes=true", Declaration(votes=True)),
        ("hide_carries=true", Declaration(hide_carries=True)),
        ("min_contributors=3", Declaration(min_contributors=3)),
        ("corrupt_clients=0", Declaration(corrupt_clients=0)),
        ('noised="[]"', Declaration(costs="[]")),
    ],
)
def test_the_text_of_a_declaration_never_changes(text, declared):
    stored = [f"tff_secagg.mark/{text}".encode()]
    assert declared.encode() == stored
    assert declaration_in(read_marks([b"other", *stored])) == declared


def test_joined_declarations_keep_the_stricter_numbers():
    first = Declaration(min_contributors=3, corrupt_clients=0, votes=True)
    assert first | Declaration(min_contributors=2, corrupt_clients=1) == first


def test_a_mark_of_a_later_release_is_refused():
    with pytest.raises(sa.UnsupportedError, match="Upgrade"):
        read_marks([b"tff_secagg.mark/unheard_of=1"])


def test_marks_are_found_behind_another_librarys_factory():
    inner = sa.private_mean(1.0, 10, clip=1.0)
    outer = sa.zeroing_factory(9.0, tff.aggregators.concat_factory(inner))
    process = outer.create(tff.to_type([np.float32, np.float32]))
    assert adds_noise(process.next)
    assert aggregators_in(process.next) == [repr(outer), repr(inner)]


def test_a_refusal_arrives_unchanged():
    text = 'A client\'s "ε" [at 100%] is\\odd: a%20b.'

    @tff.tensorflow.computation(np.int32)
    def refuse(count):
        return tensors.refused_if(count > 0, sa.InputError(text), count)

    with sa.simulate(), pytest.raises(sa.InputError) as raised:
        refuse(1)
    assert str(raised.value) == text
