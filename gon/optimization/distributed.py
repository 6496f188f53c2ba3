"""The processes that `torchrun` started. In a single process, every operation is a no-op."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gon.utils.devices import resolve_device, select_device
from gon.utils.errors import GonError, summarize_error

MAIN_RANK_TIMEOUT = timedelta(days=7)  # a dead rank is still detected at once, by its socket


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1
    object_group: Any = None
    """For waiting on the main rank's work, such as a prior. NCCL times out after ten minutes."""

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that writes files and logs."""
        return self.rank == 0

    def shard(self, batch: Tensor | None) -> Tensor | None:
        return None if batch is None else batch.chunk(self.world_size)[self.rank]

    def average(self, values: Tensor) -> Tensor:
        """In place, on the training device."""
        if self.world_size > 1:
            with _translate_rank_errors():
                dist.all_reduce(values)
            values /= self.world_size
        return values

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.world_size > 1 else ():
            with _translate_rank_errors():
                dist.broadcast(tensor, 0)

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, in rank order, with no timeout."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            with _translate_rank_errors():
                dist.all_gather_object(values, value, self.object_group)
        return values

    def wait(self) -> None:
        self.gather(None)


@contextlib.contextmanager
def join_process_group(device_name: str) -> Iterator[tuple[DistributedContext, torch.device]]:
    """Join the other ranks, if there are any, and make this one's GPU the current one."""
    is_distributed = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if is_distributed and str(device_name) != "cpu" and torch.cuda.is_available():
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        gpu_count = torch.cuda.device_count()
        if local_size > gpu_count:
            raise GonError(
                f"{local_size} ranks cannot share {gpu_count} GPU(s); lower --nproc-per-node"
            )
        device_name = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    device = resolve_device(device_name)
    with select_device(device), contextlib.ExitStack() as stack:
        yield _connect(device, stack) if is_distributed else DistributedContext(), device


def _connect(device: torch.device, stack: contextlib.ExitStack) -> DistributedContext:
    backend = "nccl" if device.type == "cuda" else "gloo"
    try:
        if not dist.is_initialized():
            dist.init_process_group(backend)
            stack.callback(dist.destroy_process_group)
        dist.all_reduce(torch.zeros(1, device=device))  # NCCL connects at its first use
        backend = "gloo"
        object_group = dist.new_group(backend="gloo", timeout=MAIN_RANK_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise GonError(
            f"the ranks could not connect through {backend}; on several hosts, set "
            f"{backend.upper()}_SOCKET_IFNAME to the network interface: {cause}"
        ) from error
    return DistributedContext(dist.get_rank(), dist.get_world_size(), object_group)


@contextlib.contextmanager
def _translate_rank_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise GonError(
            f"another rank stopped, or its connection did ({summarize_error(error)}); "
            "--resume continues from the last checkpoint"
        ) from error
