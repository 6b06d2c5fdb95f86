import importlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

from tff_secagg.sharefiles import share, text_format
from tff_secagg.support import limits

ROOT = Path(__file__).parent.parent


def test_the_reference_has_every_export_once():
    hooks = runpy.run_path(str(ROOT / "mkdocs" / "hooks.py"))
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    entries = re.findall(r"^::: (.*)\.(\w+)$", hooks["on_page_markdown"](pages), re.M)
    shown = [getattr(importlib.import_module(module), name) for module, name in entries]
    folders = ["data", "protocols", "sharefiles"]
    packages = ["tff_secagg", *(f"tff_secagg.{folder}" for folder in folders)]
    exported = {
        getattr(package, name)
        for package in map(importlib.import_module, packages)
        for name in package.__all__
        if name not in folders
    }
    assert set(shown) == exported
    assert len(shown) == len(exported)


def test_the_manual_states_the_limits_that_hold():
    page = (ROOT / "docs" / "api.md").read_text()
    assert re.findall(r"\| (\d[^|]*) \|$", page, re.M) == [
        *(f"{n:,}" for n in (limits.SERVERS, limits.CLIENTS, limits.POPULATION)),
        *(f"{n:,}" for n in (limits.CORRELATED_ROUNDS, limits.CANARY_VALUES)),
        f"{limits.OWNERS:,}",
        f"{limits.EPOCHS:,}",
        "2⁶³ − 1",
        f"{len(share.SERVER_NAMES)}; 2 as text",
        f"{share.MAX_CLIENTS:,}; {text_format.MAX_CLIENTS:,} as text",
    ]
    assert limits.BATCH_SIZE == 2**63 - 1


def test_sums_and_share_files_load_no_tensorflow():
    script = (
        "import sys, numpy, tff_secagg as sa; sa.sharefiles; sa.data.Batches\n"
        "print(sa.secure_sum(numpy.ones((3, 1), int), max_input=1).total)\n"
        "print('tensorflow' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["[3]", "False"]
