from dataclasses import replace

import pytest

from gon.priors.flow.training import choose_sizes
from tests.conftest import HAS_GPU


@pytest.fixture(autouse=True)
def reduce_gpu_workloads(monkeypatch):
    """The sizes for a GPU are too slow on the fake one."""
    if not HAS_GPU:
        monkeypatch.setattr(
            "gon.priors.flow.prior.choose_sizes",
            lambda *arguments: (replace(choose_sizes(*arguments)[0], width=8, depth=1, steps=2), 4),
        )
        monkeypatch.setattr("gon.priors.flow.training.VALIDATION_BATCHES", 1)
        monkeypatch.setattr("gon.graph_paths.MAX_NODES", 50)
        monkeypatch.setattr("gon.api.callbacks.MIN_PRIOR_STEPS", 3)
