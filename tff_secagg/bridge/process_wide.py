"""What the library changes for the whole Python process, beside the choice of Keras.

TFF's last release needs a few repairs to work on today's Python, NumPy and Keras.
`adapt_tff` makes them when TFF is imported, mostly by wrapping its functions with
``wrapt``. The other public functions here touch global state when they are called.

Such effects can surprise a program that only uses this library, so they are kept
together, and docs/install.md lists them all for users. Add a new one here and there.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import wrapt

from tff_secagg.bridge import extras, keras_versions
from tff_secagg.errors import InputError, UnsupportedError
from tff_secagg.support.memory import LARGEST_REUSED_BYTES

if TYPE_CHECKING:
    import tf_keras

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_SEEDING = threading.RLock()
_forked_from_tensorflow = False


def adapt_tff() -> None:
    """Wrap some of TFF's functions, each as soon as its module has been imported."""
    _allow_deep_protos()
    _wrap(
        "core.environments.tensorflow_frontend.tensorflow_serialization",
        "serialize_py_fn_as_tf_computation",
        _recording_field_order,
    )
    for module, function in (
        ("keras_utils", "from_keras_model"),
        ("functional", "functional_model_from_keras"),
    ):
        guard = keras_versions.refusing_keras_3_weights
        _wrap(f"learning.models.{module}", function, guard)
    _wrap("core.impl.types.dtype_utils", "can_cast", _can_cast)
    _wrap("simulation.training_loop", "run_training_process", _with_an_event_loop)
    _wrap(
        "program.tensorboard_release_manager",
        "TensorBoardReleaseManager.__init__",
        _needing_tensorboard,
    )
    wrapt.register_post_import_hook(_normalize_by_weights, "tf_keras")
    wrapt.register_post_import_hook(_refuse_empty_bins, "tf_keras")
    atexit.register(_drop_default_context)
    os.register_at_fork(after_in_child=_note_fork)
    # Keras 3 has no such module, but takes over a second to load and say so, when
    # tensorflow-model-optimization looks for it.
    sys.modules.setdefault("keras.engine", None)  # type: ignore[arg-type]


def _wrap(module: str, function: str, wrapper: Callable[..., object]) -> None:
    wrapt.register_post_import_hook(
        lambda loaded: wrapt.wrap_function_wrapper(loaded, function, wrapper),
        f"tensorflow_federated.python.{module}",
    )


