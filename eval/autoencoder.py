"""The baselines that have an encoder network."""

import math
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import gon
from gon.config import ModelConfig, Origin
from gon.decoders import Decoder
from gon.latents import Layout
from gon.loss import Loss
from gon.optimization.backend import Backend
from gon.origin import OriginEncoder


class LearnedEncoder(OriginEncoder):
    """The gradient step, which is affine, plus an MLP from a cell's values to its latent."""

    def __init__(self, config: ModelConfig, loss: Loss) -> None:
        super().__init__(config, loss)
        layout, width = Layout.from_config(config), config.width
        self.network = nn.Sequential(
            nn.Linear(config.shape[0] * math.prod(layout.cell_size), width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, layout.cell_dim),
        )
        for parameter in self.network[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(
        self,
        decoder: Decoder,
        targets: Tensor,
        origin: Origin = "shared",
        backend: Backend = Backend(),
        every: int = 1,
    ) -> Tensor:
        correction = self.network(decoder.layout.to_cells(targets).flatten(2)).flatten(1)
        return super().forward(decoder, targets, origin, backend) + 0.1 * correction


def train_autoencoder(data: str, directory: Path, **options: Any) -> gon.GON:
    """Train through `gon.train`, so that only the encoder differs."""
    with mock.patch("gon.model.OriginEncoder", LearnedEncoder):
        return gon.train(data, directory, **options)


def build_encoder(shape: tuple[int, ...], out_features: int, width: int) -> nn.Module:
    """The convolutional decoder's layers in reverse."""
    layers = nn.Sequential()
    for channels in (shape[0], width // 4), (width // 4, width // 2), (width // 2, width):
        layers.extend([nn.Conv2d(*channels, 3, stride=2, padding=1), nn.ELU()])
    point_count = math.prod(-(-length // 8) for length in shape[1:])
    return layers.extend([nn.Flatten(), nn.Linear(width * point_count, out_features)])


class VariationalAutoencoder(nn.Module):
    """An encoder network before a given decoder, with a variational GON's likelihood."""

    def __init__(self, config: ModelConfig, decoder: nn.Module) -> None:
        super().__init__()
        self.config, self.decoder = config, decoder
        self.encoder = build_encoder(config.shape, 2 * config.latent_dim, config.width)
        self.deviation = config.noise * config.spread
        # That of a perfect reconstruction with no KL divergence.
        self.max_elbo = -math.prod(config.shape) * math.log(self.deviation * math.sqrt(2 * math.pi))

    def compute_elbo(self, images: Tensor) -> Tensor:
        """The mean over the images, in nats."""
        config = self.config
        mean, log_variance = self.encoder(images - config.centre).float().chunk(2, 1)
        latents = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        prediction = self.decoder(latents).float() * config.spread + config.centre
        squared_error = ((prediction - images) / self.deviation).square().sum()
        return self.max_elbo - (squared_error / 2 + kl) / len(images)
