import contextlib
import os
import platform

import psutil
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@pytest.fixture(scope="module")
def stock_tff():
    """`with stock_tff():` runs computations on TFF's own test runtime."""
    if platform.machine() != "x86_64" or platform.system() != "Linux":
        pytest.skip("TFF's C++ worker exists only for x86-64 Linux.")
    import tensorflow_federated as tff

    contexts = {}

    @contextlib.contextmanager
    def install(default_num_clients=0):
        if default_num_clients not in contexts:
            contexts[default_num_clients] = (
                tff.backends.test.create_sync_test_cpp_execution_context(
                    default_num_clients=default_num_clients
                )
            )
        with tff.framework.get_context_stack().install(contexts[default_num_clients]):
            yield

    before = set(psutil.Process().children())
    yield install
    # The worker can outlive its parent and hold pipes open.
    for child in set(psutil.Process().children()) - before:
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.name() == "worker_binary":
                child.kill()  # TFF reaps it.