def _recording_field_order(
    serialize: Callable[..., tuple[object, object]],
    instance: None,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> tuple[object, object]:
    """A ``wrapt`` wrapper for TFF's tracing. `field_order.py` says why."""
    proto, signature = serialize(*args, **kwargs)
    importlib.import_module("tff_secagg.bridge.field_order").record(proto, signature)
    return proto, signature


def _allow_deep_protos() -> None:
    """Lift protobuf's limit of 100 nested messages.

    Each TFF wrapper adds about 7 levels, so realistic stacks of aggregators pass it.
    """
    try:
        backend = importlib.import_module("google._upb._message")
    except ImportError:  # Only protobuf's C back end has the switch.
        return
    backend.SetAllowOversizeProtos(True)


def _can_cast(
    replaced: object, instance: None, args: tuple[object, type], kwargs: object
) -> bool:
    """Tell whether a number fits a dtype. With NumPy 2, TFF's way needs Python 3.11."""
    try:
        with np.errstate(over="raise"):
            np.asarray(*args)
    except (OverflowError, FloatingPointError):
        return False
    return True


def _with_an_event_loop(
    run: Callable[..., object],
    instance: None,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> object:
    """Give the thread the event loop that TFF's training loop expects it to have.

    A thread has none after ``asyncio.run``, and none by default on Python 3.14.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            usable = not asyncio.get_event_loop().is_closed()
    except RuntimeError:
        usable = False
    if not usable:
        asyncio.set_event_loop(asyncio.new_event_loop())
    return run(*args, **kwargs)


def _needing_tensorboard(
    create: Callable[..., None],
    instance: object,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> None:
    """Fail when the manager is made, and not after the first round."""
    extras.require("tensorboard", "Logging to TensorBoard")
    create(*args, **kwargs)


def _normalize_by_weights(keras: ModuleType) -> None:
    """Make a ``Normalization`` layer use the statistics that its weights hold now.

    Keras copies them to ``mean`` and ``variance`` when the layer is built, adapted or
    given ``set_weights``. TFF assigns to the variables instead, so clients would train
    on raw inputs while the saved model normalises.
    """
    tf = importlib.import_module("tensorflow")

    def statistic(name: str) -> property:
        def read(layer: tf_keras.layers.Normalization) -> object:
            if name not in vars(layer):  # It is not built yet.
                raise AttributeError(name)
            if layer.input_mean is not None:  # Constants, given to its constructor.
                return vars(layer)[name]
            weight = getattr(layer, f"adapt_{name}")
            shaped = tf.reshape(weight, layer._broadcast_shape)
            return tf.cast(shaped, layer.compute_dtype)

        def write(layer: object, value: object) -> None:
            vars(layer)[name] = value

        return property(read, write)

    for name in "mean", "variance":
        setattr(keras.layers.Normalization, name, statistic(name))


def _refuse_empty_bins(keras: ModuleType) -> None:
    """Refuse to trace a ``Discretization`` layer that would put all in one bin.

    Its boundaries are constants of the graph, so weights that arrive cannot set them.
    """
    tf = importlib.import_module("tensorflow")
    call = keras.layers.Discretization.call

    @functools.wraps(call)
    def checked(layer: tf_keras.layers.Discretization, inputs: object) -> object:
        is_empty = layer.input_bin_boundaries is None and not len(layer.bin_boundaries)
        if is_empty and not tf.compat.v1.executing_eagerly_outside_functions():
            raise InputError(
                f"The Discretization layer {layer.name!r} cannot take its bins from "
                "weights under TFF. Give it bin_boundaries."
            )
        return call(layer, inputs)

    keras.layers.Discretization.call = checked


def _note_fork() -> None:
    """In a forked child: note whether the parent had started TensorFlow."""
    global _forked_from_tensorflow
    module = sys.modules.get("tensorflow.python.eager.context")
    context = module and module.context_safe()
    _forked_from_tensorflow = bool(context and context._initialized)


def refuse_if_forked() -> None:
    """Raise after a fork: TensorFlow would wait for its lost threads for ever."""
    if _forked_from_tensorflow:
        raise UnsupportedError(
            "This process was forked from one that had started TensorFlow, which "
            'cannot run after a fork. Start workers with the method "spawn", as in '
            'multiprocessing.get_context("spawn").Pool().'
        )


@functools.cache
def keep_freed_blocks() -> None:
    """Let one client's memory serve the next, instead of going back to the system.

    These are the highest limits that glibc reaches by itself. Dask's workers start with
    far lower ones, fixed. Without glibc this does nothing.
    """
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if mallopt := getattr(libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, LARGEST_REUSED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * LARGEST_REUSED_BYTES)


@contextlib.contextmanager
def never_collected() -> Iterator[None]:
    """Hide every object that exists by the end of a block from the garbage collector.

    TensorFlow's and TFF's modules last as long as the process. The collector would walk
    through their objects again and again: as they load, as graphs are traced, and at
    exit. Objects that are made after the block are collected as usual.
    """
    was_enabled = gc.isenabled()
    gc.collect()  # Garbage from before the block would stay for ever.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators inside a block, and then put them back as they were.

    Keras draws a model's first weights, and the seeds of its random layers, from the
    global generators of Python, NumPy and TensorFlow. Inside the block they give what
    they would after ``tf.keras.utils.set_random_seed``. Blocks in different threads
    take turns, as they share those generators.
    """
    tf = importlib.import_module("tensorflow")
    eager = importlib.import_module("tensorflow.python.eager.context").context()
    keras = importlib.import_module("tf_keras.src.backend")._SEED_GENERATOR
    # TensorFlow and Keras have no public way to read their generators' states.
    holders = [(keras, "generator"), (eager, "_seed"), (eager, "_rng")]
    if not tf.executing_eagerly():
        holders.append((tf.compat.v1.get_default_graph(), "seed"))
    with _SEEDING, contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state(legacy=False))
        for holder, name in holders:
            restore.callback(setattr, holder, name, getattr(holder, name, None))
        importlib.import_module("tf_keras").utils.set_random_seed(seed)
        yield


def keras_back_to_eager() -> None:
    """Make Keras models that were built eagerly usable again after TFF has traced one.

    Making a layer in a graph, as TFF does, swaps the base of its class for a legacy
    version. Models that were made earlier then fail as being "in an invalid state".
    This swaps every class back, as making one of each outside a graph would.
    """
    swap_class = importlib.import_module("tf_keras.src.utils.version_utils").swap_class
    for module, name in (("training", "Model"), ("base_layer", "Layer")):
        path = f"tf_keras.src.engine.{module}"
        current = getattr(importlib.import_module(path), name)
        legacy = getattr(importlib.import_module(f"{path}_v1"), name)
        for swapped in legacy.__subclasses__():
            swap_class(swapped, current, legacy, use_v2=True)


def _drop_default_context() -> None:
    """Free TFF's own context now: it prints a traceback if it outlives its module."""
    tff = sys.modules.get("tensorflow_federated")
    if tff is not None:
        tff.test.set_no_default_context()
        gc.collect()
