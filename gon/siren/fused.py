"""A SIREN's loss and all its gradients in one pass, a few rows at a time.

Autograd would keep every activation of the batch until the backward pass. Here a chunk goes
forward and straight back while it is still in cache, and only its gradients are kept.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gon.loss import Loss
from gon.optimization.backend import Backend
from gon.siren.passes import Weights, apply_head, backward_pass, forward_pass
from gon.utils.devices import get_activation_budget


class Rows(NamedTuple):
    """What to score. A row is one cell of one example."""

    shifts: Tensor  # (rows, depth, width): each layer's bias, with the latent's term
    coords: Tensor  # (rows, points, axes)
    targets: Tensor  # (rows, points, C)
    weight: Tensor | None  # of each target


def compute_fused_loss(weights: Weights, rows: Rows, loss: Loss, backend: Backend) -> Tensor:
    """`loss.compute_total`, differentiable once in the weights and the shifts."""
    shifts, device = rows.shifts, rows.shifts.device
    max_rows = max(1, get_activation_budget(device) // (rows.coords.shape[1] * shifts.shape[-1]))
    # Equal chunks compile once.
    divisors = (n for n in range(max_rows, max_rows // 2, -1) if len(shifts) % n == 0)
    row_count = next(divisors, max_rows)
    totals: list[Tensor] = []
    shift_gradients = []
    with torch.no_grad():
        reduced = weights.to(backend.dtype or shifts.dtype)
        for start in range(0, len(shifts), row_count):
            chunk = [None if x is None else x[start : start + row_count].detach() for x in rows]
            shift_gradient, chunk_totals = backend.run(_differentiate_chunk, reduced, loss, *chunk)
            shift_gradients.append(shift_gradient)
            if totals:
                torch._foreach_add_(totals, chunk_totals)
            totals = totals or chunk_totals
    inputs = [shifts, weights.first, *weights.hidden, weights.head, weights.head_bias]
    gradients = [torch.cat(shift_gradients), *totals[1:]]
    return _PrecomputedGradients.apply(totals[0], gradients, *inputs)


def _differentiate_chunk(
    weights: Weights,
    loss: Loss,
    shifts: Tensor,
    coords: Tensor,
    targets: Tensor,
    weight: Tensor | None,
) -> tuple[Tensor, list[Tensor]]:
    """The gradient in the shifts; then the loss, and its gradient in each weight."""
    phases, sines = zip(*forward_pass(weights, coords, shifts))
    output = apply_head(weights, sines[-1])
    gradient = loss.differentiate_total(output, targets, weight)
    reduced = gradient.to(weights.head.dtype)
    gradients = backward_pass(weights, list(phases), reduced)
    layers = zip([*gradients, reduced], [coords.to(reduced.dtype), *sines])
    matrices = [delta.flatten(0, 1).T @ inputs.flatten(0, 1) for delta, inputs in layers]
    totals = [loss.compute_total(output, targets, weight), *matrices, gradient.sum((0, 1))]
    shift_gradient = torch.stack([phase_gradient.sum(1) for phase_gradient in gradients], 1)
    return shift_gradient.to(shifts.dtype), [total.to(shifts.dtype) for total in totals]


class _PrecomputedGradients(torch.autograd.Function):
    """Joins a scalar whose gradients are already known to the graph of its inputs."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(ctx.gradients, scale)
