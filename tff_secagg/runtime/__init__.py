"""Runs TFF computations, with their secure sums on real protocols."""

from tff_secagg.tff_support import require_tff

require_tff()
