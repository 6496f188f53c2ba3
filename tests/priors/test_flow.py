import pytest
import torch
from torch.testing import assert_close

import gon
from tests.helpers import make_gaussian_images


def test_log_prob_raises_and_names_the_mixture():
    model, signals, latents = gon.GON((1, 8), 4, 16, 2), torch.rand(20, 8), torch.randn(3, 4)
    gon.fit_prior(model, signals, "mixture")
    expected = model.prior.log_prob(latents)
    gon.fit_prior(model, signals, "flow", steps=1, batch_size=4)
    with pytest.raises(gon.GonError, match=r"no tractable density.*outline\(\)\.log_prob"):
        model.prior.log_prob(latents)
    assert_close(model.prior.outline().log_prob(latents), expected)
    model.prior.mixture = None  # as in format 1
    with pytest.raises(gon.GonError, match=r"no tractable density.*gon\.fit_prior"):
        model.prior.outline().log_prob(latents)


def test_early_stopping_prevents_memorization():
    model, signals = gon.GON((1, 64), 16, 16, 2, step_scale=10), torch.rand(48, 64)
    gon.fit_prior(model, signals[:24], "flow", steps=3000, batch_size=32)
    train_latents, test_latents = model.encode(signals).split(24)
    sampled, real = (
        torch.cdist(z, train_latents).amin(1).mean()
        for z in (model.sample_latents(200, 0), test_latents)
    )
    assert model.prior.steps < 1000 and sampled > 0.7 * real


def test_mixture_samples_global_level_and_flow_adds_grid(tiny_options):
    signals = make_gaussian_images(200, 16, 16)
    model = gon.train(signals, "run", grid=2, global_dim=4, latent_dim=28, **tiny_options)
    samples = model.sample_latents(200, 0)
    assert samples[:, :4].all() and not samples[:, 4:].any()
    gon.fit_prior(model, signals, "flow", steps=100, batch_size=16)
    samples = model.sample_latents(200, 0)
    assert_close(model.interpolate(samples[0], samples[0], 3)[1], samples[0], atol=1e-4, rtol=0)
    reencoded = model.encode(model.render(samples))
    assert (
        torch.cosine_similarity(reencoded[:, :4], samples[:, :4]).mean() > 0.9
    )  # the levels agree
    assert_close(samples[:, 4:].std(), model.encode(signals)[:, 4:].std(), atol=0, rtol=0.25)
