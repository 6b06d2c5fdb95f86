"""The command hides its imports from the garbage collector; a call of it does not."""

import gc
import sys
import weakref

import pytest

from tff_secagg import cli
from tff_secagg.bridge.process_wide import never_collected


class Cycle:
    def __init__(self):
        self.me = self


@pytest.fixture(autouse=True)
def unfrozen_afterwards():
    yield
    gc.unfreeze()


def test_garbage_from_before_and_after_the_block_is_still_collected():
    before = weakref.ref(Cycle())
    with never_collected():
        assert not gc.isenabled()
        inside = weakref.ref(Cycle())
    after = weakref.ref(Cycle())
    assert gc.isenabled()
    gc.collect()
    assert before() is None and after() is None and inside() is not None


@pytest.mark.parametrize("owns_process", [True, False])
def test_only_the_command_itself_freezes(monkeypatch, tmp_path, owns_process):
    arguments = ["train", "--out", str(tmp_path / "run")]
    monkeypatch.setattr(sys, "argv", ["tff-secagg", *arguments])
    monkeypatch.setattr("tff_secagg.training.run.run", lambda job, say: None)
    frozen = gc.get_freeze_count()
    assert cli.main(None if owns_process else arguments) == 0
    assert (gc.get_freeze_count() > frozen) == owns_process
