import sys
from pathlib import Path

import pytest
import torch

import gon
from gon.utils.devices import resolve_device
from tests.conftest import HAS_GPU


def test_auto_selects_working_gpu(gpu, capsys):
    assert resolve_device("auto") == torch.device("cuda", 0)
    assert not capsys.readouterr().err


def test_auto_skips_gpu_without_kernels(driver, capsys):
    driver.has_kernels = False
    assert resolve_device("auto").type == "cpu"
    assert "no kernel image" in capsys.readouterr().err
    with pytest.raises(gon.GonError, match=r"--device cuda.*no kernel image"):
        resolve_device("cuda")


@pytest.mark.skipif(HAS_GPU or sys.platform == "win32", reason="uses a shell script as nvidia-smi")
@pytest.mark.parametrize(("cuda", "cause"), [(None, "built without CUDA"), ("13.0", "driver")])
def test_auto_logs_why_gpu_is_unused(cuda, cause, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert resolve_device("auto").type == "cpu" and not capsys.readouterr().err
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4'")
    Path("nvidia-smi").chmod(0o755)
    assert resolve_device("auto").type == "cpu" and cause in capsys.readouterr().err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resolve_device("auto").type == "cpu" and not capsys.readouterr().err


def test_unsupported_device_raises():
    with pytest.raises(gon.GonError, match=r"--device.*'mps'"):
        gon.train(device="mps")
    with pytest.raises(gon.GonError, match="cpu or cuda, not on meta"):
        gon.optimise(gon.Siren(1, 1).to("meta"), lambda network: 0)
    with pytest.raises(gon.GonError, match="cpu or cuda, not on meta"):
        gon.fit_prior(gon.GON((1, 8)).to("meta"), torch.rand(9, 8), "flow")
