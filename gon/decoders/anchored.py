"""The default decoder: the same SIREN, run at a few anchors instead of at every point.

    f(c, z) = sum over anchors a of  window(c - a) * cosines(c - a) @ (SIREN([a, z]) + skip(z))

The windows overlap, so f is a smooth field. The linear skip starts at the data's principal axes.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from gon.config import ModelConfig
from gon.decoders.anchor_basis import AnchorBasis
from gon.decoders.base import Decoder, LoadBatches, SharedOrigin
from gon.decoders.siren import SirenDecoder
from gon.latents import Layout
from gon.loss import Loss
from gon.siren.passes import apply_head, forward_pass, tangent_pass
from gon.utils.errors import check_network
from gon.utils.pca import compute_pca

SKIP_RATE = 0.1  # the skip's learning rate, relative to its initial size; stored models need it
INPUT_SCALE, OUTPUT_SCALE = 0.5, 1.5  # RMS of the network's latent inputs; outputs per residual
PCA_EXAMPLES_PER_DIM, MAX_PCA_VALUES = 128, 2**26


class AnchoredSirenDecoder(SirenDecoder):
    supports_autocast = supports_compile = True
    receptive_radius, backward_chunk_values = 2, 2**17
    score = Decoder.score  # there are too few activations for the fused loss to help

    input_gain: Tensor  # of each dimension of a cell's latent
    output_gain: Tensor

    def __init__(self, config: ModelConfig) -> None:
        basis = AnchorBasis(config)
        output_count = config.shape[0] * math.prod(basis.lengths)
        super().__init__(config, output_count, gain=1.0)  # so that the head trains as fast
        self.basis, skip_count = basis, math.prod(config.anchors) * output_count
        check_network(config.width, config.depth, self.input_count * skip_count // config.width)
        for name, parameter in self.siren.layers.named_parameters():
            if name != "0.weight":
                bound = math.pi if parameter.ndim == 1 else math.sqrt(3 / config.width)
                nn.init.uniform_(parameter, -bound, bound)
        # A skip with orthonormal columns, times this scale, makes f(z) a projection of the input.
        self.projection_scale = 1 / math.sqrt(2 * config.step_scale)
        self.skip_gain = SKIP_RATE * self.projection_scale / math.sqrt(skip_count)
        # Flat, so that Adam trains it without weight decay.
        self.skip_weight = nn.Parameter(torch.empty(skip_count * self.input_count))
        self.skip_bias = nn.Parameter(torch.zeros(skip_count))
        bound = 1 / SKIP_RATE / math.sqrt(len(self.layout.neighbors))
        nn.init.uniform_(self.skip_weight, -bound, bound)
        self.register_buffer("input_gain", torch.ones(self.layout.cell_dim))
        self.register_buffer("output_gain", torch.tensor(0.1))

    def _get_initial_bounds(self) -> tuple[float, float]:
        return self.config.frequency, 1 / math.sqrt(self.input_count)

    def forward(self, latents: Tensor) -> Tensor:
        layout = self.layout.for_latents(latents)
        inputs = layout.gather_neighbors(latents).flatten(0, 1)
        outputs = self._run_network(inputs, self._get_coords(layout))
        with torch.autocast(latents.device.type, enabled=False):
            skipped = linear(inputs, self._get_skip(), self.skip_bias).view(outputs.shape)
            return self.output_gain * self.basis.synthesize(outputs + skipped, layout)

    def _evaluate_between_pixels(self, latents: Tensor, size: Sequence[int]) -> Tensor:
        layout = self.layout.for_latents(latents)
        return self.basis.evaluate_between_pixels(self(latents), layout, size)

    def _get_coords(self, layout: Layout) -> Tensor:
        return self.basis.get_anchor_coords(self.latent_weight)

    def _get_latent_weight(self) -> Tensor:
        return self.latent_weight * self.input_gain.repeat(len(self.layout.neighbors))

    def _get_skip(self) -> Tensor:
        return self.skip_gain / self.output_gain * self.skip_weight.view(len(self.skip_bias), -1)

    def shared_origin(self, layout: Layout, dtype: torch.dtype | None = None) -> SharedOrigin:
        """An anchor has many outputs, so forward mode carries one tangent per latent dimension."""
        (weights, biases), basis = self._unpack_weights(dtype), self.basis
        phases, sines = zip(*forward_pass(weights, self._get_coords(layout), biases))
        directions = self._get_latent_weight().T.unflatten(1, (-1, self.config.width))
        tangents = tangent_pass(weights, phases, directions)
        jacobian = self.output_gain * (self._get_skip().T + tangents.flatten(1))
        output = self.output_gain * (apply_head(weights, sines[-1]).flatten() + self.skip_bias)
        if layout.parent or layout.cell_count > 1:

            def pull_back(signals: Tensor) -> Tensor:
                cells = basis.analyze(signals, layout).unflatten(0, (-1, layout.cell_count))
                return layout.scatter_neighbors(cells.flatten(2) @ jacobian.T)

            coefficients = output.expand(layout.cell_count, -1).unflatten(1, tangents.shape[1:])
            return SharedOrigin(basis.synthesize(coefficients, layout), pull_back)
        # With one cell, synthesizing the Jacobian once is cheaper than analyzing every example.
        coefficients = torch.cat([output[None], jacobian]).unflatten(1, tangents.shape[1:])
        output, columns = basis.synthesize(coefficients, layout).split([1, len(jacobian)])
        return SharedOrigin(output, lambda signals: linear(signals.flatten(1), columns.flatten(1)))

    @torch.no_grad()
    def start(self, load_batches: LoadBatches, loss: Loss, is_mirrored: bool) -> None:
        """Set the skip to a cell's principal axes, so that training starts level with PCA."""
        shape, cell_dim = self.config.shape, self.layout.cell_dim
        count = min(PCA_EXAMPLES_PER_DIM * max(32, cell_dim), MAX_PCA_VALUES // math.prod(shape))
        examples = torch.cat([*load_batches(max(2, count))])
        layout = self.layout.for_size(examples.shape[2:])
        cells = layout.to_cells(examples).mT.flatten(0, 1)
        cells = cells[:: layout.cell_count // 4 | 1].flatten(1)  # an odd stride visits every column
        pca = compute_pca(cells, cell_dim)
        residual, rank = (cells - pca.reconstruct(cells)).square().mean().sqrt(), len(pca.axes)
        signals = torch.cat([loss.invert_prediction(pca.mean)[None], pca.axes])
        one_cell = Layout(layout.cell_size, [1] * len(layout.size))
        coefficients = self.basis.analyze(signals.view(-1, shape[0], *one_cell.size), one_cell)

        nn.init.zeros_(self.siren.head.weight)
        self.output_gain.copy_(OUTPUT_SCALE * residual.clamp_min(1e-4))
        self.skip_bias.copy_(coefficients[0].flatten() / self.output_gain)
        skip = self.skip_weight.zero_().view(len(self.skip_bias), -1, cell_dim)
        center_cell = skip[:, len(layout.neighbors) // 2, :rank]
        center_cell.copy_(coefficients[1:].flatten(1).T * (self.projection_scale / self.skip_gain))
        if rank:  # half whitened: a cell's mean would otherwise outweigh its edges
            deviations = pca.deviations / self.projection_scale
            gains = INPUT_SCALE * (deviations * deviations.mean()).rsqrt()
            self.input_gain.fill_(gains[-1])[:rank] = gains
