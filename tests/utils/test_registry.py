"""A decoder, loss, bottleneck or prior is one subclass, which then trains, saves and loads."""

from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

import gon
from gon.latents import Bottleneck
from gon.loss import Loss
from gon.priors import Prior
from tests.helpers import make_gaussian_images


@pytest.fixture(autouse=True)
def restore_registries(monkeypatch):
    for base_class in (gon.Decoder, Loss, Bottleneck, Prior):
        monkeypatch.setattr(base_class, "registry", dict(base_class.registry))


def test_registered_subclasses_train_save_and_load(run_cli, tiny_options):
    class Linear(gon.Decoder, name="linear"):
        def __init__(self, config):
            super().__init__(config)
            self.layer = torch.nn.Linear(config.latent_dim, 36)

        def forward(self, latents):
            return self.layer(latents).view(-1, 1, 6, 6)

    class Quartic(Loss, name="quartic"):
        def pointwise(self, output, target):
            return (output - target) ** 4

    class Bounded(Bottleneck, name="bounded"):
        def forward(self, step):
            return step.tanh() / 2

    @dataclass
    class DiagonalSizes:
        count: int

    class Diagonal(Prior, name="diagonal"):
        Sizes = DiagonalSizes

        def __init__(self, config, sizes):
            super().__init__(config, sizes)
            self.register_buffer("deviations", torch.ones(sizes.count))

        @classmethod
        def fit(cls, config, data, schedule):
            prior = cls(config, DiagonalSizes(config.latent_dim))
            prior.deviations.copy_(data.latents.std(0))
            return prior

        def transport(self, noise, labels, generator):
            return noise * self.deviations

    with pytest.raises(gon.GonError, match=r"returns \(1, 1, 6, 6\).*must return \(1, 1, 4, 9\)"):
        gon.train(make_gaussian_images(40, 4, 9), "wrong", decoder="linear")
    signals = make_gaussian_images(40, 6, 6)
    names = {"decoder": "linear", "loss": "quartic", "bottleneck": "bounded", "prior": "diagonal"}
    model = gon.train(signals, "run", **names, **tiny_options)
    loaded = gon.load("run")
    assert list(map(type, (loaded.decoder, loaded.criterion))) == [Linear, Quartic]
    assert list(map(type, (loaded.bottleneck, loaded.prior))) == [Bounded, Diagonal]
    assert_close(loaded.sample(3, 0), model.sample(3, 0))
    assert_close(loaded.encode(signals), model.encode(signals))
    residuals = loaded.decoder(loaded.encode(signals)) - loaded.standardise(signals)
    loaded.criterion.overshoot = 1
    assert_close(loaded.loss(signals), residuals.pow(4).mean())
    assert run_cli("reconstruct", "run", "--out", "a.png") == "a.png\n"
