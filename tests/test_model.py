import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gon
from tests.helpers import make_gaussian_images


@pytest.fixture(
    params=[
        {},
        {"grid": 3, "latent_dim": 18},
        {"decoder": "conv"},
        {"variational": True},
        {"loss": "bce"},
        {"inner_steps": 2},
    ],
    ids=str,
)
def model(request):
    return gon.GON((3, 8, 10), **{"latent_dim": 6, "width": 16, "depth": 2} | request.param)


@pytest.fixture
def images():
    return torch.rand(7, 3, 8, 10)


def test_latent_depends_only_on_input_and_weights(model, images):
    expected = model.encode(images)
    assert expected.std(0).min() > 0
    assert_close(model.encode(images[2:3]), expected[2:3])
    assert_close(model.eval().encode(images.flip(0)), expected.flip(0))
    assert_close(model.encode(images.repeat_interleave(4, 2).repeat_interleave(4, 3)), expected)
    for context in torch.no_grad(), torch.inference_mode(), torch.autocast("cpu"):
        uncached = copy.deepcopy(model)
        with context:
            assert_close(uncached.encode(images), expected)
            assert_close(uncached.encode(images, refine=1), model.encode(images, refine=1))


def test_uint8_is_scaled_to_unit_range(model, images):
    pixels = (255 * images).byte()
    assert_close(model.encode(pixels), model.encode(pixels / 255))


def test_encode_changes_no_state(model, images):
    before, rng_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    model.encode(images, refine=2)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(rng_state, torch.get_rng_state())
    assert model.training and all(weight.grad is None for weight in model.parameters())


def test_encode_cache_is_invalidated_by_weight_changes(model, images):
    with torch.inference_mode():
        before = model.encode(images)
    for weight in model.decoder.parameters():
        weight.data += 0.01
        assert_close(model.encode(images), copy.deepcopy(model).encode(images))
    assert not torch.allclose(model.encode(images), before)
    assert model.double().encode(images).dtype == torch.float64


def test_decode_takes_any_size_and_is_differentiable(model):
    latents = torch.randn(2, model.config.latent_dim, requires_grad=True)
    for size in (1, 1), (3, 31), (32, 40):
        output = model.decode(latents, size)
        assert output.shape == (2, 3, *size)
        assert torch.autograd.grad(output.sum(), latents)[0].any()
    assert model.decode(latents[:0]).shape == (0, 3, 8, 10)


@pytest.mark.parametrize("grid", [1, (2, 5), 3])
def test_pixel_centers_align_across_resolutions(grid):
    model = gon.GON((1, 8, 10), 90, 16, 2, grid=grid).double()
    latents = torch.randn(2, 90).double()
    assert_close(model.decode(latents, (24, 30))[..., 1::3, 1::3], model.decode(latents))


def test_smaller_render_averages_clamped_pixels(trained_model, digits):
    latents = trained_model.encode(digits[:8])
    assert trained_model.decode(latents).min() < -0.1
    expected = torch.nn.functional.avg_pool2d(trained_model.render(latents), 2)
    torch.testing.assert_close(trained_model.render(latents, (14, 14)), expected)


def test_trained_grid_is_continuous_across_cells():
    signals = make_gaussian_images(100, 30)  # 4 cells of 8 points, which overhang by 1
    model = gon.train(
        signals[:, 0],
        "run",
        grid=4,
        latent_dim=8,
        width=32,
        depth=2,
        steps=100,
        lr=1e-3,
        batch_size=16,
    )
    error_steps = (model.reconstruct(signals).cpu() - signals).diff().abs().mean((0, 1))
    assert error_steps[[6, 14, 22]].max() < signals.diff().abs().mean() / 2


def test_custom_training_loop_reduces_loss(digits):
    model = gon.GON(shape=(1, 28, 28), latent_dim=32, width=32, depth=3)
    optimizer, before = torch.optim.Adam(model.parameters(), 3e-4), model.loss(digits).item()
    for batch in digits.repeat(4, 1, 1, 1).split(8):
        optimizer.zero_grad()
        model.loss(batch).backward()
        optimizer.step()
    assert model.loss(digits) < 0.6 * before
    assert_close(model(digits[:4]).clamp(0, 1), model.reconstruct(digits[:4]))


