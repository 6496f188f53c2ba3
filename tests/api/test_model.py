import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

import gon
from gon.data import read
from tests.helpers import STORED, interrupt_at, make_gaussian_images


def test_encode_accepts_every_input_type(trained_model, digits):
    pixels, expected = (
        (255 * digits[:3, 0]).round().byte().numpy(),
        trained_model.encode(digits[:3]),
    )
    pil_images = [Image.fromarray(item) for item in pixels]
    Path("images").mkdir()
    for index, image in enumerate(pil_images):
        image.save(f"images/{index}.png")
    np.savez("images.npz", first=pixels, second=0 * pixels)
    dataset = torch.utils.data.TensorDataset(digits[:3], torch.arange(3))
    files, channels_last = sorted(Path("images").iterdir()), digits[:3].movedim(1, 3)
    for source in pixels, pil_images, "images", files, dataset, digits[:3, 0], channels_last:
        assert_close(trained_model.encode(source), expected)
    assert_close(trained_model.encode("images.npz", key="first"), expected)
    for source in pil_images[0], "images/0.png", files[0], digits[0], digits[0, 0]:
        assert_close(trained_model.encode(source), expected[:1])
    assert_close(trained_model.reconstruct(pil_images), trained_model.render(expected))


def test_1d_signals_need_no_channel_axis():
    model, signals = gon.GON((1, 20), 4, 8, 2), torch.rand(5, 20)
    for source in signals, signals.numpy():
        assert_close(model.encode(source), model.encode(signals[:, None]))
    incomplete = signals.masked_fill(signals < 0.2, math.nan)
    assert_close(model.encode(incomplete, gaps=True), model.encode(signals, signals >= 0.2))


@pytest.fixture
def killed_run(tiny_options):
    """A run that was stopped before finalization, so that its model file has no prior."""
    np.save("data.npy", make_gaussian_images(100, 6, 6))
    with pytest.raises(KeyboardInterrupt):
        gon.train("data.npy", "run", callback=interrupt_at(1), **tiny_options)


def test_unfinished_run_samples_from_mixture_of_its_training_data(killed_run, capsys):
    model, expected = gon.load("run"), gon.load("run")
    assert model.prior is None
    gon.fit_prior(expected, gon.storage.runs.load_splits("run")[0], "mixture")
    assert_close(model.sample(8, 0), expected.sample(8, 0))
    assert (model.prior.name, model.prior.frequencies.tolist()) == ("mixture", [90])
    assert "unfinished" in capsys.readouterr().err


def test_sampling_unfinished_model_without_its_run_raises(killed_run):
    shutil.copy("run/model.safetensors", "copy.safetensors")
    with pytest.raises(gon.GonError, match=r"no prior.*gon\.fit_prior"):
        gon.load("copy.safetensors").sample(1)


def test_sampling_codec_raises():
    gon.train(
        make_gaussian_images(20, 16, 16), "run", quality=3, steps=1, batch_size=4, device="cpu"
    )
    for directory in "run", STORED / "format-2" / "codec-pictures":
        with pytest.raises(gon.GonError, match=r"codec cannot generate samples.*--quality"):
            gon.load(directory).sample(1)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("kind", ["mixture", "flow"])
def test_state_dict_with_prior_and_detector_loads_into_new_model(kind, is_nested):
    signals = read(make_gaussian_images(60, 6, 6)).with_labels(["a", "b"] * 30)
    source, target = (gon.GON((1, 6, 6), 4, 8, 2, labels=("a", "b")) for _ in range(2))
    source_root, target_root = (
        nn.ModuleDict({"gon": model}) if is_nested else model for model in (source, target)
    )
    gon.fit_prior(source, signals, kind, steps=2, batch_size=4)
    gon.calibrate(source, signals)
    torch.save({"state_dict": source_root.state_dict()}, "checkpoint.pt")
    target_root.load_state_dict(torch.load("checkpoint.pt", weights_only=True)["state_dict"])
    assert torch.equal(target.sample(3, 0, label="b"), source.sample(3, 0, label="b"))
    assert torch.equal(target.anomalies(signals).scores, source.anomalies(signals).scores)
