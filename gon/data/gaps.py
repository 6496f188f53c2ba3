"""Interpolating missing values. `observed` is boolean, in the shape of the signals."""

import math

from torch import Tensor
from torch.nn.functional import interpolate

from gon.utils.coordinates import resample

TINY = 1e-12


def _pool_weighted(values: Tensor, weights: Tensor, size: list[int]) -> tuple[Tensor, Tensor]:
    pooled_weights = resample(weights, size)
    return resample(values * weights, size) / pooled_weights.clamp_min(TINY), pooled_weights


def fill_smoothly(signals: Tensor, observed: Tensor) -> Tensor:
    """Fill each gap from the finest level of a mean pyramid that has observations there."""
    levels = [(signals.where(observed, 0.0), observed.to(signals.dtype))]
    while max(size := levels[-1][0].shape[2:]) > 1:
        levels.append(_pool_weighted(*levels[-1], [(length + 1) // 2 for length in size]))
    filled = levels.pop()[0]
    for means, weights in reversed(levels):
        confidence = weights * math.sqrt(signals[0, 0].numel() / means[0, 0].numel())
        filled = resample(filled, means.shape[2:]).lerp(means, confidence.clamp(max=1))
    return filled


def resample_with_gaps(signals: Tensor, size: tuple[int, ...]) -> Tensor:
    """`resample` for signals with NaNs. An output is NaN only if all of its inputs are."""
    if signals.shape[2:] == size or not signals.sum().isnan():
        return resample(signals, size)
    observed, pooled_size = ~signals.isnan(), list(map(min, signals.shape[2:], size))
    means, weights = _pool_weighted(signals.where(observed, 0), observed.to(signals), pooled_size)
    if means.shape[2:] != size:
        means = resample(fill_smoothly(means, weights > 0), size)
        weights = interpolate(weights, size, mode="nearest-exact")
    return means.where(weights > 0, math.nan)
