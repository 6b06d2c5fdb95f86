"""What proofs cost next to Additive, and what the simulated clock adds to a round."""

from __future__ import annotations

import statistics
import time

import numpy as np

from benchmarks.measure import save
from tff_secagg.network import Network, RoundSettings, Session, secure_sum
from tff_secagg.proofs import NORM_BOUND
from tff_secagg.protocols import Additive, Plaintext, Protocol, Verified
from tff_secagg.protocols.proven import weighted_update
from tff_secagg.support.text_tables import text_table

_COHORT, _TIMED = 100, 7  # The cohort sets the width of Additive's ring.


def _one_client(protocol: Protocol, size: int) -> tuple[float, int]:
    """Returns the median CPU milliseconds of all parties, and the bytes uploaded."""
    update = np.random.default_rng(0).normal(size=size)
    # Not `np.linalg.norm`: BLAS's threads would spin on into the time that is measured.
    update *= 0.99 * NORM_BOUND / np.sqrt(np.square(update).sum())
    values = [update.astype(np.int32) + NORM_BOUND, np.array(NORM_BOUND)]
    session = Session(RoundSettings(protocol, 1), weighted_update(size), range(_COHORT))
    group, times = session.group(range(_TIMED)), []
    for client in range(_TIMED):
        started = time.process_time()
        if not group.upload(client, values):
            raise AssertionError(f"{protocol!r} turned away an honest client.")
        times.append(time.process_time() - started)
    session.merge(group.finish())
    return 1000 * statistics.median(times), session.report().traffic.uploaded[0]


def _clock_overhead(size: int) -> float:
    """Returns the percentage of CPU that a network adds to 1,000 Additive clients."""
    vectors, phones = [np.ones(size, np.int32)] * 1000, Network.preset("phones")

    def seconds(network: Network | None) -> float:
        started = time.process_time()
        secure_sum(vectors, max_input=2**22, network=network)
        return time.process_time() - started

    return 100 * statistics.median(
        seconds(phones) / seconds(None) - 1 for _ in range(11)
    )


def main() -> None:
    for protocol in Verified(), Additive():  # Loads the compiled kernels.
        _one_client(protocol, 1_000_000)
    proofs = []
    for size in 1000, 10_000, 100_000, 1_000_000:
        verified, sent = _one_client(Verified(), size)
        additive, unproven = _one_client(Additive(), size)
        proofs.append(
            {
                "values": size,
                "Verified ms": verified,
                "Additive ms": additive,
                "ratio": verified / additive,
                "Plaintext(verify) ms": _one_client(Plaintext(verify=True), size)[0],
                "upload": sent,
                "% over 8 bytes a value": 100 * (sent / (8 * size) - 1),
                "Additive upload": unproven,
            }
        )
    clock = [{"values": n, "% for the clock": _clock_overhead(n)} for n in (10, 10_000)]
    for rows in proofs, clock:
        print(
            text_table(list(rows[0]), [list(row.values()) for row in rows]), end="\n\n"
        )
    save("verified", {"proofs": proofs, "clock": clock})


if __name__ == "__main__":
    main()
