from itertools import pairwise
from pathlib import Path

import pytest

import gon
from gon.storage.runs import Checkpoint
from tests.helpers import get_default_settings


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("mnist-sample", {}, ("siren", (2, 2), (1, 1))),
        ("mnist", {}, ("siren", (2, 2), (1, 1))),
        ("cifar10", {}, ("siren", (1, 1), (4, 4))),
        ("mnist", {"preset": "paper"}, ("siren", (0, 0), (1, 1))),
        ("mnist", {"decoder": "trunk"}, ("trunk", (0, 0), (1, 1))),
        ("cifar10", {"decoder": "trunk"}, ("trunk", (0, 0), (1, 1))),
        ("cifar10", {"global_dim": 32}, ("trunk", (0, 0), (4, 4))),
        ("mnist", {"loss": "l1"}, ("trunk", (0, 0), (1, 1))),
        ("mnist", {"latent_dim": 256}, ("siren", (2, 2), (1, 1))),
        (None, {}, ("trunk", (0, 0), (1, 1))),
        (None, {"anchors": 4}, ("siren", (4, 4), (1, 1))),
    ],
)
def test_named_datasets_default_to_siren(name, options, expected, device):
    shape = (3, 32, 32) if name == "cifar10" else (1, 28, 28)
    config = get_default_settings(shape, 50_000, device, name, **options).model
    assert (config.decoder, config.anchors, config.grid) == expected


def test_explicit_shift_applies_to_every_example():
    default, explicit = (
        get_default_settings((1, 28, 28), 60_000, "cpu", "mnist", shift=shift).recipe
        for shift in (None, 2)
    )
    assert (default.shift, default.shift_fraction, explicit.shift_fraction) == (1, 0.35, 1)


@pytest.mark.parametrize(
    ("shape", "count", "options", "prior"),
    [
        ((1, 28, 28), 5000, {}, "flow"),
        ((1, 28, 28), 500, {}, "mixture"),
        ((1, 28, 28), 5000, {"steps": 50}, "mixture"),
        ((1, 28, 28), 500, {"prior_seconds": 9}, "flow"),
        ((3, 64, 64), 300, {}, "flow"),
        ((3, 64, 64), 300, {"max_seconds": 5}, "mixture"),
        ((3, 64, 64), 5000, {"native": True}, "mixture"),
    ],
)
def test_default_prior_is_flow_given_enough_data_and_time(shape, count, options, prior):
    assert get_default_settings(shape, count, **options).recipe.prior == prior


def test_paper_preset_matches_paper(digits):
    model = gon.train(digits[:10, :, ::4, ::4], "run", preset="paper", steps=1)
    sizes = [34, 256, 256, 256, 256, 1]
    assert sum(p.numel() for p in model.decoder.parameters()) == sum(
        (a + 1) * b for a, b in pairwise(sizes)
    )
    settings = Checkpoint.load(Path("run")).settings
    assert (settings.schedule.optimizer, settings.schedule.lr) == ("adam", 1e-4)
    assert settings.recipe.batch_size == 64
