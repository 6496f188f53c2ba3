"""Mixtures of Gaussians, and the two priors that are special cases of one."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from gon.config import ModelConfig, Schedule
from gon.latents import Bottleneck, Layout
from gon.priors.base import CHUNK_VALUES, EncodedData, Prior, sample_categorical
from gon.priors.em import MAX_COMPONENTS, fit_components
from gon.utils.cache import get_cached
from gon.utils.errors import GonError
from gon.utils.pca import compute_pca

MAX_RANK, MAX_AXIS_VALUES = 2048, 2**24  # of the principal axes
MAX_AUGMENTED_COUNT = 10_000  # a larger dataset needs no augmentation
LEADING_AXES = 48  # principal axes that the components model


@dataclass(frozen=True)
class MixtureSizes:
    rank: int
    leading: int
    components: int
    covariances: int


class Mixture(Prior, name="mixture"):
    """Gaussians in the latents' leading principal axes, and one Gaussian along the rest.

    Each component belongs to a label. Where the latents span fewer axes than they have dimensions,
    the density is that within their span. Of two levels, it models only the global one, and leaves
    the grid at zero.
    """

    Sizes = MixtureSizes
    splits_labels = True

    mean: Tensor
    axes: Tensor  # principal axes, scaled by their deviations
    component_labels: Tensor
    weights: Tensor
    component_means: Tensor
    covariance_indices: Tensor  # labels with few examples share a covariance
    scale_tril: Tensor  # each covariance is L @ L.T

    def __init__(self, config: ModelConfig, sizes: MixtureSizes) -> None:
        super().__init__(config, sizes)
        dim = Layout.from_config(config).leading_dim
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("axes", torch.zeros(sizes.rank, dim))
        self.register_buffer("component_labels", torch.zeros(sizes.components, dtype=torch.long))
        self.register_buffer("weights", torch.zeros(sizes.components))
        self.register_buffer("covariance_indices", torch.zeros(sizes.components, dtype=torch.long))
        self.register_buffer("component_means", torch.zeros(sizes.components, sizes.leading))
        self.register_buffer("scale_tril", torch.zeros(sizes.covariances, *[sizes.leading] * 2))

    @classmethod
    def fit(cls, config: ModelConfig, data: EncodedData, schedule: Schedule) -> Self:
        dim, labels = Layout.from_config(config).leading_dim, data.labels
        is_augmented = cls.splits_labels and len(labels) < MAX_AUGMENTED_COUNT
        views = data.load_views() if is_augmented else data.latents[None]
        views, count = views[..., :dim].cpu(), max(1, len(config.labels))
        latents = views.flatten(0, 1)
        stride = -(-len(latents) // MAX_RANK) if dim > MAX_RANK else 1
        pca = compute_pca(latents[::stride], MAX_AXIS_VALUES // dim)
        deviations = pca.deviations[:LEADING_AXES]
        whitened = (views - pca.mean) @ pca.axes[:LEADING_AXES].T / deviations
        components, shrinkage = fit_components(
            whitened, deviations, labels, data.is_held_out, cls.splits_labels, schedule.seed
        )
        # A covariance of few examples would reveal them, and thousands would fill the file.
        is_unshared = labels.bincount(minlength=count)[components.labels] >= whitened.shape[2]
        is_unshared &= count <= MAX_COMPONENTS
        covariances = components.get_covariances(shrinkage)[is_unshared]
        covariances = torch.cat([covariances, components.get_pooled_covariance()[None]])
        sizes = MixtureSizes(len(pca.axes), whitened.shape[2], len(is_unshared), len(covariances))
        prior = cls(config, sizes)
        prior.frequencies.copy_(labels.bincount(minlength=count))
        prior.mean.copy_(pca.mean)
        prior.axes.copy_(pca.axes * pca.deviations[:, None])
        prior.component_labels.copy_(components.labels)
        prior.weights.copy_(components.sizes)
        prior.component_means.copy_(components.means)
        prior.covariance_indices.copy_(
            (is_unshared.cumsum(0) - 1).where(is_unshared, is_unshared.sum())
        )
        prior.scale_tril.copy_(torch.linalg.cholesky(covariances))
        return prior

    def transport(self, noise: Tensor, labels: Tensor, generator: torch.Generator) -> Tensor:
        indices = sample_categorical(self._get_label_weights(labels), generator)
        whitened, leading = noise[:, : len(self.axes)].clone(), self.sizes.leading
        scale_tril = self.scale_tril[self.covariance_indices[indices]]
        spread = torch.einsum("nij,nj->ni", scale_tril, whitened[:, :leading])
        whitened[:, :leading] = self.component_means[indices] + spread
        return pad(self.mean + whitened @ self.axes, [0, self.latent_dim - len(self.mean)])

    def whiten(self, latents: Tensor) -> Tensor:
        return (latents[:, : len(self.mean)] - self.mean) @ self.axes.T / self.axes.square().sum(1)

    def log_prob_by_label(self, latents: Tensor) -> Tensor:
        variances, leading = self.axes.square().sum(1), self.sizes.leading
        whitened = self.whiten(latents)
        inverses, shifts = get_cached(self, self._compute_whitening)
        chunks = whitened[:, :leading].split(max(1, CHUNK_VALUES // max(1, shifts.numel())))
        offsets = (linear(chunk, inverses.flatten(0, 1), shifts.flatten()) for chunk in chunks)
        distances = [x.view(len(x), *shifts.shape).square().sum(2) for x in offsets]
        volumes = self.scale_tril.diagonal(dim1=1, dim2=2).log().sum(1)[self.covariance_indices]
        components = -torch.cat(distances) / 2 - volumes
        weights = self._get_label_weights(torch.arange(len(self.frequencies)).to(latents.device))
        log_weights = (weights / weights.sum(1, keepdim=True)).log()
        by_label = torch.stack([(components + row).logsumexp(1) for row in log_weights], 1)
        trailing = whitened[:, leading:].square().sum(1) + (2 * math.pi * variances).log().sum()
        return by_label - trailing[:, None] / 2

    def _compute_whitening(self) -> tuple[Tensor, Tensor]:
        """The matrix and the shift that take each component to N(0, I)."""
        identity = torch.eye(self.sizes.leading).to(self.scale_tril)
        inverses = torch.linalg.solve_triangular(self.scale_tril, identity, upper=False)
        inverses = inverses[self.covariance_indices]
        return inverses.contiguous(), -(inverses @ self.component_means[..., None])[..., 0]

    def _get_label_weights(self, labels: Tensor) -> Tensor:
        return self.weights * (self.component_labels == labels[:, None])


class Gaussian(Mixture, name="gaussian"):
    """One Gaussian, or one for each label."""

    splits_labels = False


class Normal(Gaussian, name="normal"):
    """N(0, I), which a variational model is trained toward; and one Gaussian for each label."""

    @classmethod
    def check_model(cls, config: ModelConfig) -> None:
        if Bottleneck.named(config.bottleneck).prior != cls.name:
            raise GonError("--prior normal suits only a model that was trained with --variational")

    def sample_chunk(
        self, noise: Tensor, label: int | str | None, generator: torch.Generator
    ) -> Tensor:
        return noise if label is None else super().sample_chunk(noise, label, generator)

    def log_prob(self, latents: Tensor, label: int | str | None = None) -> Tensor:
        if label is None:
            return -(latents.to(self.mean).square() + math.log(2 * math.pi)).sum(1) / 2
        return super().log_prob(latents, label)
