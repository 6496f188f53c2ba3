"""Networks from a latent to a signal. Importing a decoder's module registers its name."""

from torch import nn

from gon.config import ModelConfig
from gon.decoders import convolutional, trunk  # noqa: F401
from gon.decoders.anchored import AnchoredSirenDecoder
from gon.decoders.base import CustomDecoder, Decoder, GridDecoder, SharedOrigin
from gon.decoders.defaults import Problem
from gon.utils.errors import GonError

__all__ = ["Decoder", "GridDecoder", "Problem", "SharedOrigin", "build_decoder"]


def build_decoder(config: ModelConfig, module: nn.Module | None = None) -> Decoder:
    """Build the decoder that `config` names, or wrap the user's `module`."""
    decoder: Decoder
    if config.decoder == CustomDecoder.name:
        decoder = CustomDecoder(config, module)
    elif any(config.anchors):
        decoder = AnchoredSirenDecoder(config)
    else:
        decoder = Decoder.named(config.decoder)(config)
    for layer in decoder.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm | nn.modules.dropout._DropoutNd):
            raise GonError(
                f"the decoder has a {type(layer).__name__}, which would make a latent depend on "
                "its batch or on train and eval mode; remove it (GroupNorm is safe)"
            )
    return decoder
