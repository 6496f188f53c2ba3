"""The output basis of a SIREN that runs at a few anchors: overlapping windows of cosines.

Along one axis, anchor a owns `spacing` points, and its coefficients weight the functions

    window(t - a) * cos(pi k (t - a + padding) / length),   k = 0 ... length - 1

for length = spacing + 2 padding. The squares of the windows sum to 1, and what passes the signal's
edge is reflected, so on the pixel grid the functions are a tight frame: synthesize(analyze(x)) = x.

In the second half of a cell, t - a runs backward. Anchors that mirror each other then see similar
patches, such as a centered object's corners, and share what the network learns of them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gon.config import ModelConfig
from gon.latents import Layout
from gon.utils.errors import MAX_PARAMETERS, GonError, format_option, format_shape

OVERLAP = 2  # points on each side of a border over which windows cross; stored models need it
MAX_DENSE_VALUES = 2**15  # of an axis's matrix; a larger one is applied anchor by anchor
MAX_CACHED_VALUES = 2**22


class Axis(NamedTuple):
    trained_point_count: int
    point_count: int  # to evaluate, over the same interval
    anchor_count: int
    anchors_per_cell: int
    spacing: int


class AnchorBasis:
    """Maps between signals (N, C, *size) and coefficients (N * cells, anchors, C * functions).

    Each method takes the layout, since a model also runs on crops and tiles of its grid.
    """

    def __init__(self, config: ModelConfig) -> None:
        layout, anchors = Layout.from_config(config), config.anchors
        self.anchors = anchors  # along each axis of a cell
        self.spacing = [-(-length // count) for length, count in zip(layout.cell_size, anchors)]
        self.lengths = [spacing + 2 * _compute_padding(spacing) for spacing in self.spacing]
        for cell_length, count, cell_count, length in zip(
            layout.cell_size, anchors, layout.grid, self.lengths
        ):
            if count > cell_length or ((cell_count > 1 or config.native) and cell_length % count):
                raise GonError(
                    f"{format_option('anchors')} {format_shape(anchors)} does not divide a cell of "
                    f"{format_shape(layout.cell_size)} points"
                )
            if cell_count * count * length**2 > MAX_PARAMETERS:
                raise GonError(
                    f"{format_option('anchors')} {format_shape(anchors)} is too few for this size"
                )
        # From (N, *grid, *anchors, C, *lengths) to N, C, then (cell, anchor, length) for each axis.
        axes = len(anchors)
        per_axis = [(1 + axis, 1 + axes + axis, 2 + 2 * axes + axis) for axis in range(axes)]
        self._order = [0, 1 + 2 * axes, *(dim for dims in per_axis for dim in dims)]

    def get_anchor_coords(self, reference_tensor: Tensor) -> Tensor:
        """(anchors, axes): the first corner of each anchor's points, in a cell's [-1, 1]."""
        return _get_constant(_make_anchor_coords, self.anchors, reference_tensor)

    def synthesize(
        self, coefficients: Tensor, layout: Layout, size: Sequence[int] | None = None
    ) -> Tensor:
        """The sum of the weighted functions at the pixel centers of `size`."""
        channels = coefficients.shape[-1] // math.prod(self.lengths)
        values = coefficients.reshape(-1, *layout.grid, *self.anchors, channels, *self.lengths)
        counts = map(math.prod, zip(layout.grid, self.anchors, self.lengths))
        values = values.permute(self._order).reshape(-1, channels, *counts)
        return self._transform(values, layout, size or layout.size, is_synthesis=True).contiguous()

    def analyze(self, signals: Tensor, layout: Layout) -> Tensor:
        """The transpose of `synthesize`: the coefficients of least norm that give `signals`."""
        values = self._transform(signals, layout, layout.size, is_synthesis=False)
        counts = (n for lengths in zip(layout.grid, self.anchors, self.lengths) for n in lengths)
        values = values.reshape(-1, signals.shape[1], *counts)
        values = values.permute([self._order.index(dim) for dim in range(values.ndim)])
        return values.reshape(len(signals) * layout.cell_count, math.prod(self.anchors), -1)

    def evaluate_between_pixels(
        self, signals: Tensor, layout: Layout, size: Sequence[int]
    ) -> Tensor:
        """The field that equals `signals` on the pixel grid, at the pixel centers of `size`.

        Overlapping windows are redundant: many coefficients give the same pixels, and training
        cannot tell them apart. Those of least norm have no ripple at the anchors' borders.
        """
        covered = [*map(math.prod, zip(layout.grid, self.anchors, self.spacing))]
        excess = [total - length for total, length in zip(covered, layout.size)]
        widths = [width for n in reversed(excess) for width in (n // 2, n - n // 2)]
        coefficients = self.analyze(pad(signals, widths, "replicate"), Layout(covered, layout.grid))
        return self.synthesize(coefficients, layout, size)

    def _transform(
        self, values: Tensor, layout: Layout, size: Sequence[int], is_synthesis: bool
    ) -> Tensor:
        """Apply each axis's functions, or their transpose, to (N, C, *any), from the last axis."""
        for dim in reversed(range(len(size))):
            count, spacing = layout.grid[dim] * self.anchors[dim], self.spacing[dim]
            axis = Axis(layout.size[dim], size[dim], count, self.anchors[dim], spacing)
            if size[dim] * count * self.lengths[dim] <= MAX_DENSE_VALUES:
                matrix = _get_constant(_make_matrix, axis, values)
                values = values @ (matrix.T if is_synthesis else matrix)
            else:
                is_small = count * self.lengths[dim] ** 2 <= MAX_CACHED_VALUES
                use_cache = is_small and size[dim] == layout.size[dim]
                indices, functions = _get_constant(_sample_functions, axis, values, use_cache)
                if is_synthesis:
                    blocks = values.unflatten(-1, (count, -1))
                    patches = torch.einsum("...ak,apk->...ap", blocks, functions).flatten(-2)
                    values = patches.new_zeros(*patches.shape[:-1], size[dim])
                    values = values.index_add(-1, indices.flatten(), patches)
                else:
                    patches = values[..., indices]
                    values = torch.einsum("...ap,apk->...ak", patches, functions).flatten(-2)
            values = values.movedim(-1, 2)
        return values


