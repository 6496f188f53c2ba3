"""The trunk decoder.

    f(z) = mean + A^T z + gate(z) * correction(mean + A^T z)

A is an orthonormal basis. The gate is 1 for any real latent, and falls to 0 at the origin as |z|^2.
So the Jacobian there is A^T, and the gradient step A (x - mean) needs no pass through the network.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gon.config import ModelConfig, Recipe, Settings
from gon.decoders.base import GridDecoder, LoadBatches, SharedOrigin
from gon.decoders.defaults import MAX_SHORT_DIM, Problem, choose_trunk_settings
from gon.decoders.trunk.bases import CellTransform, GlobalTransform, OrthonormalBasis, make_lap
from gon.decoders.trunk.network import Trunk, compute_origin_gate, decode_in_chunks, estimate_flops
from gon.latents import Layout
from gon.loss import Loss
from gon.optimization.backend import Backend
from gon.utils.errors import GonError, check_network, format_option

GAIN_RATE = 10
MAX_FEEDBACK_VALUES = 2**18  # of a global basis that the network projects onto between blocks
PCA_CELLS, SHORT_PCA_EXAMPLES, LONG_PCA_EXAMPLES, MAX_PCA_VALUES = 2**16, 2048, 50_000, 2**28

Transform = GlobalTransform | CellTransform


class Level(nn.Module):
    """One level of the latent: its basis, and the network that corrects the linear output."""

    scale: Tensor  # the RMS of the basis's residual, and so of the correction

    def __init__(self, basis: OrthonormalBasis, trunk: Trunk, config: ModelConfig) -> None:
        super().__init__()
        is_plain = config.bottleneck == "plain"
        # A variational latent has unit variance, whatever the data's variance along each axis.
        self.log_gains = None if is_plain else nn.Parameter(torch.zeros(basis.count))
        self.basis, self.trunk = basis, trunk
        # If the latent is exactly A (x - mean), any correction within the basis is an error.
        is_exact = is_plain and config.loss == "mse"
        self.projection = nn.Parameter(torch.tensor(float(is_exact)))
        self.register_buffer("scale", torch.tensor(0.1))
        self.min_scale = 1e-6 if is_exact else 0.1

    def initialize_scale(self, signals: Tensor, transform: Transform) -> Tensor:
        """Returns the residual of `signals`."""
        residual = signals - transform.synthesize(transform.analyze(signals))
        self.scale.copy_(residual.square().mean().sqrt().clamp_min(self.min_scale))
        return residual

    def apply_gains(self, linear: Tensor, latents: Tensor, transform: Transform) -> Tensor:
        """`linear`, which is the synthesis of `latents`, with any learned gains."""
        if self.log_gains is None:
            return linear
        gains = (GAIN_RATE * self.log_gains).exp()
        return transform.synthesize((latents.unflatten(1, (-1, len(gains))) * gains).flatten(1))

    def compute_correction(self, reconstruction: Tensor, transform: Transform) -> Tensor:
        def project(signals: Tensor) -> Tensor:
            with torch.autocast(signals.device.type, enabled=False):
                return transform.synthesize(transform.analyze(signals))

        correction = self.trunk(reconstruction, project)
        return self.scale * (correction - self.projection * project(correction))


class TrunkDecoder(GridDecoder, name="trunk"):
    """Has a global level, a local level on a grid, or both. With both, a zero grid is ignored."""

    supports_autocast = supports_compile = True
    backward_chunk_values = 2**16

    mean: Tensor
    residual_scale: Tensor  # of the finest level's correction; see `tune`

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        layout, channels = self.layout, config.shape[0]
        check_network(max(config.width, config.global_width), 10 * config.depth, 0)
        self.split_index = layout.global_dim if layout.cell_count > 1 else layout.dim
        # Through the lapped basis, the network, and the basis twice more in the projection.
        self.receptive_radius = 3 + math.ceil(config.depth * config.patch / min(layout.cell_size))
        self.global_level: Level | None = None
        self.local_level: Level | None = None
        if dim := self.split_index:
            patch, width = config.patch, config.width
            if layout.global_dim:
                patch, width = config.global_patch, config.global_width
            basis = OrthonormalBasis(dim, math.prod(config.shape), config.global_rate)
            has_feedback = dim <= MAX_SHORT_DIM or basis.weight.numel() <= MAX_FEEDBACK_VALUES
            trunk = Trunk(config, config.size, patch, width, has_feedback)
            self.global_level = Level(basis, trunk, config)
        if layout.cell_count > 1:
            trunk = Trunk(config, layout.padded_size, config.patch, config.width)
            cell_values = channels * math.prod(layout.cell_size)
            basis = OrthonormalBasis(layout.cell_dim, cell_values, config.cell_rate)
            self.local_level = Level(basis, trunk, config)
            for axis, length in enumerate(layout.cell_size):
                self.register_buffer(f"rotation_{axis}", make_lap(length).float())
        # A grid alone is translation invariant, so that it can decode crops and tiles.
        mean_size = config.size if self.split_index else [1] * len(config.size)
        self.register_buffer("mean", torch.zeros(channels, *mean_size))
        self.register_buffer("residual_scale", torch.tensor(1.0))

    def check_layout(self) -> None:
        config, layout = self.config, self.layout
        is_global = layout.cell_count == 1
        if layout.global_dim and (is_global or config.native or config.bottleneck != "plain"):
            raise GonError(
                f"{format_option('global_dim')} needs a grid, and is incompatible with --native "
                "and --variational"
            )
        if config.native and (is_global or any(n % config.patch for n in layout.cell_size)):
            raise GonError(f"{format_option('native')} needs a grid, with cells of whole patches")

    @classmethod
    def defaults(cls, problem: Problem) -> Settings:
        return choose_trunk_settings(problem)

    def forward(self, latents: Tensor) -> Tensor:
        return decode_in_chunks(lambda chunk: self._decode_levels(chunk)[0], latents, self)

    def _decode_levels(self, latents: Tensor, every: int | None = None) -> tuple[Tensor, Tensor]:
        """The output for one example in `every`, and that of the global level alone for all."""
        layout, mean = self.layout.for_latents(latents), self.mean
        global_part, local_part = latents.flatten(1).tensor_split([self.split_index], 1)
        scale = 0.5 / self.config.step_scale  # scale * z is A (x - mean)
        full_precision = torch.autocast(latents.device.type, enabled=False)
        local_gate = compute_origin_gate(local_part, mean.ndim) if self.local_level else None
        # Skipping a level depends on values, which would synchronize a GPU or break a graph.
        may_skip = not (every or latents.is_cuda or torch.compiler.is_compiling())
        reconstruction = coarse = mean.expand(latents.shape[0], len(mean), *layout.size)
        if (level := self.global_level) is not None:
            with full_precision:
                transform = GlobalTransform(level.basis(), self.config.shape)
                linear = transform.synthesize(global_part)
                reconstruction = coarse + scale * level.apply_gains(linear, global_part, transform)
            coarse = coarse + linear
            if not (may_skip and local_gate is not None and (local_gate == 1).all()):
                correction = level.compute_correction(reconstruction, transform)
                correction = correction * (self.residual_scale if local_gate is None else 1)
                gate = compute_origin_gate(global_part, mean.ndim)
                coarse = coarse.lerp(reconstruction + correction, gate)
        if (level := self.local_level) is None or local_gate is None:
            return coarse, coarse

        rows = slice(None, None, every)
        with full_precision:
            cells = self._get_cell_transform(level, layout)
            linear = cells.synthesize(local_part[rows])
            fine = scale * level.apply_gains(linear, local_part[rows], cells)
            fine = fine + layout.pad(mean.expand(1, len(mean), *layout.size))
            if self.global_level is not None:  # within its basis, the grid replaces that level
                centered = layout.pad(reconstruction[rows] - mean)
                fine = fine + centered - cells.synthesize(cells.analyze(centered))
        if not (may_skip and not local_gate.any()):
            fine = fine + self.residual_scale * level.compute_correction(fine, cells)
        near_origin = coarse[rows] + layout.unpad(linear)
        return near_origin.lerp(layout.unpad(fine), local_gate[rows]), coarse

    def _get_cell_transform(self, level: Level, layout: Layout) -> CellTransform:
        laps = [self.get_buffer(f"rotation_{axis}") for axis in range(len(layout.size))]
        return CellTransform(level.basis(), layout, laps)

    def shared_origin(self, layout: Layout, dtype: torch.dtype | None = None) -> SharedOrigin:
        analyses: list[Callable[[Tensor], Tensor]] = []
        if self.global_level is not None:
            analyses.append(GlobalTransform(self.global_level.basis(), self.config.shape).analyze)
        if self.local_level is not None:
            cells = self._get_cell_transform(self.local_level, layout)
            analyses.append(lambda signals: cells.analyze(layout.pad(signals)))
        output = self.mean.expand(1, len(self.mean), *layout.size)
        return SharedOrigin(output, lambda x: torch.cat([analyze(x) for analyze in analyses], 1))

    def score(
        self,
        latents: Tensor,
        targets: Tensor,
        loss: Loss,
        weight: Tensor | None = None,
        points: Tensor | None = None,
        every: int = 1,
        backend: Backend | None = None,
    ) -> Tensor:
        """Two levels are scored twice: the global one alone, and both for one in `every`."""
        if not self.layout.global_dim:
            return self.sum_loss(self._decode_levels(latents, 1)[0], targets, loss, weight, points)
        output, coarse = self._decode_levels(latents, every)
        row_weight, row_points = (None if x is None else x[::every] for x in (weight, points))
        total = self.sum_loss(output, targets[::every], loss, row_weight, row_points)
        total = len(targets) / len(output) * total
        return self.sum_loss(coarse, targets, loss, weight, points) + total

    @torch.no_grad()
    def start(self, load_batches: LoadBatches, loss: Loss, is_mirrored: bool) -> None:
        """Set the bases to the principal axes, so that training starts level with PCA."""
        shape, value_count = self.config.shape, math.prod(self.config.shape)
        count = SHORT_PCA_EXAMPLES if self.split_index <= MAX_SHORT_DIM else LONG_PCA_EXAMPLES
        count = count if self.split_index else PCA_CELLS // self.layout.cell_count
        examples = torch.cat([*load_batches(max(2, min(count, MAX_PCA_VALUES // value_count)))])
        mean = examples.mean(0 if self.split_index else [0, *range(2, examples.ndim)])
        mean = mean.view_as(self.mean)
        self.mean.copy_(loss.invert_prediction(mean))
        residual = subset = examples.sub_(mean)[:: 1 + examples.numel() // 2**22]
        if (level := self.global_level) is not None:
            mirror = torch.arange(value_count).view(shape).flip(-1).flatten()
            level.basis.initialize(examples.flatten(1), mirror if is_mirrored else None)
            residual = level.initialize_scale(subset, GlobalTransform(level.basis(), shape))
        if (level := self.local_level) is not None:
            layout = self.layout.for_size(examples.shape[2:])
            cells = self._get_cell_transform(level, layout).to_cells(layout.pad(subset))
            level.basis.initialize(cells.flatten(0, 1))
            level.initialize_scale(layout.pad(residual), self._get_cell_transform(level, layout))

    @torch.no_grad()
    def tune(self, compute_error: Callable[[], float] | None) -> None:
        """The network overfits small datasets: shrink its correction while that helps."""
        best_scale, best_error = 1.0, math.inf
        for scale in (1.0, 0.75, 0.5, 0.25, 0.0) if compute_error else ():
            self.residual_scale.fill_(scale)
            if not compute_error or not (error := compute_error()) < best_error:
                break
            best_scale, best_error = scale, error
        self.residual_scale.fill_(best_scale)

    def freeze(self) -> None:
        for level in filter(None, (self.global_level, self.local_level)):
            level.basis.freeze()

    def estimate_flops(self, recipe: Recipe) -> float:
        return estimate_flops(self, recipe)
