"""The pointwise SIREN's fast paths, against a reference that shares only their weights."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import gon
from gon.config import Recipe
from gon.data.gaps import fill_smoothly
from gon.optimization.backend import Backend
from gon.training.batches import augment, make_task
from tests.helpers import assert_relative_error, compute_loss_and_gradients

CASES = {
    "gray": {"shape": (1, 7, 5), "latent_dim": 6},
    "color": {"shape": (3, 4, 9), "latent_dim": 5},
    "paper": {"shape": (1, 6, 5), "latent_dim": 4, "join": "first"},
    "grid": {"shape": (3, 6, 8), "latent_dim": 24, "grid": (3, 4)},
    "overhanging grid": {"shape": (2, 7, 10), "latent_dim": 24, "grid": (3, 4)},
    "one row of cells": {"shape": (1, 4, 9), "latent_dim": 6, "grid": (1, 3)},
    "1-D": {"shape": (2, 17), "latent_dim": 8, "grid": (4,)},
    "volume": {"shape": (1, 4, 5, 3), "latent_dim": 8, "grid": (2, 2, 1)},
    "rescaled": {"shape": (1, 5, 4), "latent_dim": 3, "centre": 0.4, "spread": 0.7},
    "l1": {"shape": (2, 7, 10), "latent_dim": 24, "grid": (3, 4), "loss": "l1"},
    "bce": {"shape": (2, 7, 10), "latent_dim": 24, "grid": (3, 4), "loss": "bce"},
    "two steps": {"shape": (1, 5, 6), "latent_dim": 8, "grid": (1, 2), "inner_steps": 2},
}


def decode_reference(model, latents):
    """Point by point, with the latent concatenated to each layer's input."""
    config, siren = model.config, model.decoder.siren
    codes = latents.view(len(latents), *config.grid, -1)
    cell_size = [math.ceil(length / cells) for length, cells in zip(config.size, config.grid)]
    rows = []
    for point in itertools.product(*map(range, config.size)):
        padded = [
            p + (s * g - n) // 2 for p, s, g, n in zip(point, cell_size, config.grid, config.size)
        ]
        offset = [(2 * (p % s) + 1) / s - 1 for p, s in zip(padded, cell_size)]
        neighbor_indices = [
            [p // s + d for d in (-1, 0, 1)] if g > 1 else [0]
            for p, s, g in zip(padded, cell_size, config.grid)
        ]
        neighbors = [
            codes[:, *cell]
            if all(0 <= c < g for c, g in zip(cell, config.grid))
            else 0 * codes.flatten(1, -2)[:, 0]
            for cell in itertools.product(*neighbor_indices)
        ]
        rows.append(torch.cat([latents.new_tensor(offset).expand(len(latents), -1), *neighbors], 1))
    hidden, point_latents = torch.stack(rows, 1).tensor_split([len(cell_size)], -1)
    latent_weights = model.decoder.latent_weight.split(config.width)
    for layer, latent_weight in itertools.zip_longest(siren.layers, latent_weights):
        weight = layer.weight
        if latent_weight is not None:
            hidden, weight = (
                torch.cat([hidden, point_latents], -1),
                torch.cat([weight, latent_weight], 1),
            )
        hidden = torch.sin(30 * (hidden @ weight.T + layer.bias))
    return siren.head(hidden).mT.reshape(-1, *config.shape)


def compute_reference_errors(model, latents, targets):
    output = decode_reference(model, latents)
    if model.config.loss == "bce":
        return functional.binary_cross_entropy((4 * output).sigmoid(), targets, reduction="none")
    compare = {"mse": functional.mse_loss, "l1": functional.l1_loss}[model.config.loss]
    return compare(output, targets, reduction="none")


def encode_reference(model, targets):
    latents = targets.new_zeros(len(targets), model.config.latent_dim, requires_grad=True)
    for gain in [1, *model.encoder.gains]:
        inner_loss = compute_reference_errors(model, latents, targets).sum()
        (gradient,) = torch.autograd.grad(inner_loss, latents, create_graph=True)
        latents = latents - gain * model.config.step_scale * gradient
    return latents


def compute_reference_loss(model, images):
    targets = (images - model.config.centre) / model.config.spread
    return compute_reference_errors(model, encode_reference(model, targets), targets).mean()


def compute_trainer_loss(model, images, backend=Backend(), origin="shared"):
    return model.loss(images, origin=origin, backend=backend)


def build_model(settings, dtype=torch.float64, count=5):
    model = gon.GON(**{"width": 12, "depth": 3, "step_scale": 0.7} | settings).to(dtype)
    return model, torch.rand(count, *settings["shape"], dtype=dtype)


@pytest.mark.parametrize("case", CASES)
def test_encode_matches_reference(case):
    model, images = build_model(CASES[case])
    assert_relative_error(
        [model.encode(images)], [encode_reference(model, model.standardise(images))], 1e-10
    )


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "loss",
    [
        lambda model, x: model.loss(x),
        lambda model, x: model.loss(x, origin="autograd"),
        compute_trainer_loss,
        lambda model, x: compute_trainer_loss(model, x, origin="autograd"),
    ],
    ids=["shared", "autograd", "fused", "trainer's autograd"],
)
def test_loss_and_gradients_match_reference(case, loss):
    model, images = build_model(CASES[case])
    expected = compute_loss_and_gradients(compute_reference_loss(model, images), model)
    assert_relative_error(compute_loss_and_gradients(loss(model, images), model), expected, 1e-10)


