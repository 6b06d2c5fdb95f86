"""Models as named arrays, from and to files, PyTorch and Keras."""

from __future__ import annotations

import collections
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

from tff_secagg.errors import InputError
from tff_secagg.support.atomic import atomic_path
from tff_secagg.support.npz import read_npz

Array = NDArray[Any]
PathLike = str | os.PathLike[str]
Model = PathLike | Mapping[str, ArrayLike] | Sequence[ArrayLike]

_MAX_VALUES = 2**30
_MAX_ZIP_NAME_BYTES = 2**16 - 1


def is_weight_list(model: object) -> TypeGuard[Sequence[ArrayLike]]:
    """Return whether this is a list of arrays, as Keras's ``get_weights`` gives."""
    return isinstance(model, list | tuple) and all(hasattr(w, "shape") for w in model)


def describe(model: object, otherwise: str) -> str:
    """Return what to call a model in messages."""
    return os.fspath(model) if isinstance(model, str | os.PathLike) else otherwise


def read_model(model: object, source: str) -> dict[str, Array]:
    """Return the layers in their default order: sorted by name, or as listed."""
    if isinstance(model, str | os.PathLike):
        model = _read_file(Path(model))
    if isinstance(model, Mapping):
        layers = {str(name): model[name] for name in sorted(model, key=str)}
        if len(layers) < len(model):
            [(twice, _)] = collections.Counter(map(str, model)).most_common(1)
            raise InputError(f"{source} has several layers called {twice!r}.")
    elif is_weight_list(model):
        layers = {f"arr_{index}": layer for index, layer in enumerate(model)}
    else:
        raise InputError(
            f"{source} is a {type(model).__name__}. A model is a file's path, a "
            "mapping from names to arrays such as `state_dict()`, or a list of arrays "
            "such as `get_weights()`."
        )
    arrays = {name: _as_array(layer, source, name) for name, layer in layers.items()}
    if not any(array.size for array in arrays.values()):
        raise InputError(f"{source} holds no weights.")
    return arrays


def write_model(layers: Mapping[str, Array], path: Path, overwrite: bool) -> None:
    is_npz = _is_npz(path)
    for name in layers:
        if problem := _why_unwritable(name, layers, is_npz):
            raise InputError(
                f"{path} cannot hold a layer called {name[:80]!r}: {problem}."
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path, overwrite=overwrite) as partial:
        if not is_npz:
            partial.write_bytes(safetensors.numpy.save(dict(layers)))
            return
        # np.savez takes names as keywords, and so cannot write a layer called "file".
        with zipfile.ZipFile(partial, "w") as archive:
            for name, array in layers.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)


def _why_unwritable(name: str, layers: Mapping[str, Array], is_npz: bool) -> str:
    """Say why a layer could not be read back under this name, if it could not."""
    try:
        member = f"{name}.npy".encode()
    except UnicodeEncodeError:
        return "that is not valid Unicode. Rename the layer"
    if not is_npz:
        if name == "__metadata__":
            return "safetensors keeps that name for itself. Write an .npz file"
        return ""
    if "\0" in name:
        problem = "a zip file ends a name at a null character"
    elif len(member) > _MAX_ZIP_NAME_BYTES:
        problem = "that is too long a name for a zip file"
    elif f"{name}.npy" in layers:
        problem = f"NumPy would read it in place of the layer '{name}.npy'"
    else:
        return ""
    return f"{problem}. Write a .safetensors file"


def _is_npz(path: Path) -> bool:
    if path.suffix.lower() not in (".npz", ".safetensors"):
        raise InputError(
            f"{path}: a model's file is .npz or .safetensors. Pickles such as .pt are "
            "never opened, since they can run code."
        )
    return path.suffix.lower() == ".npz"


def _read_file(path: Path) -> dict[str, Array]:
    if _is_npz(path):
        return read_npz(path, max_values=_MAX_VALUES)
    try:
        return _read_safetensors(path)
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is truncated, damaged or not a safetensors file ({error})."
        ) from None


def _read_safetensors(path: Path) -> dict[str, Array]:
    import ml_dtypes  # noqa: F401 - importing it teaches NumPy the type "bfloat16"

    path.open("rb").close()  # The errors of safetensors for a bad path lack its name.
    layers = {}
    with safetensors.safe_open(path, framework="np") as file:
        for name in file.keys():  # noqa: SIM118 - it is no mapping
            try:
                layers[name] = file.get_tensor(name)
            except (AttributeError, TypeError):  # NumPy has no such type.
                dtype = file.get_slice(name).get_dtype()
                raise InputError(
                    f"{path}: layer {name!r} has the type {dtype}."
                ) from None
    return layers


def _as_array(layer: object, source: str, name: str) -> Array:
    if hasattr(layer, "detach"):  # PyTorch: perhaps on a GPU, or with a gradient.
        layer = tensor = layer.detach().cpu()
        if "bfloat16" in str(tensor.dtype):  # PyTorch cannot hand that type to NumPy.
            layer = tensor.float()
    array = np.asarray(layer)
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{source}: layer {name!r} holds {array.dtype}, not real numbers."
        )
    return array
