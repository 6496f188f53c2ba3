"""Flow matching (Lipman et al., 2023): a learned velocity transports noise to latents.

It works on *codes*: each cell's latent along its principal axes. At time t the state is
(1 - t) noise + t codes. The exact velocity for Gaussian codes is known, so the network learns
only the difference.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor
from torch.autograd.functional import vjp
from torch.nn.functional import normalize, pad

from gon.config import ModelConfig, Schedule
from gon.decoders import Decoder
from gon.latents import Layout
from gon.priors.base import EncodedData, Prior, sample_normal
from gon.priors.flow.network import VelocityNetwork
from gon.priors.flow.training import FlowSizes, choose_sizes, train_with_early_stopping
from gon.priors.mixture import Mixture
from gon.utils.devices import fork_seeded_rng
from gon.utils.pca import compute_pca

LABEL_DROPOUT = 0.1  # for classifier-free guidance
# Noise on the global level, in standard deviations, since the mixture's samples are inexact too.
MAX_CONDITION_NOISE, SAMPLING_CONDITION_NOISE = 0.5, 0.2


class Flow(Prior, name="flow"):
    """It holds a mixture, which approximates it, and samples the global level of two.

    That level, whitened, with its noise level appended, is the `condition` of the grid.
    """

    Sizes = FlowSizes

    mean: Tensor
    unwhiten: Tensor  # from a code to the latent's own units
    deviations: Tensor  # of a code
    regression_weight: Tensor  # predicts codes from the condition; the flow models the residual
    basis: Tensor  # the patches that each dimension of a global latent represents

    def __init__(self, config: ModelConfig, sizes: FlowSizes) -> None:
        super().__init__(config, sizes)
        self.layout = layout = Layout.from_config(config)
        self.mixture = Mixture(config, sizes.mixture) if sizes.mixture else None
        grid, dim = layout.grid, layout.cell_dim
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("unwhiten", torch.zeros(dim, dim))
        self.register_buffer("deviations", torch.ones(dim))
        input_dim, output_dim, condition_dim = dim, dim, 0
        if layout.global_dim:
            input_dim, condition_dim = 2 * dim, layout.global_dim + 1
            weight = torch.zeros(condition_dim, layout.cell_count * dim)
            self.register_buffer("regression_weight", weight)
        elif sizes.patch:
            self.patches = Layout(config.size, [-(-n // sizes.patch) for n in config.size])
            grid = self.patches.grid
            output_dim = config.shape[0] * math.prod(self.patches.cell_size)
            input_dim = 2 * output_dim
            self.register_buffer("basis", torch.zeros(dim, math.prod(grid) * output_dim))
        dims = input_dim, output_dim, sizes.width, sizes.depth
        self.network = VelocityNetwork(grid, *dims, len(self.frequencies), condition_dim)

    def outline(self) -> Prior:
        return self.mixture or self

    def compute_velocity(
        self,
        codes: Tensor,
        t: Tensor,
        labels: Tensor,
        condition: Tensor | None,
        guidance: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        """At (N, cells, dim) `codes` and (N, 1, 1) times; and the scale of the network's term."""
        prior_variance = self.deviations.square()
        variance = (1 - t) ** 2 + t**2 * prior_variance
        input_scale = (((1 - t) ** 2 + t**2) / variance).sqrt()
        inputs = codes * input_scale
        if condition is not None:
            inputs = torch.cat([inputs, self._predict_codes(condition) / 2], 2)
        elif self.sizes.patch:  # both whitened, which shows edges, and as a posterior mean
            gains = normalize(prior_variance / variance.sqrt(), dim=2) * self.latent_dim**0.5
            signals = torch.cat([inputs, codes * gains / variance.sqrt()], 1) @ self.basis
            inputs = signals.unflatten(2, (self.patches.cell_count, -1)).transpose(1, 2).flatten(2)
            inputs = inputs * (self.basis.shape[1] / self.latent_dim) ** 0.5
        output = self.network(inputs, t.flatten(), labels, condition)
        if self.sizes.patch:
            output = (output.flatten(1) @ self.basis.T)[:, None]
        scale = self.deviations * input_scale
        return codes * (t * prior_variance - (1 - t)) / variance + guidance * scale * output, scale

    def loss(
        self, codes: Tensor, noise: Tensor, t: Tensor, labels: Tensor, condition: Tensor | None
    ) -> Tensor:
        codes = codes - self._predict_codes(condition)
        velocity, scale = self.compute_velocity(noise.lerp(codes, t), t, labels, condition)
        return ((velocity - (codes - noise)) / scale).square().mean()

    def _to_codes(self, latents: Tensor) -> Tensor:
        whiten = self.unwhiten.T / self.unwhiten.square().sum(1).clamp_min(1e-30)
        return (self.layout.split(latents)[1].flatten(1, -2) - self.mean) @ whiten

    def _get_condition(self, latents: Tensor) -> Tensor | None:
        if not (self.mixture and self.layout.global_dim):
            return None
        whitened = self.mixture.whiten(latents)
        whitened = pad(whitened, [0, self.layout.global_dim - whitened.shape[1]])
        return pad(whitened, [0, 1], value=4 * SAMPLING_CONDITION_NOISE)

    def _predict_codes(self, condition: Tensor | None) -> Tensor:
        if condition is None:
            return self.mean.new_zeros(())
        with torch.autocast(condition.device.type, enabled=False):
            codes = pad(condition[:, :-1], [0, 1], value=1) @ self.regression_weight
        return codes.unflatten(1, (self.layout.cell_count, -1))

    def transport(self, noise: Tensor, labels: Tensor, generator: torch.Generator) -> Tensor:
        sizes, latents, codes = self.sizes, noise, self.layout.split(noise)[1].flatten(1, -2)
        if self.mixture and (self.layout.global_dim or sizes.start):
            latents = self.mixture.transport(sizes.spread * noise, labels, generator)
        if sizes.start:
            codes = sample_normal(codes, generator).lerp(self._to_codes(latents), sizes.start)
        start = noise.new_full((len(noise), 1, 1), sizes.start)
        sample_noise = partial(sample_normal, codes, generator)
        return self._integrate(latents, codes, start, labels, sample_noise, sizes.steps)

    def resample_grid(self, latents: Tensor, strengths: Tensor) -> Tensor:
        if (condition := self._get_condition(latents)) is None:
            return latents
        generator, start = torch.Generator().manual_seed(0), 1 - strengths[:, None, None]
        codes = self._to_codes(latents) - self._predict_codes(condition)

        def sample_noise() -> Tensor:
            return sample_normal(codes[:1], generator).expand_as(codes)

        labels = self.outline().log_prob_by_label(latents).argmax(1)
        noised = sample_noise().lerp(codes, start)
        return self._integrate(latents, noised, start, labels, sample_noise, self.sizes.steps // 2)

    def _integrate(
        self,
        latents: Tensor,
        codes: Tensor,
        start: Tensor,
        labels: Tensor,
        sample_noise: Callable[[], Tensor],
        steps: int,
    ) -> Tensor:
        """Integrate `codes` from the times `start` to 1. `latents` give any global level."""
        sizes, condition = self.sizes, self._get_condition(latents)

        def guide(codes: Tensor, t: Tensor) -> Tensor:
            velocity = self.compute_velocity(codes, t, labels, condition, sizes.guidance)[0]
            if sizes.label_guidance == 1:
                return velocity
            no_labels = torch.full_like(labels, -1)
            unlabeled = self.compute_velocity(codes, t, no_labels, condition, sizes.guidance)[0]
            return unlabeled.lerp(velocity, sizes.label_guidance)

        for t, next_t in pairwise(start + (1 - start) * n / steps for n in range(steps + 1)):
            velocity = guide(codes, t)
            if sizes.churn:
                noise = (1 - sizes.churn) ** 0.5 * (codes - t * velocity)
                noise = noise + sizes.churn**0.5 * sample_noise()
                codes = noise.lerp(codes + (1 - t) * velocity, next_t)
            else:  # the midpoint rule
                midpoint = codes + (next_t - t) / 2 * velocity
                codes = codes + (next_t - t) * guide(midpoint, (t + next_t) / 2)
        cells = self.mean + (codes + self._predict_codes(condition)) @ self.unwhiten
        return torch.cat([self.layout.split(latents)[0], cells.flatten(1)], 1)

    @classmethod
    def fit(cls, config: ModelConfig, data: EncodedData, schedule: Schedule) -> Self:
        mixture = Mixture.fit(config, data, schedule)
        # A grid's detail is mirror symmetric, even if whole images are not.
        latents = data.load_views(mirror=bool(config.global_dim)).flatten(0, 1)
        device, view_count = latents.device, len(latents) // len(data.labels)
        sizes, batch_size = choose_sizes(config, schedule, device.type)
        with fork_seeded_rng(schedule.seed):
            flow = cls(config, replace(sizes, mixture=mixture.sizes)).to(device)
        flow.mixture, labels = mixture.to(device), data.labels.repeat(view_count).to(device)
        conditions = flow._get_condition(latents)
        codes = flow._fit_statistics(latents, conditions, data.decoder)

        def make_batch(rows: Tensor) -> tuple[Tensor | None, ...]:
            t = torch.randn(len(rows), 1, 1, device=device).sigmoid()  # the middle is the hardest
            uniform, level = torch.rand(2, len(rows), device=device)
            is_labeled = uniform >= LABEL_DROPOUT * (sizes.label_guidance != 1)
            noise, condition = torch.randn_like(codes[rows]), None
            if conditions is not None:
                condition, level = conditions[rows, :-1], MAX_CONDITION_NOISE * level[:, None]
                condition = condition + level * torch.randn_like(condition)
                condition = torch.cat([condition, 4 * level], 1)
            t = sizes.start + (1 - sizes.start) * t
            return codes[rows], noise, t, labels[rows].where(is_labeled, -1), condition

        is_held_out, batch_size = data.is_held_out.to(device), data.batch_size or batch_size
        indices = (~is_held_out).repeat(view_count).nonzero()[:, 0], is_held_out.nonzero()[:, 0]
        flow.steps = train_with_early_stopping(flow, make_batch, *indices, batch_size, schedule)
        return flow

    @torch.no_grad()
    def _fit_statistics(
        self, latents: Tensor, conditions: Tensor | None, decoder: Decoder
    ) -> Tensor:
        """Set the buffers, and return the codes of `latents`."""
        residual = self.layout.split(latents)[1].flatten(1, -2)
        if conditions is not None:
            features = pad(conditions[:, :-1], [0, 1], value=1)
            inverse = torch.linalg.pinv(features)
            residual = residual - (features @ (inverse @ residual.flatten(1))).view_as(residual)
        pca = compute_pca(residual.flatten(0, 1), self.layout.cell_dim)
        # Unwhitened codes are generated coarse to fine. A residual has less of that order.
        deviations = pca.deviations ** (1 if conditions is None else 0.5)
        deviations = deviations / deviations.square().mean().sqrt()
        self.mean.copy_(pca.mean)
        self.deviations[: len(deviations)] = deviations
        self.unwhiten.zero_()[: len(deviations)] = pca.axes * (pca.deviations / deviations)[:, None]
        codes = self._to_codes(latents)
        if conditions is not None:
            self.regression_weight.copy_(inverse @ codes.flatten(1))
        elif self.sizes.patch:  # the encoder's transpose gives the signal that each code measures
            zeros = latents.new_zeros(self.latent_dim, *decoder.config.shape)
            pullback = decoder.get_frozen_origin(self.layout.size).pullback
            basis = vjp(pullback, zeros, self.unwhiten)[1]
            basis = normalize(basis.flatten(1)).view_as(zeros)
            self.basis.copy_(self.patches.to_cells(basis).flatten(1))
        return codes
