"""Finds the model that ``--model FILE.py:FUNCTION`` or ``--model MODULE`` names."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import tensorflow as tf

from tff_secagg.bridge.keras_versions import refuse_keras_3
from tff_secagg.data import Examples
from tff_secagg.errors import InputError
from tff_secagg.processes.checks import check_usual_training

_USUAL_NAMES = ("build_model", "create_model", "make_model", "model_fn", "model")
_MODULE_NAME = "user_model"


def name_of(source: object) -> str:
    """Return what messages call the user's model."""
    if isinstance(source, str):
        return f"--model {source}"
    return "The model"


def user_model_fn(source: object, train: Examples) -> Callable[[], tf.keras.Model]:
    """Return a function that builds the user's model for these examples.

    ``source`` is a Keras model, a function that builds one, or text that names either.
    """
    found = source
    if isinstance(source, str):
        place, _, name = source.partition(":")
        found = _find(import_file(place), place, name)
    refuse_keras_3(found)
    if isinstance(found, tf.keras.Model):
        return copier(found)
    if not callable(found):
        raise InputError(
            "model must be a Keras model, a function that builds one, or the name of "
            f"its file, not a {type(found).__name__}."
        )
    classes = len(train.classes) or 1  # Regression has one output.
    offered = {"input_shape": train.x.shape[1:], "num_classes": classes}
    parameters = inspect.signature(found).parameters.values()
    given = {p.name: offered[p.name] for p in parameters if p.name in offered}
    try:
        inspect.signature(found).bind(**given)
    except TypeError as error:
        raise InputError(
            f"{name_of(source)} may take input_shape and num_classes, but is {error}."
        ) from None
    return functools.partial(found, **given)


def import_file(place: str) -> ModuleType:
    """Run a Python file, or import a module by its name."""
    path = Path(place)
    if path.suffix == ".py" and not path.is_file():
        raise InputError(f"--model: there is no file {place}.")
    try:
        if path.suffix != ".py":
            sys.path.append(os.getcwd())
            return importlib.import_module(place)
        sys.path.append(str(path.parent))  # It may import its neighbours.
        names = runpy.run_path(place, run_name=_MODULE_NAME)
    except Exception as error:  # The user's code may raise anything.
        raise InputError(f"--model: cannot import {place}: {brief(error)}") from error
    # To copy a Lambda layer, Keras looks its function's module up by name.
    module = sys.modules[_MODULE_NAME] = ModuleType(_MODULE_NAME)
    vars(module).update(names)
    return module


def _find(module: ModuleType, place: str, name: str) -> Callable[..., tf.keras.Model]:
    functions = [
        key
        for key, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == module.__name__
    ]
    candidates = list(_USUAL_NAMES)
    if name:
        candidates = [name]
    elif len(functions) == 1:
        candidates += functions
    for candidate in candidates:
        if callable(found := getattr(module, candidate, None)):
            return found  # type: ignore[no-any-return]
    raise InputError(
        f"--model: {place} has no function {name or _USUAL_NAMES[0]}. Name one as "
        f"{place}:FUNCTION; it defines {', '.join(functions) or 'none'}."
    )


def brief(error: Exception) -> str:
    """Put an error from the user's code on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def copier(model: tf.keras.Model) -> Callable[[], tf.keras.Model]:
    """Return a function that copies a model which the user has built."""
    check_usual_training(model)
    weights = []
    if model.built:
        weights = model.get_weights()

    def copy() -> tf.keras.Model:
        clone = tf.keras.models.clone_model(model)
        if weights and tf.executing_eagerly():  # Training starts from an eager copy.
            clone.set_weights(weights)
        return clone

    return copy
