"""TFF's two decorators, with types that a strict checker accepts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow_federated as tff

_Decorator = Callable[[Callable[..., Any]], Any]

federated: Callable[..., _Decorator] = tff.federated_computation
tensorflow: Callable[..., _Decorator] = tff.tensorflow.computation
