from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from torch.testing import assert_close

import gon
from gon.storage.migrations import compute_digest
from tests.helpers import get_saved_step, make_gaussian_images, make_sine_waves


def test_finalization_reads_no_more_examples_than_training(tiny_options, monkeypatch):
    counts, fit_pca = [], gon.baselines.fit_pca
    monkeypatch.setattr("gon.api.callbacks.MIN_FINAL_VALUES", 32 * 50)
    monkeypatch.setattr(
        "gon.api.callbacks.fit_pca", lambda s, *a: counts.append(len(s)) or fit_pca(s, *a)
    )
    for steps in 2, 30:
        model = gon.train(make_sine_waves(2000), f"run{steps}", **tiny_options | {"steps": steps})
        counts.append(int(model.prior.frequencies.sum()))
    assert counts == [50, 50, 240, 240]


@pytest.mark.parametrize(
    ("options", "limits"),
    [
        ({"steps": 60}, (60, None)),
        ({"max_seconds": 0.2}, (None, 0.1)),
        ({"steps": 2, "prior_seconds": 0.05}, (None, 0.05)),
    ],
)
def test_flow_schedule_follows_run_limits(options, limits, tiny_options):
    with mock.patch("gon.priors.flow.prior.train_with_early_stopping", return_value=1) as training:
        gon.train(
            make_gaussian_images(30, 8),
            "run",
            prior="flow",
            **tiny_options | {"steps": None} | options,
        )
    schedule = training.call_args.args[5]
    assert (schedule.steps, schedule.max_seconds) == limits


FIT_FUNCTIONS = {
    "prior": lambda model, data: gon.fit_prior(model, data, "gaussian"),
    "detector": gon.calibrate,
}


@pytest.fixture
def model(tiny_options):
    """The model of a short, finished run, which more steps improve."""
    np.save("data.npy", make_gaussian_images(60, 6, 6))
    np.save("dim.npy", make_gaussian_images(60, 6, 6) / 4)
    gon.train("data.npy", "run", decoder="conv", latent_dim=4, **tiny_options | {"steps": 2})
    return gon.load("run")


@pytest.mark.parametrize("part", FIT_FUNCTIONS)
def test_resume_refits_part_to_the_same_path(model, part):
    FIT_FUNCTIONS[part](model, "dim.npy")
    gon.save(model, "run")
    for steps in 20, 40:
        previous, resumed = gon.load("run"), gon.train(out="run", resume=True, steps=steps)
        assert compute_digest(resumed.decoder) != compute_digest(previous.decoder)
        expected = gon.load("run")
        FIT_FUNCTIONS[part](expected, "dim.npy")
        assert_close(getattr(resumed, part).state_dict(), getattr(expected, part).state_dict())


@pytest.mark.parametrize("source", ["memory", "deleted file"])
@pytest.mark.parametrize("part", FIT_FUNCTIONS)
def test_resume_requires_force_if_part_cannot_be_refitted(model, part, source):
    FIT_FUNCTIONS[part](model, np.load("dim.npy") if source == "memory" else "dim.npy")
    gon.save(model, "run")
    Path("dim.npy").unlink()
    with pytest.raises(gon.GonError, match=f"the {part} of run.*--force"):
        gon.train(out="run", resume=True, steps=20)
    assert get_saved_step("run") == 2
    assert_close(gon.load("run").state_dict(), model.state_dict(), rtol=0, atol=0)

    gon.train(out="run", resume=True, steps=20, force=True)
    (archive,) = Path("run").glob("model-*.safetensors")
    assert_close(gon.load(archive).state_dict(), model.state_dict(), rtol=0, atol=0)
    gon.train(out="run", resume=True, steps=22)  # `force` is needed only once
    assert get_saved_step("run") == 22


def test_resume_archives_finished_model(model):
    resumed = gon.train(out="run", resume=True, steps=20)
    assert compute_digest(resumed.decoder) != compute_digest(model.decoder)
    (archive,) = Path("run").glob("model-*.safetensors")
    assert_close(gon.load(archive).state_dict(), model.state_dict(), rtol=0, atol=0)
