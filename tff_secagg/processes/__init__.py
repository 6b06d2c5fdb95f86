"""Ready-made federated algorithms, written from TFF's public intrinsics alone.

None of them imports the runtime, so all but `numpy_fed_avg.py` run on TFF's own too.

- Federated averaging: `fed_avg.py` has the round, `fed_avg_steps.py` its tensor maths,
  and `local.py` one client's training. `evaluation.py` scores a model in the same way.
- Its relatives: `fed_buff.py` has no barrier, and in `numpy_fed_avg.py` clients train
  in any library, through `fit.py` and `sharing.py`. All three use `aggregation.py`.
- Vertical learning: `vertical.py` has the round, and `vertical_steps.py` its maths.
- Statistics of readings: `analytics.py`, with the exact sums of `long_numbers.py`.
"""

from tff_secagg.bridge.requirement import require_tff

require_tff()
