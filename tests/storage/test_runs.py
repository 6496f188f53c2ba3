from pathlib import Path

import pytest
import torch

import gon
from gon.storage.runs import lock_run_directory
from tests.helpers import get_saved_step, interrupt_at, make_gaussian_images


def test_run_directory_is_locked_and_never_overwritten(tiny_options):
    signals = make_gaussian_images(20, 6, 6)
    gon.train(signals, "run", **tiny_options)
    before = Path("run/model.safetensors").read_bytes()
    for data, options, message in [
        (signals, {}, "already holds a run"),
        (signals, {"resume": True, "width": 8}, "--width.*cannot change"),
        (1 - signals, {"resume": True}, "not the data"),
    ]:
        with pytest.raises(gon.GonError, match=message):
            gon.train(data, "run", **tiny_options | options)
    with (
        lock_run_directory(Path("run"), may_exist=True),
        pytest.raises(gon.GonError, match="another process"),
    ):
        gon.train(signals, "run", resume=True)
    gon.train(signals, "run", resume=True)
    assert Path("run/model.safetensors").read_bytes() == before
    gon.train(signals, "run", resume=True, steps=20)
    assert get_saved_step("run") == 20
    for _ in range(2):
        gon.train(signals, **tiny_options)
    assert sorted(path.name for path in Path("runs").iterdir()) == ["data", "data-2"]


@pytest.mark.parametrize("prefix", ["weights.", "momentum.", "best"])
def test_resume_state_with_wrong_shape_raises(prefix, tiny_options):
    signals = make_gaussian_images(20, 6, 6)
    with pytest.raises(KeyboardInterrupt):
        gon.train(signals, "run", callback=interrupt_at(1), **tiny_options)
    state = torch.load("run/resume.pt")
    tensors = state["best_weights"] if prefix == "best" else state["trainer"]["tensors"]
    name = next(name for name in tensors if prefix == "best" or name.startswith(prefix))
    tensors[name] = torch.zeros(7, 11)
    torch.save(state, "run/resume.pt")
    with pytest.raises(gon.GonError, match=rf"resume\.pt.*do not match.*{name}"):
        gon.train(signals, "run", resume=True)
