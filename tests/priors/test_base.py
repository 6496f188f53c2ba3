from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import gon
from gon.data import read
from gon.priors.flow.training import choose_sizes
from tests.conftest import HAS_GPU
from tests.helpers import assert_relative_error, make_gaussian_images

VARIANTS = {
    "gaussian": ("gaussian", (8, 8), {"latent_dim": 6}),
    "mixture": ("mixture", (8, 8), {"latent_dim": 6}),
    "normal": ("normal", (8, 8), {"latent_dim": 6, "variational": True}),
    "two-level mixture": ("mixture", (8, 8), {"grid": 2, "global_dim": 4, "latent_dim": 12}),
    "global flow": ("flow", (8, 8), {"latent_dim": 6}),
    "1-D patch flow": ("flow", (130,), {"latent_dim": 70}),
    "2-D patch flow": ("flow", (9, 14), {"latent_dim": 70}),
    "3-D patch flow": ("flow", (5, 6, 7), {"latent_dim": 70}),
    "grid flow": ("flow", (8, 12), {"grid": (1, 3), "latent_dim": 12}),
    "two-level flow": ("flow", (8, 8), {"grid": 2, "global_dim": 4, "latent_dim": 12}),
}
CHUNK_ROWS = 3


def choose_narrow_sizes(*arguments):
    return replace(choose_sizes(*arguments)[0], width=8, depth=1), 4


@pytest.fixture(scope="module", params=VARIANTS)
def model(request):
    """A labeled model with each kind of prior. Tests must not modify it."""
    torch.manual_seed(0)
    kind, size, options = VARIANTS[request.param]
    signals = read(make_gaussian_images(90, *size)).with_labels(["a", "b"] * 45)
    model = gon.GON((1, *size), width=8, depth=2, decoder="trunk", labels=("a", "b"), **options)
    with mock.patch("gon.priors.flow.prior.choose_sizes", choose_narrow_sizes):
        gon.fit_prior(model, signals, kind, steps=3)
    return model


@pytest.fixture
def small_chunks(model, monkeypatch):
    monkeypatch.setattr("gon.priors.base.CHUNK_VALUES", CHUNK_ROWS * model.config.latent_dim)


@pytest.mark.parametrize("grid", [1, 2])
@pytest.mark.parametrize("kind", ["gaussian", "mixture", "flow"])
def test_samples_match_latent_distribution(kind, grid, clusters):
    model = gon.GON((1, 8), 4, 16, 2, grid=grid, labels=clusters.label_names)
    before = [weight.clone() for weight in model.parameters()]
    gon.fit_prior(model, clusters, kind, steps=160, batch_size=96)
    assert all(map(torch.equal, before, model.decoder.parameters()))

    latents = model.encode(clusters.take())
    low, high = latents[:600].mean(0), latents[-600:].mean(0)

    def sample_positions(label):
        return (
            (model.sample_latents(1000, 0, label=label) - low)
            @ (high - low)
            / (high - low).square().sum()
        )

    positions = sample_positions(None)
    assert positions.mean().item() == pytest.approx(0.5, abs=0.06)
    assert positions.std().item() == pytest.approx(0.41, abs=0.05)
    assert (sample_positions("middle") - 0.5).abs().mean() < 0.08
    fraction_between = ((sample_positions("ends") - 0.5).abs() < 0.25).float().mean()
    assert fraction_between > 0.3 if kind == "gaussian" else fraction_between < 0.1


def test_prior_round_trips_through_model_file(model):
    gon.save(model, "model.safetensors")
    loaded = gon.load("model.safetensors")
    assert_close(loaded.sample(3, 0, label="b"), model.sample(3, 0, label="b"))


@pytest.mark.parametrize("label", [None, "b"])
def test_sample_depends_only_on_seed_and_index(model, label, small_chunks):
    expected = model.sample_latents(2 * CHUNK_ROWS + 1, 5, label=label)
    for count in 1, CHUNK_ROWS + 1, 2 * CHUNK_ROWS:
        assert_relative_error(model.sample_latents(count, 5, label=label), expected[:count], 1e-5)
    other_seed = model.sample_latents(CHUNK_ROWS, 6, label=label)
    assert torch.pdist(torch.cat([expected, other_seed])).min() > 1e-3 * expected.std()


def test_first_16_of_64_samples_equal_16_samples(model):
    assert_close(model.sample(16, seed=0), model.sample(64, seed=0)[:16], atol=1e-4, rtol=0)


def test_gpu_samples_match_cpu_samples(model, small_chunks, gpu):
    gon.save(model, "model.safetensors")
    actual = gon.load("model.safetensors", "cuda").sample_latents(CHUNK_ROWS + 1, 5)
    assert actual.is_cuda
    expected = model.sample_latents(2 * CHUNK_ROWS, 5)[: CHUNK_ROWS + 1]
    assert_relative_error(actual, expected, 1e-2 if HAS_GPU else 1e-5)
