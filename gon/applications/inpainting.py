"""Filling gaps: regression on the prior's samples, decoding, and interpolation of the residual."""

import itertools
import math
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from gon.data import SignalDataset
from gon.data.gaps import TINY, fill_smoothly, resample_with_gaps
from gon.decoders.defaults import MAX_SHORT_DIM
from gon.model import BaseGON
from gon.origin import refine_latents
from gon.utils.cache import get_cached
from gon.utils.coordinates import resample

MAX_SAMPLES, MAX_SAMPLE_VALUES = 8192, 2**23
NEIGHBOR_COUNT, MAX_REGRESSION_VALUES, SPLINE_STEPS = 384, 400, 40
RIDGE_FACTOR, MAX_RIDGE = 25, 0.7


def iter_filled(model: BaseGON, signals: SignalDataset, refine: int) -> Iterator[Tensor]:
    """Yield each batch with its NaNs filled, and its observed values at their own precision."""
    if model.layout.cell_count == 1 and model.prior is None:
        warnings.warn("without a prior, gaps are filled poorly; call gon.fit_prior", stacklevel=2)
    for rows, batch in zip(signals.iter_slices(), signals.iter_batches("Filling")):
        signals.check_color_preserved()
        filled, gaps = batch.to(model.device, copy=True), batch.isnan().to(model.device)
        with model.disable_grad():
            for chunk in gaps.flatten(1).any(1).nonzero()[:, 0].split(256) if gaps.any() else ():
                filled[chunk] = _estimate(model, filled[chunk], refine).to(filled)
        values = signals.values
        if isinstance(values, np.ndarray) and values.dtype == np.float64 and not signals.size:
            batch = torch.from_numpy(values[signals.rows[rows]])
        yield torch.where(gaps, filled, batch.to(model.device))


def _estimate(model: BaseGON, batch: Tensor, refine: int) -> Tensor:
    size, scaling, targets = tuple(batch.shape[2:]), model.scaling, model.standardise(batch)
    encoder_size = tuple(map(min, size, model.resolution.get_decode_size(size, model.config.size)))
    inputs = resample_with_gaps(targets, encoder_size)
    expected = predict_from_prior(model, inputs, ~inputs.isnan())
    if model.layout.dim > MAX_SHORT_DIM:  # it would overfit if refined on the observed values alone
        inputs = inputs.where(~inputs.isnan(), expected)
    decoded = model.render(model.encode_batch(scaling.denormalize(inputs), refine), size)
    # The decoder commits to one sharp answer and the regression averages many; their mean is best.
    estimate = (model.standardise(decoded) + resample(expected, size)) / 2
    return scaling.clamp_(scaling.denormalize(estimate + _interpolate(targets - estimate)))


def predict_from_prior(model: BaseGON, targets: Tensor, observed: Tensor) -> Tensor:
    """The conditional mean of a Gaussian, fitted to the samples nearest the `observed` values."""
    predictions = fill_smoothly(targets, observed)
    if model.prior is None or model.resolution.get_layout(targets.shape[2:]) is not model.layout:
        return predictions
    samples = resample(get_cached(model, lambda: _render_samples(model)), targets.shape[2:])
    is_known, samples = ~samples[0].flatten().isnan(), samples.flatten(1).nan_to_num()
    rows, masks = predictions.view(len(targets), -1), observed.flatten(1) & is_known
    distances = masks.to(rows) @ samples.square().T - 2 * (rows * masks) @ samples.T
    nearest = distances.topk(min(NEIGHBOR_COUNT, len(samples)), largest=False).indices
    order = torch.randperm(len(is_known), generator=torch.Generator().manual_seed(0)).to(nearest)
    for row, mask, indices in zip(rows, masks, nearest):
        columns, neighbors = order[mask[order]][:MAX_REGRESSION_VALUES], samples[indices]
        basis = neighbors - (mean := neighbors.mean(0))
        weights = _solve_ridge(basis[:, columns], (row - mean)[columns])
        row.copy_((mean + weights @ basis).where(is_known, row))
    return model.standardise(model.scaling.clamp_(model.scaling.denormalize(predictions)))


def _render_samples(model: BaseGON) -> Tensor:
    count = min(MAX_SAMPLES, max(16, MAX_SAMPLE_VALUES // math.prod(model.config.shape)))
    prior = model.get_prior()  # a flow over a long latent is too slow for so many samples
    prior = prior.outline() if model.layout.dim > MAX_SHORT_DIM else prior
    return model.standardise(model.render(prior.sample(count, seed=0)))


def _solve_ridge(basis: Tensor, targets: Tensor) -> Tensor:
    """Weights for the rows of `basis`. The ridge follows the noise variance of a first fit."""
    gram, identity = basis.T @ basis, torch.eye(len(targets)).to(basis)
    variance = gram.diag().mean() + TINY
    inverse = torch.linalg.inv(gram / variance + 0.1 * identity)
    noise = 0.1 * len(basis) * (inverse @ targets).square().sum() / inverse.trace()
    # Far from the observed values a Gaussian fits the samples poorly, which takes a larger ridge.
    ridge = noise + (RIDGE_FACTOR * noise).clamp(1e-3 * variance, MAX_RIDGE * variance)
    return basis @ torch.linalg.solve(gram + ridge * identity, targets)


def _interpolate(residuals: Tensor) -> Tensor:
    """A thin-plate spline through `residuals`, which fades to zero in large gaps of NaN."""

    def compute_energy(values: Tensor) -> Tensor:
        field = values.view_as(residuals).where(residuals.isnan(), residuals)
        axes = itertools.product(range(2, field.ndim), repeat=2)
        terms = [field.diff(dim=i).diff(dim=j).square().flatten(1).sum(1) for i, j in axes]
        return torch.stack(terms).sum(0)

    spline = refine_latents(compute_energy, torch.zeros_like(residuals).flatten(1), SPLINE_STEPS)
    # If adjacent residuals are uncorrelated, the spline would only copy noise.
    variogram = residuals.diff().square().flatten(1).nanmean(1, True) / 2
    correlation = 1 - variogram / residuals.square().flatten(1).nanmean(1, True)
    return (spline * (3 * correlation).nan_to_num(1).clamp(0, 1)).view_as(residuals)
