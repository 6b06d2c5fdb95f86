"""The optimizers that a horizontal run's options name."""

from __future__ import annotations

import tensorflow_federated as tff

from tff_secagg.processes.checks import check_optimizer
from tff_secagg.training.options.table import Options


def client_optimizer(options: Options) -> tff.learning.optimizers.Optimizer:
    return tff.learning.optimizers.build_sgdm(options.learning_rate)


def server_optimizer(options: Options) -> tff.learning.optimizers.Optimizer:
    if not isinstance(options.server_optimizer, str):
        check_optimizer("server_optimizer", options.server_optimizer)
        return options.server_optimizer
    if options.server_optimizer == "adam":
        return tff.learning.optimizers.build_adam(options.server_learning_rate)
    if options.server_optimizer == "sgd":
        return tff.learning.optimizers.build_sgdm(options.server_learning_rate)
    return tff.learning.optimizers.build_sgdm(options.server_learning_rate, 0.9)
