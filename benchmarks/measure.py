"""Runs a case in a process of its own, and watches its memory."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
_SAMPLE_SECONDS = 0.1


def measure(
    module: str, *arguments: object, python: str | Path = sys.executable
) -> dict[str, Any]:
    """Return the case's last line of JSON, with the peak memory of its process tree."""
    command = [str(python), "-m", f"benchmarks.{module}", *map(str, arguments)]
    print(*command[2:], file=sys.stderr)
    environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"}
    # Files, since TFF's worker would hold a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        process = psutil.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=log
        )
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(one.memory_info().rss for one in tree))
            time.sleep(_SAMPLE_SECONDS)
        output.seek(0)
        log.seek(0)
        if process.returncode:
            sys.stderr.buffer.write(log.read())
            raise subprocess.CalledProcessError(process.returncode, command)
        return {**json.loads(output.read().splitlines()[-1]), "peak_bytes": peak}


def peer_python(name: str, *requirements: str) -> Path:
    """Install a peer once, apart from TFF, whose pins it cannot live with.

    The variable ``PEER_PYTHON`` names its interpreter, if this one is too new for it.
    """
    venv = ROOT / f".venv-{name}"
    python, ready = venv / "bin" / "python", venv / f"has-{requirements[-1]}"
    if not ready.exists():
        print(f"Installing {' '.join(requirements)} into {venv.name}.", file=sys.stderr)
        base = os.environ.get("PEER_PYTHON", sys.executable)
        subprocess.run([base, "-m", "venv", "--clear", venv], check=True)
        install = [python, "-m", "pip", "install", "--quiet", *requirements]
        subprocess.run(install, check=True, stdout=sys.stderr)
        ready.touch()
    return python


def save(name: str, results: object) -> None:
    path = ROOT / "runs" / "bench" / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=2) + "\n")
