"""Fitting a detector to normal examples."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from gon.applications.anomalies.detector import QUANTILE_COUNT, Detector, DetectorSizes
from gon.applications.anomalies.filters import compute_differences
from gon.data import SignalDataset
from gon.data.framing import limit_point_count
from gon.data.splits import compute_row_digests
from gon.model import BaseGON
from gon.utils.pca import compute_pca

MAX_RANK, MAX_CLUSTERS, MIN_CLUSTER_SIZE = 32, 200, 10
MAX_EXAMPLES, MAX_COMPARED_EXAMPLES, MIN_SCORED_EXAMPLES = 6000, 2000, 200
MAX_VALUES = 2**22  # of latents, or of residuals, in memory at a time


def fit_detector(
    model: BaseGON,
    training: SignalDataset,
    validation: SignalDataset | None = None,
    max_values: float = math.inf,
) -> Detector:
    """Fit to `training`, and calibrate on `validation`, reading about `max_values` of each.

    Without `validation`, the model must not have trained on `training`.
    """
    if not model.config.native:
        training = training.resize(model.config.size)
    example_values = training.channels * max(map(math.prod, training.sizes))
    count = max(8, int(min(MAX_EXAMPLES, max_values / example_values)))
    training = training.subsample(count)
    validation = (validation or training.subset(slice(0))).subsample(count)
    _, rows, counts = np.unique(
        compute_row_digests(training), return_index=True, return_counts=True
    )
    frequent = training.subset(rows[counts >= max(2, len(training) / 50)])
    training = training.subset(rows)  # without duplicates, and shuffled by digest

    dim, extra = model.layout.leading_dim, []
    rank = min(MAX_RANK, dim, max(1, len(training) // 6))
    if len(validation) < MIN_SCORED_EXAMPLES:  # too few to show the tail, so cross-validate
        groups = _group_near_duplicates(subset := training.subsample(MAX_COMPARED_EXAMPLES))
        # With many near duplicates, validation would hide what the top level has memorized.
        dim = model.layout.dim if groups.max() + 1 < 0.85 * len(groups) else dim
        for is_held_out in (groups % 2 == fold for fold in np.unique(groups % 2)):
            detector = _fit_statistics(model, subset.subset(~is_held_out) or subset, rank, dim)
            held_out = subset.subset(is_held_out).subsample(MIN_SCORED_EXAMPLES)
            extra.append(_compute_statistics(model, detector, held_out))
    detector = _fit_statistics(model, training, rank, dim)
    statistics = _compute_statistics(model, detector, validation)
    if extra and len(statistics):  # the model reconstructs its training data too well
        shift = statistics.quantile(0.5, 0) - torch.cat(extra).quantile(0.5, 0)
        extra = [fold + shift.clamp_min(0) for fold in extra]
    statistics = torch.cat([statistics, *extra])

    # A frequent example must pass, however unlike the others it is.
    exempt = _compute_statistics(model, detector, frequent)
    detector.centers[:] = statistics.quantile(0.5, 0)
    spreads = torch.cat([statistics.quantile(0.9, 0, True), exempt]).amax(0) - detector.centers
    detector.spreads[:] = spreads.clamp_min(max(0.05, 2 / len(statistics)))
    fractions = torch.linspace(0, 1, QUANTILE_COUNT).to(statistics)
    detector.quantiles[:] = detector.compute_scores(statistics)[0].quantile(fractions)
    detector.quantiles.clamp_(min=max(detector.compute_scores(exempt)[0] + 0.01, default=-math.inf))
    detector.sizes.example_count = len(statistics)
    return detector


def _compute_statistics(model: BaseGON, detector: Detector, signals: SignalDataset) -> Tensor:
    rows = [statistics for statistics, _ in detector.iter_inputs(model, signals)]
    return torch.stack(rows) if rows else model.new_zeros(0, len(detector.centers))


def _fit_statistics(model: BaseGON, signals: SignalDataset, rank: int, dim: int) -> Detector:
    """The code is `rank` principal components of the latent's first `dim` dimensions."""
    signals = model.resolution.resize_for_prior(signals)
    latents = model.encode_dataset(signals.subsample(max(8, MAX_VALUES // model.layout.dim)))
    pca = compute_pca(latents[: 32 * MAX_RANK, :dim].cpu(), rank)
    detector = Detector(model, DetectorSizes(rank)).to(latents)
    detector.mean[:dim], detector.axes[: len(pca.axes), :dim] = pca.mean, pca.axes
    batch = signals.subsample(min(256, max(8, MAX_VALUES // math.prod(model.config.shape)))).take()
    with model.disable_grad():
        blank = model.encode_batch(model.new_zeros(1, *model.config.shape) + model.scaling.low)
        detector.blank_code[:] = (blank[0] - detector.mean) @ detector.axes.T
        _fit_clusters(detector, detector.compute_directions(latents))
        detector.filters.fit(*detector.compute_residuals(model, batch)[:2])
    return detector


def _fit_clusters(detector: Detector, points: Tensor) -> None:
    """k-means, with a regularized covariance for each cluster. EM is far slower."""
    means = points[: min(MAX_CLUSTERS, max(1, len(points) // (3 * MIN_CLUSTER_SIZE)))]
    for _ in range(8):
        labels = torch.cdist(points, means).argmin(1)
        clusters = points[labels.argsort(stable=True)].split(labels.bincount().tolist())
        # A small cluster would disclose its examples in the model file.
        clusters = [rows for rows in clusters if len(rows) >= min(MIN_CLUSTER_SIZE, len(points))]
        means = torch.stack([rows.mean(0) for rows in clusters])
    covariances = torch.stack([torch.atleast_2d(rows.T.cov(correction=0)) for rows in clusters])
    variances = covariances.diagonal(dim1=1, dim2=2)
    variances += 0.5 * variances.mean() + 1e-6
    detector.sizes.cluster_count, detector.cluster_means = len(means), nn.Buffer(means)
    whitenings = torch.linalg.cholesky(covariances).inverse()
    detector.cluster_whitenings = nn.Buffer(whitenings.contiguous())


def _group_near_duplicates(signals: SignalDataset) -> np.ndarray:
    """Compare the signs of coarse gradients, which do not depend on exposure."""
    from scipy.sparse.csgraph import connected_components  # SciPy is slow to import

    previews = signals.resize(limit_point_count(1024, signals.sizes[0])).take().cpu()
    signs = compute_differences(previews.nansum(1, True)).sign().flatten(1)
    signs = normalize(signs - signs.mean(0))
    similarity = (signs @ signs.T).fill_diagonal_(0)
    # A duplicate is far more similar than the 16th neighbor, and than random signs could be.
    bounds = 2.5 * similarity.topk(min(len(signs), 16)).values[:, -1:]
    is_similar = similarity > bounds.clamp_min(max(0.25, 6 / math.sqrt(signs.shape[1])))
    return connected_components((is_similar & is_similar.T).numpy())[1]
