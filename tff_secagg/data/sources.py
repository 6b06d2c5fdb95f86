"""What can be given as data, and how it divides into sites.

A source is one *part*, or several that each belong to a site. A part is a path, a
DataFrame, a pair of arrays or `Examples`. Nothing is read here but folders' listings.
"""

from __future__ import annotations

import collections
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tff_secagg.data.checks import some
from tff_secagg.data.examples import Examples
from tff_secagg.data.labels import MISSING, client_name, natural_order
from tff_secagg.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

Pair: TypeAlias = "tuple[ArrayLike | pd.DataFrame, ArrayLike]"
OneSource: TypeAlias = "str | os.PathLike[str] | pd.DataFrame | Pair | Examples"
Source: TypeAlias = "OneSource | Sequence[OneSource] | Mapping[str, OneSource]"

_NOTE_NAMES = ("readme", "license", "licence", "notes", "changelog", "citation")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "icon\r")
_NOTE_SUFFIXES = (
    *(".md", ".rst", ".pdf", ".doc", ".docx", ".odt", ".rtf", ".names", ".bib", ".cff"),
    *(".json", ".yaml", ".yml", ".toml", ".log", ".py", ".r", ".sh", ".ipynb"),
    *(".png", ".jpg", ".jpeg", ".svg"),
)


@dataclasses.dataclass(frozen=True)
class Part:
    """One file, folder of arrays or object in memory.

    Attributes:
        name: What messages call it.
        content: A `Path`, a DataFrame, a pair, `Examples`, or features alone.
    """

    name: str
    content: Path | pd.DataFrame | Pair | Examples | ArrayLike

    @property
    def is_table(self) -> bool:
        """Whether it has named columns, whose kinds are yet to be judged."""
        content = self.content
        if isinstance(content, Path):
            name = content.name.lower()
            is_arrays = name.endswith(".npz") or "ubyte" in name or content.is_dir()
            return not (is_arrays or leaf_files(content))
        if isinstance(content, tuple):
            return is_frame(content[0])
        return is_frame(content)


@dataclasses.dataclass(frozen=True)
class Parts:
    """All of a source: tables, or else arrays.

    Attributes:
        name: What messages call it.
        parts: At least one.
        sites: The name of each part's site, or None if the source is not sites.
        skipped: The names in a folder that are no site's.
    """

    name: str
    parts: Sequence[Part]
    sites: Sequence[str] | None = None
    skipped: Sequence[str] = ()

    @property
    def are_tables(self) -> bool:
        """Whether the parts are tables."""
        return self.parts[0].is_table

    @property
    def paths(self) -> list[Path]:
        """The parts that are files or folders."""
        return [part.content for part in self.parts if isinstance(part.content, Path)]

    @property
    def notes(self) -> list[str]:
        """What a user is told of the folder."""
        if not self.skipped:
            return []
        return [f"Skipped in the folder: {', '.join(self.skipped)}"]


def is_frame(value: object) -> bool:
    """Tell a DataFrame without importing pandas, which is slow."""
    return hasattr(value, "columns") and hasattr(value, "iloc")


def parts_of(source: Source, earlier_rules: bool = False) -> Parts:
    """Divide a source into its sites, if it has any."""
    if isinstance(source, Mapping):
        return _sites([str(key) for key in source], list(source.values()))
    if isinstance(source, list | tuple) and not _is_pair(source):
        if len(source) == 1:
            return parts_of(source[0], earlier_rules)
        return _sites(_default_names(source), source)
    part = _part(source, None)
    if isinstance(part.content, Path) and _holds_sites(part.content, earlier_rules):
        return _folder(part.content)
    return Parts(part.name, [part])


def _is_pair(source: object) -> bool:
    if not isinstance(source, tuple) or len(source) != 2:
        return False
    return not isinstance(source[0], str | os.PathLike | Examples)


def _part(content: OneSource, site: str | None) -> Part:
    if isinstance(content, str | os.PathLike):
        path = Path(content).expanduser()
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist.")
        return Part(str(path), path)
    if isinstance(content, Examples):
        name = "The Examples"
    elif is_frame(content):
        name = "The DataFrame"
    elif _is_pair(content):
        name = "The pair (x, y)"
    elif isinstance(content, np.ndarray):
        name = "The array"
    else:
        where = "" if site is None else f" for the site {site!r}"
        raise InputError(
            f"Expected a path, a DataFrame, a tuple (x, y) or Examples{where}, not "
            f"{type(content).__name__}."
        )
    if site is not None:
        name = f"Site {site!r}"
    return Part(name, content)


