"""Checks on the models and optimizers that users hand to a process."""

from __future__ import annotations

import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.bridge.keras_versions import refuse_keras_3
from tff_secagg.errors import InputError


def check_model_fn(name: str, model_fn: object) -> None:
    """Refuse all but a function. A Keras model is callable too."""
    refuse_keras_3(model_fn)
    if isinstance(model_fn, tf.keras.Model) or not callable(model_fn):
        raise InputError(
            f"{name} must be a function that builds a new model on each call, "
            f"not a {type(model_fn).__name__}."
        )


def check_returned_model(name: str, model: object) -> None:
    """Refuse what the function ``name`` returned, unless we can train it."""
    refuse_keras_3(model)
    if not isinstance(model, tf.keras.Model):
        raise InputError(
            f"{name} returned a {type(model).__name__}, not a Keras model."
        )
    check_usual_training(model)


def check_optimizer(name: str, optimizer: object) -> None:
    if not isinstance(optimizer, tff.learning.optimizers.Optimizer):
        raise InputError(
            f"{name} must come from tff.learning.optimizers, such as build_sgdm(0.1), "
            f"not be a {type(optimizer).__name__}."
        )


def checked_server_optimizer(given: object) -> tff.learning.optimizers.Optimizer:
    """Return the server's optimizer. The default, SGD at rate 1, simply averages."""
    if given is None:
        return tff.learning.optimizers.build_sgdm(1.0)
    check_optimizer("server_optimizer_fn", given)
    return given


def check_usual_training(model: object) -> None:
    """Refuse a Keras model with a training step of its own, which would be ignored."""
    owners = [model, *type(model).__mro__]
    for method in "train_step", "compute_loss":
        for owner in owners:
            from_keras = owner is not model and owner.__module__.startswith("tf_keras.")
            if method in getattr(owner, "__dict__", ()) and not from_keras:
                raise InputError(
                    f"The model {type(model).__name__} has a {method} of its own, "
                    "which federated training never calls. Move what it does into the "
                    "loss, a regularizer or a constraint."
                )
