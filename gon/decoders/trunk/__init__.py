"""The trunk decoder: a linear basis, corrected by a residual convolutional network."""

from gon.decoders.trunk.decoder import TrunkDecoder

__all__ = ["TrunkDecoder"]
