"""The structure of a latent, and what happens to it after the gradient step."""

from gon.latents.bottlenecks import Bottleneck
from gon.latents.layout import Layout

__all__ = ["Bottleneck", "Layout"]
