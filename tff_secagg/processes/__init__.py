"""Iterative processes and analytics, written from TFF's public intrinsics."""

from tff_secagg.tff_support import require_tff

require_tff()
