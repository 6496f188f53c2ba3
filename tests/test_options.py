import pydoc

import numpy as np
import pytest
import torch

import gon
from gon.config import TRAIN_OPTIONS
from tests.helpers import get_saved_step, make_gaussian_images


@pytest.mark.parametrize(
    ("name", "arguments"), [("train", []), ("fit", [None]), ("fit_prior", [None, None])]
)
def test_misspelled_option_names_the_closest(name, arguments):
    with pytest.raises(gon.GonError, match="unknown option 'stepz'; the closest is 'steps'"):
        getattr(gon, name)(*arguments, stepz=3)


def test_option_that_would_be_ignored_is_rejected():
    with pytest.raises(gon.GonError, match="unknown option 'device'"):
        gon.optimise(gon.Siren(1, 1), lambda network: 0, device="cuda")


def test_help_lists_every_option():
    text = pydoc.plain(pydoc.render_doc(gon.train))
    for name, field in TRAIN_OPTIONS.items():
        assert f"{name}: {field.metadata['help']}" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 2.5}, "--steps.*2.5"),
        ({"lr": "fast"}, "--lr.*'fast'"),
        ({"flip": "maybe"}, "--flip"),
        ({"size": (8, 0)}, "--size.*>= 1"),
        ({"seed": -1}, "--seed"),
        ({"compile": True}, "--compile.*auto, on, off"),
        ({"prior": "flo"}, "--prior.*flow"),
    ],
)
def test_invalid_value_names_its_flag(options, message):
    with pytest.raises(gon.GonError, match=message):
        gon.train(**options)


def test_numpy_and_torch_scalars_are_accepted(tiny_options):
    numbers = {"lr": np.float64(1e-3), "size": np.array([4, 5]), "latent_dim": torch.tensor(4)}
    signals = make_gaussian_images(20, 6, 6)
    gon.train(signals, "run", **tiny_options | numbers | {"steps": np.int64(2)})
    model = gon.train(signals, "run", resume=True, steps=np.int32(3))
    assert (get_saved_step("run"), model.config.shape) == (3, (1, 4, 5))
    assert model.sample(np.int64(2), np.int64(0), size=np.int64(9)).shape == (2, 1, 7, 9)
