"""Reconstruction error, in the data's own units."""

import math
from collections.abc import Iterable
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from gon.config import ModelConfig, Reading
from gon.data import SignalDataset
from gon.data.scaling import Scaling
from gon.model import BaseGON

MIN_ERROR = 1e-10  # caps a perfect reconstruction at 100 dB


def evaluate(
    model: BaseGON, images: Any, refine: int = 0, *, ssim: bool = True, **reading: Any
) -> dict[str, Any]:
    """The reconstruction error of each input at its own size, averaged over `images`.

    The scores are `sse` (the squared error summed over one example), `mse`, `rmse`, `psnr` (with
    the data's range as the peak) and `ssim`, which is slow. Channels or columns with their own
    scales add `rmse_of_each`, a variational model its `elbo` in nats, and a codec `bpp`, its
    estimate of the bits per point. A named dataset gives its test split.

    Example:
        >>> gon.evaluate(model, images)["psnr"] > 15
        True
    """
    signals = model.read(images, Reading(**reading))
    results = model.iter_reconstructions(signals, refine=refine)
    scores = compute_scores(results, signals, model.config, ssim)
    if model.bottleneck.is_stochastic:
        scores["elbo"] = compute_elbo(model, signals)
    if model.config.quality:
        bits = 0.0
        for batch in signals.iter_batches():
            layout = model.resolution.get_layout(batch.shape[2:])
            bits += model.bottleneck.estimate_bits(model.encode_batch(batch), layout)
        scores["bpp"] = bits / signals.point_count
    return scores


def compute_scores(
    results: Iterable[Tensor], signals: SignalDataset, config: ModelConfig, ssim: bool = True
) -> dict[str, Any]:
    """Score `results`, one for each batch of `signals`. Gaps on either side are ignored."""
    scaling, rows, per_channel = Scaling(config), [], []
    for predictions, batch in zip(results, signals.iter_batches("Scoring")):
        predictions, batch = scaling.clamp_(predictions.float().cpu()), batch.float().cpu()
        squares = (predictions - batch).square_()
        counts = (~squares.isnan()).flatten(1).sum(1)
        sse = squares.flatten(1).nansum(1)
        relative = (squares / (scaling.high - scaling.low) ** 2).flatten(1).nansum(1) / counts
        columns = [sse, sse / counts, compute_psnr(relative), relative]
        if ssim:
            pair = (a.where(~a.isnan(), b) for a, b in permutations([predictions, batch]))
            columns.append(_compute_ssim(*(scaling.to_unit_range(x).nan_to_num_() for x in pair)))
        rows.append(torch.stack(columns, 1)[counts > 0])
        if not scaling.is_uniform:
            errors = squares.flatten(1) if scaling.by_column else squares.flatten(2).nanmean(2)
            per_channel.append(errors)
    names = ("sse", "mse", "psnr", "relative_mse", "ssim")
    scores: dict[str, Any] = dict(zip(names, torch.cat(rows).double().mean(0).tolist()))
    scores["rmse"] = math.sqrt(scores["mse"])
    if per_channel:
        scores["rmse_of_each"] = torch.cat(per_channel).nanmean(0).sqrt().nan_to_num().tolist()
    return scores


def compute_psnr(relative_mse: Tensor) -> Tensor:
    """PSNR, from the squared error relative to the data's range."""
    return -10 * relative_mse.clamp_min(MIN_ERROR).log10()


def compute_example_errors(predictions: Tensor, batch: Tensor, model: BaseGON) -> Tensor:
    """Each example's SSE, scaled as if it had no gaps and the model's size.

    Where channels or columns have scales of their own, each is relative to its range.
    """
    scaling, residuals = model.scaling, predictions - batch.to(predictions)
    residuals = residuals if scaling.is_uniform else residuals / (scaling.high - scaling.low)
    return residuals.square().flatten(1).nanmean(1) * math.prod(model.config.shape)


def compute_elbo(model: BaseGON, signals: SignalDataset) -> float:
    """The evidence lower bound in nats per example, from one seeded sample each."""
    config, (scale, constant) = model.config, model.criterion.likelihood()
    total, count, generator = 0.0, 0, torch.Generator().manual_seed(0)
    with model.disable_grad():
        for batch in model.resolution.resize_for_prior(signals).iter_batches():
            targets = model.standardise(batch[~batch.isnan().flatten(1).any(1)])
            if len(targets):
                noise = torch.randn(len(targets), config.latent_dim, generator=generator)
                step = model.encoder(model.decoder, targets)
                latents, nats = model.bottleneck.draw(step, noise.to(step), model.layout)
                losses = model.criterion.pointwise(model.decoder(latents), targets)
                total, count = total + float(losses.sum() / scale + nats), count + len(targets)
    per_value = constant + float(torch.tensor(config.spread).log().mean())
    return -(total / count + math.prod(config.shape) * per_value) if count else math.nan


def _compute_ssim(predictions: Tensor, targets: Tensor) -> Tensor:
    """Wang et al. (2004), on [0, 1]. A volume is a stack of images."""
    from scipy.ndimage import gaussian_filter  # slow to import

    def blur(signals: Tensor) -> Tensor:
        axes = range(max(2, signals.ndim - 2), signals.ndim)
        return torch.from_numpy(
            gaussian_filter(signals, 1.5, mode="mirror", radius=5, axes=[*axes])
        )

    first, second = blur(predictions), blur(targets)
    products, squares = 2 * first * second, first.square_() + second.square_()
    covariance = 2 * blur(predictions * targets) - products
    variances = blur(predictions.square() + targets.square()) - squares
    similarity = (products + 0.01**2) * (covariance + 0.03**2)
    return (similarity / ((squares + 0.01**2) * (variances + 0.03**2))).flatten(1).mean(1)
