"""Reads users' NPZ files: never unpickled, and measured before they are loaded."""

from __future__ import annotations

import math
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tff_secagg.errors import InputError

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    ValueError,
    RuntimeError,  # Encrypted, or compressed in an unknown way.
)


def read_npz(path: Path, *, max_values: int) -> dict[str, NDArray[np.generic]]:
    """Return the file's arrays by name, unless they hold over ``max_values``."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
            if not members:
                raise InputError(f"{path} holds no NumPy arrays.")
            values = sum(_count_values(path, archive, name) for name in members)
            if values > max_values:
                raise InputError(
                    f"{path} holds {values:,} values, and the limit is {max_values:,}."
                )
            return {name.removesuffix(".npy"): _read(archive, name) for name in members}
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{path} is truncated, damaged or not an NPZ file ({error})."
        ) from None


def _count_values(path: Path, archive: zipfile.ZipFile, name: str) -> int:
    with archive.open(name) as member:
        if np.lib.format.read_magic(member) == (1, 0):
            read_header = np.lib.format.read_array_header_1_0
        else:
            read_header = np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(member)
    if dtype.hasobject:
        raise InputError(
            f"{path}: {name.removesuffix('.npy')!r} holds Python objects, which could "
            "run code when read. Save it as numbers, or as text with `.astype(str)`."
        )
    # A long string takes the room of many numbers.
    return int(math.prod(shape) * math.ceil(dtype.itemsize / 8))


def _read(archive: zipfile.ZipFile, name: str) -> NDArray[np.generic]:
    with archive.open(name) as member:
        array: NDArray[np.generic] = np.lib.format.read_array(
            member, allow_pickle=False
        )
    return array
