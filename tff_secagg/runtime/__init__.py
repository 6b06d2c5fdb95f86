"""Runs TFF computations, with their secure sums on real protocols.

TFF hands each call of a computation to its current context. Ours turns the computation
into a *plan*, and runs that in *stages*. A stage is the server's work, one broadcast,
the clients' work, one upload, and the release of the sums. FedAvg has a single stage.

This is the route of one client's upload, from `simulate` to the released sum:

1. `simulation.py`: TFF calls `Simulation.invoke`, which refuses a computation that
   leaks, and starts an `Invocation`.
2. `compiled.py`: on the first call, `frontend/` lowers the computation to a plan, and
   `plan/` cuts that into stages.
3. `invocation.py`: for each stage, the server runs its own graphs. It then opens a
   `Session` of `network/`, which is one run of the protocol. `secure_terms.py` tells
   the session what will be summed, and in what range.
4. `workers.py`: the cohort is split into groups, one for each thread (`threads.py`), or
   over a cluster (`dask/`). The session gives each group a `ClientGroup` to upload
   into.
5. `clients.py`: a thread takes the clients of its group one after another.
6. `turn.py`: the client receives the broadcast, and runs its graphs in `executor/`. The
   last of those are the aggregator's, which encode its update as integers.
   `clients.py` hands the integers to the `ClientGroup`, several clients' at once if
   they are small.
7. `network/client_group.py`: `ClientGroup.upload` puts the integers into the ring
   (`Layout.encode`), and the protocol's client splits them into shares, as in
   `protocols/multi_server/additive.py`. `network/delivery.py` hands each share to its
   server's `Party.deliver`. If all accept, `Server.commit` adds the shares to the
   group's partial sums. The client is then forgotten.
8. `invocation.py` again: the session merges the groups' partial sums. In
   `Session.release` the parties check that enough clients contributed, and unmask the
   total (`protocols/multi_server/release.py`). `secure_terms.result` makes that the
   value of the secure sum, which the server's next graphs decode.

Beside that route, `plain.py` aggregates in the clear, `slices.py` serves selects,
`attackers.py` alters uploads, and `vectorised_clients.py` does step 6 for many small
clients at once. `settings.py` and `round_context.py` hold a call's conditions.
"""

from tff_secagg.bridge.requirement import require_tff

require_tff()
