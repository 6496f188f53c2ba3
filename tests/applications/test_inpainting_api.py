import math

import numpy as np
import pytest
import torch

import gon
from tests.helpers import make_gaussian_images


def test_half_digit_is_filled_better_than_mean_without_mask_training(
    trained_model, digits, monkeypatch
):
    monkeypatch.setattr("gon.applications.inpainting.MAX_SAMPLES", 2048)
    digits = digits[:60]
    observed = torch.arange(28)[:, None].expand(28, 28) < 14
    error = (trained_model.inpaint(digits, observed) - digits)[..., 14:, :].square().mean()
    assert error < 0.75 * digits[..., 14:, :].var(0).mean()
    trained_model.prior = None
    with pytest.warns(UserWarning, match="filled poorly"):
        trained_model.inpaint(digits[:1], observed)


def test_inpainting_one_digit_decodes_few_samples(trained_model, digits, monkeypatch):
    counts, decode = [], trained_model.decode
    monkeypatch.setattr(
        trained_model, "decode", lambda z, *a: counts.append(len(z)) or decode(z, *a)
    )
    trained_model.inpaint(digits[:1], np.arange(28)[:, None] < 14)
    assert sum(counts) < 720


@pytest.mark.filterwarnings("ignore:without a prior")
def test_inputs_above_training_size_limit_are_inpainted_and_fitted(monkeypatch):
    model, image = gon.GON((3, 8, 8), 4, 8, 2), torch.rand(1, 3, 40, 50)
    monkeypatch.setattr("gon.utils.errors.check_example.__defaults__", (1000,))
    with pytest.raises(gon.GonError, match="limit"):
        gon.train(image, "run")
    assert model.inpaint(image, image[0, 0] < 0.5).shape == image.shape
    assert gon.fit(image[0], steps=1, width=8).render().shape == image.shape[1:]


def test_data_with_gaps_trains_and_is_inpainted():
    complete = make_gaussian_images(200, 12, 12)
    incomplete = complete.masked_fill(torch.rand_like(complete) < 0.4, math.nan)
    model = gon.train(incomplete, "run", gaps=True, steps=200, width=32, depth=2, batch_size=16)
    error = (model.inpaint(incomplete, ~incomplete.isnan()).cpu() - complete).square().mean()
    assert error < 0.05 * complete.var(0).mean()
    assert math.isfinite(gon.jobs.compare(model, "run")["baselines"]["pca"]["ssim"])


SIZES = {"a.png": (50, 70), "b.png": (64, 33), "c.png": (5, 9)}