@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=2),
    st.integers(1, 4),
    st.integers(1, 3),
)
def test_any_shape_matches_reference(axes, channels, depth):
    torch.manual_seed(0)
    size, grid = [max(pair) for pair in axes], [min(pair) for pair in axes]
    settings = {
        "shape": (channels, *size),
        "grid": grid,
        "latent_dim": 2 * math.prod(grid),
        "depth": depth,
    }
    model, images = build_model(settings, count=2)
    expected = compute_loss_and_gradients(compute_reference_loss(model, images), model)
    assert_relative_error(
        compute_loss_and_gradients(compute_trainer_loss(model, images), model), expected, 1e-10
    )


@pytest.mark.parametrize("budget", [12, 500, 1300])
def test_chunked_paths_match_reference(budget, monkeypatch):
    for module in ("gon.decoders.siren", "gon.siren.fused"):
        monkeypatch.setattr(f"{module}.get_activation_budget", lambda device: budget)
    monkeypatch.setattr("gon.decoders.siren.ORIGIN_CHUNK_POINTS", 4)
    monkeypatch.setattr("gon.decoders.siren.MAX_STORED_ACTIVATIONS", 0)
    monkeypatch.setattr("gon.decoders.siren.RECOMPUTED_CHUNK_VALUES", 0)
    model, images = build_model(CASES["overhanging grid"], count=3)
    expected = compute_loss_and_gradients(compute_reference_loss(model, images), model)
    for loss in (
        compute_trainer_loss(model, images),
        model.loss(images),
        model.loss(images, origin="autograd"),
    ):
        assert_relative_error(compute_loss_and_gradients(loss, model), expected, 1e-10)


@pytest.mark.parametrize(("loss", "power"), [("mse", 2), ("l1", 1)])
@pytest.mark.parametrize("origin", ["shared", "autograd"])
def test_point_subset_with_gaps_and_overshoot_matches_reference(origin, loss, power):
    limits = {"low": -0.01, "high": 0.01, "overshoot": 0.25, "loss": loss}
    conventions = gon.config.Conventions(gaps=True)
    model, images = build_model(CASES["gray"] | limits | {"conventions": conventions})
    images[0, 0, :3] = math.nan
    batch = augment(model, images, Recipe(points=10))
    latents = encode_reference(model, fill_smoothly(images, ~images.isnan()))
    output = decode_reference(model, latents)
    residual, excess = output - images.nan_to_num(), output - output.clamp(-0.01, 0.01)
    assert excess.any()
    errors = (residual.abs() ** power - 0.75 * excess.abs() ** power) * ~images.isnan()
    expected = compute_loss_and_gradients(errors.flatten(1).gather(1, batch.points).mean(), model)
    actual = model.loss(*batch, origin=origin, backend=Backend())
    assert_relative_error(compute_loss_and_gradients(actual, model), expected, 1e-10)


@pytest.mark.parametrize("origin", ["shared", "autograd"])
def test_crop_loss_matches_smaller_model(origin):
    model, images = build_model({"shape": (1, 10, 12), "latent_dim": 60, "grid": (5, 6)})
    small_model, _ = build_model({"shape": (1, 6, 6), "latent_dim": 18, "grid": (3, 3)})
    small_model.load_state_dict(model.state_dict())
    task = make_task(model, gon.data.read(images), Recipe(4, origin, window=3), Backend())
    task.prefetch()
    batch = task.sample_batch()
    expected = compute_loss_and_gradients(
        compute_reference_loss(small_model, batch.images.double()), small_model
    )
    assert_relative_error(compute_loss_and_gradients(task.loss(*batch), model), expected, 1e-10)
    assert model.decode(torch.zeros(1, 60)).shape == (1, 1, 10, 12)


def test_decode_calls_siren_forward(monkeypatch):
    """An edit to `Siren.forward` then fails the tests above until the fast paths match it."""
    model, images = build_model(CASES["grid"])
    latents, forward = model.encode(images), gon.Siren.forward
    before = model.decode(latents)
    monkeypatch.setattr(gon.Siren, "forward", lambda *arguments: 2 * forward(*arguments))
    assert_relative_error([model.decode(latents)], [2 * before], 1e-12)


def test_variational_loss_matches_autograd():
    model, images = build_model(CASES["grid"] | {"variational": True})
    noise = torch.randn(len(images), 24).double()
    fused = model.loss(images, noise=noise, backend=Backend())
    expected = model.loss(images, noise=noise, origin="autograd")
    assert_relative_error(
        compute_loss_and_gradients(fused, model), compute_loss_and_gradients(expected, model), 1e-10
    )


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("real_gpu")
    return request.param


@pytest.mark.parametrize(
    ("dtype", "backend", "tolerance"),
    [
        (torch.float64, Backend(compile=True), 1e-10),
        (torch.float32, Backend(), 1e-4),
        (torch.float32, Backend(bfloat16=True), 0.05),
        (torch.float32, Backend(compile=True, bfloat16=True), 0.05),
    ],
    ids=["compiled", "float32", "bfloat16", "compiled bfloat16"],
)
def test_backend_gradients_match_reference(device, dtype, backend, tolerance, request):
    if device == "cpu" and backend.bfloat16:  # the float64 case runs Inductor
        request.getfixturevalue("skip_inductor")
    settings = {
        "shape": (3, 15, 18),
        "latent_dim": 12,
        "grid": (2, 3),
        "width": 48,
        "step_scale": 0.05,
    }
    model, images = build_model(settings, count=6)
    expected = compute_loss_and_gradients(compute_reference_loss(model, images), model)
    model, images = model.to(device, dtype), images.to(device, dtype)
    assert_relative_error(
        compute_loss_and_gradients(compute_trainer_loss(model, images, backend), model),
        expected,
        tolerance,
    )
