"""TFF's modular sum, without the division that TFF's own function puts before it."""

from __future__ import annotations

from tff_secagg.bridge.requirement import require_tff

require_tff()

import tensorflow_federated as tff  # noqa: E402
from tensorflow_federated.python.core.backends.mapreduce import intrinsics  # noqa: E402


def sum_of_residues(residues: tff.Value, moduli: object) -> tff.Value:
    """Return the ``federated_secure_modular_sum`` of values that are reduced already.

    ``tff.backends.mapreduce`` broadcasts each modulus and divides every element by it,
    which takes seven times as long as masking the low bits does.
    """
    call = intrinsics.create_federated_secure_modular_sum(
        residues.comp, tff.to_value(moduli, None).comp, preapply_modulus=False
    )
    return tff.Value(intrinsics._bind_comp_as_reference(call))
