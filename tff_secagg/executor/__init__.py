"""Runs the TensorFlow graphs of one party: the server, or one client.

A TFF computation holds its local work as serialised TensorFlow graphs. The obvious way
to run one is to load it into a new session, but that takes far longer than training a
small model, and a simulation does it for every client. So there are two paths, which
must give the same results:

- The *reference* path, `reference.py`, does the obvious thing. It suits any graph, and
  is all that ``simulate(optimize=False)`` uses.
- The *tuned* path, `tuned/`, rewrites graphs into functions that are compiled once and
  called for every client. A graph that cannot be rewritten takes the reference path.

Start at `program.py`, which turns a party's calls into steps and picks each one's path.
The other files fall into four kinds:

- What is run, and by whom: `local_graph.py`, `runner.py`, and, for the calls that are
  not TensorFlow graphs, `sequences.py` and `xla.py`.
- Values at run time: `tensors.py`, `datasets.py` and `pipelines/`.
- Changes to a graph that both paths make, as they settle what a program means:
  `initializers.py`, `program_order.py`, `arithmetic.py`, `draws.py`, `secret_draws.py`
  and `attack_points.py`.
- Tools for those: `protos.py`, and the lock in `building.py`.

Nothing here knows of protocols or of other parties. That is the job of `runtime/`.
"""

from tff_secagg.bridge.requirement import require_tff

require_tff()
