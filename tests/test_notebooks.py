"""Runs each notebook in a real kernel, and checks the outputs that are committed."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).resolve().parent.parent / "notebooks"
LOCAL_PATH = re.compile(r"(?<![\w<])/[\w.-]+/[\w.-]+|[A-Z]:\\|site-packages")
LARGEST_FILE = 300_000

# What each notebook's prose says of its results, checked after its last cell. The
# bounds on unseeded noise are about five standard deviations from what is typical.
CLAIMS = {
    "01-quick-start.ipynb": """
assert sa.audit(stock.next).leaks and not sa.audit(secure.next).leaks
ends = [history.test_accuracy.iloc[-1] for history in (plain_run, secure_run)]
assert min(ends) > 0.9 and np.ptp(ends) < 0.02, ends
assert plain_run.contributors.equals(secure_run.contributors)
assert secure_run.contributors.min() < 15
""",
    "02-what-the-server-sees.ipynb": """
assert ((first + second) % modulus == images).all()
assert (first == images).mean() < 0.1 and (second == images).mean() < 0.1
assert outcomes.values.tolist() == [
    ["sum of 4"] * 4,
    ["sum of 6"] * 4,
    ["aborted"] * 4,
    ["aborted", "aborted", "sum of 6", "aborted"],
]
upload = costs["client's upload"]
assert 0 <= upload.Plaintext - 10_000 * (16 + 5) / 8 < 100
assert 0 < upload.Additive - upload.Plaintext < 100
assert round(upload.Threshold / upload.Plaintext) == 5
assert [leak.through for leak in sa.audit(summary).leaks] == ["federated_max"]
""",
    "03-faulty-clients.ipynb": """
ratio = np.array(estimates) / np.quantile(norms, 0.8, axis=1)
assert np.abs(np.log(ratio[np.r_[5:20, 30:40]])).max() < np.log(2)
zeroing, clipping, both = final.test_accuracy
assert zeroing < 0.3 < clipping < both, final
assert final.zeroed_count.tolist() == [4, 1, 4]
""",
    "04-accuracy-against-epsilon.ipynb": """
assert np.allclose(sweep.epsilon, sweep.index.get_level_values("target"), rtol=0.01)
cost = noiseless.test_accuracy - sweep.test_accuracy.unstack()
assert cost[0.5].min() > 0.2 and cost[8].max() < 0.08, cost
central, distributed = sweep.noise_stddev.unstack().values
assert np.allclose(distributed / central, 1.1, atol=0.05)
assert drift["correlated"][-1] < 0.6 * drift["independent"][-1]
assert not found.uncovered and 0.55 < measured / found.epsilon(1, DELTA) < 1.5
assert price.epsilon.nunique() == 1
assert 1.7 < price["measured noise"][2] / price["measured noise"][0] < 2.3, price
""",
    "05-your-own-aggregator.ipynb": """
assert np.allclose(answers.secure, answers.NumPy, rtol=0, atol=[1e-6, 1e-6, 0.05, 0])
assert (counts == np.histogram(readings, edges)[0]).all()
assert not sa.audit(processes["vote"].next).leaks
off = {name: r.state["guess"] - readings[4:].mean(0) for name, r in results.items()}
assert off["mean"].min() > 1 and np.abs(off["vote"]).max() < 0.5, off
uploads = {name: r.history.upload_bytes.max() for name, r in results.items()}
assert uploads["vote"] < uploads["mean"]
""",
    "06-vertical-learning.ipynb": """
together, central, *alone = (accuracy[-1] for accuracy in curves.values())
assert abs(together - central) < 0.04 and together > max(alone) + 0.05, curves
assert sa.audit(process.next).client_state and not sa.audit(process.next).leaks
""",
    "07-attackers.ipynb": """
clean, outside, inside = (final.loc[attack] for attack in attacks)
assert outside.test_accuracy[:2].max() < 0.25 < outside.test_accuracy[2:].min(), final
assert final.rejected.sum() == outside.rejected["proven clipping"] == 2, final
assert (inside.test_backdoor > clean.test_backdoor)[:3].all(), final
assert inside.test_backdoor.idxmin() == "plaintext median", final
""",
    "08-a-study.ipynb": """
rows = summary.droplevel(["deadline", "bits"])
assert round(rows.upload_bytes.Threshold / rows.upload_bytes.Additive) == 5, rows
assert rows.late_a_round.Additive < rows.late_a_round[["Threshold", "Verified"]].min()
assert table.simulated_seconds.between(15, 20).all() and not table.aborted.any()
waited, unwaited = (runs[0] for runs in histories.values())
assert waited.simulated_seconds.sum() > 2.5 * unwaited.simulated_seconds.sum()
assert waited.total_bytes.sum() < unwaited.total_bytes.sum()
assert costs.fastest["buffers of 10"] > 1.5 * costs.slowest["buffers of 10"], costs
""",
    "09-across-sites.ipynb": """
