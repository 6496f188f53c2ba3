from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gon.config import Conventions, ModelConfig
from gon.data import read
from gon.outputs.writing import format_numbered_stem, save_signals


@pytest.mark.parametrize(
    ("shape", "bits", "suffix", "tolerance"),
    [
        ((3, 6, 7), 8, ".png", 0.51 / 255),
        ((3, 6, 7), 16, ".png", 0.51 / 65535),
        ((1, 6, 7), 32, ".tif", 0),
        ((3, 6, 7), 32, ".npy", 0),
        ((5, 6, 7), 8, ".npy", 0),
        ((1, 6, 7), None, ".npy", 0),
        ((1, 5, 6, 7), 8, ".npy", 0),
        ((2, 9), None, ".npy", 0),
    ],
)
def test_directory_keeps_the_precision_of_the_data(shape, bits, suffix, tolerance):
    signals = torch.rand(2, *shape)
    config = ModelConfig(shape, low=-1, high=2, bounded=False, conventions=Conventions(bits=bits))
    save_signals(Path("out"), signals.split(1), config)
    paths = sorted(Path("out").iterdir())
    assert [path.name for path in paths] == [f"00000{suffix}", f"00001{suffix}"]
    actual = np.stack(list(map(np.load, paths))) if suffix == ".npy" else read("out").take().numpy()
    assert_close(actual, signals.numpy(), atol=tolerance, rtol=0)


def test_tiff_has_a_page_for_each_signal():
    signals = 300 * torch.randn(3, 1, 6, 7)
    save_signals(Path("a.tif"), signals.split(2), ModelConfig((1, 6, 7), bounded=False))
    assert_close(read("a.tif").take(), signals, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (None, "00007"),
        ("cats/a.png", "00007-a"),
        ("stack.tif#2", "00007-stack-2"),
        ("..\\..\\CONIN$", "00007-CONIN$"),
        ("a#../b?", "00007-a-.._b_"),
    ],
)
def test_file_stem_is_valid_on_every_system(name, expected):
    assert format_numbered_stem(7, name) == expected
