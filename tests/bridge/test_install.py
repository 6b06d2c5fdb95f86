"""The install step, with real pip, a stand-in wheel and no package index."""

import hashlib
import importlib.metadata
import sys
import zipfile

import pytest

from tff_secagg import cli
from tff_secagg.bridge import install, requirement
from tff_secagg.errors import SecAggError

INIT = b'"""A stand-in."""\nimport sys\n'
INSTALLED = sorted(
    name
    for package, version in requirement.PACKAGES.items()
    for name in (package, f"{package}-{version}.dist-info")
)


def is_no_lock(path):
    return path.suffix != ".lock"


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    """An environment without TFF, which takes itself for a virtual one."""
    folder = tmp_path / "site-packages"
    folder.mkdir()

    def installed(package):
        found = importlib.metadata.distributions(name=package, path=[str(folder)])
        return next(iter(found), None)

    monkeypatch.setattr(requirement, "installed", installed)
    monkeypatch.setattr(install, "_site_packages", lambda: folder)
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    monkeypatch.setattr(sys, "base_prefix", "/elsewhere")
    monkeypatch.delenv(install.NO_INSTALL_VARIABLE, raising=False)
    return folder


def write_package(write, package, version):
    write(f"{package}/__init__.py", INIT)
    info = f"{package}-{version}.dist-info"
    write(
        f"{info}/METADATA",
        f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
        "Requires-Python: >=3.9,<3.12\nRequires-Dist: jaxlib==0.4.14\n".encode(),
    )
    write(f"{info}/WHEEL", b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
    write(f"{info}/RECORD", b"")


def put(folder, package, version):
    """Install a package as another tool would have."""

    def write(name, content):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)

    write_package(write, package, version)


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    paths = {}
    for package, version in requirement.PACKAGES.items():
        name = f"{package}-{version}-py3-none-manylinux_2_31_x86_64.whl"
        with zipfile.ZipFile(
            paths.setdefault(package, tmp_path / name), "w"
        ) as archive:
            write_package(archive.writestr, package, version)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    return paths


@pytest.fixture
def pinned(wheels, monkeypatch):
    digests = {k: hashlib.sha256(v.read_bytes()).hexdigest() for k, v in wheels.items()}
    monkeypatch.setattr(install, "_WHEELS_SHA256", digests)
    return wheels


def names_in(folder):
    return sorted(path.name for path in filter(is_no_lock, folder.iterdir()))


def test_a_command_installs_tff_once_and_says_so(site_packages, pinned, capsys):
    install.ensure_tff()
    assert "adding it" in capsys.readouterr().err
    assert names_in(site_packages) == INSTALLED

    for wheel in pinned.values():
        wheel.unlink()
    install.ensure_tff()
    assert cli.main(["setup"]) == 0
    assert capsys.readouterr().err == ""
    for package in requirement.PACKAGES:
        source = (site_packages / package / "__init__.py").read_bytes()
        assert source.count(requirement.HOOK) == 1
        assert source.replace(requirement.HOOK, b"") == INIT


def test_an_environment_without_pip_or_uv_gets_tff_and_no_pip(
    site_packages, pinned, monkeypatch
):
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setenv("PATH", "")
    assert cli.main(["setup"]) == 0
    assert names_in(site_packages) == INSTALLED


def test_an_upgraded_environment_keeps_its_tff_and_a_linked_cache_is_untouched(
    site_packages, tmp_path
):
    for package, version in requirement.PACKAGES.items():
        put(site_packages, package, version)
    cached = tmp_path / "cached.py"
    cached.hardlink_to(site_packages / "tensorflow_federated" / "__init__.py")
    with pytest.raises(ImportError, match="Run `tff-secagg setup`"):
        requirement.require_tff()
    assert cli.main(["setup"]) == 0
    requirement.require_tff()
    assert cached.read_bytes() == INIT


def test_a_wheel_with_another_hash_is_refused(site_packages, wheels, capsys):
    assert cli.main(["setup"]) == 1
    assert "DO NOT MATCH THE HASHES" in capsys.readouterr().err
    assert not list(filter(is_no_lock, site_packages.iterdir()))


@pytest.mark.parametrize("reason", ["turned off", "no virtual environment"])
def test_otherwise_the_command_is_named(site_packages, wheels, monkeypatch, reason):
    if reason == "turned off":
        monkeypatch.setenv(install.NO_INSTALL_VARIABLE, "1")
    else:
        monkeypatch.setattr(sys, "base_prefix", sys.prefix)
    with pytest.raises(SecAggError, match="Run `tff-secagg setup` to add it"):
        install.ensure_tff()


def test_another_version_is_left_alone(site_packages, capsys):
    put(site_packages, "tensorflow_federated", "0.86.0")
    assert cli.main(["setup"]) == 1
    assert "0.86.0 is installed" in capsys.readouterr().err
    assert (site_packages / "tensorflow_federated" / "__init__.py").read_bytes() == INIT


@pytest.mark.parametrize("version", [None, "0.86.0"])
def test_the_library_names_the_command_and_installs_nothing(site_packages, version):
    if version:
        put(site_packages, "tensorflow_federated", version)
    before = names_in(site_packages)
    with pytest.raises(ImportError, match="tff-secagg setup"):
        requirement.require_tff()
    assert names_in(site_packages) == before
