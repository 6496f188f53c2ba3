from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gon
from gon.applications import fitting
from gon.config import SignalConfig

OPTIONS = {"width": 32, "depth": 3, "steps": 400, "batch_size": 512}


@pytest.mark.parametrize(
    ("supervise", "min_psnr"), [("values", 40), ("gradient", 35), ("laplacian", 22)]
)
def test_fit_recovers_image(supervise, min_psnr):
    y, x = gon.coordinate_grid((20, 24)).T
    image = (30 + 10 * torch.sin(4 * x) * torch.cos(3 * y) + 5 * y).view(20, 24)
    network = gon.fit(image, "run", supervise=supervise, frequency=8, **OPTIONS)
    assert gon.fit_errors(network, image[None])["psnr"] > min_psnr
    upsampled = gon.load_siren("run").render((60, 72))
    assert_close(upsampled[:, 1::3, 1::3], network.render().cpu(), atol=1e-3, rtol=0)
    assert Path("run/fit.png").exists() and list(Path("run").glob("events.*"))
    with pytest.raises(gon.GonError, match="already holds a run"):
        gon.fit(image, "run")


def test_interrupted_fit_is_saved(monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(fitting.Trainer, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        gon.fit(torch.rand(6, 8), "run", width=8)
    assert gon.load_siren("run").render().shape == (1, 6, 8)


def test_optimise_solves_differential_equation():
    def compute_loss(network):  # y' = y and y(0) = 1
        x = (2 * torch.rand(64, 1) - 1).requires_grad_()
        y, initial_value = network(x), network(torch.zeros(1, 1))
        return (gon.gradient(y, x) - y).square().mean() + (initial_value - 1).square().sum()

    network, x = gon.Siren(1, 1, 32, 2, frequency=2), torch.linspace(-1, 1, 9)[:, None]
    gon.optimise(network, compute_loss, steps=600, lr=2e-3)
    assert_close(network(x), x.exp(), atol=0.03, rtol=0)


def test_large_signal_is_scored_on_representative_sample(monkeypatch):
    y, x = gon.coordinate_grid((60, 70)).T
    signal = (0.5 + 0.3 * torch.sin(5 * x) * torch.cos(4 * y)).view(1, 60, 70)
    network = fitting.SignalSiren(SignalConfig((1, 60, 70), 8, 2, 5, 0.5, 1, 0, 1))
    expected, point_counts, derivatives = gon.fit_errors(network, signal), [], network.derivatives

    def count_points(coords, order):
        point_counts.append(len(coords))
        return derivatives(coords, order)

    monkeypatch.setattr(fitting, "MAX_SCORED_POINTS", 1600)
    monkeypatch.setattr(network, "derivatives", count_points)
    assert gon.fit_errors(network, signal) == pytest.approx(expected, rel=0.15)
    assert 1600 <= sum(point_counts) < 1700


@pytest.mark.parametrize("size", [(30,), (10, 12), (6, 10, 12)], ids=str)
def test_rendered_derivatives_match_autograd(size, monkeypatch):
    config = SignalConfig((2, *size), 8, 2, 5, (1.0, 9.0), (2.0, 3.0), 0, 12, bounded=False)
    network, coords = fitting.SignalSiren(config), gon.coordinate_grid(size).requires_grad_()
    monkeypatch.setattr(fitting, "get_activation_budget", lambda device: 500)
    values = network(coords)
    expected_fields = values, gon.gradient(values, coords), gon.laplacian(values, coords)
    for actual, expected in zip(network.render_derivatives(), expected_fields):
        assert_close(actual.flatten(-len(size)).movedim(-1, 0), expected, atol=1e-3, rtol=1e-3)
    assert np.std(fitting.render_derivative_panels(network)) > 5
