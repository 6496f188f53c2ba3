"""Saved models are not lost, and model files do not leak training examples."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import gon
from gon.data import read
from tests.helpers import make_gaussian_images, make_sine_waves


def test_save_replaces_only_a_model_and_expands_the_home_directory(trained_model, monkeypatch):
    np.save("data.npy", [1])
    with pytest.raises(gon.GonError, match="not a model file"):
        gon.save(trained_model, "data.npy")
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    gon.save(trained_model, "~/m.safetensors")
    assert Path("home/m.safetensors").exists() and not Path("~").exists()
    assert gon.load("~/m.safetensors").config == trained_model.config


def test_finished_model_survives_an_interrupted_or_worse_resume(run_cli, tiny_options, monkeypatch):
    monkeypatch.setattr("gon.api.callbacks.MIN_PRIOR_STEPS", 1)
    np.save("set.npy", make_gaussian_images(40, 6, 6))
    gon.train("set.npy", "run", **tiny_options | {"steps": 20, "lr": 2e-3})
    run_cli("prior", "run", "--kind", "flow", "--steps", 2)
    finished = Path("run/model.safetensors").read_bytes()

    def interrupt(report, model):
        raise KeyboardInterrupt

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            gon.train(out="run", resume=True, steps=200, checkpoint_every=1, callback=interrupt)
        assert Path("run/model.safetensors").read_bytes() == finished

    def corrupt(report, model):
        model.decoder.mean += 0.1 * (report.step == 23)

    error = gon.jobs.compare(gon.load("run"), "run")["sse"]
    kept = gon.train(out="run", resume=True, steps=23, callback=corrupt)
    assert gon.jobs.compare(kept, "run")["sse"] <= error
    assert_close(kept.state_dict(), gon.load("run").state_dict())
    assert kept.prior.name == "flow"


@pytest.mark.parametrize("copies", [1, 12])
def test_model_file_stores_no_single_example(tiny_options, copies):
    values, labels = (
        make_sine_waves(300) + np.random.default_rng(0).normal(0, 0.3, (300, 32)),
        np.arange(300) % 2,
    )
    values[:copies], labels[:copies] = values[0], 2
    np.savez("set.npz", x=values, y=labels)
    model = gon.train("set.npz", "run", **tiny_options)
    prior, latent = model.prior, model.encode(values[0])
    means = prior.mean + prior.component_means @ prior.axes[: prior.component_means.shape[1]]
    assert (means - latent).norm(dim=1).min() > 0.05 * latent.norm()
    assert not np.isin(
        np.float32([model.config.low, model.config.high]), values.astype(np.float32)
    ).any()
    # Nor can it be recovered by subtracting the labels' means from the overall mean.
    assert_close(prior.weights @ means / prior.weights.sum(), prior.mean, atol=1e-4, rtol=0)
    assert gon.load("run").sample(2, label=1).isfinite().all()
    with pytest.raises(gon.GonError, match="too few examples of '2'"):
        gon.load("run").sample(1, label=2)


def test_rare_labels_are_pooled_and_still_sampled(tiny_options):
    values, labels = (
        np.vstack([make_sine_waves(60), 3 + make_sine_waves(30)]),
        [*[0] * 60, *range(1, 31)],
    )
    model = gon.GON(
        (1, 32), 4, 8, 2, labels=tuple(map(str, range(31))), bounded=False, low=-1, high=4
    )
    gon.fit_prior(model, read(values).with_labels(labels))
    rare, common = (model.encode(rows).mean(0) for rows in (values[60:], values[:60]))
    samples = model.sample_latents(600, 0)
    assert (
        0.25 < ((samples - rare).norm(dim=1) < (samples - common).norm(dim=1)).float().mean() < 0.42
    )


def test_two_thousand_labels_make_a_small_file():
    signals = read(np.random.default_rng(0).random((12_000, 64))).with_labels(
        np.arange(12_000) % 2000
    )
    model = gon.GON((1, 64), 32, 32, 2, labels=signals.label_names)
    gon.fit_prior(model, signals)
    gon.save(model, "m.safetensors")
    assert Path("m.safetensors").stat().st_size < 1e6
    assert gon.load("m.safetensors").sample(1, label=1999).isfinite().all()


def test_error_for_many_broken_files_is_short():
    Path("set").mkdir()
    for index in range(300):
        Path(f"set/{index}.png").write_bytes(b"")
    with pytest.raises(gon.GonError, match="and 295 more") as error:
        read("set")
    assert len(str(error.value)) < 400


@pytest.mark.parametrize(
    "path", [["settings"], ["trainer", "step"], ["trainer", "tensors", "count"]]
)
def test_missing_resume_key_is_named(tiny_options, path):
    gon.train(make_sine_waves(), "run", **tiny_options)
    state = part = torch.load("run/resume.pt")
    for key in path[:-1]:
        part = part[key]
    del part[path[-1]]
    torch.save(state, "run/resume.pt")
    with pytest.raises(gon.GonError, match=rf"resume\.pt.*{path[-1]}"):
        gon.train(make_sine_waves(), "run", resume=True, steps=20)


def test_nan_weights_are_rejected(digits_run):
    with safetensors.safe_open(digits_run / "model.safetensors", "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load_file(digits_run / "model.safetensors")
    tensors["decoder.siren.head.weight"][0, 0] = torch.nan
    safetensors.torch.save_file(tensors, "bad.safetensors", metadata)
    with pytest.raises(gon.GonError, match=r"bad\.safetensors.*head\.weight holds NaN"):
        gon.load("bad.safetensors")
