import functools
import gc
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from threadpoolctl import threadpool_limits

import gon
from gon.cli import main
from gon.optimization.backend import Backend
from tests.fake_cuda import fake_cuda
from tests.helpers import STARTED_PROCESSES, stop_process

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# A GPU machine on Python 3.12 may lack the extras, which must not stop `pytest -m gpu`.
EXTRAS = {"data/test_single.py": "av", "explore": "playwright", "test_examples.py": "trimesh"}
collect_ignore = [
    path for path, module in EXTRAS.items() if sys.version_info < (3, 14) and not find_spec(module)
]

HAS_GPU = torch.cuda.is_available()
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    threadpool_limits(1)  # NumPy then rounds as it does in subprocesses


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"gpu", "real_gpu"} & set(item.fixturenames):
            item.add_marker("gpu")


def pytest_collection_finish():
    gc.freeze()  # otherwise gc.collect() in each graph capture traverses every imported module


@pytest.fixture
def gpu():
    """A real GPU where there is one, and otherwise a fake one."""
    if HAS_GPU:
        yield
    else:
        with fake_cuda():
            yield


@pytest.fixture
def real_gpu():
    if not HAS_GPU:
        pytest.skip("needs a real GPU")


@pytest.fixture
def driver():
    """Fake GPUs, for tests that inspect or modify the driver state."""
    if HAS_GPU:
        pytest.skip("the fake GPUs would conflict with the real one")
    with fake_cuda() as fake_driver:
        yield fake_driver


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def stop_started_processes():
    """A test that fails or times out must not leave a subprocess running."""
    yield
    while STARTED_PROCESSES:
        stop_process(STARTED_PROCESSES.pop())


@pytest.fixture
def keep_last_weights(monkeypatch):
    """Otherwise a run may return its initial weights, and so hide an error in its steps."""
    monkeypatch.setattr("gon.training.selection.BestWeights.update", lambda *arguments: None)


@pytest.fixture
def skip_inductor(monkeypatch):
    """`torch.compile` traces forward and backward graphs, but skips the slow C++ build."""
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr("gon.optimization.backend._wrap_once", functools.cache(Backend.wrap))


@pytest.fixture(scope="session")
def digits():
    return gon.data.read("mnist-sample").take(slice(200))


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    """A short run on the bundled digits, shared by the workers. Tests must not modify it."""
    root = tmp_path_factory.getbasetemp()
    directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "digits"
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            gon.train(out=directory, steps=500, device="cpu")
    return directory


@pytest.fixture
def trained_model(digits_run):
    return gon.load(digits_run)


@pytest.fixture
def tiny_options():
    return {"steps": 12, "width": 16, "depth": 2, "batch_size": 8, "device": "cpu"}


@pytest.fixture
def data_root():
    if "GON_DATA_ROOT" not in os.environ:
        pytest.skip("GON_DATA_ROOT is not set")
    return Path(os.environ["GON_DATA_ROOT"])


@pytest.fixture
def run_cli(capsys):
    """Run a command, and return its standard output."""

    def run_command(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run_command
