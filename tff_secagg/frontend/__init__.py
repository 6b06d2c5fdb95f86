"""Everything that knows TFF's protos and values, or TensorFlow's graphs."""

from tff_secagg.frontend import tracing_protocol
from tff_secagg.tff_support import require_tff

require_tff()
tracing_protocol.mend()
