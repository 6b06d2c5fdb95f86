"""Hands rows to TFF's release managers from ordinary, blocking code."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tensorflow_federated as tff

from tff_secagg.experiments.store.folder import RunFolder
from tff_secagg.experiments.store.journal import Row
from tff_secagg.experiments.store.manifest import EVENTS
from tff_secagg.experiments.store.secret import SECRET


def release(managers: Sequence[tff.program.ReleaseManager], row: Row) -> None:
    """Release a row under its round's number."""

    async def release_all() -> None:
        for manager in managers:
            await manager.release(dict(row), key=row["round"])

    if managers:
        # Jupyter's event loop is already running in this thread.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, release_all()).result()


class TensorBoardOnceStarted(tff.program.ReleaseManager):  # type: ignore[misc]
    """TFF's TensorBoard manager, made late so that a refused run writes nothing."""

    def __init__(self, run: Path, *, private: bool) -> None:
        self._run = run
        # Events have the time of each round, which no ε covers.
        self._folder = run / SECRET if private else run
        self._manager: tff.program.ReleaseManager | None = None

    async def release(self, value: Row, key: int) -> None:
        if self._manager is None:
            folder = self._folder
            others = set(folder.glob(EVENTS))
            self._manager = tff.program.TensorBoardReleaseManager(
                (folder / EVENTS).parent
            )
            for path in set(folder.glob(EVENTS)) - others:
                RunFolder(self._run).claim(path.relative_to(folder).as_posix())
        await self._manager.release(value, key)
