"""Zero-knowledge proofs that a secret-shared vector is within its bounds.

A client calls ``shard``, each server calls ``verify``, and one of them calls ``decide``
on what they all say. ``docs/proofs.md`` has the construction and why it is sound.

The terms, which are mostly those of the PINE paper:

- The *statement* is the claim: an update y has a bounded norm, and each *side value*
  lies in a range.
- The *witness* is y and the bits that show the claim to be true.
- A *circuit* is a polynomial in the witness that is zero if the claim holds modulo q.
- A *wraparound check* is a dot product of y with a random vector. Together they show
  that the norm is not small merely because it wrapped round q.
- A *blind* is a secret that keys the hash of a share, and that hash is a *part* of a
  *joint seed*, from which the checks and challenges are drawn.
"""

from tff_secagg.proofs.client import Upload, shard
from tff_secagg.proofs.messages import Sizes, sizes
from tff_secagg.proofs.randomness import KEY_BYTES, NONCE_BYTES
from tff_secagg.proofs.server import Verification, decide, output_share, verify
from tff_secagg.proofs.statement import NORM_BOUND, Statement

__all__ = [
    "KEY_BYTES",
    "NONCE_BYTES",
    "NORM_BOUND",
    "Sizes",
    "Statement",
    "Upload",
    "Verification",
    "decide",
    "output_share",
    "shard",
    "sizes",
    "verify",
]
