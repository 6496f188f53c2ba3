"""The paper's convolutional decoder."""

import math
from itertools import pairwise

from torch import Tensor, nn

from gon.config import ModelConfig
from gon.decoders.base import Decoder
from gon.utils.errors import check_network

SEED_LENGTH = 4
MIN_WIDTH = 16


class ConvDecoder(Decoder, name="conv"):
    """Transposed convolutions with ELUs that double a 4-point seed up to the signal's size.

    The paper's BatchNorm is left out. At the origin every example is the same, so the batch has
    no variance, and the running statistics would give one image for every input.
    """

    supports_autocast = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        check_network(config.width, config.depth, config.latent_dim)
        doublings = max(1, math.ceil(math.log2(max(config.size) / SEED_LENGTH)))
        seed = [-(-length // 2**doublings) for length in config.size]
        widths = [max(config.width >> level, MIN_WIDTH) for level in range(doublings)]
        convolution = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)[len(seed) - 1]
        self.layers = nn.Sequential(nn.Linear(config.latent_dim, widths[0] * math.prod(seed)))
        self.layers.append(nn.Unflatten(1, (widths[0], *seed)))
        for channels in pairwise([*widths, config.shape[0]]):
            self.layers.extend([nn.ELU(), convolution(*channels, 4, stride=2, padding=1)])

    def forward(self, latents: Tensor) -> Tensor:
        return self.layers(latents)[:, :, *map(slice, self.config.size)]
