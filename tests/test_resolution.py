"""Native models, which keep each input at its own resolution."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import gon
from eval.scale import make_smooth_signals, write_random_image
from gon.data.tiles import split_into_tiles
from tests.helpers import randomize_zero_weights

SIZES = {"a.png": (50, 70), "b.png": (64, 33), "c.png": (5, 9)}


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"shape": (3, 8, 8), "decoder": "trunk", "patch": 2}, (61, 70)),
        ({"shape": (1, 8), "decoder": "trunk", "patch": 4}, (301,)),
        ({"shape": (1, 8), "decoder": "trunk", "patch": 4, "inner_steps": 2}, (301,)),
        ({"shape": (1, 8, 8)}, (30, 21)),
    ],
    ids=str,
)
def test_tiled_result_matches_single_pass(settings, size, monkeypatch):
    settings = {"latent_dim": 8, "grid": 2, "width": 8, "depth": 2, "step_scale": 0.5} | settings
    model = randomize_zero_weights(gon.GON(**settings, native=True).double())
    signals = torch.rand(2, settings["shape"][0], *size).double()
    latents, expected = model.encode(signals), model(signals)
    for name in ("TILE_POINTS", "BACKWARD_TILE_POINTS"):
        monkeypatch.setattr(f"gon.resolution.{name}", 144)
    assert_close(model.encode(signals), latents)
    assert_close(model.decode(latents, size), expected)


def test_training_tiles_cover_every_pixel():
    numbered = torch.arange(2 * 21 * 10.0).view(2, 1, 21, 10)
    tiles, source_rows = split_into_tiles(gon.data.read(numbered), (8, 8))
    assert tiles.shape == (1, 8, 8) and source_rows.tolist() == [0] * 6 + [1] * 6
    assert torch.equal(tiles.take().unique(), numbered.flatten())


@pytest.fixture
def native_model(run_cli):
    for directory in ("train", "new"):
        Path(directory).mkdir()
    for index in range(12):
        write_random_image(f"train/{index}.png", 40 + index, 60 - index)
    for name, size in SIZES.items():
        write_random_image(f"new/{name}", *size)
    run_cli("train", "--data", "train", "--out", "run", "--native", "--steps", 10, "--width", 16)
    return gon.load("run")


def test_commands_accept_images_of_any_size(native_model, run_cli):
    assert [len(z) for z in native_model.encode("new")] == [16 * 7 * 9, 16 * 8 * 5, 16 * 1 * 2]
    run_cli("reconstruct", "run", "new", "--out", "reconstructed")
    for suffix in ("npz", "csv"):
        run_cli("encode", "run", "new", "--out", f"latents.{suffix}")
        run_cli("decode", "run", f"latents.{suffix}", "--out", suffix)
        for reconstructed, decoded in zip(
            *(sorted(Path(item).iterdir()) for item in ("reconstructed", suffix))
        ):
            assert (
                abs(np.array(Image.open(reconstructed), int) - np.array(Image.open(decoded))).max()
                <= 1
            )
    assert [Image.open(path).size[::-1] for path in sorted(Path("reconstructed").iterdir())] == [
        *SIZES.values()
    ]
    scores = json.loads(run_cli("evaluate", "run", "--data", "new/a.png", "--json"))
    assert scores["psnr"] > scores["baselines"]["mean"]["psnr"] + 10
    for command in ("sample", "vary", "interpolate", "anomalies", "reconstruct"):
        run_cli(command, "run", "--out", f"{command}.png")
        grid = np.array(Image.open(f"{command}.png").convert("RGB"))
        assert min(grid.shape[:2]) >= min(native_model.config.size)
        assert len(np.unique(grid.reshape(-1, 3), axis=0)) > 1000  # more than borders and text
    assert native_model.prior.name == "mixture"
    run_cli("prior", "run", "--kind", "gaussian")
    assert gon.load("run").prior.name == "gaussian"


def test_decoding_latents_of_another_size_requires_size(native_model):
    with pytest.raises(gon.GonError, match="--size"):
        native_model.decode(native_model.encode("new/a.png"))


def test_native_model_inpaints_at_full_size(native_model):
    image, observed = make_smooth_signals(1, 3, 45, 77), torch.rand(45, 77) < 0.7
    assert (native_model.inpaint(image, observed, refine=2) - image).square().mean() < 1e-3
