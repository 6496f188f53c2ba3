"""Choosing a device, and its precision, chunk size and random state."""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterator

import torch

from gon.utils.errors import GonError, format_option, summarize_error
from gon.utils.messages import log_message


def resolve_device(name: str | torch.device) -> torch.device:
    """A device that works. "auto" is the GPU if torch can use it, and says why if it cannot."""
    name = str(name)
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise GonError(f"{format_option('device')} must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu":
        return torch.device(name)
    gpu = torch.device("cuda" if name == "auto" else name)
    if torch.cuda.is_available() and gpu.index is None:
        gpu = torch.device("cuda", torch.cuda.current_device())
    if not (problem := _diagnose_gpu(gpu)):
        return gpu
    if name != "auto":
        raise GonError(f"--device {name}: {problem}; use --device cpu")
    if torch.cuda.is_available() or _driver_lists_gpu():
        log_message(f"Using the CPU, though this computer has a GPU: {problem}")
    return torch.device("cpu")


def _diagnose_gpu(gpu: torch.device) -> str | None:
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return "the installed torch was built without CUDA (see pytorch.org/get-started)"
        return f"torch finds no GPU with a driver for its CUDA {torch.version.cuda}"
    if gpu.index >= torch.cuda.device_count():
        return f"torch finds only {torch.cuda.device_count()} GPU(s) here"
    try:  # a wheel lists a GPU even when it has no kernels for it
        torch.ones(1, device=gpu).sin().item()
    except RuntimeError as error:
        return f"the installed torch cannot run on it ({summarize_error(error)})"
    return None


def _driver_lists_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not (program := shutil.which("nvidia-smi")):
        return False
    return b"GPU 0" in subprocess.run([program, "--list-gpus"], capture_output=True).stdout


def select_device(device: torch.device) -> contextlib.AbstractContextManager:
    """Make a GPU the current one, which streams, graphs and NCCL go by."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 products are native. Emulated, they are slower than float32."""
    if device.type == "cuda":
        with select_device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def get_activation_budget(device: torch.device) -> int:
    """How many values of one layer's output to compute at a time."""
    if device.type == "cuda":
        return 2**25
    return 2**20


@contextlib.contextmanager
def fork_seeded_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the CPU's generator, and a GPU's, and restore the caller's afterward."""
    gpus = [device.index] if device and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[n] for n in gpus),
        ):
            generator.manual_seed(seed % 2**63)
        yield
