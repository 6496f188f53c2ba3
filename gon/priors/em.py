"""Expectation maximization for a mixture, with its size and shrinkage chosen on held-out data."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

MAX_COMPONENTS, MAX_POINTS_PER_LABEL = 512, 16_000
MIN_COMPONENT_SIZE = 10  # a smaller component would reveal its examples in the model file
SHRINKAGES, DEFAULT_SHRINKAGE = (1.0, 4.0, 16.0, 64.0, 256.0), 16.0  # in examples
KMEANS_STEPS, EM_STEPS = 8, 6
MIN_GAIN = 0.1  # nats per example that doubling the components must gain


class Components(NamedTuple):
    labels: Tensor
    sizes: Tensor  # in examples
    means: Tensor
    scatters: Tensor

    def get_covariances(self, shrinkage: float) -> Tensor:
        """A covariance of few examples is noisy, so each is shrunk toward the pooled one."""
        scatters = self.scatters + shrinkage * self.get_pooled_covariance()
        return scatters / (self.sizes + shrinkage)[:, None, None]

    def get_pooled_covariance(self) -> Tensor:
        return (self.scatters.sum(0) + torch.eye(self.means.shape[1])) / self.sizes.sum()

    def compute_logits(self, products: Tensor, shrinkage: float) -> Tensor:
        """(N, components): the log of size times density, up to a constant."""
        factors = torch.linalg.cholesky(self.get_covariances(shrinkage))
        identity = torch.eye(factors.shape[1]).expand_as(factors)
        centering = torch.cat([identity, -self.means[..., None]], 2)
        whitening = torch.linalg.solve_triangular(factors, centering, upper=False)
        forms = whitening.mT @ whitening
        rows, columns = torch.triu_indices(*forms.shape[1:])
        distances = products @ (forms[:, rows, columns] * (1 + (rows != columns))).T
        return self.sizes.log() - factors.diagonal(dim1=1, dim2=2).log().sum(1) - distances / 2


class LabelGroup:
    """The (views, N, axes) points of one label. The first view is not augmented."""

    def __init__(self, label: int, views: Tensor, is_held_out: Tensor) -> None:
        stride = max(1, -(-views.shape[:2].numel() // MAX_POINTS_PER_LABEL))
        self.label, self.views = label, views[:, ::stride].double()
        self.is_held_out = is_held_out[::stride]
        self.train_count = int((~self.is_held_out).sum())

    def fit(self, count: int, scales: Tensor, generator: torch.Generator) -> Components:
        """k-means with the axes at these `scales`, then EM, without the held-out examples."""
        points = self.views[:, ~self.is_held_out].flatten(0, 1)
        products, points = _compute_pair_products(points), points * scales
        means = points[torch.randperm(len(points), generator=generator)[:count]]
        for _ in range(KMEANS_STEPS if count > 1 else 1):
            weights = one_hot(torch.cdist(points, means).argmin(1)).to(points)
            weights = weights[:, weights.any(0)]
            means = weights.T @ points / weights.sum(0)[:, None]
        components = self._maximize(products, weights)
        for _ in range(EM_STEPS if count > 1 else 0):
            weights = components.compute_logits(products, DEFAULT_SHRINKAGE).softmax(1)
            components = self._maximize(products, weights)
        return components

    def refit(self, components: Components | None, shrinkage: float) -> Components:
        """One more step, with every example. Without `components`, one Gaussian."""
        products = _compute_pair_products(self.views.flatten(0, 1))
        if components is None:
            return self._maximize(products, products[:, -1:])
        return self._maximize(products, components.compute_logits(products, shrinkage).softmax(1))

    def validate(self, components: Components) -> Tensor:
        """The held-out log-likelihoods, up to a constant, as (examples, shrinkages)."""
        products = _compute_pair_products(self.views[0, self.is_held_out])
        logits = (components.compute_logits(products, shrinkage) for shrinkage in SHRINKAGES)
        return torch.stack([x.logsumexp(1) for x in logits], 1)

    def _maximize(self, products: Tensor, weights: Tensor) -> Components:
        view_count, _, dim = self.views.shape
        is_large = weights.sum(0) >= MIN_COMPONENT_SIZE * view_count
        weights = weights[:, is_large] + 1e-30 if is_large.any() else products[:, -1:]
        sums = (weights / weights.sum(1, keepdim=True)).T @ products / view_count
        moments = sums.new_empty(len(sums), dim + 1, dim + 1)
        rows, columns = torch.triu_indices(dim + 1, dim + 1)
        moments[:, rows, columns] = moments[:, columns, rows] = sums
        sizes, totals = moments[:, -1, -1], moments[:, -1, :-1]
        means = totals / sizes[:, None]
        scatters = moments[:, :-1, :-1] - totals[:, :, None] * means[:, None]
        return Components(torch.full((len(sizes),), self.label), sizes, means, scatters)


def fit_components(
    views: Tensor, deviations: Tensor, labels: Tensor, is_held_out: Tensor, split: bool, seed: int
) -> tuple[Components, float]:
    """Components for (views, N, axes) points in units of `deviations`, and their shrinkage.

    With `split`, their number doubles while the held-out examples become more likely.
    """
    generator = torch.Generator().manual_seed(seed % 2**63)
    indices = labels.argsort(stable=True).split(labels.bincount().tolist())
    groups = [LabelGroup(n, views[:, rows], is_held_out[rows]) for n, rows in enumerate(indices)]
    may_split = split and views.shape[2] and is_held_out.any()
    large = [group for group in groups if may_split and group.train_count >= 2 * MIN_COMPONENT_SIZE]
    max_count = max((group.train_count for group in large), default=0)
    best: dict[LabelGroup, Components] = {}
    best_likelihood, shrinkage = -math.inf, DEFAULT_SHRINKAGE
    for doublings in itertools.count():
        counts = [max(1, round(2**doublings * group.train_count / max_count)) for group in large]
        if max_count < 2**doublings * MIN_COMPONENT_SIZE or sum(counts) > MAX_COMPONENTS:
            break
        fitted = {group: group.fit(n, deviations, generator) for group, n in zip(large, counts)}
        likelihoods = torch.cat([group.validate(fitted[group]) for group in large]).mean(0)
        likelihood, weight = max(zip(likelihoods.tolist(), SHRINKAGES))
        if not likelihood > best_likelihood + MIN_GAIN:
            break
        best, best_likelihood, shrinkage = fitted, likelihood, weight
    by_label = [group.refit(best.get(group), shrinkage) for group in groups]
    return Components(*map(torch.cat, zip(*by_label))), shrinkage


def _compute_pair_products(points: Tensor) -> Tensor:
    """Products of all pairs of [point, 1], which make each step of EM one matrix product."""
    points = pad(points, [0, 1], value=1)
    return torch.cat([points[:, [axis]] * points[:, axis:] for axis in range(points.shape[1])], 1)
