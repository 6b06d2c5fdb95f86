"""Secure aggregation protocols, as parties that only turn messages into messages.

Start with `base` and `parties`, which every protocol subclasses. `segment`, `layout`
and `vector` turn tensors into something that can be masked, and `wire` and `round`
frame the messages. `multi_server`, `pairwise` and `plaintext` are the protocols.
"""

from tff_secagg.protocols.base import Protocol
from tff_secagg.protocols.layout import Vector
from tff_secagg.protocols.multi_server.additive import Additive
from tff_secagg.protocols.multi_server.threshold import Threshold
from tff_secagg.protocols.multi_server.verified import Verified
from tff_secagg.protocols.pairwise import Pairwise
from tff_secagg.protocols.parties import Cheat as Cheat
from tff_secagg.protocols.parties import Client, Server
from tff_secagg.protocols.plaintext import Plaintext
from tff_secagg.protocols.round import Round
from tff_secagg.protocols.segment import Role as Role
from tff_secagg.protocols.segment import Segment
from tff_secagg.protocols.wire import Message, ProtocolError

__all__ = [
    "Additive",
    "Client",
    "Message",
    "Pairwise",
    "Plaintext",
    "Protocol",
    "ProtocolError",
    "Round",
    "Segment",
    "Server",
    "Threshold",
    "Vector",
    "Verified",
]
