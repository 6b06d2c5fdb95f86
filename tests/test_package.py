import re
import subprocess
import sys
from pathlib import Path

import tff_secagg as sa


def test_exports_are_those_that_the_api_page_lists():
    page = (Path(__file__).parent.parent / "docs" / "api.md").read_text()
    first_cells = re.findall(r"^\| (`.*?) \|", page, re.M)
    listed = {name for cell in first_cells for name in re.findall(r"`(\w+)`", cell)}
    assert listed == set(dir(sa))
    assert all(getattr(sa, name).__doc__ for name in listed)


def test_sums_and_share_files_load_no_tensorflow():
    script = (
        "import sys, numpy, tff_secagg as sa; sa.sharefiles; sa.data.Batches\n"
        "print(sa.secure_sum(numpy.ones((3, 1), int), max_input=1).total)\n"
        "print('tensorflow' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["[3]", "False"]
