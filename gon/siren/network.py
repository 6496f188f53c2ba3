"""The sinusoidal network of Sitzmann et al. (2020)."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gon.siren.passes import apply_linear
from gon.utils.errors import check_count, check_network

FREQUENCY = 30.0
# With less, gradients grow from layer to layer; with more, phases stray from N(0, 1).
BIAS_BOUND = 1.25


class Derivatives(NamedTuple):
    """A function at given points. Orders that were not requested are empty."""

    value: Tensor  # (..., channels)
    gradient: Tensor  # (..., channels, axes)
    laplacian: Tensor  # (..., channels)


class Siren(nn.Module):
    """A sinusoidal network (Sitzmann et al., 2020, https://arxiv.org/abs/2006.09661).

        h <- sin(w * (W h + b))

    w is `frequency` in the first layer and `hidden_frequency` after it. With n inputs to a layer,
    W starts in U(-1/n, 1/n) in the first layer and in U(-sqrt(6/n), sqrt(6/n)) / w elsewhere, the
    head included. b starts in U(-1/sqrt(n), 1/sqrt(n)) in the first layer, in U(-1.25, 1.25) / w
    after it, and at zero in the head.

    It maps (..., in_features) coordinates in [-1, 1] through `depth` sine layers. Finer detail
    needs a higher `frequency`, and audio thousands. `hidden_frequency` scales a learning rate.

    Example:
        >>> network = gon.Siren(2, 3)
        >>> network(gon.coordinate_grid((28, 28))).shape
        torch.Size([784, 3])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int = 256,
        depth: int = 4,
        frequency: float = FREQUENCY,
        hidden_frequency: float = FREQUENCY,
    ) -> None:
        super().__init__()
        check_count("width", width)
        check_count("depth", depth)
        check_network(width, depth, in_features + out_features)
        self.frequencies = [frequency] + [hidden_frequency] * (depth - 1)
        layers = [nn.Linear(*sizes) for sizes in pairwise([in_features] + [width] * depth)]
        self.layers = nn.ModuleList(layers)
        self.head = nn.Linear(width, out_features)
        nn.init.uniform_(layers[0].weight, -1 / in_features, 1 / in_features)
        bound = math.sqrt(6 / width) / hidden_frequency
        for layer in (*layers[1:], self.head):
            nn.init.uniform_(layer.weight, -bound, bound)
        bound = BIAS_BOUND / hidden_frequency
        for layer in layers[1:]:
            nn.init.uniform_(layer.bias, -bound, bound)
        nn.init.zeros_(self.head.bias)

    def forward(self, coords: Tensor, shifts: Sequence[Tensor] = ()) -> Tensor:
        """(..., in_features) to (..., out_features).

        `shifts` are added to the phases of the first layers. That is how a GON joins its latent
        to a layer's input: W [h; z] = Wh h + Wz z, and the second term is the same at every point.
        """
        weights, biases = self.get_effective_weights()
        biases[: len(shifts)] = map(torch.add, biases, shifts)
        # Not a matrix product: reduced precision would merge neighboring points.
        hidden = torch.sin((coords[..., None] * weights[0].T).sum(-2) + biases[0])
        for weight, bias in zip(weights[1:], biases[1:]):
            phase = apply_linear(hidden, weight)
            hidden = torch.sin(phase + bias.to(phase.dtype))
        return self.head(hidden)

    def get_effective_weights(self) -> tuple[list[Tensor], list[Tensor]]:
        """The sine layers' weights and biases, with the frequencies multiplied in."""
        weights: list[Tensor] = []
        biases: list[Tensor] = []
        for frequency, layer in zip(self.frequencies, self.layers):
            assert isinstance(layer, nn.Linear)
            weights.append(layer.weight if frequency == 1 else frequency * layer.weight)
            biases.append(layer.bias if frequency == 1 else frequency * layer.bias)
        return weights, biases

    def derivatives(
        self, coords: Tensor, order: int = 2, metric: Sequence[float] | None = None
    ) -> Derivatives:
        """`value` (..., C), `gradient` (..., C, axes) and `laplacian` (..., C), up to `order`.

        One forward pass gives all three: for h = sin(a), dh = cos(a) da, and lap h = cos(a) lap a -
        sin(a) |da|^2. That is faster than `gon.laplacian`, and compiles. `metric` weights each
        axis's second derivative: (1, -1) gives the wave operator.

        Example:
            >>> gon.Siren(2, 1).derivatives(torch.rand(5, 2)).gradient.shape
            torch.Size([5, 1, 2])
        """
        weights, biases = self.get_effective_weights()
        metric = metric or [1.0] * coords.shape[-1]
        phase = (coords[..., None] * weights[0].T).sum(-2)  # a product that autocast leaves alone
        gradients = list(weights[0].T) if order else []  # one for each axis
        laplacian = torch.zeros_like(biases[0])
        for bias, next_weight in zip(biases, (*weights[1:], self.head.weight)):
            sine = torch.sin(phase + bias)
            if order:
                cosine = torch.cos(phase + bias)
            if order == 2:
                squared_norm = sum(sign * slope.square() for sign, slope in zip(metric, gradients))
                laplacian = apply_linear(cosine * laplacian - sine * squared_norm, next_weight)
            gradients = [apply_linear(cosine * gradient, next_weight) for gradient in gradients]
            phase = apply_linear(sine, next_weight)
        empty = coords.new_empty(0)
        gradient = torch.stack(gradients, dim=-1) if order else empty
        return Derivatives(phase + self.head.bias, gradient, laplacian if order == 2 else empty)
