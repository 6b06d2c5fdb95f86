import numpy as np
import pytest


@pytest.fixture
def models():
    """Three models with a matrix, a vector, a scalar counter and an empty layer."""
    random = np.random.default_rng(0)
    return [
        {
            "fc.weight": random.normal(size=(4, 3)).astype(np.float32),
            "fc.bias": random.normal(size=4),
            "bn.count": np.array(100_000 + client),
            "file": np.zeros((0, 2), np.float32),
        }
        for client in range(3)
    ]


@pytest.fixture(params=[False, True], ids=["binary", "text"])
def text(request):
    return request.param


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