def _sites(names: Sequence[str], contents: Sequence[OneSource]) -> Parts:
    if not contents:
        raise InputError("No site was given.")
    sites = [client_name(name) for name in names]
    parts = [_part(one, site) for one, site in zip(contents, sites, strict=True)]
    found = Parts("The data", parts, sites)
    _refuse_repeated_files(found.paths)
    for site, count in collections.Counter(sites).items():
        if count > 1:
            raise InputError(f"Two sites are called {site!r}. Rename one.")
        if site in MISSING:
            raise InputError(f"{site!r} stands for a gap, so it cannot name a site.")
    for part in parts:
        if isinstance(part.content, Path) and _holds_sites(part.content):
            raise InputError(f"{part.name} is a folder. Give each site one file.")
        if part.is_table != found.are_tables:
            raise InputError(
                f"Of {parts[0].name} and {part.name}, only one is a table. Give tables "
                "for all sites, or arrays for all."
            )
    return found


def _refuse_repeated_files(paths: Sequence[Path]) -> None:
    for path, count in collections.Counter(map(Path.resolve, paths)).items():
        if count > 1:
            raise InputError(f"{path} is given for {count} sites. Give it once.")


def _default_names(contents: Sequence[OneSource]) -> list[str]:
    """Name a file by its stem or, if that clashes, by the end of its path."""
    choices = []
    for number, content in enumerate(contents, 1):
        if isinstance(content, str | os.PathLike):
            path = Path(os.path.abspath(Path(content).expanduser()))
            ends = ["/".join(path.parts[-n:]) for n in range(1, len(path.parts) + 1)]
            choices.append([Path(path.name.removesuffix(".gz")).stem, *ends])
        else:
            choices.append([f"site {number}"])
    uses = collections.Counter(
        name for names in choices for name in set(map(client_name, names))
    )

    def is_free(name: str) -> bool:
        return uses[client_name(name)] == 1 and name not in MISSING

    return [next(filter(is_free, names), names[-1]) for names in choices]


def leaf_files(path: Path) -> list[list[Path]]:
    """Return LEAF's files to train on and, if any, to test on. [] if it has none."""
    if not path.is_dir():
        if path.name.lower().endswith((".json", ".json.gz")):
            return [[path]]
        return []
    train, test, own = (
        sorted(folder.glob("[!.]*.json"))
        for folder in (path / "train", path / "test", path)
    )
    parts = [own]
    if train:
        parts = [train, test]
    return [files for files in parts if files]


def holds_idx(path: Path) -> bool:
    """Tell whether a path is a folder of IDX files."""
    return path.is_dir() and any(path.glob("*[uU][bB][yY][tT][eE]*"))


def _holds_sites(path: Path, earlier_rules: bool = False) -> bool:
    """Tell a folder of sites from a file, and from IDX files or LEAF's JSON."""
    if not path.is_dir() or holds_idx(path):
        return False
    found = leaf_files(path)
    if not found:
        return True
    if found[0][0].parent != path or earlier_rules:
        return False
    return any(map(_is_site, path.iterdir()))  # JSON beside tables describes them.


def _is_site(path: Path) -> bool:
    name, suffix = path.name.lower(), path.suffix.lower()
    if name.startswith((".", "~$")) or name.endswith("~") or name in _SYSTEM_FILES:
        return False
    if suffix in ("", ".txt") and path.stem.lower() in _NOTE_NAMES:
        return False
    return suffix not in _NOTE_SUFFIXES and not path.is_dir()


def _folder(folder: Path) -> Parts:
    files, skipped = [], []
    for path in sorted(folder.iterdir(), key=lambda path: natural_order(path.name)):
        if _is_site(path):
            files.append(path)
        elif path.is_dir():
            skipped.append(f"{path.name}/")
        else:
            skipped.append(path.name)
    if not files:
        raise InputError(
            f"{folder} holds no tables, IDX files or LEAF's JSON. It has: "
            f"{some(skipped) or 'nothing'}. Files in subfolders must be listed."
        )
    names = _default_names(files)
    if {"train", "test"} <= set(map(str.lower, names)):
        raise InputError(
            f"{folder} holds a training file and a test file, and each file of a "
            "folder would be a site. Give the training file alone."
        )
    return dataclasses.replace(_sites(names, files), name=str(folder), skipped=skipped)
