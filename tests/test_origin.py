import pytest
import torch
from torch import nn
from torch.nn import functional

import gon
from gon.utils.coordinates import resample
from tests.helpers import assert_relative_error


def test_origin_latent_takes_any_decoder_and_loss():
    weight, targets = torch.randn(3, 7, requires_grad=True), torch.randn(4, 7)

    def compute_latent():
        return gon.origin_latent(
            lambda z: z @ weight, targets, 3, loss=lambda y, x: (y - x).abs().sum(1), scale=2
        )

    torch.testing.assert_close(compute_latent(), 2 * targets.sign() @ weight.T)
    assert torch.autograd.grad(compute_latent().sum(), weight)[0].any()
    with torch.inference_mode():
        torch.testing.assert_close(compute_latent(), 2 * targets.sign() @ weight.T)
    with pytest.raises(gon.GonError, match="one value per example"):
        gon.origin_latent(lambda z: z @ weight, targets, 3, loss=torch.nn.functional.mse_loss)


@pytest.mark.parametrize("loss", ["mse", "l1", "bce"])
def test_custom_decoder_encodes_with_configured_loss(loss):
    module = nn.Sequential(nn.Linear(40, 126), nn.Sigmoid(), nn.Unflatten(1, (1, 9, 14)))
    model = gon.GON((1, 9, 14), 40, decoder=module, loss=loss, step_scale=0.7).double()
    images = torch.rand(5, 1, 9, 14, dtype=torch.float64)
    compare = getattr(functional, "binary_cross_entropy" if loss == "bce" else f"{loss}_loss")

    def compute_summed_loss(output, target):
        return compare(output, target, reduction="none").sum((1, 2, 3))

    expected = gon.origin_latent(module, images, 40, loss=compute_summed_loss, scale=0.7)
    assert_relative_error(model.encode(images), expected, 1e-10)
    assert_relative_error(model.loss(images), compare(module(expected), images), 1e-6)


def test_refinement_lowers_error_monotonically(trained_model, digits):
    errors = [
        (trained_model.reconstruct(digits[:40], refine=n) - digits[:40]).square().sum((1, 2, 3))
        for n in (0, 1, 3, 10)
    ]
    assert (torch.stack(errors).diff(dim=0) <= 1e-4).all()
    assert errors[-1].mean() < 0.75 * errors[0].mean()


def test_refinement_improves_upsampled_reconstruction(trained_model, digits):
    small = resample(digits[:40], (14, 14))
    unrefined_error, refined_error = (
        (trained_model.reconstruct(small, (28, 28), n) - digits[:40]).square().mean()
        for n in (0, 10)
    )
    assert refined_error < 0.8 * unrefined_error
