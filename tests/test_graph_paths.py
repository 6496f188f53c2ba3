import functools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import gon
from gon import interpolation
from tests.helpers import make_gaussian_images


def compute_step_lengths(frames):
    return frames.diff(dim=0).flatten(1).norm(dim=1)


@pytest.fixture
def train_on_peaks(tiny_options):
    """Train on narrow Gaussian peaks. A cross-fade between two of them shows both."""

    def train(**options):
        signals = make_gaussian_images(400, 16, 16) ** 6
        model = gon.train(signals, "run", **tiny_options | options)
        centers = torch.tensor([[[-0.4, -0.4]], [[0.4, 0.4]]])
        pair = (-24 * (gon.coordinate_grid((16, 16)) - centers).square().sum(2)).exp()
        return model, model.encode(pair.view(2, 1, 16, 16))

    return train


@pytest.mark.parametrize("options", [{}, {"grid": 2, "global_dim": 24, "latent_dim": 88}], ids=str)
def test_graph_interpolation_translates_peak(train_on_peaks, options):
    model, (start, end) = train_on_peaks(**options)
    morph, fade = (
        model.render(interpolate(start, end, 9))
        for interpolate in (model.interpolate, gon.interpolate)
    )
    start, end = morph[0] > 0.2, morph[-1] > 0.2
    assert morph[4][~(start | end)].max() > 0.35 > 0.25 > fade[4][~(start | end)].max()
    assert compute_step_lengths(morph).max() < 1.3 * compute_step_lengths(morph).min()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=10)
@given(st.integers(0, 199), st.integers(0, 199), st.integers(2, 40), st.sampled_from([0, 1, 1e4]))
def test_endpoints_are_exact_and_path_is_finite(trained_model, digits, first, last, steps, scale):
    start, end = trained_model.encode(digits[[first, last]]) * torch.tensor([[1], [scale]])
    path = trained_model.interpolate(start, end, steps)
    assert path.shape == (steps, 32) and path.isfinite().all()
    assert torch.equal(path[0], start) and torch.equal(path[-1], end)


def test_path_is_deterministic_given_model_file(trained_model, digits):
    start, end = trained_model.encode(digits[:2])
    gon.save(trained_model, "model.safetensors")
    state = torch.get_rng_state()
    path = trained_model.interpolate(start, end)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(path, gon.load("model.safetensors").interpolate(start, end))
    assert_close(trained_model.interpolate(start, start, 3), start.expand(3, -1))


def test_interpolate_command_defaults_to_graph_path(digits_run, trained_model, run_cli):
    start, end = trained_model.encode(
        gon.jobs.read_inputs(trained_model, digits_run).take(slice(2))
    )
    for flags, interpolate in (
        ([], trained_model.interpolate),
        (["--method", "spherical"], functools.partial(gon.interpolate, method="spherical")),
    ):
        run_cli(
            "interpolate",
            digits_run,
            "--count",
            2,
            "--steps",
            5,
            "--out",
            "a.npy",
            "--force",
            *flags,
        )
        assert_close(
            gon.data.read("a.npy").take(), trained_model.render(interpolate(start, end, 5))
        )


def test_two_level_variations_and_directions_change_output(train_on_peaks):
    model, (latent, _) = train_on_peaks(grid=2, global_dim=24, latent_dim=88)
    variations = interpolation.variations(model, latent, 8, 0.7, 0)
    displaced = latent + 2 * interpolation.directions(model, 2)
    for latents in variations, displaced:
        reencoded = model.encode(model.decode(latents).detach())
        assert (reencoded - latents)[:, :24].norm() < 0.3 * (latents - latent)[:, :24].norm()
