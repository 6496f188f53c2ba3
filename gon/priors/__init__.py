"""Distributions over latents. Importing a prior's module registers its name."""

from gon.priors import flow, mixture  # noqa: F401
from gon.priors.base import EncodedData, Prior

__all__ = ["EncodedData", "Prior"]
