import math
import tracemalloc

import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli, Laplace, Normal, kl_divergence

import gon
from tests.helpers import needs_scikit_image


def test_scores_match_definitions(trained_model, digits):
    digits = digits[:30]
    predictions, scores = trained_model.reconstruct(digits), gon.evaluate(trained_model, digits)
    squares = (predictions - digits).square().flatten(1)
    assert scores["sse"] == pytest.approx(squares.sum(1).mean().item(), rel=1e-4)
    assert scores["mse"] == pytest.approx(squares.mean().item(), rel=1e-4)
    assert scores["psnr"] == pytest.approx(-10 * squares.mean(1).log10().mean().item(), rel=1e-4)


@needs_scikit_image
def test_ssim_matches_scikit_image(trained_model, digits):
    from skimage.metrics import structural_similarity

    digits = digits[:30]
    predictions, scores = trained_model.reconstruct(digits), gon.evaluate(trained_model, digits)
    padded = (
        np.pad(x[:, 0].numpy(), [(0, 0), (5, 5), (5, 5)], "reflect") for x in (predictions, digits)
    )
    options = {"data_range": 1, "gaussian_weights": True, "use_sample_covariance": False}
    expected = np.mean([structural_similarity(*pair, **options) for pair in zip(*padded)])
    assert scores["ssim"] == pytest.approx(expected, abs=2e-3)


def test_ssim_memory_is_linear_in_signal_length():
    model, signals = gon.GON((1, 64), 2, 8, 2, grid=2), torch.rand(4, 50_000)
    gon.evaluate(model, signals[:1, :64])  # so that imports are not measured
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        gon.evaluate(model, signals)
    numpy_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    torch_peak = max(event.cpu_memory_usage for event in profile.events())
    assert max(numpy_peak, torch_peak) < 12 * signals.nbytes


@pytest.mark.parametrize("shape", [(1, 2), (2, 40), (1, 3, 30), (2, 3, 4, 5)])
def test_any_shape_is_scored(shape):
    scores = gon.evaluate(gon.GON(shape, 2, 8, 2), torch.rand(3, *shape))
    assert all(map(math.isfinite, scores.values()))


@pytest.mark.parametrize(
    ("loss", "spread", "log_prob"),
    [
        ("mse", 2, lambda output, x: Normal(output, 0.4).log_prob(x)),
        ("l1", 2, lambda output, x: Laplace(output, 0.4 / math.sqrt(2)).log_prob(x)),
        ("bce", 1, lambda output, x: Bernoulli(output).log_prob(x)),
    ],
)
def test_elbo_is_likelihood_minus_kl(loss, spread, log_prob):
    model = gon.GON((1, 6), 3, 8, 2, variational=True, noise=0.2, spread=spread, loss=loss)
    images = torch.rand(4000, 1, 6).round()
    mean, log_variance = model.bottleneck.compute_moments(
        model.encoder(model.decoder, model.standardise(images))
    )
    posterior = Normal(mean, (log_variance / 2).exp())
    likelihood = log_prob(model.decode(posterior.sample()), images)
    expected = (likelihood.sum() - kl_divergence(posterior, Normal(0, 1)).sum()).item() / 4000
    assert gon.evaluate(model, images, ssim=False)["elbo"] == pytest.approx(expected, abs=0.01)
