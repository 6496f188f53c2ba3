"""Stretching, cropping or padding a signal to a model's aspect ratio, and the inverse."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gon.config import Framing, per_axis

Size = Sequence[int]


def get_framed_size(size: Size, target: Size, framing: Framing) -> tuple[int, ...]:
    """The size after cropping or padding, at the signal's own resolution."""
    if framing == "stretch":
        return tuple(size)
    scale = {"crop": min, "pad": max}[framing](old / new for old, new in zip(size, target))
    return tuple(max(1, round(scale * length)) for length in target)


def undo_framing(
    render: Callable,
    input_size: Size,
    target: Size,
    framing: Framing,
    size: int | Size | None = None,
) -> Tensor:
    """Align the result of `render(size)` with its input. Cropped regions become NaN."""
    size, framed = resolve_size(size, input_size), get_framed_size(input_size, target, framing)
    render_size = tuple(max(1, round(f * s / i)) for f, s, i in zip(framed, size, input_size))
    return crop_or_pad(render(render_size), size)


def crop_or_pad(signals: Tensor, size: Size, fill: float = math.nan) -> Tensor:
    """Crop or pad symmetrically. Restoring the original size restores the alignment."""
    deltas = [new - old for new, old in zip(size, signals.shape[2:])]
    padding = [side for delta in deltas[::-1] for side in (int(delta / 2), delta - int(delta / 2))]
    return pad(signals, padding, value=fill) if any(deltas) else signals


def pad_replicate(signals: Tensor, size: Size) -> Tensor:
    """Extend the end of each axis to `size` with copies of the edge."""
    for axis, length in enumerate(size, start=2):
        if length > signals.shape[axis]:
            indices = torch.arange(length, device=signals.device)
            signals = signals.index_select(axis, indices.clamp(max=signals.shape[axis] - 1))
    return signals


def resolve_size(size: int | Size | None, input_size: Size) -> tuple[int, ...]:
    """An output's size. One number is the longest axis, and None is `input_size`."""
    if size is None or not np.size(size):
        return tuple(input_size)
    lengths = per_axis("size", size, len(input_size))
    if np.size(size) == len(input_size):
        return lengths
    scaled = (lengths[0] * length / max(input_size) for length in input_size)
    return tuple(math.ceil(length - 0.5) or min(1, lengths[0]) for length in scaled)


def limit_point_count(point_count: int, size: Size) -> list[int]:
    """Scale `size` down to about `point_count` points."""
    scale = min(1, point_count / math.prod(size)) ** (1 / len(size))
    return [math.ceil(length * scale) for length in size]
