"""The derivatives of a sampled signal, as those of the cosine series through its points."""

import itertools
import math

import torch
from torch import Tensor


def differentiate(signal: Tensor, axis: int, order: int, factor: int) -> Tensor:
    """The derivative along `axis`, in (-1, 1) coordinates, on a grid `factor` times as fine."""
    length, rows = signal.shape[axis], signal.movedim(axis, -1)
    radians = math.pi / 2 * torch.arange(length + 1, device=signal.device, dtype=signal.dtype)
    # The phase shift: the finer grid's first center lies nearer to the edge.
    response = torch.exp(1j * radians * (1 / factor - 1) / length) * 1j**order * radians**order
    spectrum = torch.fft.rfft(torch.cat([rows, rows.flip(-1)], -1)) * response
    rows = factor * torch.fft.irfft(spectrum, 2 * factor * length)[..., : factor * length]
    return rows.movedim(-1, axis)


def gradient_field(signal: Tensor, factor: int = 2, order: int = 1) -> Tensor:
    """(C, *size) to (C, axes, *finer size): a network would drift between the original points."""
    fields = dict.fromkeys(range(1, signal.ndim), signal)
    for component, axis in itertools.product(fields, fields):
        axis_order = order if axis == component else 0
        fields[component] = differentiate(fields[component], axis, axis_order, factor)
    return torch.stack([*fields.values()], 1)


def laplacian_field(signal: Tensor, factor: int = 2) -> Tensor:
    """(C, *size) to (C, *finer size)."""
    return gradient_field(signal, factor, order=2).sum(1)
