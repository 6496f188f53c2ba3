"""A prior that is learned by flow matching."""

from gon.priors.flow.prior import Flow

__all__ = ["Flow"]
