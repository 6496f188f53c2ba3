from pathlib import Path

import pytest
import torch

import gon
from gon.api.train import _choose_backend
from gon.config import Schedule
from gon.optimization.backend import Backend, choose_backend
from tests.helpers import get_default_settings, start_training, wait_for_success


@pytest.mark.parametrize(
    "settings",
    [{"join": "first"}, {"anchors": 2}, {"anchors": 1, "grid": 2}, {"decoder": "trunk"}],
    ids=str,
)
def test_loss_traces_as_one_graph(settings, monkeypatch):
    """As it is compiled on a GPU, where each break would cost kernel launches."""
    monkeypatch.setattr("gon.siren.fused.get_activation_budget", lambda device: 2**25)
    torch._dynamo.reset()
    model, images = gon.GON((1, 8, 8), 8, 16, 2, **settings), torch.rand(3, 1, 8, 8)
    traced = torch.compile(model.loss, backend="eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(traced(images, backend=Backend(compile=True)), model.loss(images))


@pytest.fixture
def has_compiler(monkeypatch):
    monkeypatch.setattr("gon.optimization.backend._can_compile", lambda device: True)


def test_only_long_runs_compile(has_compiler):
    def is_compiled(**limits):
        return choose_backend(Schedule(1, **limits), 6e10, torch.device("cpu")).compile

    assert is_compiled(steps=3000) and is_compiled(max_seconds=600)
    assert not is_compiled(steps=50) and not is_compiled(steps=3000, max_seconds=20)


@pytest.mark.parametrize(
    ("options", "is_compiled"),
    [
        ({}, False),
        ({"compile": "on"}, True),
        ({"precision": "bfloat16"}, True),
        ({"anchors": 0}, True),
    ],
)
def test_anchored_float32_cpu_run_compiles_only_on_request(options, is_compiled, has_compiler):
    options = {"max_seconds": 600, "precision": "float32"} | options
    settings = get_default_settings((1, 28, 28), 60_000, "cpu", "mnist", **options)
    model = gon.GON.from_config(settings.model)
    assert _choose_backend(model, settings, options, None).compile == is_compiled


def test_training_falls_back_to_eager_without_compiler():
    environment = {"CXX": "/no/compiler", "TORCHINDUCTOR_CACHE_DIR": str(Path("c").absolute())}
    process = start_training("--out", "run", "--steps", 3, "--compile", "on", **environment)
    assert "without torch.compile" in wait_for_success(process)
