"""The trunk's linear path. `analyze` computes A x, and `synthesize` its transpose A^T z."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from gon.latents import Layout
from gon.utils.pca import compute_pca

MAX_LAP_LENGTH = 256  # a longer cell has little border, and its lap would be a huge matrix


class OrthonormalBasis(nn.Module):
    """`count` orthonormal rows of `length`; any beyond that are zero. `rate=0` freezes them."""

    def __init__(self, count: int, length: int, rate: float) -> None:
        super().__init__()
        self.count, self.is_frozen = count, not rate
        # Only the rows' directions matter, so their norm sets their learning rate.
        self.norm = math.sqrt(length) / rate if rate else 1.0
        bound = self.norm * math.sqrt(3 / length)  # nearly orthonormal
        weight = torch.empty(min(count, length), length).uniform_(-bound, bound)
        self.weight = nn.Parameter(weight, requires_grad=bool(rate))

    def forward(self) -> Tensor:
        rows: Tensor = self.weight
        if not self.is_frozen:  # Gram-Schmidt, by a Cholesky factor
            factor = torch.linalg.cholesky_ex(rows @ rows.T).L
            identity = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
            rows = torch.linalg.solve_triangular(factor, identity, upper=False) @ rows
        return pad(rows, [0, 0, 0, self.count - len(rows)]) if self.count > len(rows) else rows

    @torch.no_grad()
    def initialize(self, examples: Tensor, mirror: Tensor | None = None) -> None:
        """Set the rows to the principal axes of (N, length) `examples`, up to their rank."""
        count = len(self.weight)
        if min(examples.shape) > max(512, 8 * count) and not self.is_frozen:  # approximate will do
            axes = torch.svd_lowrank(examples, count + 8, niter=2)[2][:, :count].T
        else:
            axes = compute_pca(examples, count, mirror).axes
        if len(axes) < count:
            rows = torch.cat([axes, self.weight[len(axes) :].to(axes) / self.norm])
            axes = torch.linalg.qr(rows.T)[0].T
        self.weight.copy_(self.norm * axes)

    @torch.no_grad()
    def freeze(self) -> None:
        self.weight.copy_(self()[: len(self.weight)])
        self.is_frozen = True


class GlobalTransform:
    """A basis that covers the whole signal."""

    def __init__(self, basis: Tensor, shape: Sequence[int]) -> None:
        self.basis, self.shape = basis, shape

    def analyze(self, signals: Tensor) -> Tensor:
        return signals.flatten(1) @ self.basis.T

    def synthesize(self, latents: Tensor) -> Tensor:
        return (latents @ self.basis).unflatten(1, self.shape)


class CellTransform:
    """A lapped transform (Tran et al., 2003): one basis for all cells of a padded signal.

    A basis that ends at a cell's border wastes dimensions on the discontinuity there. Rotating the
    points on both sides of each border tapers it instead, and keeps it orthonormal.
    """

    def __init__(self, basis: Tensor, layout: Layout, laps: Sequence[Tensor]) -> None:
        self.basis, self.laps = basis, laps
        self.layout = Layout(layout.padded_size, layout.grid, layout.cell_dim)

    def analyze(self, signals: Tensor) -> Tensor:
        return (self.to_cells(signals) @ self.basis.T).flatten(1)

    def synthesize(self, latents: Tensor) -> Tensor:
        layout = self.layout
        values = latents.unflatten(1, (layout.cell_count, layout.cell_dim)) @ self.basis
        signals = layout.from_cells(values.unflatten(2, (math.prod(layout.cell_size), -1)))
        return self._apply_laps(signals, [lap.T for lap in self.laps])

    def to_cells(self, signals: Tensor) -> Tensor:
        """The (N, cells, values) that the basis multiplies."""
        return self.layout.to_cells(self._apply_laps(signals, self.laps)).flatten(2)

    def _apply_laps(self, signals: Tensor, laps: Sequence[Tensor]) -> Tensor:
        for axis, (lap, cell_count) in enumerate(zip(laps, self.layout.grid), start=2):
            if cell_count > 1 and (length := len(lap)):
                lengths = [length - length // 2, signals.shape[axis] - length, length // 2]
                first, borders, last = signals.split(lengths, axis)
                blocks = borders.unflatten(axis, (-1, length))
                is_last = axis == signals.ndim - 1
                blocks = blocks @ lap.T if is_last else lap @ blocks.flatten(axis + 2)
                signals = torch.cat([first, blocks.reshape(borders.shape), last], axis)
        return signals


def make_dct(length: int, phase: float = 0.0) -> Tensor:
    """The orthonormal DCT-II matrix or, with a `phase` of 0.5, the DCT-IV."""
    points = torch.arange(length, dtype=torch.float64, device="cpu")
    cosines = torch.cos(math.pi / length * (points[:, None] + phase) * (points + 0.5))
    return cosines / cosines.norm(dim=1, keepdim=True)


def make_lap(length: int, gain: float = 1.0) -> Tensor:
    """The rotation of the `length` points between two cells' centers.

    `gain` scales the discontinuity at the border, and 1 / `gain` gives the inverse's transpose.
    """
    length = length if length <= MAX_LAP_LENGTH else 0
    half, lap = length // 2, torch.eye(length, dtype=torch.float64, device="cpu")
    if half:
        dct2, dct4 = make_dct(half), make_dct(half, 0.5)
        dct4[0] *= gain
        identity = torch.eye(half, dtype=torch.float64, device="cpu")
        # Sums and differences of mirrored points. Only the differences are rotated.
        sums = torch.cat([identity, identity.flip(0)], 1)
        butterfly = torch.cat([sums, torch.cat([identity.flip(0), -identity], 1)])
        rotation = torch.block_diag(identity, (dct2.T @ dct4).flip(0, 1))
        lap[: 2 * half, : 2 * half] = butterfly @ rotation @ butterfly / 2
    return lap