def _get_constant[A, T](
    function: Callable[[A, torch.device, torch.dtype], T],
    argument: A,
    reference_tensor: Tensor,
    use_cache: bool = True,
) -> T:
    arguments = argument, reference_tensor.device, reference_tensor.dtype
    if use_cache and not torch.compiler.is_compiling():
        return _call_once(function, *arguments)
    return function(*arguments)


@functools.cache  # never evicted: a CUDA graph holds the tensors' addresses
def _call_once(function: Callable[..., Any], *arguments: Any) -> Any:
    with torch.inference_mode(False):
        return function(*arguments)


def _make_anchor_coords(counts: Sequence[int], device: torch.device, dtype: torch.dtype) -> Tensor:
    axes = [torch.arange(count, device=device, dtype=dtype) * (2 / count) - 1 for count in counts]
    return torch.stack(torch.meshgrid(axes, indexing="ij"), -1).view(-1, len(counts))


def _compute_padding(spacing: int) -> int:
    return min(OVERLAP, -(-spacing // 2))


def _make_matrix(axis: Axis, device: torch.device, dtype: torch.dtype) -> Tensor:
    """(points, anchors * length): every function at every point."""
    indices = torch.arange(axis.point_count, device=device, dtype=torch.float64)[None]
    return _evaluate_functions(axis, indices).transpose(0, 1).flatten(1).to(dtype)


def _sample_functions(
    axis: Axis, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The (anchors, points) indices within each window, and its functions there."""
    padding, zoom = _compute_padding(axis.spacing), axis.point_count / axis.trained_point_count
    overhang = (axis.anchor_count * axis.spacing - axis.trained_point_count) // 2
    starts = axis.spacing * torch.arange(axis.anchor_count, device=device, dtype=torch.float64)
    first = ((starts[:, None] - padding - overhang) * zoom - 0.5).ceil()
    indices = first + torch.arange(math.ceil((axis.spacing + 2 * padding) * zoom), device=device)
    clamped = indices.clamp(0, axis.point_count - 1)
    functions = _evaluate_functions(axis, indices) * (clamped == indices)[..., None]
    return clamped.long(), functions.to(dtype)


def _evaluate_functions(axis: Axis, indices: Tensor) -> Tensor:
    """(anchors, points, length), at the (anchors or 1, points) indices of pixel centers."""
    spacing, padding = axis.spacing, _compute_padding(axis.spacing)
    length, covered = spacing + 2 * padding, axis.anchor_count * spacing

    def compute_ramp(offsets: Tensor) -> Tensor:  # Vorbis's window, whose slope is continuous
        fraction = (offsets / min(2 * OVERLAP, spacing) + 0.5).clamp(0, 1)
        return torch.sin(math.pi / 2 * torch.sin(math.pi / 2 * fraction).square())

    positions = (indices + 0.5) * (axis.trained_point_count / axis.point_count)
    positions = positions + (covered - axis.trained_point_count) // 2
    anchors = torch.arange(axis.anchor_count, device=indices.device)[:, None]
    offsets = torch.stack([positions, -positions, 2 * covered - positions]) - spacing * anchors
    window = compute_ramp(offsets) * compute_ramp(spacing - offsets)
    is_forward = 2 * (anchors % axis.anchors_per_cell) < axis.anchors_per_cell
    angles = math.pi / length * (offsets.where(is_forward, spacing - offsets) + padding)
    orders = torch.arange(length, device=indices.device, dtype=indices.dtype)
    cosines = torch.cos(angles[..., None] * orders) * ((1 + orders.sign()) / length).sqrt()
    return (window[..., None] * cosines).sum(0)
