import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gon
from gon.decoders.anchored import AnchoredSirenDecoder
from tests.helpers import get_default_settings


@pytest.mark.parametrize(
    ("shape", "latent_dim", "expected"),
    [
        ((1, 28, 28), None, (32, (1, 1))),
        ((3, 32, 32), None, (256, (4, 4))),
        ((3, 32, 32), 512, (512, (4, 4))),
        ((3, 32, 32), 1024, (1024, (8, 8))),
        ((3, 32, 32), 257, (257, (1, 1))),
        ((3, 256, 128), None, (8192, (32, 16))),
        ((1, 16000), None, (2000, (250,))),
    ],
)
def test_siren_layout_follows_shape(shape, latent_dim, expected):
    config = get_default_settings(shape, 1000, decoder="siren", latent_dim=latent_dim).model
    assert (config.latent_dim, config.grid) == expected


@given(
    st.integers(1, 4),
    st.lists(st.integers(1, 200), min_size=1, max_size=3),
    st.sampled_from(["cpu", "cuda"]),
)
@pytest.mark.parametrize("anchors", [None, 0])
def test_any_shape_gets_valid_siren_and_bounded_batch(anchors, channels, size, device):
    shape = (channels, *size)
    settings = get_default_settings(shape, 1000, device, decoder="siren", anchors=anchors)
    config, recipe = settings.model, settings.recipe
    cell_count = math.prod(min(length, recipe.window) for length in config.grid)
    assert recipe.batch_size * cell_count * (recipe.points or math.prod(config.anchors)) <= 2**17
    assert config.latent_dim <= math.prod(shape)
    with torch.device("meta"):
        assert isinstance(gon.GON.from_config(config).decoder, AnchoredSirenDecoder) == (
            anchors != 0
        )


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((1, 28, 28), {}, (32, 0, (1, 1))),
        ((1, 1841), {}, (32, 0, (1,))),
        ((3, 64, 64), {}, (1056, 32, (8, 8))),
        ((3, 64, 64), {"global_dim": 0}, (1024, 0, (8, 8))),
        ((3, 64, 64), {"variational": True}, (1024, 0, (8, 8))),
        ((1, 512, 256), {}, (16384, 0, (64, 32))),
        ((3, 128, 128), {"latent_dim": 64}, (64, 0, (1, 1))),
        ((3, 32, 32), {"latent_dim": 512}, (512, 0, (1, 1))),
        ((3, 32, 32), {"grid": 4}, (256, 0, (4, 4))),
        ((1, 16, 16, 16), {}, (512, 0, (4, 4, 4))),
    ],
)
def test_trunk_layout_follows_shape(shape, options, expected):
    config = get_default_settings(shape, 5000, **options).model
    assert (config.latent_dim, config.global_dim, config.grid) == expected


@given(st.integers(1, 4), st.lists(st.integers(1, 60), min_size=1, max_size=3), st.booleans())
def test_any_shape_gets_valid_trunk(channels, size, is_quick):
    options = {"preset": "quick" if is_quick else "tuned"}
    for device, count in itertools.product(("cpu", "cuda"), (20, 50_000)):
        config = get_default_settings((channels, *size), count, device, **options).model
        with torch.device("meta"):
            assert gon.GON.from_config(config).layout.dim == config.latent_dim
