import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from tff_secagg import cli

pytestmark = pytest.mark.slow

WITHOUT_TENSORFLOW = (
    "import sys; sys.modules['tensorflow'] = None\n"
    "from tff_secagg.cli import main; sys.exit(main())"
)


def shares(folder, *args):
    command = [sys.executable, "-c", WITHOUT_TENSORFLOW, "shares", *args]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("options", "kind", "save", "load"),
    [
        ([], "safetensors", safetensors.numpy.save_file, safetensors.numpy.load_file),
        (["--text"], "npz", lambda m, path: np.savez(path, **m), np.load),
    ],
    ids=["binary", "text"],
)
def test_three_sites_two_servers_and_a_receiver_share_only_files(
    tmp_path, options, kind, save, load
):
    random = np.random.default_rng(0)
    models = [{"w": random.normal(size=(20, 5)), "b": np.array(0.3)} for _ in range(3)]
    for name in "0", "1", "2", "A", "B", "receiver":
        (tmp_path / name).mkdir()
    for client, model in enumerate(models):
        site = tmp_path / str(client)
        save(model, site / f"model.{kind}")
        place = ["--run", "trial", "--client", str(client), "--clients", "3"]
        said = shares(site, "split", "--out", "out", *place, *options, f"model.{kind}")
        assert "101 values in a model." in said
        for server in "AB":
            (share,) = site.glob(f"out/{server}_*")
            shutil.move(share, tmp_path / server)
    receiver = tmp_path / "receiver"
    for server in "AB":
        inbox = [path.name for path in (tmp_path / server).iterdir()]
        shares(tmp_path / server, "add", "--out", f"{server}.sum", *inbox)
        shutil.move(tmp_path / server / f"{server}.sum", receiver)
    save(
        {name: np.zeros_like(w) for name, w in models[0].items()},
        receiver / f"m.{kind}",
    )
    for flags, divisor in ([], 1), (["--mean", "--overwrite"], 3):
        files = ["--like", f"m.{kind}", "--out", f"result.{kind}", "A.sum", "B.sum"]
        shares(receiver, "combine", *flags, *files)
        result = dict(load(receiver / f"result.{kind}"))
        for name, like in models[0].items():
            assert result[name].shape == like.shape
            error = result[name] * divisor - sum(model[name] for model in models)
            assert np.abs(error).max() <= 3 * 2**-11


@pytest.mark.parametrize("order", ["b, a", "order.txt"])
def test_the_order_is_a_list_or_a_file(tmp_path, monkeypatch, capsys, order):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "order.txt").write_text("b\r\na\r\n", "utf-8-sig")
    np.savez("m.npz", a=[1.0], b=[20.0])
    options = ["--out", ".", "--text", "--global", "m.npz", "--order", order]
    options += ["--clamp", "8"]
    assert cli.main(["shares", "split", *options, "m.npz"]) == 0
    assert np.loadtxt("global.txt").tolist() == [8192, 1024]
    assert "2 clamped to ±8" in capsys.readouterr().out
