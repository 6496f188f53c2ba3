"""Pixel coordinates and resampling."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate

BACK_PROJECTION_STEPS = 2


def coordinate_grid(
    size: Sequence[int],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The (points, axes) coordinates of each pixel's center, in the flattened array's order.

    Point i of n lies at (2i + 1) / n - 1, so that every resolution covers (-1, 1).

    Example:
        >>> gon.coordinate_grid((1, 2)).tolist()
        [[0.0, -0.5], [0.0, 0.5]]
    """
    axes = [torch.linspace(1 / n - 1, 1 - 1 / n, n, device=device, dtype=dtype) for n in size]
    return torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1).reshape(-1, len(size))


def resample(signals: Tensor, size: Sequence[int], cubic: bool = False) -> Tensor:
    """(N, C, *any) to (N, C, *size): area averages to shrink, linear interpolation to grow.

    Images grow more smoothly if `cubic`, but may then leave their range.
    """
    smaller = tuple(map(min, signals.shape[2:], size))
    if smaller != signals.shape[2:]:
        signals = interpolate(signals, smaller, mode="area")
    if smaller != tuple(size):
        mode = ("linear", "bicubic" if cubic else "bilinear", "trilinear")[len(size) - 1]
        signals = interpolate(signals, tuple(size), mode=mode)
    return signals


def resample_consistently(signals: Tensor, size: Sequence[int]) -> Tensor:
    """Cubic `resample`, with back-projection, so that upsampling preserves each pixel's mean."""
    result = resample(signals, size, cubic=True)
    if any(new > old for new, old in zip(size, signals.shape[2:])):
        for _ in range(BACK_PROJECTION_STEPS):
            result = result + resample(signals - resample(result, signals.shape[2:]), size, True)
    return result