def test_samples_follow_seed_label_and_temperature(trained_model):
    assert torch.equal(trained_model.sample(5, seed=3), trained_model.sample(5, seed=3))
    assert not torch.equal(trained_model.sample(5, seed=3), trained_model.sample(5, seed=4))
    ones, zeros = (trained_model.sample(50, 0, label=label).mean() for label in (1, "0"))
    assert ones < 0.6 * zeros
    low_variance, high_variance = (
        trained_model.sample_latents(500, 0, temperature=t).var(0).sum() for t in (0.5, 1)
    )
    assert low_variance < 0.8 * high_variance


def test_samples_of_non_negative_columns_are_non_negative(tiny_options):
    generator = np.random.default_rng(0)
    rows = np.c_[generator.exponential([1, 50, 2000], (200, 3)), generator.normal(size=200)]
    np.savetxt("table.csv", rows, delimiter=",", header="a,b,c,signed", comments="")
    model = gon.train("table.csv", "run", prior="gaussian", latent_dim=4, **tiny_options)
    samples = model.sample(500, 0)[:, 0]
    unclamped = model.render(model.sample_latents(500, 0))[:, 0]
    assert (unclamped < 0).any(0).all()
    assert torch.equal(samples[:, :3], unclamped[:, :3].clamp(min=0))
    assert torch.equal(samples[:, 3], unclamped[:, 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.encode(torch.rand(2, 3, 28, 28)), "1 channels"),
        (lambda model: model.encode(torch.rand(28)), "signals with 2 axes"),
        (lambda model: model.encode(255 * torch.rand(2, 1, 28, 28)), "uint8"),
        (lambda model: model.encode(torch.full((1, 1, 28, 28), math.nan)), "NaN"),
        (lambda model: model.encode(torch.rand(2, 1, 28, 28), torch.ones(5, 5)), "mask"),
        (lambda model: model.encode(torch.rand(2, 1, 28, 28), torch.rand(28, 28)), "mask"),
        (lambda model: model.encode(torch.rand(2, 1, 28, 28), refine=-1), "refine"),
        (lambda model: model.decode(torch.rand(2, 31)), r"\(N, 32\)"),
        (lambda model: model.decode(torch.rand(1, 32), (10**5, 10**5)), "limit"),
        (lambda model: model.sample(10**10), "limit"),
        (lambda model: model.sample(0), "count"),
        (lambda model: model.sample(1, label=10), "0, 1, 2"),
        (lambda model: gon.GON((1, 8, 8)).sample(1), "no prior"),
        (lambda model: gon.GON((1, 8, 8), 0), "latent_dim"),
        (lambda model: gon.GON((1, 8, 8), 10, grid=2), "multiple"),
        (lambda model: gon.GON((1, 8, 8), width=10**6), "limit"),
        (
            lambda model: gon.GON(
                (1, 8), decoder=nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8))
            ),
            "BatchNorm",
        ),
    ],
)
def test_invalid_arguments_raise(trained_model, call, message):
    with pytest.raises(gon.GonError, match=message):
        call(trained_model)


@pytest.mark.parametrize("scale", [1, 2])
def test_masked_values_do_not_affect_result(model, images, scale):
    gon.fit_prior(model, images, "gaussian")
    images = images.repeat_interleave(scale, 2).repeat_interleave(scale, 3)
    observed = torch.rand(7, 1, *images.shape[2:]) < 0.6
    with_nans = images.where(observed, math.nan)
    assert torch.equal(
        model.encode(with_nans, observed, refine=2), model.encode(images, observed, refine=2)
    )
    filled = model.inpaint(with_nans, observed)
    assert torch.equal(filled, model.inpaint(images, observed))
    assert torch.equal(filled.where(observed, 0), images.where(observed, 0))
    assert 0 <= filled.min() <= filled.max() <= 1
    assert model.inpaint(images, torch.zeros_like(observed)).isfinite().all()
    assert_close(model.encode(images, torch.ones(images.shape[2:])), model.encode(images))
