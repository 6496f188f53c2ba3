"""Which dimensions of a flat latent describe which part of the signal."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gon.config import ModelConfig
from gon.utils.errors import GonError, format_option, format_shape


class Layout:
    """A signal of `size`, divided into a `grid` of equal cells with `cell_dim` dimensions each.

    A global latent is a grid of one cell. A latent of two levels has `global_dim` dimensions
    before its grid. If the cells do not divide the signal, it is padded evenly on both sides.
    A crop or a tile has a layout of its own, whose `parent` is the model's.
    """

    def __init__(
        self,
        size: Sequence[int],
        grid: Sequence[int],
        cell_dim: int = 0,
        global_dim: int = 0,
        parent: "Layout | None" = None,
    ) -> None:
        self.size, self.grid, self.parent = tuple(size), tuple(grid), parent
        self.cell_count, self.cell_dim, self.global_dim = math.prod(grid), cell_dim, global_dim
        self.dim = global_dim + self.cell_count * cell_dim
        self.leading_dim = global_dim or self.dim  # the coarsest level's dimensions
        self.cell_size = tuple(-(-length // count) for length, count in zip(size, grid))
        self.padded_size = tuple(length * count for length, count in zip(self.cell_size, grid))
        excess = [padded - length for padded, length in zip(self.padded_size, size)]
        self.padding = [(total // 2, total - total // 2) for total in excess]
        self.radii = [int(count > 1) for count in (parent or self).grid]  # of a cell's neighborhood
        # For each neighbor, the slices of the padded grid that align it with every cell.
        self.neighbors = [
            [slice(start, start + count) for start, count in zip(corner, grid)]
            for corner in itertools.product(*(range(2 * radius + 1) for radius in self.radii))
        ]

    @classmethod
    def from_config(cls, config: ModelConfig) -> "Layout":
        size, grid, global_dim = config.size, config.grid, config.global_dim
        if any(count > length for count, length in zip(grid, size)):
            raise GonError(
                f"{format_option('grid')} {format_shape(grid)} has more cells than points"
            )
        cell_dim, remainder = divmod(config.latent_dim - global_dim, math.prod(grid))
        if cell_dim <= 0 or remainder:
            raise GonError(
                f"{format_option('latent_dim')} must be a multiple of the grid's {math.prod(grid)} "
                "cells" + f", plus global_dim={global_dim}" * bool(global_dim)
            )
        return cls(size, grid, cell_dim, global_dim)

    def for_size(self, size: Sequence[int]) -> "Layout":
        """The layout of the same cells that covers a crop or a tile of `size`."""
        if tuple(size) == self.size:
            return self
        axes = zip(size, self.size, self.grid, self.cell_size)
        return self._for_grid([n if new == old else -(-new // cell) for new, old, n, cell in axes])

    def for_latents(self, latents: Tensor) -> "Layout":
        """The layout of what `unflatten` returned."""
        return self if latents.ndim == 2 else self._for_grid(latents.shape[1:-1])

    def for_window(self, max_cells: int | None) -> "Layout":
        """The layout of a crop with at most `max_cells` along each axis."""
        axes = zip(self.size, self.cell_size)
        return self.for_size([min(length, cell * (max_cells or length)) for length, cell in axes])

    def _for_grid(self, grid: Sequence[int]) -> "Layout":
        axes = zip(grid, self.grid, self.size, self.cell_size)
        size = [length if new == old else new * cell for new, old, length, cell in axes]
        return Layout(size, grid, self.cell_dim, parent=self)

    def unflatten(self, latents: Tensor) -> Tensor:
        """A decoder's input: (N, K) for the model's own layout, else (N, *grid, cell_dim)."""
        return self.split(latents)[1] if self.parent else latents

    def check_latents(self, latents: Any) -> Tensor:
        latents = torch.as_tensor(latents)
        if latents.ndim != 2 or latents.shape[1] != self.dim:
            raise GonError(
                f"the model takes latents of (N, {self.dim}), not {tuple(latents.shape)}"
            )
        return latents

    def split(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Split (N, K) into its global part (N, global_dim) and its grid (N, *grid, cell_dim)."""
        cells = latents[:, self.global_dim :].unflatten(1, (*self.grid, -1))
        return latents[:, : self.global_dim], cells

    def without_grid(self, latents: Tensor) -> Tensor:
        """Zero the grid of latents of two levels."""
        return pad(latents[:, : self.global_dim], [0, self.dim - self.global_dim])

    def pad(self, signals: Tensor, mode: str = "constant") -> Tensor:
        widths = [width for pair in reversed(self.padding) for width in pair]
        return pad(signals, widths, mode) if any(widths) else signals

    def unpad(self, signals: Tensor) -> Tensor:
        inner = [slice(start, start + n) for (start, _), n in zip(self.padding, self.size)]
        return signals[:, :, *inner]

    def to_cells(self, signals: Tensor) -> Tensor:
        """(N, C, *size) to (N, cells, points, C), padded with zeros."""
        axis_count, lengths = len(self.size), itertools.chain(*zip(self.grid, self.cell_size))
        blocks = self.pad(signals).reshape(*signals.shape[:2], *lengths)
        end = 2 * axis_count + 2
        blocks = blocks.permute(0, *range(2, end, 2), *range(3, end, 2), 1)
        return blocks.reshape(-1, self.cell_count, math.prod(self.cell_size), signals.shape[1])

    def from_cells(self, values: Tensor) -> Tensor:
        """The inverse of `to_cells`."""
        axis_count, channels = len(self.size), values.shape[-1]
        blocks = values.reshape(-1, *self.grid, *self.cell_size, channels)
        order = itertools.chain(*((1 + axis, 1 + axis_count + axis) for axis in range(axis_count)))
        return self.unpad(blocks.permute(0, -1, *order).reshape(-1, channels, *self.padded_size))

    def select_points(self, values: Tensor, points: Tensor | None) -> Tensor:
        """Index (N, cells, points, C) by each example's (N, P) points, as (N * cells, P, C)."""
        if points is not None:
            values = values.take_along_dim(points[:, None, :, None], 2)
        return values.flatten(0, 1).contiguous()

    def gather_neighbors(self, latents: Tensor) -> Tensor:
        """Latents to (N, cells, neighbors * cell_dim), with zeros beyond the grid."""
        if not any(self.radii):
            return latents.flatten(1)[:, None]
        cells = self._pad_grid(latents.reshape(len(latents), *self.grid, self.cell_dim))
        return torch.cat([cells[:, *index] for index in self.neighbors], -1).flatten(1, -2)

    def scatter_neighbors(self, cotangents: Tensor) -> Tensor:
        """The transpose of `gather_neighbors`, which returns (N, K)."""
        chunks = self._pad_grid(cotangents.unflatten(1, self.grid)).chunk(len(self.neighbors), -1)
        terms = [chunk[:, *index] for chunk, index in zip(chunks, reversed(self.neighbors))]
        return sum(terms[1:], terms[0]).flatten(1)

    def _pad_grid(self, cells: Tensor) -> Tensor:
        return pad(cells, [0, 0] + [radius for radius in reversed(self.radii) for _ in range(2)])
