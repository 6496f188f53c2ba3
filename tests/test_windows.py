"""File system behavior of Windows, simulated on any system."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import gon
from gon.outputs.guard import check_output_path
from tests.helpers import get_saved_step, make_gaussian_images


@pytest.fixture
def locked_files(monkeypatch):
    """The number of attempts to replace each file that will fail."""
    counts, replace = {}, Path.replace

    def replace_unless_locked(new, old):
        if counts.get(old.name):
            counts[old.name] -= 1
            raise PermissionError(13, "Access is denied")
        return replace(new, old)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    monkeypatch.setattr("gon.utils.files.RETRY_DELAYS", (0, 0, 0))
    return counts


def test_replacing_a_locked_file_is_retried(locked_files):
    locked_files["a.safetensors"] = 2
    gon.save(gon.GON((1, 8), 2, 8, 2), "a.safetensors")
    assert gon.load("a.safetensors").config.shape == (1, 8)


def test_locked_file_skips_one_checkpoint(locked_files, tiny_options, capsys):
    def lock_model(report, model):
        locked_files["model.safetensors"] = 99 * (report.step == 1)

    gon.train(
        make_gaussian_images(20, 6, 6),
        "run",
        checkpoint_every=4,
        callback=lock_model,
        **tiny_options,
    )
    assert capsys.readouterr().err.count("Skipping a checkpoint") == 1
    assert get_saved_step("run") == 12


def test_mapped_cache_file_that_cannot_be_deleted_is_ignored(monkeypatch):
    def deny_unlink(path, missing_ok=False):
        raise PermissionError(13, "The process cannot access the file")

    Path("set").mkdir()
    for level in (0, 255):
        Image.fromarray(np.full((4, 4), level, np.uint8)).save("set/a.png")
        assert gon.data.read("set").take().mean() == level / 255
        monkeypatch.setattr(Path, "unlink", deny_unlink)


def test_denied_write_is_attempted_once(run_cli, digits_run, monkeypatch):
    attempts, open_path = [], Path.open

    def deny_write(path, mode="r", *arguments, **keywords):
        if "w" not in mode:
            return open_path(path, mode, *arguments, **keywords)
        attempts.append(path)
        raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(Path, "open", deny_write)
    monkeypatch.setattr("tempfile.mkstemp", None)  # which on Windows retries two billion names
    with pytest.raises(SystemExit, match=r"cannot write a\.png: Access is denied"):
        run_cli("sample", digits_run, "--count", 1, "--out", "a.png")
    assert len(attempts) == 1


def test_missing_drive_is_reported(run_cli, digits_run, monkeypatch):
    exists = Path.exists
    monkeypatch.setattr(
        Path, "exists", lambda path: path.is_relative_to(digits_run) and exists(path)
    )
    with pytest.raises(SystemExit, match=r"cannot write --out results/a\.png"):
        run_cli("sample", digits_run, "--out", "results/a.png")


def test_backslash_marks_a_directory(monkeypatch):
    monkeypatch.setattr("gon.outputs.guard.os", SimpleNamespace(**vars(os) | {"sep": "\\"}))
    assert check_output_path("v1.final\\", ["", ".png"], Path("run")).suffix == ""


@pytest.mark.parametrize("name", ["CONIN$", "conout$.png", "NUL", "com1.a.png"])
def test_decompressed_file_never_has_a_device_name(name):
    (path,) = gon.codec.choose_paths([f"{name}/{name}"], ".png")
    assert [part[:4] for part in path.parts] == [f"_{name[:3]}"] * 2


def test_allocation_failure_is_one_line(run_cli, digits_run, monkeypatch):
    def fail_allocation(*arguments, **keywords):
        raise RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes.")

    monkeypatch.setattr("gon.GON.sample", fail_allocation)
    with pytest.raises(SystemExit, match="out of memory; lower --count"):
        run_cli("sample", digits_run, "--out", "a.png")
