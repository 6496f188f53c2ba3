"""Files of earlier formats load, give the same results, and resume."""

import contextlib
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gon
from gon.storage.migrations import compute_digest
from tests.helpers import STORED, get_saved_step, interrupt_at

FORMAT_2 = STORED / "format-2"


def sample_with_old_stream(model):
    """`model.sample(2, seed=0, label=1)`, from the random stream that formats 1 and 2 used."""

    def sample_normal(reference_tensor, generator):
        return torch.randn(reference_tensor.shape, generator=generator)

    def sample_categorical(weights, generator):
        return torch.multinomial(weights, 1, generator=generator)[:, 0]

    with (
        mock.patch("gon.priors.flow.prior.sample_normal", sample_normal),
        mock.patch("gon.priors.mixture.sample_categorical", sample_categorical),
    ):
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(2, model.config.latent_dim, generator=generator)
        return model.render(model.prior.sample_chunk(noise, 1, generator))


@pytest.mark.parametrize("name", ["global", "grid", "conv"])
def test_format_1_run_reproduces_results_and_resumes(name):
    shutil.copytree(STORED / "format-1", "stored")
    model, expected = gon.load(f"stored/{name}"), np.load(f"stored/{name}/expected.npz")
    latents = gon.storage.load_latents(f"stored/{name}/latents.npz", model)
    tolerances = {"atol": 1e-4, "rtol": 1e-3}
    assert_close(model.encode(np.load("stored/data.npz")["images"]), latents, **tolerances)
    assert_close(
        model.decode(latents[:2], (9, 11)).detach().numpy(), expected["decoded"], **tolerances
    )
    assert_close(sample_with_old_stream(model).numpy(), expected["samples"], **tolerances)
    scores = gon.jobs.compare(model, f"stored/{name}")
    assert_close(
        [scores["sse"], scores["baselines"]["pca"]["sse"]], expected["sse"].tolist(), **tolerances
    )
    resumed = gon.train("stored/data.npz", f"stored/{name}", resume=True, steps=24, device="cpu")
    assert_close(
        resumed.decode(latents[:2]).detach().numpy(), expected["resumed"], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_stored_siren_reproduces_render(version):
    directory = STORED / version / "siren"
    assert_close(
        gon.load_siren(directory).render().numpy(),
        np.load(directory / "expected.npy"),
        atol=1e-4,
        rtol=0,
    )


class CustomModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mixing", torch.randn(8, 12))
        self.layers = nn.Sequential(nn.Linear(12, 9), nn.Tanh(), nn.Linear(9, 42), nn.Sigmoid())

    def forward(self, latents):
        return self.layers(latents @ self.mixing).unflatten(1, (1, 6, 7))


@pytest.mark.parametrize("name", ["interrupted", "interrupted-paper", "interrupted-own"])
def test_interrupted_format_1_run_resumes_to_expected_weights(name):
    shutil.copytree(STORED / "format-1" / name, "run")
    images = torch.from_numpy(np.load(STORED / "format-1" / "data.npz")["images"])
    expected, custom = (
        np.load("run/expected.npz"),
        {"decoder": CustomModule()} if "own" in name else {},
    )
    stopped = gon.load("run", **custom)(images[:2])
    assert_close(stopped.detach().numpy(), expected["stopped"], atol=1e-5, rtol=0)

    # Interrupted once more, so that the remaining steps resume from the current format.
    for options in {"callback": interrupt_at(0)}, {}:
        custom = (
            {"decoder": CustomModule()} if custom else {}
        )  # whose buffer must come from the files
        with pytest.raises(KeyboardInterrupt) if options else contextlib.nullcontext():
            model = gon.train(images, "run", resume=True, device="cpu", **custom, **options)
    assert get_saved_step("run") == 40
    assert_close(model(images[:2]).detach().numpy(), expected["finished"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["global", "levels", "native", "variational"])
def test_format_2_run_reproduces_results_and_resumes(name):
    shutil.copytree(FORMAT_2 / name, "run")
    model, expected, data = gon.load("run"), np.load("run/expected.npz"), FORMAT_2 / "data.npz"
    images = np.load(data)["images"][:3]
    for kind in "npz", "csv":
        latents = gon.storage.load_latents(f"run/latents.{kind}", model)
        assert_close(model.encode(images), latents, atol=1e-4, rtol=1e-3)
    results = {
        "decoded": model.render(latents),
        "samples": sample_with_old_stream(model),
        "sse": gon.jobs.compare(model, "run")["sse"],
    }
    for key, result in results.items():
        np.testing.assert_allclose(result, expected[key], atol=2e-3, err_msg=key)
    gon.train(data, "run", resume=True, steps=22, device="cpu")
    assert get_saved_step("run") == 22


def test_interrupted_format_2_run_resumes_to_expected_weights():
    shutil.copytree(FORMAT_2 / "interrupted", "run")
    model = gon.train(FORMAT_2 / "data.npz", "run", resume=True, device="cpu")
    finished = model.reconstruct(np.load(FORMAT_2 / "data.npz")["images"][:2])
    np.testing.assert_allclose(finished, np.load("run/expected.npz")["finished"], atol=1e-3)


@pytest.mark.parametrize("name", ["global", "levels", "native", "variational"])
def test_digests_in_format_2_latent_files_stay_valid(name):
    model, expected = (
        gon.load(FORMAT_2 / name),
        str(np.load(FORMAT_2 / name / "latents.npz")["model"]),
    )
    gon.save(model, "upgraded.safetensors")
    for candidate in model, gon.load("upgraded.safetensors"):
        assert compute_digest(candidate.decoder).hex()[:8] == expected
    next(model.decoder.parameters()).data += 1e-3
    for suffix in "npz", "csv":
        with pytest.raises(gon.GonError, match="another model"):
            gon.storage.load_latents(FORMAT_2 / name / f"latents.{suffix}", model)
