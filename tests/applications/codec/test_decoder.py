from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gon
from gon.optimization.backend import Backend
from tests.applications.codec.test_compression import make_rgb_images, train_codec
from tests.helpers import make_gaussian_images, needs_constriction, randomize_zero_weights


def test_latent_is_rounded_origin_gradient(codec):
    model, signals = (
        randomize_zero_weights(codec).double(),
        make_rgb_images(2, *codec.config.size).double(),
    )
    targets = model.standardise(signals)
    scale = model.config.step_scale * targets[0].numel()
    step = gon.origin_latent(model.decoder, targets, model.layout.dim, scale=scale)
    assert_close(model.encoder(model.decoder, targets), step)
    assert (model.encode(signals) - step).abs().max() < 0.64
    losses = model.loss(signals, backend=Backend()), model.loss(signals, origin="autograd")
    assert_close(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses))


@needs_constriction
def test_quality_and_training_move_rate_and_distortion(digits):
    def measure(quality, steps):
        model = train_codec(digits, f"{quality}-{steps}", quality=quality, steps=steps)
        figures = gon.codec.compress_dataset(model, digits)[1]
        estimate = gon.evaluate(model, digits, ssim=False)["bpp"]
        assert figures["bpp"] == pytest.approx(estimate, rel=0.02)
        return figures

    low, high, untrained = measure(1, 30), measure(5, 30), measure(5, 1)
    assert low["bytes"] < high["bytes"] / 1.5 and low["psnr"] < high["psnr"] - 5
    assert high["bytes"] < 0.9 * untrained["bytes"]


@pytest.mark.parametrize(
    "transform",
    [
        lambda fields: 0.6 + 0.01 * fields,
        lambda fields: 1.6 + 0.01 * fields,
        lambda fields: (12 + 3 * fields).round().byte(),
        lambda fields: (40_000 + 50 * fields).round() / 65535,
        lambda fields: (3 * fields + torch.tensor([20, 120, 230])[:, None, None]).round().byte(),
    ],
    ids=["float", "float plus 1", "dark uint8", "narrow 16-bit", "tinted uint8"],
)
def test_quantization_step_follows_deviation(transform):
    signals = transform(
        torch.nn.functional.interpolate(torch.randn(20, 1, 4, 4), 16, mode="bicubic")
    )
    config = train_codec(signals, quality=5).config
    deviation = gon.data.read(signals).take().std((0, 2, 3)).mean()
    step = 0.5 / config.step_scale * np.mean(config.spread)
    assert step / deviation == pytest.approx(0.115 / 0.3, rel=0.1)


def test_constant_data_has_finite_step():
    images = torch.full((12, 1, 16, 16), 77, dtype=torch.uint8)
    assert_close(train_codec(images).reconstruct(images), images / 255, atol=0.002, rtol=0)


def test_differences_between_similar_spectra_are_preserved():
    spectra = 100 * make_gaussian_images(1, 64) + 5 * make_gaussian_images(40, 64)
    error = (train_codec(spectra, quality=4).reconstruct(spectra) - spectra).square().mean()
    assert error < spectra.var(0).mean() / 20


def test_long_run_does_not_overfit_small_dataset():
    signals = make_gaussian_images(212, 32) + 0.2 * torch.randn(212, 1, 32)
    models = [train_codec(signals[:12], f"run{steps}", steps=steps) for steps in (10, 150)]
    short_run, long_run = (gon.evaluate(model, signals[12:], ssim=False) for model in models)
    assert long_run["bpp"] <= 1.1 * short_run["bpp"]


@pytest.mark.parametrize(
    "options",
    [
        {"quality": 0},
        {"quality": 6},
        {"quality": 3, "decoder": "siren"},
        {"quality": 3, "variational": True},
        {"quality": 3, "loss": "l1"},
        {"quality": 3, "inner_steps": 2},
        {"quality": 3, "native": False},
        {"decoder": "cosine"},
        {"bottleneck": "rounded"},
    ],
    ids=str,
)
def test_incompatible_options_are_rejected(options):
    with pytest.raises(gon.GonError, match="quality"):
        gon.train(make_gaussian_images(12, 16, 16), "run", steps=1, **options)


def test_codec_supports_resume_init_and_commands(run_cli):
    train_codec(images := make_rgb_images(24, 16, 16), quality=2)
    model = gon.train(images, "run", resume=True, steps=2)
    child = gon.train(images, "child", init="run", steps=1)
    assert (child.config.quality, child.config.step_scale) == (2, model.config.step_scale)
    assert "bpp" in run_cli("evaluate", "run")
    np.save("images.npy", images[:2])
    for command in "reconstruct", "interpolate":
        run_cli(command, "run", "images.npy", "--out", f"{command}.npy")
    expected = model.reconstruct(images[:2]).numpy()
    assert_close(np.load("reconstruct.npy"), expected)
    assert_close(np.load("interpolate.npy")[0], expected[0])
    result = gon.load("run").anomalies(images[:2])
    assert result.scores.isfinite().all() and result.maps.shape == (2, 1, 16, 16)
    with pytest.raises(SystemExit, match="a codec cannot generate samples"):
        run_cli("sample", "run", "--out", "samples.png")
    assert not Path("samples.png").exists()
