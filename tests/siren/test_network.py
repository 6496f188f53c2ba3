import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import gon


@pytest.mark.parametrize("depth", [6, 50])
def test_initialization_preserves_statistics_at_any_depth(depth, monkeypatch):
    network, phases = gon.Siren(2, 1, width=256, depth=depth), []
    sine = torch.sin
    monkeypatch.setattr(torch, "sin", lambda phase: phases.append(phase) or sine(phase))
    output = network(2 * torch.rand(512, 2) - 1)
    gradients = [gradient.std() for gradient in torch.autograd.grad(output.sum(), phases)]
    assert max(gradients) < 10 * min(gradients)
    for phase in phases[1:]:
        assert 0.8 < phase.std() < 1.35
        sines = phase.sin().flatten().sort().values
        arcsine = 0.5 + sines.asin() / math.pi
        assert (arcsine - torch.linspace(0, 1, len(sines))).abs().max() < 0.07


def test_forward_and_weight_ranges_match_docstring():
    network, x = (
        gon.Siren(3, 2, width=200, depth=2, frequency=500).double(),
        torch.rand(5, 3).double(),
    )
    first, second = network.layers
    assert_close(network(x), network.head(torch.sin(30 * second(torch.sin(500 * first(x))))))
    assert first.weight.abs().max().item() == pytest.approx(1 / 3, rel=0.02)
    assert 30 * second.weight.abs().max().item() == pytest.approx(math.sqrt(6 / 200), rel=0.02)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 4))
def test_forward_derivatives_match_autograd(axes, channels, depth):
    torch.manual_seed(0)
    network = gon.Siren(axes, channels, 9, depth, frequency=5).double()
    coords = torch.rand(7, axes, dtype=torch.float64, requires_grad=True)
    value = network(coords)
    expected = (
        value,
        gon.gradient(value, coords).view(7, channels, axes),
        gon.laplacian(value, coords),
    )
    actual = network.derivatives(coords)
    assert_close(tuple(actual), expected, atol=1e-10, rtol=1e-10)
    losses = (sum(term.square().sum() for term in terms) for terms in (actual, expected))
    assert_close(
        *(torch.autograd.grad(loss, list(network.parameters())) for loss in losses),
        atol=1e-9,
        rtol=1e-10,
    )


def test_metric_gives_wave_operator():
    network = gon.Siren(2, 1, 9, 3, frequency=5).double()
    coords = torch.rand(7, 2, dtype=torch.float64, requires_grad=True)
    expected = gon.divergence(gon.gradient(network(coords), coords) * torch.tensor([1, -4]), coords)
    assert_close(network.derivatives(coords, metric=(1, -4)).laplacian, expected)
