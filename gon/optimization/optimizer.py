"""Muon on the weight matrices and Adam on the rest, as one update of one flat vector."""

import itertools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from gon.config import Schedule

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al. (2024)
ITERATIONS = 5
MIN_GRAM_ASPECT = 16  # from this aspect ratio, iterate on the Gram matrix
MIN_MUON_DIM = 8  # thinner matrices, such as those of the first and last layers, are left to Adam


def orthogonalize(matrices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Push the singular values of a batch of matrices toward 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype).mT
    linear, cubic, quintic = NEWTON_SCHULZ
    norms = matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
    if matrices.shape[2] >= MIN_GRAM_ASPECT * matrices.shape[1]:
        # The same steps on the small Gram matrix, which needs full precision.
        x = matrices / norms
        gram, identity = x @ x.mT, torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
        total = identity
        for _ in range(ITERATIONS):
            step = torch.baddbmm(linear * identity + cubic * gram, gram, gram, alpha=quintic)
            total, gram = step @ total, step @ gram @ step
        return total @ x
    x = (matrices / norms).to(dtype or matrices.dtype).contiguous()
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, polynomial, x, beta=linear)
    return x.to(matrices.dtype)


class Optimizer:
    """Unlike torch.optim's, it batches equal matrices and keeps every number on the device."""

    def __init__(
        self, named_parameters: Mapping[str, Tensor], schedule: Schedule, dtype: torch.dtype | None
    ) -> None:
        use_muon, weight_decay = schedule.optimizer == "muon", schedule.weight_decay

        def get_matrix_shape(parameter: Tensor) -> tuple[int, ...]:
            shape = (len(parameter), parameter[0].numel()) if parameter.ndim > 1 else (0,)
            return shape if use_muon and min(shape) >= MIN_MUON_DIM else ()

        # Adam's come first, and then the matrices, with equal shapes side by side.
        trainable = (name for name, tensor in named_parameters.items() if tensor.requires_grad)
        self.names = sorted(trainable, key=lambda name: get_matrix_shape(named_parameters[name]))
        self.parameters = [named_parameters[name] for name in self.names]
        self.groups = [
            (shape, sum(parameter.numel() for parameter in group))
            for shape, group in itertools.groupby(self.parameters, key=get_matrix_shape)
        ]
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.betas = (0.9, 0.99 if use_muon else 0.999)
        self.dtype, self.weight_decay = dtype, weight_decay
        self.decayed = [p for p in self.parameters if weight_decay and get_matrix_shape(p)]
        reference_tensor = self.parameters[0].detach()
        self.momentum = reference_tensor.new_zeros(sum(self.sizes))
        self.variance = reference_tensor.new_zeros(sum(n for shape, n in self.groups if not shape))
        self.count = reference_tensor.new_zeros(())

    def get_state(self) -> dict[str, Tensor]:
        """Views of the flat vectors, under the names of their parameters."""
        state, ends = {"count": self.count}, itertools.accumulate(self.sizes)
        for name, size, end in zip(self.names, self.sizes, ends):
            state[f"momentum.{name}"] = self.momentum[end - size : end]
            if end <= len(self.variance):
                state[f"variance.{name}"] = self.variance[end - size : end]
        return state

    @torch.no_grad()
    def update(self, gradient: Tensor, lr: Tensor) -> None:
        """`gradient` is flat, in the order of `parameters`."""
        self.count += 1
        sizes = [size for _, size in self.groups]
        chunks = zip(self.groups, gradient.split(sizes), self.momentum.split(sizes))
        directions = [
            self._step_muon(chunk, momentum, shape) if shape else self._step_adam(chunk, momentum)
            for (shape, _), chunk, momentum in chunks
        ]
        updates = (torch.cat(directions) * lr).split(self.sizes)
        if self.decayed:
            torch._foreach_mul_(self.decayed, 1 - self.weight_decay * lr)
        torch._foreach_sub_(self.parameters, list(map(Tensor.view_as, updates, self.parameters)))

    def _step_adam(self, gradient: Tensor, momentum: Tensor) -> Tensor:
        beta1, beta2 = self.betas
        momentum.lerp_(gradient, 1 - beta1)
        self.variance.lerp_(gradient.square(), 1 - beta2)
        deviation = (self.variance / (1 - beta2**self.count)).sqrt()
        return momentum / (1 - beta1**self.count) / (deviation + 1e-8)

    def _step_muon(self, gradient: Tensor, momentum: Tensor, shape: tuple[int, ...]) -> Tensor:
        momentum.lerp_(gradient, 1 - MOMENTUM)
        nesterov = gradient.lerp(momentum, MOMENTUM).view(-1, *shape)
        # Scaled to the typical size of Adam's update, so that one rate serves both.
        return 0.2 * math.sqrt(max(shape)) * orthogonalize(nesterov, self.dtype).flatten()
