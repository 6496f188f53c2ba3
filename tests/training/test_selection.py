import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gon
from gon.storage.runs import Checkpoint, HeldOut
from gon.training.selection import compute_validation_error
from tests.helpers import interrupt_at, make_gaussian_images

QUICK_OPTIONS = {"steps": 2, "batch_size": 8, "prior": "gaussian", "device": "cpu"}


def make_sprites(count):
    """Aligned 24x24 RGB images, each composed of 6 layers with 12 variants."""
    generator = np.random.default_rng(0)
    images = np.full((count, 24, 24, 3), 255, np.uint8)
    for layer in range(6):
        masks = np.zeros((12, 24, 24, 1), bool)
        masks[:, 4 * layer : 4 * layer + 4] = generator.random((12, 4, 24, 1)) < 0.4
        colors = generator.integers(0, 256, (12, 1, 1, 3), np.uint8)
        choices = generator.integers(0, 12, count)
        images = np.where(masks[choices], colors[choices], images)
    return images


def select_settings(signals, **options):
    """The settings that `gon.train` selects. The run stops after its first step."""
    with pytest.raises(KeyboardInterrupt):
        gon.train(signals, "run", callback=interrupt_at(1), **QUICK_OPTIONS | options)
    return Checkpoint.load(Path("run")).settings


def test_default_model_matches_pca_on_aligned_sprites_and_is_logged(capsys):
    model = gon.train(make_sprites(600), "run", **QUICK_OPTIONS | {"steps": 20})
    (line,) = (line for line in capsys.readouterr().err.splitlines() if line.endswith("yes"))
    assert f"decoder={model.config.decoder} latent_dim={model.config.latent_dim} grid=1x1" in line
    assert "shift=0" in line
    scores = gon.jobs.compare(model, "run")
    assert scores["sse"] <= scores["baselines"]["pca"]["sse"] + 1e-6  # both are 0 but for rounding


@pytest.mark.parametrize("latent_dim", [2, 3, 4, 5])
def test_siren_is_selected_when_all_candidates_start_at_pca(latent_dim):
    """Their errors differ only by rounding, in either direction."""
    signals = make_gaussian_images(100, 12, 12) ** 6
    assert select_settings(signals, latent_dim=latent_dim).model.decoder == "siren"


@pytest.mark.parametrize(
    ("siren_error", "shifted_factor", "expected"),
    [
        (1.0, 1.0, ("siren", 1)),
        (1.01, 1.0, ("siren", 1)),
        (1.05, 1.0, ("trunk", 1)),
        (0.9, 1.1, ("siren", 1)),
        (0.5, 1.5, ("siren", 0)),
    ],
)
def test_lowest_trial_error_wins_and_siren_wins_ties(
    siren_error, shifted_factor, expected, monkeypatch
):
    def run_trial(settings, training, validation, device, is_trained):
        error = siren_error if settings.model.decoder == "siren" else 1
        return error * (shifted_factor if settings.recipe.shift else 1) if is_trained else 2

    monkeypatch.setattr("gon.training.selection._run_trial", run_trial)
    settings = select_settings(make_sprites(30), latent_dim=4)
    assert (settings.model.decoder, settings.recipe.shift) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"decoder": "siren"},
        {"decoder": "trunk"},
        {"latent_dim": 18},
        {"grid": (2, 3)},
        {"shift": 2},
        {"width": 24, "depth": 3},
    ],
    ids=str,
)
def test_explicit_options_are_kept(options):
    settings = select_settings(make_sprites(40), **options)
    actual = vars(settings.model) | vars(settings.recipe)
    assert {name: actual[name] for name in options} == options


@pytest.mark.parametrize(("rank", "expected"), [(24, 32), (96, 128)])
def test_long_signal_gets_latent_that_explains_its_variance(rank, expected):
    tones = torch.sin(torch.arange(1, rank + 1)[:, None] * torch.linspace(0, 2 * math.pi, 4096))
    assert select_settings(torch.randn(600, rank) @ tones).model.latent_dim == expected


@pytest.fixture
def train_to_overfit():
    """Train on 36 noisy examples, whose validation error falls and then rises."""
    signals = make_gaussian_images(40, 6, 6) ** 3 + 0.12 * torch.randn(40, 1, 6, 6)
    options = QUICK_OPTIONS | {"decoder": "siren", "width": 64, "depth": 2, "latent_dim": 3}
    options |= {"steps": 160, "batch_size": 32, "lr": 0.01, "precision": "float32"}
    return lambda directory, **overrides: gon.train(signals, directory, **options | overrides)


def test_best_validated_weights_are_saved_also_after_interruption(train_to_overfit):
    errors = {}

    def record_error(report, model):
        errors[report.step] = compute_validation_error(model, HeldOut.load("run").signals)

    train_to_overfit("run", callback=record_error)
    model, best_step = gon.load("run"), min(errors, key=errors.get)
    assert 1 < best_step < 120 and errors[best_step] < 0.98 * errors[160]
    saved_error = compute_validation_error(model, HeldOut.load("run").signals)
    assert saved_error == pytest.approx(errors[best_step], rel=1e-6)

    with pytest.raises(KeyboardInterrupt):
        train_to_overfit("interrupted", callback=interrupt_at(120))
    resumed = train_to_overfit("interrupted", resume=True)
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
