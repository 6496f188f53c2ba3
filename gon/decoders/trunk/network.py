"""The trunk's residual network: convolutions over patches, and a thin SIREN within each."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from gon.config import ModelConfig, Recipe
from gon.data.statistics import TARGET_STD
from gon.decoders.base import Decoder
from gon.latents import Layout
from gon.utils.coordinates import coordinate_grid
from gon.utils.devices import get_activation_budget

FEEDBACK_GAIN = 3.0
GATE_THRESHOLD = 1e-7  # of a latent's mean square; a real latent's is near 1

Transform = Callable[[Tensor], Tensor]


class Trunk(nn.Module):
    """From a linear reconstruction to a correction of about unit scale, both (N, C, *size).

    With feedback, each block also receives the projection of the correction so far onto the basis,
    which is known to be an error.
    """

    def __init__(
        self,
        config: ModelConfig,
        size: Sequence[int],
        patch: int,
        width: int,
        has_feedback: bool = False,
    ) -> None:
        super().__init__()
        self.patch_size = [min(patch, length) for length in size]
        value_count = config.shape[0] * math.prod(self.patch_size)
        self.input_projection = nn.Linear(value_count, width)
        self.blocks = nn.ModuleList(ResidualBlock(len(size), width) for _ in range(config.depth))
        probe_count = config.depth - 1 if has_feedback else 0
        self.probes = nn.ModuleList(
            _make_zero_linear(width, value_count) for _ in range(probe_count)
        )
        self.feedbacks = nn.ModuleList(nn.Linear(value_count, width) for _ in self.probes)
        self.head = SirenHead(self.patch_size, config.shape[0], width, config.frequency)

    def forward(self, reconstruction: Tensor, project: Transform = lambda x: x) -> Tensor:
        _, channels, *size = reconstruction.shape
        grid = [-(-length // patch) for length, patch in zip(size, self.patch_size)]
        layout = Layout([*map(math.prod, zip(grid, self.patch_size))], grid)
        padding = [n for new, old in zip(layout.size[::-1], size[::-1]) for n in (0, new - old)]

        def to_patches(signals: Tensor) -> Tensor:
            signals = pad(signals, padding) if any(padding) else signals
            return layout.to_cells(signals).flatten(2).unflatten(1, grid)

        def from_patches(patches: Tensor) -> Tensor:
            values = patches.flatten(1, -2).unflatten(2, (-1, channels))
            return layout.from_cells(values.to(reconstruction.dtype))[:, :, *map(slice, size)]

        features = self.blocks[0](self.input_projection(to_patches(reconstruction / TARGET_STD)))
        for index, block in enumerate(self.blocks[1:]):
            if len(self.probes) > 0:
                error = project(from_patches(self.probes[index](features)))
                features = features + FEEDBACK_GAIN * self.feedbacks[index](to_patches(error))
            features = block(features)
        return from_patches(self.head(features))


class ResidualBlock(nn.Module):
    """h + W silu(conv3(h)), on (N, *grid, width)."""

    def __init__(self, axis_count: int, width: int) -> None:
        super().__init__()
        self.mix = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axis_count - 1](width, width, 3, padding=1)
        self.project = nn.Linear(width, width)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.project(silu(self.mix(features.movedim(-1, 1)).movedim(1, -1)))


class SirenHead(nn.Module):
    """A SIREN over a point's offset c in its patch, and the patch's features h.

        value = sum over j of  amplitude_j(c) sin((W h)_j + phase_j(c))

    By sin(a + b) = sin a cos b + cos a sin b, it takes sines per patch and offset, not per point.
    """

    def __init__(self, size: Sequence[int], channels: int, width: int, frequency: float) -> None:
        super().__init__()
        self.size, self.channels, self.frequency = size, channels, frequency
        self.from_features = nn.Linear(width, width)
        self.from_offset = nn.Parameter(torch.empty(len(size), width).uniform_(-0.1, 0.1))
        self.to_phase = nn.Linear(width, width)
        self.to_amplitude = _make_zero_linear(width, channels * width)
        self.skip = _make_zero_linear(width, math.prod(size) * channels)

    def forward(self, features: Tensor) -> Tensor:
        """(..., width) to (..., points * C)."""
        weight = self.from_offset
        with torch.autocast(weight.device.type, enabled=False):
            offsets = coordinate_grid(self.size, device=weight.device, dtype=weight.dtype)
            phases = offsets @ (10 * self.frequency * weight)
            sines = phases.sin()
            amplitudes = 0.5 * self.to_amplitude(sines).unflatten(1, (self.channels, -1))
            phases = (phases + self.to_phase(sines))[:, None]
        angles = self.from_features(features)
        sine_weight = (amplitudes * phases.cos()).flatten(0, 1).T
        cosine_weight = (amplitudes * phases.sin()).flatten(0, 1).T
        return angles.sin() @ sine_weight + angles.cos() @ cosine_weight + self.skip(features)


def _make_zero_linear(in_features: int, out_features: int) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def compute_origin_gate(latents: Tensor, trailing_dims: int) -> Tensor:
    """(N, 1, ...): exactly 1 except very near the origin, where it and its slope reach 0."""
    fraction = (latents.square().mean(1) / GATE_THRESHOLD).clamp(max=1)
    return (fraction * (2 - fraction)).view(-1, *[1] * trailing_dims)


def decode_in_chunks(decode: Transform, latents: Tensor, decoder: Decoder) -> Tensor:
    """`decode(latents)`, in chunks that stay in cache if no gradient is needed."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return decode(latents)
    patch_count = _count_patches(decoder.layout.for_latents(latents), decoder.config)
    row_count = get_activation_budget(latents.device) / patch_count / decoder.config.width
    return torch.cat([decode(chunk) for chunk in latents.split(max(1, int(row_count)))])


def estimate_flops(decoder: Decoder, recipe: Recipe) -> float:
    config, layout = decoder.config, decoder.layout.for_window(recipe.window)
    weight_count = config.depth * (3 ** len(config.size) + 1) * config.width**2
    return 6 * recipe.batch_size * _count_patches(layout, config) * weight_count


def _count_patches(layout: Layout, config: ModelConfig) -> float:
    return math.prod(layout.size) / config.patch ** len(layout.size)
