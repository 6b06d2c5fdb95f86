import errno
import os

import pytest

from tff_secagg.errors import InputError
from tff_secagg.support import atomic


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "model.keras"
    path.write_text("old")
    with atomic.atomic_path(path) as partial:
        partial.write_text("new")
        assert partial.suffix == ".keras"
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


def test_a_full_disk_keeps_the_old_file_and_names_it(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError) as raised, atomic.atomic_path(path) as partial:
        partial.write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert raised.value.filename == str(path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_file_that_appears_meanwhile_is_not_overwritten(
    tmp_path, monkeypatch, hard_links
):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links here")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    path = tmp_path / "file"
    with (
        pytest.raises(InputError, match="already exists"),
        atomic.atomic_path(path, overwrite=False) as partial,
    ):
        partial.write_text("mine")
        path.write_text("theirs")
    assert path.read_text() == "theirs"
    atomic.write_bytes(tmp_path / "new", b"mine", overwrite=False)
    assert (tmp_path / "new").read_bytes() == b"mine"


def test_leftovers_are_removed_and_nothing_else(tmp_path):
    kept = {"kept", ".partial-x", ".partial-0a1b2c3d-other"}
    for name in kept:
        (tmp_path / name).touch()
    killed = atomic.atomic_path(tmp_path / "file")
    killed.__enter__().touch()
    atomic.remove_leftovers(tmp_path, ["file"])
    assert {path.name for path in tmp_path.iterdir()} == kept
