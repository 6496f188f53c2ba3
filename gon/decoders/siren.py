"""The paper's decoder: a SIREN over each point's coordinates, concatenated with the latent."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from gon.config import ModelConfig, Recipe, Settings
from gon.decoders.base import GridDecoder, SharedOrigin, select_targets
from gon.decoders.defaults import Problem, choose_siren_settings
from gon.latents import Layout
from gon.loss import Loss
from gon.optimization.backend import Backend
from gon.siren.fused import Rows, compute_fused_loss
from gon.siren.network import FREQUENCY, Siren
from gon.siren.passes import Weights, apply_head, apply_linear, backward_pass, forward_pass
from gon.utils.coordinates import coordinate_grid, resample
from gon.utils.devices import get_activation_budget
from gon.utils.errors import check_network

MAX_STORED_ACTIVATIONS = 2**27  # in a call; more are recomputed in the backward pass
RECOMPUTED_CHUNK_VALUES = 2**24  # smaller chunks fragment the heap without bound
MAX_ZOOM, MIN_FINEST_LENGTH = 16, 512  # a field holds no detail beyond both
ORIGIN_CHUNK_POINTS = 2**14


class SirenDecoder(GridDecoder, name="siren"):
    """f(c, z) = SIREN([c, z]). In a grid, c is relative to its cell, and z its neighborhood's."""

    def __init__(self, config: ModelConfig, output_count: int = 0, gain: float = FREQUENCY) -> None:
        """`gain` multiplies the weights of the sine layers, and so their learning rate."""
        super().__init__(config)
        self.input_count = self.layout.cell_dim * len(self.layout.neighbors)
        check_network(config.width, config.depth, self.input_count)
        sizes = len(config.size), output_count or config.shape[0], config.width, config.depth
        self.siren = Siren(*sizes, gain, gain)
        shift_count = config.width * (1 if config.join == "first" else config.depth)
        self.latent_weight = nn.Parameter(torch.empty(shift_count, self.input_count))
        weights = self.siren.get_parameter("layers.0.weight"), self.latent_weight
        for weight, bound in zip(weights, self._get_initial_bounds()):
            nn.init.uniform_(weight, -bound / gain, bound / gain)

    def _get_initial_bounds(self) -> tuple[float, float]:
        """Of the effective weights of the coordinates and of the latent."""
        if self.config.join == "first":  # as in the paper, by their joint fan-in
            return (FREQUENCY / (len(self.config.size) + self.input_count),) * 2
        return self.config.frequency, 2 / math.sqrt(self.input_count)

    @classmethod
    def defaults(cls, problem: Problem) -> Settings:
        return choose_siren_settings(problem)

    def forward(self, latents: Tensor) -> Tensor:
        layout = self.layout.for_latents(latents)
        inputs = layout.gather_neighbors(latents).flatten(0, 1)
        return layout.from_cells(self._run_network(inputs, self._get_coords(layout)))

    def at_size(self, latents: Tensor, size: Sequence[int]) -> Tensor:
        own_size = self.layout.for_latents(latents).size
        limits = (max(MIN_FINEST_LENGTH, MAX_ZOOM * length) for length in own_size)
        finest_size = tuple(map(min, size, limits))
        if finest_size == own_size:
            return resample(self(latents), size, cubic=True)
        return resample(self._evaluate_between_pixels(latents, finest_size), size, cubic=True)

    def _evaluate_between_pixels(self, latents: Tensor, size: Sequence[int]) -> Tensor:
        if self.layout.cell_count > 1:  # every cell would repeat the same error between its points
            return self(latents)
        layout = Layout(size, self.layout.grid)
        return layout.from_cells(self._run_network(latents, self._get_coords(layout)))

    def _get_coords(self, layout: Layout) -> Tensor:
        """The (P, axes) coordinates in a cell at which the network runs."""
        weight = self.latent_weight
        return coordinate_grid(layout.cell_size, device=weight.device, dtype=weight.dtype)

    def _get_latent_weight(self) -> Tensor:
        return FREQUENCY * self.latent_weight

    def _compute_shifts(self, inputs: Tensor) -> Tensor:
        """The latent's term in the phases, which all points share: (rows, layers, width)."""
        shifts = apply_linear(inputs, self._get_latent_weight())
        return shifts.unflatten(-1, (-1, self.config.width))

    def _run_network(self, inputs: Tensor, coords: Tensor) -> Tensor:
        """The SIREN for every pair of a cell and a coordinate, in chunks that stay in cache."""
        run_chunk, activation_count = self._run_chunk, len(inputs) * len(coords) * self.config.width
        if torch.compiler.is_compiling():
            return run_chunk(inputs, coords)
        if activation_count <= (budget := get_activation_budget(inputs.device)):
            return run_chunk(inputs, coords)
        if activation_count * self.config.depth > MAX_STORED_ACTIVATIONS:
            if torch.is_grad_enabled():
                budget = max(budget, RECOMPUTED_CHUNK_VALUES)
                run_chunk = partial(checkpoint, run_chunk, use_reentrant=False)
            elif inputs.is_cuda:
                run_chunk = partial(run_chunk, use_float16=True)

        budget = max(1, budget // self.config.width)
        point_count = min(budget, len(coords))
        row_count = budget // point_count
        # Filled in place: results kept between the chunks would fragment the heap.
        outputs = inputs.new_empty(len(inputs), len(coords), self.siren.head.out_features)
        for row, point in itertools.product(
            range(0, len(inputs), row_count), range(0, len(coords), point_count)
        ):
            rows, points = slice(row, row + row_count), slice(point, point + point_count)
            outputs[rows, points] = run_chunk(inputs[rows], coords[points])
        return outputs

    def _run_chunk(self, inputs: Tensor, coords: Tensor, use_float16: bool = False) -> Tensor:
        shifts = self._compute_shifts(inputs)[:, None].unbind(2)
        if not use_float16:
            return self.siren(coords, shifts)
        with torch.autocast("cuda", torch.float16):  # within one gray level; bfloat16 is not
            return self.siren(coords, shifts)

    # The fast paths. Tests compare each with the concatenated form, differentiated by autograd.

    def shared_origin(self, layout: Layout, dtype: torch.dtype | None = None) -> SharedOrigin:
        """All cells are equal at zero, so one cell's Jacobian serves them all."""
        weights, biases = self._unpack_weights(dtype)
        joined_count = len(self.latent_weight) // self.config.width
        latent_weight = self._get_latent_weight().to(weights.head.dtype)
        # A point has few outputs, so reverse mode takes one pass for each channel.
        channels = torch.eye(len(weights.head), dtype=weights.head.dtype, device=biases.device)
        outputs, chunks = [], []
        for coords in self._get_coords(layout).split(ORIGIN_CHUNK_POINTS):
            phases, sines = zip(*forward_pass(weights, coords, biases))
            gradients = backward_pass(weights, [phase[:, None] for phase in phases], channels)
            outputs.append(apply_head(weights, sines[-1]))
            chunks.append(apply_linear(torch.cat(gradients[:joined_count], -1), latent_weight.T))
        jacobian = torch.cat(chunks).flatten(0, 1).to(biases.dtype)
        output = layout.from_cells(torch.cat(outputs).expand(layout.cell_count, -1, -1))
        return SharedOrigin(
            output, lambda x: layout.scatter_neighbors(layout.to_cells(x).flatten(2) @ jacobian)
        )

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
        if backend is None:
            return super().score(latents, targets, loss, weight, points)
        weights, rows = backend.run(SirenDecoder._make_rows, self, latents, targets, weight, points)
        return compute_fused_loss(weights, rows, loss, backend)

    def _make_rows(
        self, latents: Tensor, targets: Tensor, weight: Tensor | None, points: Tensor | None
    ) -> tuple[Weights, Rows]:
        layout, (weights, biases) = self.layout.for_latents(latents), self._unpack_weights()
        shifts = self._compute_shifts(layout.gather_neighbors(latents).flatten(0, 1))
        shifts = pad(shifts, [0, 0, 0, len(biases) - shifts.shape[1]]) + biases
        coords = self._get_coords(layout).expand(len(latents), layout.cell_count, -1, -1)
        coords = layout.select_points(coords, points)
        return weights, Rows(shifts, coords, *select_targets(layout, targets, weight, points))

    def _unpack_weights(self, dtype: torch.dtype | None = None) -> tuple[Weights, Tensor]:
        (first, *hidden), biases = self.siren.get_effective_weights()
        weights = Weights(first, hidden, self.siren.head.weight, self.siren.head.bias)
        return weights.to(dtype or first.dtype), torch.stack(biases)

    def estimate_flops(self, recipe: Recipe) -> float:
        config, layout = self.config, self.layout.for_window(recipe.window)
        row_count = (
            recipe.batch_size * layout.cell_count * len(self._get_coords(layout)[: recipe.points])
        )
        weight_count = config.width * (config.depth * config.width + self.siren.head.out_features)
        return 6 * row_count * weight_count
