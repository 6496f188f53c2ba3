import math

import numpy as np
import pytest
import torch
from scipy.interpolate import RBFInterpolator
from torch.nn.functional import interpolate
from torch.testing import assert_close

import gon
from tests.helpers import make_gaussian_images

SIZE = (16, 24)


@pytest.fixture(autouse=True)
def limit_samples(monkeypatch):
    monkeypatch.setattr("gon.applications.inpainting.MAX_SAMPLES", 1024)


def make_smooth_fields(count, coarse_size):
    return interpolate(torch.randn(count, 1, *coarse_size), SIZE, mode="bicubic")


def train_small(data, **options):
    defaults = {"steps": 10, "width": 16, "depth": 2, "batch_size": 16, "prior": "gaussian"}
    return gon.train(data, "run", device="cpu", **defaults | options)


def compute_baseline_errors(training, test, mask):
    """The RMSE of the training mean, PCA's conditional mean and RBF interpolation."""
    training, test, mask = training.flatten(1).double(), test.flatten(1).double(), mask.flatten()
    mean, covariance = training.mean(0), training.T.cov()
    points, departures = np.argwhere(np.ones(SIZE)), test - mean
    gram = covariance[mask][:, mask] + 0.03 * covariance.diag().mean() * torch.eye(int(mask.sum()))
    conditional = departures[:, mask] @ torch.linalg.solve(gram, covariance[mask][:, ~mask])
    spline = RBFInterpolator(points[mask], test[:, mask].T)(points[~mask]).T
    predictions = mean[~mask], mean[~mask] + conditional, torch.from_numpy(spline)
    return [float((values - test[:, ~mask]).square().mean().sqrt()) for values in predictions]


@pytest.mark.parametrize(
    "options",
    [
        {"latent_dim": 16},
        {"grid": (2, 3), "global_dim": 0, "latent_dim": 192},
        {"grid": (2, 3), "global_dim": 16},
    ],
    ids=["global", "grid", "two levels"],
)
def test_fields_are_filled_as_well_as_by_the_best_baseline(options):
    modes = torch.tensordot(torch.randn(80, 6), make_smooth_fields(6, (4, 6)), 1)
    fields = 5000 + 60 * make_smooth_fields(1, (5, 8)) + 20 * modes
    fields += 8 * make_smooth_fields(80, (6, 9))
    model, test = train_small(fields[:60], decoder="trunk", **options), fields[60:]
    # From some 20 points, a Gaussian of the training data itself is nearly optimal.
    for fraction, tolerance in (0.06, 1.2), (0.2, 1), (0.5, 1), (0.9, 1):
        mask = torch.rand(SIZE) < fraction
        error = (model.inpaint(test, mask) - test)[..., ~mask].square().mean().sqrt()
        assert error < tolerance * min(compute_baseline_errors(fields[:60], test, mask))


def test_white_noise_is_not_interpolated():
    fields = 10 * make_smooth_fields(1, (3, 3)) + torch.randn(80, 1, *SIZE)
    model, mask = train_small(fields[:60], latent_dim=4), torch.rand(SIZE) < 0.8
    assert (model.inpaint(fields[60:], mask) - fields[60:])[..., ~mask].std() < 1.1


def test_half_a_digit_is_filled_better_than_by_the_mean(trained_model, digits):
    digits, observed = digits[:30], torch.arange(28)[:, None].expand(28, 28) < 14
    error = (trained_model.inpaint(digits, observed) - digits)[..., 14:, :].square().mean()
    assert error < 0.8 * digits[..., 14:, :].var(0).mean()
    trained_model.prior = None
    with pytest.warns(UserWarning, match="filled poorly"):
        trained_model.inpaint(digits[:1], observed)


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize("size", [(20,), (8, 10), (4, 6, 5)], ids=str)
def test_result_depends_only_on_the_inputs_own_observed_values(size, scale):
    model = gon.GON((1, *size), 8, width=16, depth=2)
    gon.fit_prior(model, make_gaussian_images(30, *size), "gaussian")
    signals = make_gaussian_images(3, *(scale * length for length in size))
    observed = torch.rand_like(signals) < 0.6
    filled = model.inpaint(signals.where(observed, math.nan), refine=2)
    assert torch.equal(filled, model.inpaint(signals, observed, refine=2))
    assert torch.equal(filled[observed], signals[observed])
    assert 0 <= filled.min() <= filled.max() <= 1
    assert_close(model.inpaint(signals[:1], observed[:1], refine=2), filled[:1], atol=0.01, rtol=0)
    assert model.inpaint(signals, torch.zeros_like(observed)).isfinite().all()
