"""Bottlenecks: the maps from a gradient step to a latent."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gon.config import ModelConfig
from gon.latents.layout import Layout
from gon.utils.registry import Registry


class Bottleneck(Registry, nn.Module, option="bottleneck", name="plain"):
    """The identity. A subclass overrides `forward`, and `draw` if training differs."""

    is_stochastic = False  # whether `draw` needs noise
    supports_compile = False
    prior: str | None = "mixture"  # the default prior for its latents

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()

    def start(self, load_steps: Callable[[], Tensor], layout: Layout) -> None:
        """Initialize the weights from `load_steps()`, the (N, K) steps of training examples."""

    def forward(self, step: Tensor) -> Tensor:
        """(N, K) steps to the (N, K) latents that `encode` returns."""
        return step

    def draw(
        self, step: Tensor, noise: Tensor | None, layout: Layout
    ) -> tuple[Tensor, Tensor | float]:
        """The latents to train on, given (N, K) standard normal noise, and their cost in nats."""
        return self(step), 0.0

    def estimate_bits(self, latents: Tensor, layout: Layout) -> float:
        """The total code length of `latents`, if the bottleneck has an entropy model."""
        raise NotImplementedError


class Variational(Bottleneck, name="variational"):
    """A linear layer from each cell's step to the mean and log-variance of its latent."""

    is_stochastic, prior = True, "normal"
    GAIN = 10  # matches the learning rate of sine layers, which multiply their weights by 30

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        cell_dim = Layout.from_config(config).cell_dim
        self.posterior = nn.Linear(cell_dim, 2 * cell_dim)
        # Initially the plain GON, with little noise.
        nn.init.zeros_(self.posterior.weight).data.fill_diagonal_(1 / self.GAIN)
        nn.init.zeros_(self.posterior.bias)
        nn.init.constant_(self.posterior.bias[cell_dim:], -4.0 / self.GAIN)

    def compute_moments(self, step: Tensor) -> tuple[Tensor, Tensor]:
        moments = self.GAIN * self.posterior(step.unflatten(1, (-1, self.posterior.in_features)))
        mean, log_variance = moments.chunk(2, -1)
        return mean.flatten(1), log_variance.flatten(1).clamp(-20, 4)

    def forward(self, step: Tensor) -> Tensor:
        return self.compute_moments(step)[0]

    def draw(self, step: Tensor, noise: Tensor | None, layout: Layout) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.compute_moments(step)
        noise = torch.randn_like(mean) if noise is None else noise
        kl_divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return mean + noise * (log_variance / 2).exp(), kl_divergence
