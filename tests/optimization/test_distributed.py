import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gon
from gon.optimization.distributed import join_process_group
from tests.helpers import (
    TORCHRUN,
    get_saved_step,
    make_gaussian_images,
    make_train_arguments,
    start_python,
    start_training,
    wait_for_step,
    wait_for_success,
)


def test_two_ranks_match_one_process(run_cli):
    flags = ["--steps", 30, "--precision", "float32"]
    run_cli(*make_train_arguments("--out", "one", *flags))
    assert (
        wait_for_success(start_training("--out", "two", *flags, before=TORCHRUN)).count("Saved two")
        == 1
    )
    one, two = (gon.load(name).decoder.state_dict() for name in ("one", "two"))
    assert_close(two, one, atol=2e-5, rtol=0)
    assert len(list(Path("two").glob("events.*"))) == 1


SLOW_MAIN_RANK = """
import datetime, time, torch.distributed as dist, gon.api.callbacks as callbacks, gon

dist.init_process_group("gloo")
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
fit_pca = callbacks.fit_pca
callbacks.fit_pca = lambda *arguments: time.sleep(3) or fit_pca(*arguments)
pause = lambda report, model: time.sleep(3 * (report.step == 1))
assert gon.train("data.npy", "run", steps=3, width=8, device="cpu", callback=pause).prior
"""


def test_ranks_wait_for_main_rank_beyond_collective_timeout():
    np.save("data.npy", make_gaussian_images(20, 6, 6))
    Path("script.py").write_text(SLOW_MAIN_RANK)
    assert "Saved run" in wait_for_success(start_python(*TORCHRUN, "script.py"))


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
def test_killed_rank_stops_run_which_then_resumes():
    # With a shorter interval, torchrun may kill the main rank before it logs the error.
    launcher = [*TORCHRUN, "--monitor-interval", "3"]
    process = start_training(
        "--out", "run", "--steps", 10**4, "--checkpoint-every", 10, before=launcher
    )
    wait_for_step("run", 20, process)
    ranks = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    os.kill(int(ranks[-1]), signal.SIGKILL)
    assert "another rank stopped" in process.communicate(timeout=60)[1]
    steps = get_saved_step("run") + 5
    wait_for_success(start_training("--out", "run", "--resume", "--steps", steps, before=TORCHRUN))
    assert get_saved_step("run") == steps


@pytest.fixture
def set_world_size(monkeypatch):
    def set_environment(count):
        for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            monkeypatch.setenv(name, str(count))

    return set_environment


def test_more_ranks_than_gpus_raises(driver, set_world_size):
    set_world_size(3)
    with (
        pytest.raises(gon.GonError, match=r"3 ranks.*2 GPU.*--nproc-per-node"),
        join_process_group("auto"),
    ):
        pass


def test_nccl_connection_error_names_nccl(driver, set_world_size, monkeypatch):
    def raise_backend_error(tensor):
        raise torch.distributed.DistBackendError("NCCL error\nLast error: no socket interface")

    set_world_size(2)
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.all_reduce", raise_backend_error)
    with (
        pytest.raises(gon.GonError, match=r"connect through nccl.*no socket"),
        join_process_group("auto"),
    ):
        pass


def test_gloo_connection_error_on_gpus_names_gloo(driver, set_world_size, monkeypatch):
    set_world_size(2)
    error = RuntimeError("Gloo connectFullMesh failed:\nremote=[127.0.1.1]")
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.all_reduce", lambda tensor: None)
    monkeypatch.setattr("torch.distributed.new_group", mock.Mock(side_effect=error))
    message = r"connect through gloo.*GLOO_SOCKET_IFNAME.*127\.0\.1\.1"
    with pytest.raises(gon.GonError, match=message) as raised, join_process_group("auto"):
        pass
    assert "nccl" not in str(raised.value).lower()
