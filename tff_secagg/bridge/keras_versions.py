"""Makes ``tf.keras`` mean Keras 2, and refuses Keras 3 where it would go wrong.

TFF traces models into graphs with ``tf.Variable``s, which only Keras 2 (the package
``tf_keras``) supports. TensorFlow now brings Keras 3, and both can be loaded at once.
A Keras 3 layer does not always fail under TFF: inside another model it can simply go
untrained. So each way in is guarded. Keras 3 works as ever outside TFF.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable
from types import ModuleType

import wrapt

from tff_secagg.errors import InputError

_ALIASES = ("losses", "metrics", "optimizers", "initializers")  # Such as `tf.losses`.
_ADVICE = (
    "TensorFlow Federated works only with Keras 2, the package tf_keras. Build the "
    "model, its layers, its loss and its metrics from `tf_keras`, or from `tf.keras` "
    "after importing tensorflow_federated. `import keras` gives Keras 3, and so does "
    "`from tensorflow.keras import ...` before that import."
)


@functools.cache
def use_keras_2() -> None:
    """Switch ``tf.keras`` over, even if TensorFlow was imported already."""
    chosen_earlier = os.environ.get("TF_USE_LEGACY_KERAS") == "1"
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    if "tensorflow" in sys.modules and not chosen_earlier:
        _rebind_tf_keras(sys.modules["tensorflow"])
    wrapt.register_post_import_hook(_guard_keras_3, "keras")
    wrapt.register_post_import_hook(_guard_keras_2, "tf_keras")


def _rebind_tf_keras(tf: ModuleType) -> None:
    """Do what TensorFlow's import does when it finds ``TF_USE_LEGACY_KERAS`` set."""
    keras_2 = importlib.import_module("tf_keras.api._v2.keras")
    for name in list(sys.modules):
        if f"{name}.".startswith("tensorflow.keras."):
            del sys.modules[name]
    tf.__path__.insert(0, os.path.dirname(keras_2.__path__[0]))
    vars(tf)["keras"] = keras_2
    vars(tf).update({name: getattr(keras_2, name) for name in _ALIASES})


def refuse_keras_3(*values: object) -> None:
    """Raise if a value, or an item of a list among them, comes from Keras 3."""
    refuse_keras_3_classes(map(type, _items(values)))


def refuse_keras_3_classes(classes: Iterable[object]) -> None:
    """Raise if one of these is a class of Keras 3, or is derived from one."""
    for one in classes:
        if isinstance(one, type) and _is_from("keras", one):
            raise InputError(f"This {one.__name__} is from Keras 3. {_ADVICE}")


def refusing_keras_3(
    function: Callable[..., object],
    instance: object,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> object:
    """A ``wrapt`` wrapper for a function that takes Keras 2's objects."""
    refuse_keras_3(*args, *kwargs.values())
    return function(*args, **kwargs)


def refusing_keras_3_weights(
    convert: Callable[..., object],
    instance: None,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> object:
    """A wrapper for a function that takes a model, which may hold Keras 3's layers."""
    for value in *args, *kwargs.values():
        weights: list[object] = []
        with contextlib.suppress(ValueError):  # Raised by a model that is not built.
            weights = getattr(value, "weights", [])
        refuse_keras_3(value, weights)
    return convert(*args, **kwargs)


def _guard_keras_2(keras: ModuleType) -> None:
    """Keep Keras 3's layers and tensors out of Keras 2's models."""
    wrapt.wrap_function_wrapper(keras.Sequential, "add", refusing_keras_3)
    # Every layer hands its inputs to this function.
    specs = importlib.import_module("tf_keras.src.engine.input_spec")
    wrapt.wrap_function_wrapper(specs, "assert_input_compatibility", refusing_keras_3)


def _guard_keras_3(keras: ModuleType) -> None:
    """Keep Keras 3's layers from being made or called under TFF."""
    for method in "__init__", "__call__", "stateless_call":
        wrapt.wrap_function_wrapper(keras.Layer, method, _only_outside_tff)
    wrapt.wrap_function_wrapper(keras.Sequential, "add", _only_outside_tff)


def _only_outside_tff(
    method: Callable[..., object],
    layer: object,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> object:
    """Refuse a Keras 3 layer in a graph such as TFF's, or joined to Keras 2."""
    tf = sys.modules.get("tensorflow")
    in_graph = tf is not None and not tf.compat.v1.executing_eagerly_outside_functions()
    if in_graph or any(_is_from("tf_keras", type(one)) for one in _items(args)):
        refuse_keras_3(layer)
    return method(*args, **kwargs)


def _items(values: Iterable[object]) -> list[object]:
    items: list[object] = []
    for value in values:
        if isinstance(value, list | tuple):
            items += value
        else:
            items.append(value)
    return items


def _is_from(package: str, cls: type) -> bool:
    return any(base.__module__.startswith(f"{package}.") for base in cls.__mro__)
