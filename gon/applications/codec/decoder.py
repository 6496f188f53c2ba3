"""A codec's decoder and bottleneck.

    f(z) = mean + gate(z) * (B z + correction(B z)) + (1 - gate(z)) * A^T z

A is a lapped DCT, and B its inverse. As in the trunk decoder, the gradient step is A (x - mean).
A sharpens each cell's borders and B smooths them, so that rounding leaves no seams.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from gon.applications.codec.entropy import RateModel
from gon.config import ModelConfig, Recipe, Schedule, Settings, per_axis
from gon.data.statistics import TARGET_STD
from gon.decoders.base import GridDecoder, LoadBatches, SharedOrigin
from gon.decoders.defaults import OVERSHOOT, STEADY_STEPS, Problem
from gon.decoders.trunk.bases import CellTransform, make_dct, make_lap
from gon.decoders.trunk.network import Trunk, compute_origin_gate, decode_in_chunks, estimate_flops
from gon.latents import Bottleneck, Layout
from gon.loss import Loss
from gon.resolution import iter_tiles
from gon.utils.coordinates import resample
from gon.utils.errors import GonError, check_network, format_option

# By quality: the quantization step in normalized units, and the color coefficients kept of 48.
QUANTIZATION_STEPS = {1: 0.56, 2: 0.38, 3: 0.25, 4: 0.17, 5: 0.115}
COLOR_COEFFICIENTS = {1: 16, 2: 20, 3: 24, 4: 32, 5: 40}
# By axis count: points along a cell and a patch, and cells along a training crop.
LENGTHS = {1: (16, 4, 64), 2: (8, 4, 8), 3: (4, 2, 4)}
SMALL_IMAGE_LENGTH = 32  # up to this, cells of one patch compress better
BATCH_POINTS, START_CELLS, MAX_CELL_VALUES = 2**16, 2**16, 2048
LAP_GAIN = 1.35
DEAD_ZONE = 0.63  # a zero costs so few bits that it is worth a little more error


class CosineDecoder(GridDecoder, name="cosine"):
    """Only the residual network trains: a learned basis was no better than cosines."""

    supports_autocast = supports_compile = True
    backward_chunk_values = 2**16
    estimate_flops = estimate_flops  # the trunk's

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        layout, channels = self.layout, config.shape[0]
        value_count = channels * math.prod(layout.cell_size)
        check_network(max(config.width, config.rate_width), 10 * config.depth, 0)
        has_whole_patches = not any(length % config.patch for length in layout.cell_size)
        if not (has_whole_patches and layout.cell_dim <= value_count <= MAX_CELL_VALUES):
            raise GonError(
                f"a codec's cell of {value_count} values must hold whole patches, and from "
                f"{layout.cell_dim} to {MAX_CELL_VALUES}; change --grid, --latent-dim or --patch"
            )
        self.receptive_radius = 1 + math.ceil(config.depth * config.patch / min(layout.cell_size))
        self.trunk = Trunk(config, config.size, config.patch, config.width)
        self.mean = nn.Buffer(torch.zeros(channels, *[1] * len(config.size)))
        self.basis = nn.Buffer(torch.eye(layout.cell_dim, value_count, device="cpu"))
        for axis, length in enumerate(layout.cell_size):
            self.register_buffer(f"lap_{axis}", make_lap(length, LAP_GAIN).float())
            self.register_buffer(f"dual_{axis}", make_lap(length, 1 / LAP_GAIN).float())

    def forward(self, latents: Tensor) -> Tensor:
        return decode_in_chunks(self._decode_chunk, latents, self)

    def _decode_chunk(self, latents: Tensor) -> Tensor:
        layout, latents = self.layout.for_latents(latents), latents.flatten(1)
        step = 0.5 / self.config.step_scale
        with torch.autocast(latents.device.type, enabled=False):
            near_origin = self._get_transform("lap", layout).synthesize(latents)
            linear = self._get_transform("dual", layout).synthesize(step * latents)
            # The network sees detail in units of the step, clamped to tolerate outliers.
            coarse = resample(linear, [length // self.config.patch for length in layout.size])
            coarse = interpolate(coarse, layout.size)
            inputs = ((linear - coarse) * (0.6 / step)).clamp(-8, 8) + (coarse / 2).clamp(-2, 2)
        output = linear + step / 4 * self.trunk(inputs)
        return self.mean + near_origin.lerp(output, compute_origin_gate(latents, self.mean.ndim))

    def shared_origin(self, layout: Layout, dtype: torch.dtype | None = None) -> SharedOrigin:
        output = self.mean.expand(1, len(self.mean), *layout.size)
        return SharedOrigin(output, self._get_transform("lap", layout).analyze)

    def _get_transform(self, prefix: str, layout: Layout) -> CellTransform:
        laps = [self.get_buffer(f"{prefix}_{axis}") for axis in range(len(layout.size))]
        return CellTransform(self.basis, layout, laps)

    @torch.no_grad()
    def start(self, load_batches: LoadBatches, loss: Loss, is_mirrored: bool) -> None:
        """Set the basis to cosines times the channels' principal axes, the strongest first."""
        examples = torch.cat([*load_batches(max(2, START_CELLS // self.layout.cell_count))])
        layout = self.layout.for_size(examples.shape[2:])
        self.mean.copy_(examples.mean([0, *range(2, examples.ndim)]).view_as(self.mean))
        transform = self._get_transform("lap", layout)
        cells = transform.to_cells(examples - self.mean).flatten(0, 1).cpu()
        points = cells.view(-1, len(self.mean))
        colors = torch.linalg.eigh((points.T @ points).double())[1].T.contiguous()
        basis = functools.reduce(torch.kron, [*map(make_dct, layout.cell_size), colors]).to(cells)
        order = (cells @ basis.T).abs().mean(0).argsort(descending=True, stable=True)
        self.basis.copy_(basis[order[: layout.cell_dim]])

    @classmethod
    def defaults(cls, problem: Problem) -> Settings:
        if (quality := problem.options.get("quality")) not in QUANTIZATION_STEPS:
            raise GonError(f"a codec needs a {format_option('quality')} from 1 to 5, not {quality}")
        (channels, *size), axis_count = problem.shape, len(problem.shape) - 1
        cell, patch, window = LENGTHS[axis_count]
        is_small = axis_count == 2 and max(size) <= SMALL_IMAGE_LENGTH
        if is_small or channels * cell**axis_count > MAX_CELL_VALUES // 8:
            cell, window = patch, window * cell // patch
        grid = problem.options.get("grid", [max(1, length // cell) for length in size])
        grid = per_axis("grid", grid, axis_count)
        cell_dim = channels * math.prod(size) // math.prod(grid)
        if problem.has_pixels and channels == 3 and axis_count == 2:  # the finest color rounds to 0
            retained = cell_dim * COLOR_COEFFICIENTS[quality] // 48 + 8 * (cell == patch)
            cell_dim = min(cell_dim, retained)
        factor = 0.5 if problem.is_quick else problem.width_factor
        model = ModelConfig(
            problem.shape,
            problem.latent_dim or cell_dim * math.prod(grid),
            8 * round(factor * (8 if axis_count == 2 else 4)),
            decoder=cls.name,
            grid=grid,
            native=True,
            patch=patch,
            overshoot=OVERSHOOT,
            step_scale=0.5 / QUANTIZATION_STEPS[quality],
            bottleneck="rounded",
            noise=0.4 * QUANTIZATION_STEPS[quality],
            quality=quality,
            rate_width=128 if cell == patch or cell_dim <= 48 else 192,
        )
        crop_points = math.prod(min(length, window * cell) for length in size)
        batch_size = min(64, max(4, BATCH_POINTS // crop_points // (4 if axis_count == 3 else 1)))
        recipe = Recipe(batch_size * max(1, round(factor)), window=window)
        return Settings(model, recipe, Schedule(lr=7e-3, steady_steps=STEADY_STEPS))

    @classmethod
    def adapt_config(cls, config: ModelConfig, examples: Tensor) -> ModelConfig:
        """Make the quantization step a fraction of the normalized examples' standard deviation."""
        variance = examples.var([0, *range(2, examples.ndim)]).mean()
        if not config.bounded and len(examples) >= 8:
            # Spectra may share nearly all of their shape, and what differs must survive.
            variance = examples.var(0).mean().clamp_min(variance / 1000)
        fraction = min(1, float(variance.sqrt()) / TARGET_STD) if variance > 1e-12 else 1
        return replace(config, step_scale=config.step_scale / fraction)


class Rounded(Bottleneck, name="rounded"):
    """The latent is the step rounded to integers. Its cost is its code length."""

    supports_compile, prior = True, None  # no prior of a reasonable size gives more than noise

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        cell_dim = Layout.from_config(config).cell_dim
        self.rate = RateModel(cell_dim, len(config.size), config.rate_width)

    def start(self, load_steps: Callable[[], Tensor], layout: Layout) -> None:
        self.rate.initialize(layout.split(self(load_steps()))[1])

    def forward(self, step: Tensor) -> Tensor:
        rounded = torch.where(step.abs() < DEAD_ZONE, 0, step.round())
        return rounded.detach() + (step - step.detach())  # a straight-through gradient

    def draw(self, step: Tensor, noise: Tensor | None, layout: Layout) -> tuple[Tensor, Tensor]:
        latents = self(step)
        return latents, self.rate.compute_nats(layout.split(latents.detach())[1]).sum()

    @torch.no_grad()
    def estimate_bits(self, latents: Tensor, layout: Layout) -> float:
        cells, tiles = layout.split(latents)[1], iter_tiles(layout, margin=1)
        nats = (self.rate.compute_nats(cells[:, *t.outer])[:, *t.inner_in_outer] for t in tiles)
        return sum(float(tile_nats.sum()) for tile_nats in nats) / math.log(2)
