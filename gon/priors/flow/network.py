"""The network of a flow: residual blocks on a grid of cells, which may be just one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

HARMONICS = 16
CONDITION_WIDTH, CONDITION_CELL_DIM = 128, 16


class VelocityNetwork(nn.Module):
    """(N, cells, input_dim) to (N, cells, output_dim), given a time, a label and a condition."""

    def __init__(
        self,
        grid: Sequence[int],
        input_dim: int,
        output_dim: int,
        width: int,
        depth: int,
        label_count: int,
        condition_dim: int,
    ) -> None:
        super().__init__()
        self.grid, cell_count = tuple(grid), math.prod(grid)
        self.input_projection = nn.Linear(input_dim, width)
        self.position_embedding = nn.Parameter(torch.zeros(cell_count * width))
        self.label = nn.Embedding(label_count, width)
        self.time = nn.Linear(2 * HARMONICS, width)
        self.blocks = nn.ModuleList(ResidualBlock(grid, width) for _ in range(depth))
        self.output_projection = nn.Linear(width, output_dim)
        nn.init.zeros_(self.output_projection.weight)
        nn.init.zeros_(self.output_projection.bias)
        if condition_dim:
            self.condition_encoder = nn.Sequential(
                nn.Linear(condition_dim, CONDITION_WIDTH),
                nn.SiLU(),
                nn.Linear(CONDITION_WIDTH, width),
            )
            self.to_cells = nn.Sequential(
                nn.SiLU(),
                nn.Linear(width, cell_count * CONDITION_CELL_DIM),
                nn.Unflatten(1, (cell_count, CONDITION_CELL_DIM)),
                nn.Linear(CONDITION_CELL_DIM, width),
            )

    def forward(
        self, cells: Tensor, times: Tensor, labels: Tensor, condition: Tensor | None
    ) -> Tensor:
        """A label of -1 means no label."""
        angles = times[:, None] * (1 + torch.arange(HARMONICS, device=times.device))
        context = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        context = context + self.label(labels.clamp(min=0)) * (labels >= 0)[:, None]
        hidden = self.input_projection(cells)
        hidden = hidden + self.position_embedding.view(hidden.shape[1:]).to(hidden.dtype)
        if condition is not None:
            embedding = self.condition_encoder(condition)
            context, hidden = context + embedding, hidden + self.to_cells(embedding)
        context = silu(context)
        for block in self.blocks:
            hidden = block(hidden, context)
        return self.output_projection(hidden).to(cells.dtype)


class ResidualBlock(nn.Module):
    """Each cell sees its neighbors, and the mean of all cells. For one cell, that is an MLP."""

    def __init__(self, grid: Sequence[int], width: int) -> None:
        super().__init__()
        self.grid = tuple(grid)
        self.modulate = nn.Linear(width, 2 * width)
        self.global_mix = nn.Linear(width, width) if math.prod(grid) > 1 else None
        self.mix: nn.Module = nn.Linear(width, width)
        if self.global_mix is not None:
            padding = [length // 2 for length in get_kernel_size(grid)]
            convolution = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(grid) - 1]
            self.mix = convolution(width, width, get_kernel_size(grid), padding=padding)  # type: ignore[arg-type]
        self.project = nn.Linear(width, width)
        nn.init.zeros_(self.modulate.weight)

    def forward(self, hidden: Tensor, context: Tensor) -> Tensor:
        gain, bias = self.modulate(context)[:, None].chunk(2, -1)
        normed = torch.addcmul(bias, layer_norm(hidden, hidden.shape[-1:]), 1 + gain)
        if self.global_mix is None:
            return hidden + self.project(silu(self.mix(normed)))
        mixed = self.mix(normed.unflatten(1, self.grid).movedim(-1, 1)).movedim(1, -1)
        mixed = mixed.flatten(1, -2) + self.global_mix(normed.mean(1, keepdim=True))
        return hidden + self.project(silu(mixed))


def get_kernel_size(grid: Sequence[int]) -> tuple[int, ...]:
    return tuple(3 if cells > 1 else 1 for cells in grid)
