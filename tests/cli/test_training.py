import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch.testing import assert_close

import gon
from gon.evaluation import features
from tests.helpers import make_gaussian_images, make_sine_waves

TINY = "--steps 5 --width 16 --depth 2 --batch-size 4".split()


def test_evaluate_prints_baselines(run_cli, digits_run, trained_model):
    scores = json.loads(run_cli("evaluate", digits_run, "--json"))
    assert scores["sse"] == pytest.approx(
        gon.evaluate(trained_model, "mnist-sample")["sse"], rel=1e-3
    )
    assert scores["baselines"]["pca"]["sse"] == pytest.approx(12.58, abs=0.01)
    shutil.copy(digits_run / "model.safetensors", ".")
    assert "PCA" not in run_cli("evaluate", "model.safetensors", "--data", "mnist-sample")


def test_evaluate_scores_samples(run_cli, digits_run, monkeypatch):
    schedule = replace(features.CLASSIFIER_SCHEDULE, steps=100)
    monkeypatch.setattr(features, "CLASSIFIER_SCHEDULE", schedule)
    rows = json.loads(run_cli("evaluate", digits_run, "--samples", 400, "--json"))["samples"][
        "scores"
    ]
    assert 0 < rows["samples"]["frechet"] < 3 * rows["training examples"]["frechet"]
    assert rows["samples"]["label_agreement"] > 0.8
    assert rows["samples"]["nearest"] > 0.7 * rows["held-out examples"]["nearest"]


@pytest.mark.parametrize("flags", [["--flip"], ["--shift", 0]], ids=str)
def test_prior_uses_the_augmentation_of_the_run(run_cli, flags):
    np.save("set.npy", (255 * make_gaussian_images(30, 16, 16)).byte())
    run_cli("train", "--data", "set.npy", "--out", "run", "--prior", "gaussian", *TINY, *flags)
    run_cli("prior", "run", "--kind", "gaussian", "--out", "new.safetensors")
    assert_close(*(gon.load(path).prior.state_dict() for path in ("run", "new.safetensors")))
    assert not list(Path("run").glob("model-*"))


def test_prior_archives_the_model_and_needs_force_for_a_shorter_flow(run_cli, tiny_options):
    np.save("set.npy", make_sine_waves(40, 8))
    original = gon.train("set.npy", "run", **tiny_options)
    run_cli("prior", "run", "--steps", 4)
    (archived,) = Path("run").glob("model-*.safetensors")
    assert_close(gon.load(archived).state_dict(), original.state_dict())
    assert_close(gon.load("run").decoder.state_dict(), original.decoder.state_dict())
    with pytest.raises(SystemExit, match=r"trained for 4 steps.*only 2.*--force"):
        run_cli("prior", "run", "--steps", 2)
    assert gon.load("run").prior.steps == 4
    run_cli("prior", "run", "--steps", 2, "--force")
    paths = Path("run").glob("model*.safetensors")
    assert sorted(gon.load(path).prior.steps for path in paths) == [0, 2, 4]


def test_resume_refits_the_prior_to_its_data(run_cli, tiny_options):
    np.save("set.npy", np.vstack([make_sine_waves(40, 8) - 3, make_sine_waves(40, 8) + 3]))
    np.save("high.npy", make_sine_waves(40, 8) + 3)
    gon.train("set.npy", "run", prior="gaussian", **tiny_options)
    run_cli("prior", "run", "--kind", "gaussian", "--data", "high.npy")
    run_cli("train", "--out", "run", "--resume", "--steps", 30)
    model = gon.load("run")
    assert model.sources["prior"].location == str(Path("high.npy").absolute())
    assert_close(model.prior.mean, model.encode("high.npy").mean(0), atol=1e-3, rtol=1e-2)
    run_cli("prior", "run", "--kind", "gaussian")
    assert gon.load("run").sources == {}


def test_fit_then_render(run_cli, files):
    assert "psnr" in run_cli(
        "fit", files[0], "--supervise", "gradient", "--steps", 5, "--width", 16
    )
    assert run_cli("render", "runs/0", "--size", 50, 70, "--out", "a.png") == "a.png\n"
    assert Image.open("a.png").size == (70, 50)
    run_cli("render", "runs/0", "--derivatives", "--out", "panels.png")
    assert Image.open("panels.png").width > 2.9 * Image.open("panels.png").height
