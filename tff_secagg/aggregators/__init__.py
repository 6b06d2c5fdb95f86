"""Aggregators whose every client-derived number goes through a secure sum."""

from tff_secagg.tff_support import require_tff

require_tff()
