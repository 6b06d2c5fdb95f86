"""What a run keeps beside its state: clients' own states, and FedBuff's past models.

These can be many times as large as the state, and few of them change in a round. So a
checkpoint does not hold them. Those that changed since the checkpoint before go into a
new file, ``shelf-N.npz``, and each checkpoint lists which file has which entry. A file
is deleted once no kept checkpoint lists it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path

from tff_secagg.errors import InputError
from tff_secagg.experiments.store.checkpoints import (
    Arrays,
    ShelfIndex,
    read_archive,
    write_archive,
)

SHELF_FILE = re.compile(r"shelf-\d+\.npz")


class Shelf(MutableMapping[str, Arrays]):
    """Sets of named arrays, by key. An entry is replaced whole, and never changed."""

    def __init__(self) -> None:
        self._entries: dict[str, Arrays] = {}
        self._files: dict[str, str] = {}  # By key, for the entries that are saved.

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._entries))

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, key: str) -> Arrays:
        return self._entries[key]

    def __setitem__(self, key: str, arrays: Arrays) -> None:
        self._entries[key] = arrays
        self._files.pop(key, None)

    def __delitem__(self, key: str) -> None:
        del self._entries[key]
        self._files.pop(key, None)

    def save(self, folder: Path, rounds: int) -> ShelfIndex:
        """Write the entries that are new, and return where all of them are."""
        if new := [key for key in self._entries if key not in self._files]:
            path = folder / f"shelf-{rounds:06}.npz"
            names = {key: list(self._entries[key]) for key in new}
            arrays = [array for key in new for array in self._entries[key].values()]
            write_archive(path, arrays, {"entries": names})
            self._files |= dict.fromkeys(new, path.name)
        index: ShelfIndex = {}
        for key, file in self._files.items():
            index.setdefault(file, []).append(key)
        return index

    def load(self, index: ShelfIndex, locate: Callable[[str], Path]) -> None:
        """Read the entries that a checkpoint lists."""
        for file, keys in index.items():
            if not (SHELF_FILE.fullmatch(file) and locate(file).is_file()):
                raise InputError(
                    f"{locate(file)} is missing, so the run cannot be resumed."
                )
            arrays, manifest = read_archive(locate(file))
            remaining = iter(arrays)
            stored = {
                key: {name: next(remaining) for name in names}
                for key, names in manifest["entries"].items()
            }
            if not set(keys) <= set(stored):
                raise InputError(f"{locate(file)} belongs to another run.")
            self._entries |= {key: stored[key] for key in keys}
            self._files |= dict.fromkeys(keys, file)
