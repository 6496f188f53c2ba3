"""How a step is computed. These choices change its speed, and its result only by rounding."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gon.config import Schedule
from gon.utils.devices import has_bfloat16
from gon.utils.errors import GonError, summarize_error
from gon.utils.messages import log_message

# For each device type: eager FLOPS, eager seconds of overhead per step, and the seconds of training
# from which compiling is worthwhile. They are nominal, so that no choice depends on a clock.
NOMINAL_SPEEDS = {"cpu": (3e11, 0.003, 150), "cuda": (3e13, 0.001, 240)}
GPU_SPEEDUP = 50  # over a CPU, for sizing networks. Like the GPU's figures above, it is unmeasured


@dataclass(frozen=True)
class Backend:
    """Stored with the resume state, since a run is bit-identical only under the same choices."""

    compile: bool = False
    bfloat16: bool = False
    cuda_graph: bool = False
    threads: int = 0

    @property
    def dtype(self) -> torch.dtype | None:
        """The reduced precision, if any."""
        return torch.bfloat16 if self.bfloat16 else None

    def wrap[F: Callable[..., Any]](self, function: F) -> F:
        """Compile `function`, if this backend compiles."""
        return torch.compile(function, dynamic=False) if self.compile else function  # type: ignore[return-value]

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a module-level function, whose compiled form is cached between steps."""
        if torch.compiler.is_compiling() or not self.compile:
            return function(*arguments)
        return _wrap_once(self, function)(*arguments)

    def autocast(self, device: torch.device) -> torch.autocast:
        # A CUDA graph cannot capture autocast's cache of weights.
        return torch.autocast(device.type, torch.bfloat16, self.bfloat16, cache_enabled=False)


_wrap_once = functools.cache(Backend.wrap)


def check_device(device: torch.device) -> None:
    if device.type not in NOMINAL_SPEEDS:
        raise GonError(f"gon trains on cpu or cuda, not on {device.type}; call .cpu() on the model")


def choose_backend(schedule: Schedule, step_flops: float, device: torch.device) -> Backend:
    check_device(device)
    flops, overhead, min_seconds = NOMINAL_SPEEDS[device.type]
    seconds = schedule.steps and schedule.steps * (step_flops / flops + overhead)
    is_long = min(filter(None, (seconds, schedule.max_seconds))) >= min_seconds
    use_compile = is_long if schedule.compile == "auto" else schedule.compile == "on"
    is_auto = schedule.precision == "auto"
    return Backend(
        compile=use_compile and _can_compile(device),
        bfloat16=has_bfloat16(device) if is_auto else schedule.precision == "bfloat16",
        cuda_graph=schedule.cuda_graph == "auto" and device.type == "cuda",
        threads=torch.get_num_threads(),
    )


@functools.cache
def _can_compile(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(64, device=device))
    except Exception as error:
        log_message(f"Training without torch.compile, which fails here ({summarize_error(error)})")
        return False
    return True
