"""The trunk's fast paths, against reference forms in float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

import gon
from gon.decoders.trunk.bases import CellTransform
from gon.optimization.backend import Backend
from gon.utils.pca import compute_pca
from tests.helpers import assert_relative_error, make_gaussian_images, randomize_zero_weights

TWO_LEVELS = {"shape": (3, 9, 10), "latent_dim": 21, "grid": (2, 3), "global_dim": 3}


CASES = {
    "global": {"shape": (1, 7, 5), "latent_dim": 6},
    "frozen basis": {"shape": (3, 4, 9), "latent_dim": 5, "global_rate": 0},
    "longer than the signal": {"shape": (1, 5), "latent_dim": 8},
    "grid": {"shape": (2, 7, 10), "latent_dim": 24, "grid": (3, 4)},
    "two levels": TWO_LEVELS,
    "1-D": {"shape": (2, 17), "latent_dim": 8, "grid": (4,)},
    "volume": {"shape": (1, 4, 5, 3), "latent_dim": 10, "grid": (2, 2, 1), "global_dim": 2},
    "l1": TWO_LEVELS | {"loss": "l1"},
    "bce": TWO_LEVELS | {"loss": "bce"},
    "short step": TWO_LEVELS | {"step_scale": 0.1},
    "three steps": TWO_LEVELS | {"inner_steps": 3},
}


def build_model(settings, count=5):
    defaults = {"decoder": "trunk", "width": 8, "depth": 2, "patch": 2, "step_scale": 0.5}
    model = randomize_zero_weights(
        gon.GON(**defaults | {"global_patch": 3, "global_width": 8} | settings).double()
    )
    model.decoder.mean.uniform_(0.3, 0.6)
    return model, torch.rand(count, *settings["shape"], dtype=torch.float64)


def encode_reference(model, images, steps=None):
    latents = images.new_zeros(len(images), model.config.latent_dim, requires_grad=True)
    for gain in [1, *model.encoder.gains][:steps]:
        loss = model.criterion.pointwise(model.decoder(latents), images).sum()
        (gradient,) = torch.autograd.grad(loss, latents, create_graph=True)
        latents = latents - gain * model.config.step_scale * gradient
    return latents


def compute_reference_loss(model, images, every=1):
    def compute_error(latents, targets):
        return model.criterion.pointwise(model.decoder(latents), targets).mean()

    takes_later_steps = (torch.arange(len(images)) % every == 0)[:, None]
    latents = encode_reference(model, images).where(
        takes_later_steps, encode_reference(model, images, 1)
    )
    if not model.config.global_dim:
        return compute_error(latents, images)
    is_global = torch.arange(latents.shape[1]) < model.config.global_dim
    return compute_error(latents * is_global, images) + compute_error(
        latents[::every], images[::every]
    )


def decode_two_levels_reference(decoder, latents):
    """The output of the global level, and of both, by dense matrices and with no origin gate."""
    layout, shape, mean = decoder.layout, decoder.config.shape, decoder.mean
    global_part, local_part = (latents * 0.5 / decoder.config.step_scale).tensor_split(
        [layout.global_dim], 1
    )
    laps = [decoder.get_buffer(f"rotation_{axis}") for axis in range(len(layout.size))]
    cells = CellTransform(decoder.local_level.basis(), layout, laps)
    local_basis = cells.synthesize(torch.eye(local_part.shape[1], dtype=torch.float64)).flatten(1)
    global_basis = decoder.global_level.basis()

    def project(signals, basis):
        return (signals.flatten(1) @ basis.T @ basis).view_as(signals)

    def compute_correction(level, signals, basis):
        output = level.trunk(signals, lambda probe: project(probe, basis))
        return level.scale * (output - level.projection * project(output, basis))

    offset = (global_part @ global_basis).view(-1, *shape)
    coarse = mean + offset + compute_correction(decoder.global_level, mean + offset, global_basis)
    offset = layout.pad(offset)
    fine = layout.pad(mean[None]) + (local_part @ local_basis).view_as(offset)
    fine = fine + offset - project(offset, local_basis)
    correction = compute_correction(decoder.local_level, fine, local_basis)
    return coarse, layout.unpad(fine + decoder.residual_scale * correction)


def compute_flat_gradient(loss, model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    chunks = torch.autograd.grad(loss, trained)
    return torch.cat([loss.detach()[None], *(chunk.flatten() for chunk in chunks)])


@pytest.mark.parametrize("case", CASES)
def test_encode_matches_reference(case):
    model, images = build_model(CASES[case])
    assert_relative_error(model.encode(images), encode_reference(model, images))


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_match_reference(case, every):
    model, images = build_model(CASES[case])
    expected = compute_flat_gradient(compute_reference_loss(model, images, every), model)
    for options in {}, {"origin": "autograd"}, {"backend": Backend()}:
        assert_relative_error(
            compute_flat_gradient(model.loss(images, every=every, **options), model), expected
        )


@pytest.mark.parametrize("is_sparse", [False, True], ids=["all values", "weight and points"])
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("case", ["two levels", "volume", "short step", "l1"])
def test_two_level_score_matches_dense_reference(case, every, is_sparse):
    model, images = build_model(CASES[case])
    decoder, layout, latents = model.decoder, model.layout, model.encode(images)
    decoder.residual_scale.fill_(0.75)
    weight, points, reference_weight = None, None, torch.ones_like(images)
    if is_sparse:
        weight, point_count = torch.rand_like(images), math.prod(layout.cell_size)
        points = torch.rand(len(images), point_count).argsort(1)[:, :5]
        is_scored = functional.one_hot(points, point_count).sum(1)[:, None, :, None]
        reference_weight = weight * layout.from_cells(is_scored.expand_as(layout.to_cells(images)))
    coarse_errors, fine_errors = (
        reference_weight * model.criterion.pointwise(output, images)
        for output in decode_two_levels_reference(decoder, latents)
    )
    expected = coarse_errors.sum() + len(images) * fine_errors[::every].mean(0).sum()
    actual = decoder.score(latents, images, model.criterion, weight, points, every)
    assert_relative_error(
        compute_flat_gradient(actual, model), compute_flat_gradient(expected, model)
    )


@given(st.lists(st.tuples(*[st.integers(1, 7)] * 2), min_size=1, max_size=3), st.integers(1, 4))
def test_any_shape_matches_reference(axes, patch):
    torch.manual_seed(0)
    size, grid = [max(pair) for pair in axes], [min(pair) for pair in axes]
    settings = {"shape": (2, *size), "grid": grid, "latent_dim": math.prod(grid), "patch": patch}
    model, images = build_model(settings, count=2)
    expected = compute_flat_gradient(compute_reference_loss(model, images), model)
    assert_relative_error(
        compute_flat_gradient(model.loss(images, backend=Backend()), model), expected
    )


@pytest.mark.parametrize(
    ("dtype", "backend", "tolerance"),
    [
        (torch.float64, Backend(compile=True), 1e-10),
        (torch.float32, Backend(), 1e-4),
        (torch.float32, Backend(bfloat16=True), 0.05),
    ],
    ids=["compiled", "float32", "bfloat16"],
)
def test_backend_gradients_match_reference(dtype, backend, tolerance, skip_inductor):
    model, images = build_model(CASES["global"] | {"depth": 1 if backend.compile else 2})
    expected = compute_flat_gradient(compute_reference_loss(model, images), model)
    loss = model.to(dtype).loss(images.to(dtype), backend=backend)
    assert_relative_error(compute_flat_gradient(loss, model), expected, tolerance)


def test_chunking_and_level_skipping_match_single_pass(monkeypatch):
    monkeypatch.setattr("gon.decoders.trunk.network.get_activation_budget", lambda device: 1)
    model, images = build_model(TWO_LEVELS)
    latents = model.encode(images)
    latents = torch.cat([latents, model.layout.without_grid(latents)])
    with torch.no_grad():
        chunked = model.decode(latents)
    assert_relative_error(chunked, model.decode(latents))
    assert not torch.allclose(chunked[:5], chunked[5:])


def test_training_starts_at_pca():
    signals = 5 * make_gaussian_images(9, 12, 12)
    model = gon.train(signals, "run", decoder="trunk", latent_dim=3, steps=1, lr=1e-9)
    assert_close(
        model.reconstruct(signals),
        compute_pca(signals.flatten(1), 3).reconstruct(signals),
        atol=1e-3,
        rtol=0,
    )


def test_tune_selects_residual_scale_with_lowest_error():
    decoder = build_model(CASES["global"])[0].decoder
    decoder.tune(lambda: abs(float(decoder.residual_scale) - 0.5))
    assert decoder.residual_scale == 0.5


def test_global_level_beats_mean_and_grid_adds_detail(digits):
    images = gon.data.read(digits).resize(40).take()
    model = gon.train(images, "run", decoder="trunk", global_dim=32, steps=20, prior="gaussian")
    latents = model.encode(images)
    global_part, local_part = model.layout.split(latents)
    assert (global_part.shape[1:], local_part.shape[1:]) == ((32,), (5, 5, 8))
    full_error, global_error = (
        (model.render(z) - images).square().mean()
        for z in (latents, model.layout.without_grid(latents))
    )
    assert 2 * full_error < global_error < images.var(0).mean() / 2
