"""The built-in protocols, by the names that the command line gives them."""

from tff_secagg.protocols.base import Protocol
from tff_secagg.protocols.multi_server.additive import Additive
from tff_secagg.protocols.multi_server.threshold import Threshold
from tff_secagg.protocols.multi_server.verified import Verified
from tff_secagg.protocols.pairwise import Pairwise
from tff_secagg.protocols.plaintext import Plaintext

PROTOCOLS: dict[str, type[Protocol]] = {
    "plaintext": Plaintext,
    "additive": Additive,
    "threshold": Threshold,
    "pairwise": Pairwise,
    "verified": Verified,
}
