"""``secret/``: the part of a private run's folder that its ε does not cover.

Everything else in such a folder may be published. A run learns that it is private
either at its start or at its first noised call, and folders of earlier versions had no
``secret/``. So a file that belongs there may still be at the top, and readers look in
both places.
"""

from __future__ import annotations

from pathlib import Path

from tff_secagg.support.atomic import write_bytes

SECRET = "secret"


def make_secret_folder(run: Path) -> Path:
    """Return a run's ``secret/``, which only its owner can enter."""
    secret = run / SECRET
    secret.mkdir(0o700, exist_ok=True)
    secret.chmod(0o700)
    return secret


def located(run: Path, name: str) -> Path:
    """Return where a file or folder is: in ``secret/``, or else at the top."""
    hidden = run / SECRET / name
    return hidden if hidden.exists() else run / name


def hide(run: Path, name: str) -> None:
    """Move a file into ``secret/``, if it is there to move."""
    source, target = run / name, run / SECRET / name
    if source.is_file():
        target.parent.mkdir(0o700, exist_ok=True)
        source.chmod(0o600)
        source.replace(target)


def write_file(path: Path, content: bytes) -> None:
    """Write a run's file. One in ``secret/`` can be read by its owner alone."""
    is_secret = path.match(f"{SECRET}/*") or path.match(f"{SECRET}/checkpoints/*")
    write_bytes(path, content, secret=is_secret)
