"""Principal component analysis: a baseline, an initialization, and the coordinates of priors."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

MAX_FLOAT64_SIZE = 2048  # above this size, eigenvectors in float64 cost seconds and are no better


class PCA(NamedTuple):
    mean: Tensor  # (D,)
    axes: Tensor  # (rank, D), orthonormal
    deviations: Tensor  # (rank,), descending

    def encode(self, rows: Tensor) -> Tensor:
        return (rows.flatten(1) - self.mean) @ self.axes.T

    def reconstruct(self, rows: Tensor) -> Tensor:
        return (self.mean + self.encode(rows) @ self.axes).view(rows.shape)


def compute_pca(rows: Tensor, max_rank: int, mirror: Tensor | None = None) -> PCA:
    """The exact leading axes of (N, D) rows, leaving out any along which they do not vary.

    `mirror` is a permutation of the columns that preserves the distribution. With more rows
    than columns, that doubles them at no cost.
    """
    mean, is_tall = rows.mean(0), len(rows) >= rows.shape[1]
    # Whichever of the two Gram matrices is smaller has the same spectrum.
    chunks = (chunk - mean for chunk in rows.split(4096)) if is_tall else [(rows - mean).T]
    gram = functools.reduce(torch.add, map(_compute_gram, chunks))
    if is_tall and mirror is not None:
        gram = (gram + gram[mirror][:, mirror]) / 2
    is_large = is_tall and len(gram) > MAX_FLOAT64_SIZE
    eigenvalues, vectors = torch.linalg.eigh(gram if is_large else gram.double())
    rank = min(max_rank, int((eigenvalues > 1e-7 * eigenvalues[-1].clamp_min(1e-20)).sum()))
    eigenvalues, axes = eigenvalues.flip(0)[:rank].to(rows), vectors.flip(1)[:, :rank].T.to(rows)
    if not is_tall:
        axes = axes @ (rows - mean) / eigenvalues.sqrt()[:, None]
    return PCA(mean, axes.contiguous(), (eigenvalues / max(1, len(rows) - 1)).sqrt())


def _compute_gram(rows: Tensor) -> Tensor:
    if rows.is_cuda:
        return rows.T @ rows
    values = rows.detach().numpy()  # NumPy sees the symmetry, and does half the work
    return torch.from_numpy(values.T @ values)
