"""A SIREN's forward and backward passes, written out for the fast paths.

The shared origin and the fused training step are built from these. `Siren.forward` is the
reference form, which tests compare them with.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv2d

# Least-squares polynomials in the fraction of a turn: the sine's, then the cosine's. Over the
# whole turn they are good to 5e-5 for bfloat16, and to 1e-7 for float32.
POLYNOMIALS = {
    torch.bfloat16: (
        (6.283054, -41.331121, 81.365468, -74.470789, 32.768526),
        (0.999959, -19.730941, 64.671404, -82.390524, 45.620407),
    ),
    torch.float32: (
        (6.28318279, -41.3414194, 81.5961388, -76.5796879, 41.2037436, -12.2688599),
        (0.999999989, -19.7392045, 64.9391175, -85.4501395, 60.167631, -25.9675992, 6.52865816),
    ),
}
# MKL leaves AVX-512 unused on AMD processors, where oneDNN is twice as fast.
PREFER_ONEDNN = bool(torch.cpu.get_capabilities().get("avx512_f"))


class Weights(NamedTuple):
    """A SIREN's effective weights. The head's dtype is the one that the layers compute in."""

    first: Tensor  # (width, axes), never reduced: bfloat16 would merge neighboring points
    hidden: list[Tensor]
    head: Tensor
    head_bias: Tensor

    def to(self, dtype: torch.dtype) -> "Weights":
        hidden = [weight.to(dtype) for weight in self.hidden]
        return Weights(self.first, hidden, self.head.to(dtype), self.head_bias)


def apply_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """rows @ weight.T"""
    use_matmul = rows.is_cuda or rows.dtype != torch.float32 or torch.compiler.is_exporting()
    if use_matmul or not PREFER_ONEDNN or min(weight.shape) < 32 or rows.numel() < 2**16:
        return rows @ weight.T
    # A 1x1 convolution goes to oneDNN. Dilation changes nothing in it, but without it, torch
    # falls back to MKL on one thread.
    image = rows.reshape(1, 1, -1, rows.shape[-1]).permute(0, 3, 1, 2)
    result = conv2d(image, weight.contiguous()[:, :, None, None], dilation=2)
    return result.permute(0, 2, 3, 1).reshape(*rows.shape[:-1], -1)


def _compute_sinusoid(phase: Tensor, dtype: torch.dtype, is_sine: bool) -> Tensor:
    """The sine or cosine. Compiled, a polynomial is faster, and within rounding of it."""
    if not (torch.compiler.is_compiling() and dtype in POLYNOMIALS):
        return (phase.sin() if is_sine else phase.cos()).to(dtype)
    turn = phase.float() * (0.5 / math.pi)
    turn = turn - turn.round()
    square = turn * turn
    *lower, highest = POLYNOMIALS[dtype][0 if is_sine else 1]
    total = torch.full_like(turn, highest)
    for coefficient in reversed(lower):
        total = total * square + coefficient
    return (total * turn if is_sine else total).to(dtype)


def forward_pass(
    weights: Weights, coords: Tensor, shifts: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each layer's phase and sine, for (..., points, axes) and (..., depth, width)."""
    dtype = weights.head.dtype
    phase, *later = shifts.unsqueeze(-2).unbind(-3)
    # Not a matrix product: this fuses with the sine, and TF32 cannot round it.
    for position, weight in zip(coords.split(1, -1), weights.first.T.contiguous()):
        phase = torch.addcmul(phase, position, weight)
    sine = _compute_sinusoid(phase, dtype, is_sine=True)
    yield phase, sine
    for weight, shift in zip(weights.hidden, later):
        phase = apply_linear(sine, weight) + shift.to(dtype)
        sine = _compute_sinusoid(phase, dtype, is_sine=True)
        yield phase, sine


def apply_head(weights: Weights, sine: Tensor) -> Tensor:
    return sine @ weights.head.T + weights.head_bias


def tangent_pass(weights: Weights, phases: Sequence[Tensor], directions: Tensor) -> Tensor:
    """The (K, points, outputs) derivatives along (K, layers, width) changes of the first shifts."""
    dtype = weights.head.dtype
    tangent, *later = directions.to(dtype).unsqueeze(-2).unbind(-3)
    for layer, (phase, next_weight) in enumerate(zip(phases, [*weights.hidden, weights.head])):
        tangent = apply_linear(tangent * _compute_sinusoid(phase, dtype, False), next_weight)
        if layer < len(later):
            tangent = tangent + later[layer]
    return tangent


def backward_pass(weights: Weights, phases: list[Tensor], gradient: Tensor) -> list[Tensor]:
    """A function's gradient in each layer's phase, from its gradient in the output."""
    gradients = []
    for phase, next_weight in zip(phases[::-1], [weights.head, *weights.hidden[::-1]]):
        cosine = _compute_sinusoid(phase, next_weight.dtype, is_sine=False)
        gradient = apply_linear(gradient, next_weight.T) * cosine
        gradients.append(gradient)
    return gradients[::-1]
