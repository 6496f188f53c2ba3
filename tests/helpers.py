import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import gon
from gon.config import TRAIN_OPTIONS, parse_options
from gon.storage.runs import Checkpoint
from gon.training.presets import choose_settings, expand_options, make_problem

ROOT = Path(gon.__file__).parents[1]
STORED = ROOT / "tests" / "stored"
TRAIN_FLAGS = [
    *"--data few.npy --width 16 --depth 2 --batch-size 8 --device cpu".split(),
    *"--prior gaussian --shift 1 --masks".split(),
]
TORCHRUN = [
    *("-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"),
    *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"),
]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
TIMEOUT_SECONDS = 300  # for a subprocess to finish, or to reach the state that a test waits for
STOP_TIMEOUT_SECONDS = 10  # between SIGTERM and SIGKILL
STARTED_PROCESSES = []  # by `start_python`; conftest.py stops them after each test


def skip_without_build(module, package=None):
    """A mark for tests that need a package which setup.cfg leaves out on Python 3.15.

    On an earlier Python it never skips, so a missing package fails the test.
    """
    major, minor = sys.version_info[:2]
    return pytest.mark.skipif(
        (major, minor) >= (3, 15) and importlib.util.find_spec(module) is None,
        reason=f"{package or module} has no build for Python {major}.{minor}",
    )


needs_constriction = skip_without_build("constriction")
needs_onnxruntime = skip_without_build("onnxruntime")
needs_scikit_image = skip_without_build("skimage", "scikit-image")


def stop_process(process, timeout=STOP_TIMEOUT_SECONDS):
    """Send SIGTERM, and SIGKILL after `timeout` seconds.

    Not SIGINT: a background job ignores it, and its subprocesses inherit that.
    """
    process.terminate()
    try:
        process.wait(timeout)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait(STOP_TIMEOUT_SECONDS)


def start_python(*arguments, **environment):
    """Start a Python subprocess that can import `tests`."""
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT)} | environment
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
    STARTED_PROCESSES.append(process)
    return process


def make_train_arguments(*arguments):
    """Write a small dataset, and return the arguments of a short `gon train` on it."""
    if not Path("few.npy").exists():
        np.save("few.npy", gon.data.read("mnist-sample").take_raw(slice(60))[..., ::2, ::2])
    return "train", *TRAIN_FLAGS, *arguments


def start_training(*arguments, before=(), **environment):
    """Start a short `gon train` in a subprocess. `before` holds arguments for Python."""
    return start_python(*before, "-m", "gon", *make_train_arguments(*arguments), **environment)


def wait_for_success(process):
    """Wait for `process` to exit with status 0, and return its standard error."""
    stderr = process.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert process.returncode == 0, stderr
    return stderr


def get_saved_step(directory):
    return Checkpoint.load(Path(directory)).trainer.step


def wait_for_step(directory, step, process):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not Path(directory, "resume.pt").exists() or get_saved_step(directory) < step:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline, f"timed out before step {step}"
        time.sleep(0.02)


def make_gaussian_images(count, *size):
    """(count, 1, *size) Gaussian peaks with random centers, and so few degrees of freedom."""
    centers = torch.rand(count, 1, len(size)) - 0.5
    return (-4 * (gon.coordinate_grid(size) - centers).square().sum(2)).exp().view(count, 1, *size)


@torch.no_grad()
def randomize_zero_weights(model):
    """Randomize a new trunk's zero output layers, which would mask errors in earlier layers."""
    for name, weight in model.named_parameters():
        if not weight.any() and "trunk" in name:
            weight.uniform_(-0.3, 0.3)
    return model


def make_sine_waves(count=120, points=32):
    """Sines of random phase, as (count, points) float64."""
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, (count, 1))
    return np.sin(phases + np.linspace(0, 6, points))


def save_image(name, pixels, mode=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(name, **options)


def to_uint8(images):
    """(N, 1, H, W) in [0, 1] as (N, H, W) uint8."""
    return (255 * images[:, 0]).round().byte().numpy()


def interrupt_at(step):
    """A `gon.train` callback that raises KeyboardInterrupt at the first report from `step` on."""

    def callback(report, model):
        if report.step >= step:
            raise KeyboardInterrupt

    return callback


def get_default_settings(shape, example_count, device="cpu", dataset_name=None, **options):
    """The settings that the presets give for these `gon.train` options, before any trials."""
    options = expand_options(parse_options(options, TRAIN_OPTIONS))
    facts = {"example_count": example_count, "dataset_name": dataset_name}
    return choose_settings(make_problem(options, shape, device, **facts))


def compute_loss_and_gradients(loss, model):
    return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]


def assert_relative_error(actual, expected, tolerance=1e-10):
    """Bound the relative L2 error of a tensor, or of each tensor in a list."""
    if isinstance(expected, torch.Tensor):
        actual, expected = [actual], [expected]
    for tensor, reference in zip(actual, expected, strict=True):
        assert tensor.shape == reference.shape
        assert (tensor.to(reference) - reference).norm() <= tolerance * reference.norm()
