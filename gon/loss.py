"""Pointwise losses, which both the gradient step and training minimize."""

import math

import numpy as np
import torch
from torch import Tensor

from gon.config import ModelConfig
from gon.utils.registry import Registry


class Loss(Registry, option="loss"):
    """A pointwise loss on normalized values. A subclass needs only `pointwise`."""

    unit_range = False  # whether targets must be scaled to [0, 1]
    step_factor = 1.0  # multiplies the default step_scale, if the gradient's size is unlike MSE's

    def __init__(self, config: ModelConfig) -> None:
        self.noise, self.overshoot = config.noise, 1.0
        self.bounds = -math.inf, math.inf
        if config.bounded and not self.unit_range:
            bounds = (np.array([[config.low], [config.high]]) - config.centre) / config.spread
            self.bounds = float(bounds.min()), float(bounds.max())
            self.overshoot = config.overshoot

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        """The loss of each value."""
        raise NotImplementedError(f"{type(self).__name__} must define pointwise(output, target)")

    def gradient(self, output: Tensor, target: Tensor) -> Tensor:
        """The derivative of `pointwise` with respect to `output`. A closed form is faster."""
        compute_gradient = torch.func.grad(lambda y: self.pointwise(y, target).sum())
        return compute_gradient(output.expand_as(target))

    def likelihood(self) -> tuple[float, float]:
        """(a, b), such that a value's negative log-likelihood is pointwise / a + b."""
        return 1.0, 0.0

    def prediction(self, output: Tensor) -> Tensor:
        """The link function, from the decoder's output to the predicted value."""
        return output

    def invert_prediction(self, prediction: Tensor) -> Tensor:
        return prediction

    def clamp(self, output: Tensor) -> Tensor:
        return output.clamp(*self.bounds)

    def compute_total(self, output: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
        """The weighted sum. Error that clamping removes is multiplied by `overshoot`."""
        losses = self.pointwise(output, target)
        if self.overshoot < 1:
            # Detaching saves a pass: within the bounds, this term and its derivative are zero.
            excess = self.pointwise(output, self.clamp(output.detach()))
            losses = losses.sub(excess, alpha=1 - self.overshoot)
        return (losses if weight is None else losses * weight).sum()

    def differentiate_total(self, output: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
        """The derivative of `compute_total` with respect to `output`."""
        gradient = self.gradient(output, target)
        if self.overshoot < 1:
            gradient = gradient - (1 - self.overshoot) * self.gradient(output, self.clamp(output))
        return gradient if weight is None else gradient * weight


class SquaredError(Loss, name="mse"):
    """(y - x)^2, which makes the encoder affine."""

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square()

    def gradient(self, output: Tensor, target: Tensor) -> Tensor:
        return 2 * (output - target)

    def likelihood(self) -> tuple[float, float]:
        return 2 * self.noise**2, math.log(self.noise * math.sqrt(2 * math.pi))


class AbsoluteError(Loss, name="l1"):
    """|y - x|. One gradient step sees only the sign of each residual."""

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).abs()

    def gradient(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).sign()

    def likelihood(self) -> tuple[float, float]:
        scale = self.noise / math.sqrt(2)  # of the Laplace distribution with that deviation
        return scale, math.log(2 * scale)


class CrossEntropy(Loss, name="bce"):
    """Binary cross-entropy with sigmoid(4 y), which has a slope of 1 at y = 0."""

    unit_range, step_factor = True, 0.5
    GAIN = 4

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        logits = self.GAIN * output
        return torch.nn.functional.softplus(logits, threshold=40) - logits * target

    def gradient(self, output: Tensor, target: Tensor) -> Tensor:
        return self.GAIN * (self.prediction(output) - target)

    def prediction(self, output: Tensor) -> Tensor:
        return torch.sigmoid(self.GAIN * output)

    def invert_prediction(self, prediction: Tensor) -> Tensor:
        return prediction.logit(1e-6) / self.GAIN
