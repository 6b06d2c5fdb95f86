"""Adds TFF and tensorflow-privacy, whose own pins no resolver can satisfy.

They pin an old TensorFlow and a withdrawn jaxlib, so they cannot be dependencies of
this package. ``tff-secagg setup`` adds them instead. It has pip or uv unpack the two
wheels into a scratch folder, checked by hash and without dependencies, moves them into
site-packages, and adds the line that calls `on_import.py` to each. A setup that is
killed part way can be run again.

Only commands call this. Importing the library never installs anything.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import filelock

from tff_secagg.bridge import requirement
from tff_secagg.bridge.requirement import HOOK, PACKAGES, TFF_VERSION
from tff_secagg.errors import SecAggError
from tff_secagg.support import atomic

NO_INSTALL_VARIABLE = "TFF_SECAGG_NO_INSTALL"

_WHEELS_SHA256 = {
    "tensorflow_privacy": (
        "2c035ee32400011905a8e6690626e16da83cc2899cba746dcdbd4c7ec2b3df10"
    ),
    "tensorflow_federated": (
        "7d6f66b4afb5fdf94fc790fd4610b9e216b2f124a2643d7852ed44e5ed218c56"
    ),
}
# The wheels work anywhere: only TFF's C++ worker, which we never start, needs x86-64.
# Their metadata is stricter, so the installer is told that it installs for this.
_WHEEL_PLATFORM, _WHEEL_PYTHON = "manylinux_2_31_x86_64", "3.11"
_FIRST_IMPORT = b"import sys\n"  # In the `__init__.py` of both.


def has_tff() -> bool:
    """Return whether TFF is set up; raise if it is a version that cannot be used."""
    try:
        return requirement.is_set_up()
    except ImportError as error:
        raise SecAggError(str(error)) from None


def ensure_tff() -> None:
    """Install TFF if it is missing and this is a virtual environment, and say so."""
    if has_tff():
        return
    missing = f"This command needs TensorFlow Federated {TFF_VERSION}"
    turned_off = os.environ.get(NO_INSTALL_VARIABLE, "") not in ("", "0")
    if turned_off or sys.prefix == sys.base_prefix:
        raise SecAggError(f"{missing}. Run `tff-secagg setup` to add it.")
    print(
        f"{missing}: adding it to {sys.prefix}, once. "
        f"({NO_INSTALL_VARIABLE}=1 turns this off.)",
        file=sys.stderr,
    )
    install_tff()


def install_tff() -> None:
    """Install the pinned wheels that are missing, and add our hook to both packages."""
    target = _site_packages()
    # The runs of a sweep may all start at once.
    with filelock.FileLock(target / ".tff-secagg.lock"):
        importlib.invalidate_caches()
        if has_tff():
            return
        if missing := [name for name in PACKAGES if not requirement.installed(name)]:
            _install(missing, target)
        if str(target) not in sys.path:
            site.addsitedir(str(target))
        importlib.invalidate_caches()
        for package in PACKAGES:
            _add_hook(package)


def _install(packages: list[str], target: Path) -> None:
    with tempfile.TemporaryDirectory(prefix=".tff-secagg-", dir=target) as scratch:
        unpacked = _fetch(packages, Path(scratch))
        for package in packages:
            # The metadata goes last: a kill before that leaves it "not installed".
            for name in package, f"{package}-{PACKAGES[package]}.dist-info":
                shutil.rmtree(target / name, ignore_errors=True)
                (unpacked / name).rename(target / name)


def _add_hook(package: str) -> None:
    path = requirement.init_file(package)
    assert path is not None
    source = path.read_bytes()
    if HOOK not in source:
        # As a new file: uv links an environment's files to its cache, which others use.
        atomic.write_bytes(path, source.replace(_FIRST_IMPORT, HOOK + _FIRST_IMPORT, 1))


def _site_packages() -> Path:
    """Return where pip would install: the environment, or else the user's folder."""
    target = Path(sysconfig.get_path("purelib"))
    if os.access(target, os.W_OK):
        return target
    if not site.ENABLE_USER_SITE:
        raise SecAggError(
            f"Cannot write to {target}. Run `tff-secagg setup` as its owner, or "
            "install tff_secagg in a virtual environment of your own."
        )
    target = Path(site.getusersitepackages())
    target.mkdir(parents=True, exist_ok=True)
    return target


def _installer(scratch: Path) -> list[str]:
    """Return a command that installs for the wheel's platform, even without pip."""
    python = sys.executable
    if importlib.util.find_spec("pip") is None:
        if uv := shutil.which("uv"):
            platform = ["--python-platform", "x86_64-manylinux_2_31"]
            return [uv, "pip", "install", "--python", python, *platform]
        # A scratch environment has pip, and leaves this one as its owner made it.
        _run([python, "-m", "venv", str(scratch / "pip")], "could not set up pip")
        python = str(scratch / "pip" / "bin" / "python")
    return [
        *(python, "-m", "pip", "install", "--no-input", "--no-user"),
        *("--disable-pip-version-check", "--platform", _WHEEL_PLATFORM),
    ]


def _run(command: list[str], failure: str) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SecAggError(
            f"{Path(command[0]).name} {failure}, and nothing was installed. Run "
            "`tff-secagg setup` to try again. It said:\n"
            f"{(result.stderr or result.stdout).strip()}"
        )


def _fetch(packages: list[str], scratch: Path) -> Path:
    """Unpack the wheels, hash-checked and without their dependencies."""
    requirements, unpacked = scratch / "requirements.txt", scratch / "unpacked"
    requirements.write_text(
        "".join(
            f"{name}=={PACKAGES[name]} --hash=sha256:{_WHEELS_SHA256[name]}\n"
            for name in packages
        )
    )
    _run(
        [
            *_installer(scratch),
            *("--quiet", "--no-deps", "--only-binary=:all:", "--require-hashes"),
            *("--python-version", _WHEEL_PYTHON),
            *("--target", str(unpacked), "-r", str(requirements)),
        ],
        f"could not fetch TensorFlow Federated {TFF_VERSION}",
    )
    return unpacked
