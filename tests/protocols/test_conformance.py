import dataclasses

import numpy as np
import pytest

import tff_secagg as sa
from tff_secagg.protocols import Client, Protocol, Server, Verified

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "protocol",
    [
        sa.Plaintext(),
        sa.Additive(),
        sa.Additive(servers=4),
        sa.Threshold(),
        sa.Threshold(2, 2),
        sa.Pairwise(),
        sa.Pairwise(neighbours=4, threshold=3),
        sa.Pairwise(lying_server=True),
        sa.Plaintext(verify=True),
    ],
    ids=repr,
)
def test_built_in_protocols_conform(protocol):
    sa.check_protocol(protocol, secret=not isinstance(protocol, sa.Plaintext))


def test_verified_conforms():
    sa.check_protocol(Verified(), clients=3)


@pytest.mark.parametrize(
    "protocol", [sa.Additive(3), sa.Threshold(), sa.Pairwise(dropout=0.3)], ids=repr
)
@pytest.mark.parametrize(
    ("bits", "dtype"),
    [
        (26, "i4"),
        (32, "u4"),
        (32, "i8"),
        (36, ">i8"),
        (41, "u8"),
        (46, "i8"),
        (58, "i8"),
    ],
)
def test_long_vectors_sum_exactly_in_every_kind_of_lane(protocol, bits, dtype):
    vectors = np.random.default_rng(bits).integers(0, 2**bits, (4, 2**17 + 2115))
    report = sa.secure_sum(
        vectors.astype(dtype),
        max_input=2**bits - 1,
        protocol=protocol,
        dropout=sa.Dropout(clients=[1]),
    )
    assert (report.total == vectors[[0, 2, 3]].sum(axis=0)).all()


@dataclasses.dataclass(frozen=True)
class Faulty(Protocol):
    """Adds a mask that is fixed by the client's name, and may forget to remove it."""

    unmasks: bool

    def client(self, round, name):
        return FixedMaskClient(round, name)

    def server(self, round, name):
        return (FixedMaskServer if self.unmasks else Server)(round, name)


def fixed_mask(round, name):
    return round.layout.expand(name.encode().ljust(32))


class FixedMaskClient(Client):
    def upload(self, vector):
        masked = vector + fixed_mask(self.round, self.name)
        return [self.message("server 0", "upload", masked)]


class FixedMaskServer(Server):
    def total(self):
        total = self.sum
        for client in self.contributors:
            total -= fixed_mask(self.round, f"client {client}")
        return total


@pytest.mark.parametrize(
    ("protocol", "complaint"),
    [
        (sa.Plaintext(), "secrecy: what server 0 sees is not uniform"),
        (sa.Plaintext(verify=True), "secrecy: what server 0 sees is not uniform"),
        (Faulty(unmasks=True), "secrecy: server 0 saw the same vector twice"),
        (Faulty(unmasks=False), "sums: .* is not the sum over the contributors"),
        (sa.Pairwise(threshold=8), "client dropouts"),
    ],
)
def test_the_suite_catches_faulty_protocols(protocol, complaint):
    with pytest.raises(AssertionError, match=complaint):
        sa.check_protocol(protocol)


def test_secrecy_is_not_passed_where_uploads_cannot_be_read_again():
    class Greeter(sa.protocols.Client):
        def receive(self, message):
            return [self.message(message.sender, message.phase)]

        def upload(self, vector):
            return [self.message("server 0", "upload", vector)]

    class Registry(sa.protocols.Server):
        known = frozenset()

        def begin(self, phase):
            return [self.message(f"client {c}", phase) for c in self.round.clients]

        def receive(self, message):
            self.known |= {message.sender}
            return []

        def read_upload(self, message):
            if message.sender not in self.known:
                raise ValueError("it has not registered")
            return super().read_upload(message)

    class InTheClear(sa.protocols.Protocol):
        setup_phases = ("hello",)

        def client(self, round, name):
            return Greeter(round, name)

        def server(self, round, name):
            return Registry(round, name)

    with pytest.raises(sa.UnsupportedError, match="secret=False"):
        sa.check_protocol(InTheClear())
    with pytest.raises(sa.InputError, match="must be an object"):
        sa.check_protocol(InTheClear)

    class Forgetful(InTheClear):
        servers, setup_phases = 2, ()

        def server(self, round, name):
            return sa.protocols.Server(round, name)

    with pytest.raises(sa.RoundAborted, match="sent nothing to server 1"):
        sa.secure_sum([[1]] * 3, max_input=1, protocol=Forgetful())
