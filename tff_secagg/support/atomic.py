"""Writes that leave the old file or the whole new one, never a part."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

from tff_secagg.errors import InputError

_PREFIX = ".partial-"


@contextlib.contextmanager
def atomic_path(
    path: str | os.PathLike[str], *, overwrite: bool = True, secret: bool = False
) -> Iterator[Path]:
    """Yield a temporary path, whose file becomes ``path`` if the block succeeds.

    The temporary name keeps the suffix, from which some writers choose a format. A
    ``secret`` file can be read by its owner alone, from the moment it exists.
    """
    path = Path(path)
    if not overwrite and os.path.lexists(path):
        raise _already_there(path)
    partial = path.with_name(f"{_PREFIX}{secrets.token_hex(4)}-{path.name}")
    try:
        if secret:
            partial.touch(0o600, exist_ok=False)
        yield partial
        _flush(partial)
        if overwrite:
            partial.replace(path)
        else:
            _publish_new(partial, path)
        with contextlib.suppress(OSError):  # Not every file system can flush a folder.
            _flush(path.parent)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            partial.unlink()


def write_bytes(
    path: str | os.PathLike[str],
    data: bytes,
    *,
    overwrite: bool = True,
    secret: bool = False,
) -> None:
    """Write ``data`` to ``path`` atomically."""
    with atomic_path(path, overwrite=overwrite, secret=secret) as partial:
        partial.write_bytes(data)


def remove_leftovers(folder: str | os.PathLike[str], names: Iterable[str]) -> None:
    """Delete what killed writers of these files left. A name may hold wildcards."""
    for name in names:
        for partial in Path(folder).glob(f"{_PREFIX}{'[0-9a-f]' * 8}-{name}"):
            partial.unlink()


def _publish_new(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)  # Unlike a rename, this fails if another writer won.
    except OSError:
        if os.path.lexists(path):
            raise _already_there(path) from None
        partial.replace(path)  # A file system without hard links.


def _already_there(path: Path) -> InputError:
    return InputError(f"{path} already exists, and was left as it is.")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
