"""The interface of a prior."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from gon.config import ModelConfig, Schedule
from gon.decoders import Decoder
from gon.utils.errors import GonError, format_items, format_option
from gon.utils.registry import Registry

MAX_HELD_OUT, CHUNK_VALUES = 6000, 2**17


@dataclass(frozen=True)
class EncodedData:
    """The N distinct examples that a prior is fitted to."""

    latents: Tensor  # (N, K)
    labels: Tensor  # (N,) indices
    load_views: Callable[..., Tensor]
    """`load_views(mirror=False)` is (views, N, K): `latents`, then those of augmented copies."""
    decoder: Decoder
    batch_size: int | None = None  # if the user chose one

    @property
    def is_held_out(self) -> Tensor:
        """(N,): true for the eighth of the examples that validate a fit."""
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(0))
        return order < min(MAX_HELD_OUT, len(order) // 8)


@dataclass(frozen=True)
class NoSizes:
    pass


class Prior(Registry, nn.Module, option="prior"):
    """Maps standard normal noise to latents. A subclass defines `fit` and `transport`."""

    Sizes: ClassVar[type] = NoSizes
    """A dataclass of the constructor's arguments beside `config`. Model files store it."""

    frequencies: Tensor  # of each label; data without labels has one

    def __init__(self, config: ModelConfig, sizes: Any = NoSizes()) -> None:
        super().__init__()
        self.latent_dim, self.sizes = config.latent_dim, sizes
        self.steps = 0  # of training
        # `fit_prior` pools the data's rare labels, which are then not among `label_names`.
        self.label_names = self.data_labels = config.labels
        self.register_buffer("frequencies", torch.ones(max(1, len(config.labels))))

    @classmethod
    def check_model(cls, config: ModelConfig) -> None:
        """Raise an error, before any training, if this prior does not suit the model."""

    @classmethod
    def fit(cls, config: ModelConfig, data: EncodedData, schedule: Schedule) -> Self:
        raise NotImplementedError

    def transport(self, noise: Tensor, labels: Tensor, generator: torch.Generator) -> Tensor:
        """Map (N, K) `noise` to latents of the (N,) `labels`. `generator` is on the CPU."""
        raise NotImplementedError

    def outline(self) -> "Prior":
        """An approximation for thousands of samples, if this prior is too slow for that."""
        return self

    def resample_grid(self, latents: Tensor, strengths: Tensor) -> Tensor:
        """Add (N,) `strengths` of the same noise to the grids of two levels, and denoise them."""
        return latents

    def log_prob_by_label(self, latents: Tensor) -> Tensor:
        """(N, labels): the log-density of each latent given each label."""
        raise GonError(
            f"a {self.name} prior has no tractable density; use that of its mixture, "
            "model.prior.outline().log_prob, or fit a mixture with gon.fit_prior"
        )

    def log_prob(self, latents: Tensor, label: int | str | None = None) -> Tensor:
        """The (N,) log-densities of (N, K) `latents`, log p(z) or log p(z | label), in nats.

        A flow has none: `prior.outline()` is the mixture that approximates it. With two levels,
        this is the density of the global level.

        Example:
            >>> z, mixture = model.encode(images), model.prior.outline()
            >>> bool((mixture.log_prob(z) > mixture.log_prob(5 * z)).all())
            True
        """
        by_label = self.log_prob_by_label(latents.to(self.frequencies))
        if label is not None:
            return by_label[:, self.get_label_index(label)]
        return (by_label + (self.frequencies / self.frequencies.sum()).log()).logsumexp(1)

    def get_label_index(self, label: int | str) -> int:
        """Look `label` up by name or, if no name is a number, by its index in the data."""
        name, names, option = str(label), self.data_labels, format_option("label")
        if not names:
            raise GonError(f"{option}: the model's training data had no labels")
        has_numbers = any(other.lstrip("-").isdecimal() for other in names)
        if not has_numbers and name.isdecimal() and int(name) < len(names):
            name = names[int(name)]
        if name not in names:
            raise GonError(f"{option} must be one of {format_items(names, 20)}, not {label!r}")
        if name not in self.label_names:
            raise GonError(f"{option}: the prior was fitted to too few examples of {name!r}")
        return self.label_names.index(name)

    @torch.no_grad()
    def sample(
        self, count: int, seed: int | None, label: int | str | None = None, temperature: float = 1.0
    ) -> Tensor:
        """(count, K) latents. Each depends only on `seed` and its index."""
        if not 0 <= temperature < math.inf:
            raise GonError(f"{format_option('temperature')} must be 0 or more, not {temperature}")
        seed = int(torch.randint(2**62, ())) if seed is None else int(seed) % 2**63
        latents = self.frequencies.new_empty(count, self.latent_dim)
        for index, chunk in enumerate(latents.split(max(1, CHUNK_VALUES // self.latent_dim))):
            chunk_seed = np.random.SeedSequence([seed, index]).generate_state(1)[0]
            generator = torch.Generator().manual_seed(int(chunk_seed))
            noise = temperature * sample_normal(chunk, generator)
            with torch.autocast(latents.device.type, enabled=False):
                chunk.copy_(self.sample_chunk(noise, label, generator))
        return latents

    def sample_chunk(
        self, noise: Tensor, label: int | str | None, generator: torch.Generator
    ) -> Tensor:
        if label is None:
            labels = sample_categorical(self.frequencies.expand(len(noise), -1), generator)
        else:
            labels = torch.full((len(noise),), self.get_label_index(label), device=noise.device)
        return self.transport(noise, labels, generator)


def sample_normal(reference_tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Like `randn_like`, but no row depends on the device or on the number of rows."""
    noise = _spawn_rng(generator).standard_normal(reference_tensor.shape, np.float32)
    return torch.from_numpy(noise).to(reference_tensor)


def sample_categorical(weights: Tensor, generator: torch.Generator) -> Tensor:
    """(N,) indices for (N, categories) `weights`, with the same independence."""
    cumulative = weights.cpu().double().cumsum(1)
    thresholds = torch.from_numpy(_spawn_rng(generator).random((len(weights), 1)))
    return (cumulative <= thresholds * cumulative[:, -1:]).sum(1).to(weights.device)


def _spawn_rng(generator: torch.Generator) -> np.random.Generator:
    """NumPy fills an array in order, whereas torch's values depend on its length."""
    return np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
