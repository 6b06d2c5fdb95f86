"""TFF's protos and values in, a plan out."""

from tff_secagg.bridge.requirement import require_tff

require_tff()
