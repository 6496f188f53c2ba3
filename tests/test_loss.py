import pytest
import torch
from torch.testing import assert_close

import gon
from gon.loss import Loss
from gon.optimization.backend import Backend
from tests.helpers import assert_relative_error, compute_loss_and_gradients, randomize_zero_weights


@pytest.fixture
def huber_loss(monkeypatch):
    monkeypatch.setattr(Loss, "registry", dict(Loss.registry))

    class SmoothHuber(Loss, name="huber"):
        def pointwise(self, output, target):
            return (1 + (output - target).square()).sqrt()


@pytest.mark.parametrize("name", ["mse", "l1", "bce"])
def test_closed_form_gradient_matches_autograd(name):
    loss = gon.GON((1, 8), 2, 8, 2, loss=name).criterion
    output, target = torch.randn(1, 1, 8).double(), torch.rand(3, 1, 8).double()
    assert_close(loss.gradient(output, target), Loss.gradient(loss, output, target))


def test_subclass_without_gradient_gets_it_from_autograd(huber_loss):
    loss = gon.GON((1, 8), 2, 8, 2, loss="huber").criterion
    output, target = torch.randn(1, 1, 8), torch.rand(3, 1, 8)
    residual = output - target
    with torch.no_grad():
        assert_close(loss.gradient(output, target), residual / (1 + residual**2).sqrt())


@pytest.mark.parametrize("settings", [{}, {"anchors": 2}, {"decoder": "trunk"}], ids=str)
def test_subclass_without_gradient_works_on_fast_paths(huber_loss, settings):
    model = randomize_zero_weights(
        gon.GON((1, 6, 6), 4, 8, 2, loss="huber", step_scale=0.5, **settings)
    ).double()
    images = torch.rand(3, 1, 6, 6, dtype=torch.float64)
    expected = compute_loss_and_gradients(model.loss(images, origin="autograd"), model)
    for backend in None, Backend():
        actual = compute_loss_and_gradients(model.loss(images, backend=backend), model)
        assert_relative_error(actual, expected, 1e-10)


def test_subclass_without_pointwise_raises():
    with pytest.raises(NotImplementedError, match=r"must define pointwise\(output, target\)"):
        Loss(gon.GON((1, 8)).config).gradient(torch.zeros(1), torch.zeros(1))
