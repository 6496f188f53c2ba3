"""One optimization step, as a single CUDA graph on a GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from gon.config import Schedule
from gon.optimization.backend import Backend
from gon.optimization.cuda_graph import CaptureFailed, capture_graphs
from gon.optimization.distributed import DistributedContext
from gon.optimization.optimizer import Optimizer
from gon.utils.messages import log_message


@dataclass(frozen=True)
class Task:
    """What to train. Random numbers come from torch's own generators, seeded for each step."""

    module: nn.Module
    sample_batch: Callable[[], tuple[Tensor | None, ...]]
    """The whole batch. Each rank takes its shard of every tensor's first axis."""
    loss: Callable[..., Tensor]
    prefetch: Callable[[], None] = lambda: None
    """Work on the host that must precede `sample_batch`, which a CUDA graph could not replay."""
    baseline_loss: float = -math.inf
    """A trivial model's loss, which divergence is measured against."""


class TrainingStep:
    """Holds no reference to itself, so its graphs and data are freed as soon as it is dropped."""

    def __init__(
        self,
        task: Task,
        schedule: Schedule,
        backend: Backend,
        context: DistributedContext = DistributedContext(),
    ) -> None:
        self.task, self.seed, self.context = task, schedule.seed, context
        self.optimizer = Optimizer(dict(task.module.named_parameters()), schedule, backend.dtype)
        self.device = self.optimizer.count.device
        weights: dict[str, Tensor] = task.module.state_dict(prefix="weights.")
        self.tensors = weights | self.optimizer.get_state()
        context.broadcast(self.tensors.values())  # a user's decoder starts differently on each
        self.lr = torch.zeros_like(self.optimizer.count)
        # The loss is appended to the gradient, so that ranks exchange one message a step.
        self.gradient = self.lr.new_zeros(len(self.optimizer.momentum) + 1)
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self._needs_capture = backend.cuda_graph
        self._update: Callable[[Tensor, Tensor], None] = self.optimizer.update
        if self.device.type == "cuda":
            self._update = backend.wrap(self._update)

    def __call__(self, index: int, lr: float) -> Tensor:
        """Take a step. The loss that it returns is overwritten by the next."""
        if self._needs_capture:
            self._capture()
        seed = int(np.random.SeedSequence([self.seed, index]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        self.lr.fill_(lr)
        self.task.prefetch()
        first, *rest = [graph.replay for graph in self.graphs] or self._get_stages()
        first()
        for stage in rest:
            self.context.average(self.gradient)
            stage()
        return self.gradient[-1]

    def get_state(self) -> dict[str, Tensor]:
        """The weights and the optimizer's state, by name."""
        return {name: tensor.clone() for name, tensor in self.tensors.items()}

    def load_state(self, state: dict[str, Tensor]) -> None:
        """In place, since a captured graph holds the tensors' addresses."""
        for name, tensor in self.tensors.items():
            tensor.copy_(state[name])

    def _get_stages(self) -> list[Callable[[], object]]:
        """Ranks exchange between two stages, where NCCL's watchdog can detect a dead rank."""
        if self.context.world_size > 1:
            return [self._compute_gradient, self._apply_gradient]
        return [lambda: (self._compute_gradient(), self._apply_gradient())]  # type: ignore[func-returns-value]

    def _compute_gradient(self) -> None:
        with torch.enable_grad():
            loss = self.task.loss(*map(self.context.shard, self.task.sample_batch()))
        gradients = torch.autograd.grad(loss, self.optimizer.parameters, materialize_grads=True)
        torch.cat([tensor.detach().flatten() for tensor in (*gradients, loss)], out=self.gradient)

    def _apply_gradient(self) -> None:
        self._update(self.gradient[:-1], self.lr)

    def _capture(self) -> None:
        """The warmup compiles, and its steps are undone."""
        state, self._needs_capture = self.get_state(), False
        try:
            self.graphs = capture_graphs(*self._get_stages())
        except CaptureFailed as error:
            log_message(f"Training without a CUDA graph, since capture failed ({error})")
        finally:
            self.load_state(state)
