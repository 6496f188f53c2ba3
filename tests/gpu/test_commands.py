"""Every command gives the same result on a GPU as on the CPU."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import gon
from gon.cli import COMMANDS
from gon.config import Schedule
from gon.decoders.siren import SirenDecoder
from tests.helpers import make_gaussian_images

COMMAND_LINES = [
    "reconstruct RUN data.npy --refine 2 --size 40 --out OUT.npy",
    "reconstruct RUN --count 2 --out OUT.png",
    "interpolate RUN data.npy --steps 3 --out OUT.npy",
    "interpolate RUN data.npy --corners --steps 2 --out OUT.npy",
    "sample RUN --count 3 --seed 1 --label 3 --out OUT.npy",
    "vary RUN --count 3 --seed 1 --out OUT.npy",
    "vary RUN --count 3 --relabel 7 2 --out OUT.npy",
    "encode RUN data.npy --out OUT.npz",
    "decode RUN z.npz --out OUT.npy",
    "anomalies RUN data.npy --out OUT.csv",
    "inpaint RUN gaps.npy --refine 2 --out OUT.npy",
]


def test_every_command_is_covered():
    others = {"explore", "train", "evaluate", "prior", "fit", "render", "export"}
    others |= {"compress", "decompress"}  # in tests/applications/codec
    assert {command_line.split()[0] for command_line in COMMAND_LINES} | others == {
        command.__name__ for command in COMMANDS
    }


def load_values(path):
    if path.endswith(".png"):
        return np.asarray(Image.open(path)) / 255
    if path.endswith(".csv"):
        return np.loadtxt(path, delimiter=",", skiprows=1, usecols=1)
    return np.load(path)["latents"] if path.endswith(".npz") else np.load(path)


@pytest.mark.parametrize("command_line", COMMAND_LINES)
def test_command_matches_cpu(gpu, run_cli, digits_run, digits, command_line, monkeypatch):
    monkeypatch.setattr("gon.applications.inpainting.MAX_SAMPLES", 64)
    np.save("data.npy", digits[:4])
    np.save("gaps.npy", digits[:2].masked_fill(torch.rand(28, 28) < 0.3, torch.nan))
    np.savez("z.npz", latents=torch.randn(2, 32) / 10)
    results = []
    for device in ("cpu", "cuda"):
        arguments = command_line.replace("RUN", str(digits_run)).replace("OUT", device).split()
        run_cli(*arguments, "--device", device)
        results.append(load_values(arguments[-1]))
    np.testing.assert_allclose(*results, atol=1.5 / 255)


def test_evaluate_matches_cpu(gpu, run_cli, digits_run, digits, monkeypatch):
    monkeypatch.setattr("gon.evaluation.features.CLASSIFIER_SCHEDULE", Schedule(steps=2))
    monkeypatch.setattr("gon.evaluation.samples.MAX_TRAINING_COUNT", 64)
    np.save("data.npy", digits[:20])
    command = "evaluate", digits_run, "--data", "data.npy", "--json"
    on_cpu = json.loads(run_cli(*command, "--device", "cpu"))
    on_gpu = json.loads(run_cli(*command, "--samples", 20))
    for name in ("sse", "ssim"):
        assert on_gpu[name] == pytest.approx(on_cpu[name], rel=1e-3)
    assert on_gpu["samples"]["scores"]["samples"]["frechet"] > 0


@pytest.mark.parametrize("kind", ["gaussian", "flow"])
def test_prior_command_fits_prior(gpu, run_cli, digits_run, kind):
    shutil.copytree(digits_run, "run")
    run_cli("prior", "run", "--kind", kind, "--steps", 2, "--data", "mnist-sample:test")
    model = gon.load("run", "cuda")
    assert model.prior.name == kind and model.sample(2).isfinite().all()


def test_render_of_fitted_signal_matches_cpu(gpu, run_cli, digits):
    np.save("one.npy", digits[0])
    run_cli("fit", "one.npy", "--steps", 2, "--width", 8, "--out", "run")
    run_cli("render", "run", "--derivatives", "--out", "all.png")
    renders = [
        load_values(run_cli("render", "run", "--device", d, "--out", f"{d}.npy").strip())
        for d in ("cpu", "cuda")
    ]
    np.testing.assert_allclose(*renders, atol=1e-4)


def test_gpu_model_exports_and_shows(real_gpu, digits_run):
    model = gon.load(digits_run, "cuda")
    assert all(map(Path.exists, gon.export_onnx(model, "onnx"))) and model.device.type == "cuda"
    assert gon.show(model.sample(2)).width > 56


def test_large_call_decodes_in_float16_within_one_gray_level(gpu, digits_run, monkeypatch):
    float16_flags, run_chunk = [], SirenDecoder._run_chunk

    def record_precision(decoder, inputs, coords, use_float16=False):
        float16_flags.append(use_float16)
        return run_chunk(decoder, inputs, coords, use_float16)

    expected = gon.load(digits_run).sample(40, 0)
    monkeypatch.setattr("gon.decoders.siren.MAX_STORED_ACTIVATIONS", 0)
    monkeypatch.setattr("gon.decoders.siren.get_activation_budget", lambda device: 2**13)
    monkeypatch.setattr(SirenDecoder, "_run_chunk", record_precision)
    assert (gon.load(digits_run, "cuda").sample(40, 0).cpu() - expected).abs().max() < 1 / 255
    assert float16_flags and all(float16_flags)


def test_explorer_and_two_level_interpolation_match_cpu(gpu, tiny_options):
    two_levels = {"grid": 2, "global_dim": 4, "latent_dim": 12, "prior": "flow", "steps": 2}
    gon.train(make_gaussian_images(60, 8, 8), "levels", **tiny_options | two_levels)
    pytest.importorskip("nicegui", reason="a GPU machine may lack the explore extra")
    from gon.explore import page

    results = []
    for device in "cpu", "cuda":
        explorer = page.Explorer(model := gon.load("levels", device), "levels")
        path = model.interpolate(*model.encode_batch(explorer.examples[:2]), 5)
        assert explorer.to_image(model.render(path)).width and explorer.map_points.shape == (6, 2)
        results.append(torch.cat([path, explorer.directions.abs()]).cpu())
    torch.testing.assert_close(*results, atol=0.05, rtol=0)