assert (by_site.federated - by_site.pooled).abs().max() < 0.01, by_site
gain = by_site.federated - by_site.alone
assert gain[["city", "screening"]].max() < 0 < gain[["referral", "village"]].min(), gain
assert 0.01 < last.test_alone_accuracy - last.test_accuracy < 0.03
assert found.prediction.tolist() == new.diagnosis.tolist()
assert "one row" in str(private.privacy)
assert np.allclose(budgets.epsilon, budgets.index, rtol=0.01), budgets
assert budgets.test_accuracy.loc[4] > 0.88, budgets
assert budgets.test_loss.loc[0.1] > budgets.test_loss.loc[4], budgets
""",
    "10-few-bits.ipynb": """
assert np.allclose(summary.bits.xs("1", level="wire_bits"), 1, atol=0.1), summary
assert summary.bits["TFF's", "default"] > 32
assert np.allclose(table.groupby(run_of).epsilon.max().dropna(), 8, rtol=0.01)
seconds = table.groupby(run_of[:2]).simulated_seconds.mean()
assert seconds["no privacy", "1"] < 0.7 * seconds["TFF's", "default"], seconds
""",
}
# A sweep takes long, so the test runs this after the cell tagged "parameters".
SHORTENED = {
    "07-attackers.ipynb": "SEEDS, ROUNDS = 1, 4",
    "08-a-study.ipynb": "SEEDS, ROUNDS, BITS, DEADLINES = 1, 2, [16], {'15 s': 15}\n"
    "UPLOADS, BUFFERS = 200, {10: 4.0}",
    "09-across-sites.ipynb": "SEEDS, EPSILONS = 1, [0.1, 4]",
    "10-few-bits.ipynb": "SEEDS, ROUNDS, WIRE_BITS = 1, 1, [1]",
}
# TFF's C++ worker exists only for x86-64, so no notebook may start it.
NO_WORKER = """
import psutil
assert "worker_binary" not in [child.name() for child in psutil.Process().children()]
"""

each_notebook = pytest.mark.parametrize(
    "name", sorted({*CLAIMS, *(path.name for path in FOLDER.glob("*.ipynb"))})
)


def read(name):
    return nbformat.read(FOLDER / name, as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def kinds_of_output(notebook):
    """Return what each cell shows: the names of streams, and MIME types."""
    return [
        {kind for out in cell.outputs for kind in out.get("data") or [out.get("name")]}
        for cell in code_cells(notebook)
    ]


@each_notebook
def test_runs_and_shows_what_its_prose_says(name, tmp_path):
    notebook = read(name)
    if name in SHORTENED:
        (cell,) = (
            c for c in notebook.cells if "parameters" in c.metadata.get("tags", ())
        )
        cell.source += f"\n{SHORTENED[name]}"
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[name] + NO_WORKER))
    # With no folder to search, the only kernel is that of this interpreter.
    kernel = AsyncKernelManager(
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
        ip="127.0.0.1",
        connection_file=str(tmp_path / "kernel.json"),
    )
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path / "ipython")}
    environment.pop("MPLBACKEND", None)
    client = NotebookClient(notebook, km=kernel, timeout=600, startup_timeout=300)

    client.execute(cwd=str(tmp_path), env=environment, cleanup_kc=True)

    # What libraries log differs between machines.
    shown = [kinds - {"stderr"} for kinds in kinds_of_output(notebook)[:-1]]
    assert shown == kinds_of_output(read(name))


@each_notebook
def test_is_committed_with_clean_outputs(name):
    notebook = read(name)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    outputs = [output for cell in cells for output in cell.outputs]

    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert [output for output in outputs if output.output_type == "error"] == []
    kinds = set().union(*kinds_of_output(notebook))
    assert {"image/png"} <= kinds <= {"image/png", "stdout", "text/html", "text/plain"}
    assert "widgets" not in notebook.metadata
    for output in outputs:
        texts = {"stream": output.get("text", ""), **output.get("data", {})}
        texts.pop("image/png", None)
        assert LOCAL_PATH.findall("\n".join(texts.values())) == []
    assert (FOLDER / name).stat().st_size < LARGEST_FILE


@each_notebook
def test_links_lead_somewhere(name):
    prose = "\n".join(c.source for c in read(name).cells if c.cell_type == "markdown")
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose)
    assert targets
    assert [target for target in targets if not (FOLDER / target).exists()] == []
